//! What anyone may call besides enrolment: an operator's login, and gRPC's health check.

use certmine_common::csr;
use certmine_common::mine::MineName;
use certmine_common::name::Handle;
use certmine_proto::logins_server::Logins;
use certmine_proto::{LoginReply, LoginRequest};
use tonic::{Request, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::access::Called;
use super::{Api, Reply, Stream, reply};
use crate::error::Error;
use crate::operators::login;
use crate::{metrics, mine};

#[tonic::async_trait]
impl Logins for Api {
    async fn login(&self, request: Request<LoginRequest>) -> Reply<LoginReply> {
        let (address, request) = request.by_host()?;
        let csr = csr::verify(&request.csr).map_err(Error::from)?;
        let Some((identity, role)) = login::login(&self.master, &csr, address).await? else {
            return reply(LoginReply::default());
        };
        let fleet = mine::get(&self.master.db, &MineName::anchors(&Handle::fleet())).await?;
        reply(LoginReply {
            certificate: identity.der().to_vec().into(),
            role: role.to_string(),
            fleet: Some((&fleet).into()),
        })
    }
}

#[tonic::async_trait]
impl Health for Api {
    type WatchStream = Stream<HealthCheckResponse>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Reply<HealthCheckResponse> {
        if !request.into_inner().service.is_empty() {
            return Err(Status::not_found(
                "only the master as a whole has a health; name no service",
            ));
        }
        let status = match metrics::health(&self.master).await {
            Ok(()) => ServingStatus::Serving,
            Err(_) => ServingStatus::NotServing,
        };
        reply(HealthCheckResponse { status: status.into() })
    }

    /// The protocol makes this optional, and strangers get no stream to hold open.
    async fn watch(&self, _: Request<HealthCheckRequest>) -> Reply<Self::WatchStream> {
        Err(Status::unimplemented("use Check"))
    }
}
