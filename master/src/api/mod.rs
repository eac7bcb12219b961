//! The gRPC services: who is calling, and the translation between messages and the master's types.

pub mod access;
mod agents;
mod cas;
mod lapse;
mod operators;
mod public;
mod views;

use std::convert::Infallible;
use std::str::FromStr;
use std::sync::Arc;

use certmine_common::{Invalid, material};
use certmine_proto::agents_server::AgentsServer;
use certmine_proto::enrolment_server::EnrolmentServer;
use certmine_proto::logins_server::LoginsServer;
use certmine_proto::operators_server::OperatorsServer;
use futures_util::stream::BoxStream;
use tonic::body::Body;
use tonic::{Response, Status};
use tonic_health::pb::health_server::HealthServer;
use tower_service::Service;

use self::access::{Caller, Service as Target};
use crate::context::Master;
use crate::error::Error;
use crate::hub::Hub;
use crate::metrics::Metrics;

/// The largest message from someone who has no certificate, and from an agent.
const MAX_ENROLMENT: usize = 16 * 1024;
const MAX_AGENT_MESSAGE: usize = 4 * 1024 * 1024;

#[derive(Clone)]
pub struct Api {
    pub master: Arc<Master>,
    pub hub: Arc<Hub>,
    pub metrics: Arc<Metrics>,
}

impl Api {
    /// Every call on every connection comes through here.
    pub async fn call(
        self,
        caller: Caller,
        mut request: http::Request<hyper::body::Incoming>,
    ) -> Result<http::Response<Body>, Infallible> {
        let target = match access::authorise(&self.master, &caller, request.uri().path()).await {
            Ok(target) => target,
            Err(error) => {
                self.metrics.denied_calls.inc();
                return Ok(Status::from(error).into_http());
            }
        };
        request.extensions_mut().insert(caller);
        match target {
            Target::Enrolment => {
                EnrolmentServer::new(self)
                    .max_decoding_message_size(MAX_ENROLMENT)
                    .call(request)
                    .await
            }
            Target::Logins => {
                LoginsServer::new(self).max_decoding_message_size(MAX_ENROLMENT).call(request).await
            }
            Target::Health => {
                HealthServer::new(self).max_decoding_message_size(MAX_ENROLMENT).call(request).await
            }
            Target::Agents => {
                AgentsServer::new(self)
                    .max_decoding_message_size(MAX_AGENT_MESSAGE)
                    .call(request)
                    .await
            }
            Target::Operators(remote) => {
                let db = self.master.db.clone();
                let mut server =
                    OperatorsServer::new(self).max_decoding_message_size(2 * material::MAX_SIZE);
                let Some((mandate, proviso)) = remote else { return server.call(request).await };
                // The request is cut too, or one could be held open and finished after a revocation.
                let cut = |body| lapse::cut(body, mandate.clone().lapse(db.clone()));
                let request = request.map(|body| cut(Body::new(body)));
                Ok(proviso.over(server.call(request)).await?.map(cut))
            }
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Invalid(_) => Self::invalid_argument(message),
            Error::NotFound(_) => Self::not_found(message),
            Error::Refused(_) => Self::failed_precondition(message),
            Error::Denied(_) => Self::permission_denied(message),
            Error::Unauthenticated(_) => Self::unauthenticated(message),
            Error::Internal(_) => {
                tracing::error!("{message}");
                Self::internal("the master has failed to do this; its log says why")
            }
        }
    }
}

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

fn reply<T>(message: impl Into<T>) -> Reply<T> {
    Ok(Response::new(message.into()))
}

/// Text from the wire becomes a type here, once.
fn parse<T: FromStr<Err = Invalid>>(text: &str) -> Result<T, Error> {
    Ok(text.parse()?)
}

fn parse_optional<T: FromStr<Err = Invalid>>(text: &Option<String>) -> Result<Option<T>, Error> {
    text.as_deref().map(parse).transpose()
}

fn parse_all<T: FromStr<Err = Invalid>>(texts: &[String]) -> Result<Vec<T>, Error> {
    texts.iter().map(|text| parse(text)).collect()
}

/// Streams what `next` makes from `state`, until it makes `None` or fails.
fn stream<S, T, F>(state: S, next: fn(S) -> F) -> Reply<Stream<T>>
where
    S: Send + 'static,
    F: Future<Output = Result<Option<(T, S)>, Error>> + Send + 'static,
{
    use futures_util::{StreamExt, TryStreamExt};
    reply(futures_util::stream::try_unfold(state, next).map_err(Status::from).boxed())
}
