//! The calls that hosts make.

use std::time::Duration;

use bytes::Bytes;
use certmine_common::certificate::Certificate;
use certmine_common::csr;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::mine::MineName;
use certmine_common::name::Handle;
use certmine_common::text::texts;
use certmine_common::time::{Span, Timestamp};
use certmine_proto::agents_server::Agents;
use certmine_proto::enrolment_server::Enrolment;
use certmine_proto::sign_reply::Outcome;
use certmine_proto::{
    self as proto, Empty, EnrolReply, EnrolRequest, SignReply, SignRequest, SyncRequest, TurnReply,
    TurnRequest, TurnResult, Update, enrol_reply,
};
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Streaming};

use super::access::Called;
use super::{Api, Reply, Stream, parse, parse_all, reply, stream};
use crate::agents::enrol::{self, Answer};
use crate::agents::{Peer, State};
use crate::error::Error;
use crate::groups::{self, Turn};
use crate::issuance::inventory::Owner;
use crate::issuance::requests::Ask;
use crate::session::Session;
use crate::{issuance, mine, publishing};

const LONGEST_HOLD: Duration = Duration::from_secs(50);

#[tonic::async_trait]
impl Enrolment for Api {
    async fn enrol(&self, request: Request<EnrolRequest>) -> Reply<EnrolReply> {
        let (address, request) = request.by_host()?;
        let csr = csr::verify(&request.csr).map_err(Error::from)?;
        let token =
            Some(&*request.token).filter(|token| !token.is_empty()).map(parse).transpose()?;
        let decision = self.hub.subscribe(enrol::claimed_id(&csr)?);
        let deadline = Instant::now() + LONGEST_HOLD;
        loop {
            let state = match enrol::enrol(&self.master, &csr, token.as_ref(), address).await? {
                Answer::Identity { certificate, issued_at } => {
                    let fleet =
                        mine::get(&self.master.db, &MineName::anchors(&Handle::fleet())).await?;
                    return reply(EnrolReply {
                        state: enrol_reply::State::Accepted.into(),
                        certificate: certificate.der().to_vec().into(),
                        issued_at: issued_at.0,
                        fleet: Some((&fleet).into()),
                    });
                }
                Answer::Is(State::Rejected) => enrol_reply::State::Rejected,
                Answer::Is(State::Revoked) => enrol_reply::State::Revoked,
                Answer::Is(_) => enrol_reply::State::Pending,
                Answer::Conflict => enrol_reply::State::Conflict,
            };
            let is_open =
                matches!(state, enrol_reply::State::Pending | enrol_reply::State::Conflict);
            if !(request.wait && is_open && timeout_at(deadline, decision.woken()).await.is_ok()) {
                return reply(EnrolReply { state: state.into(), ..EnrolReply::default() });
            }
        }
    }
}

#[tonic::async_trait]
impl Agents for Api {
    type SyncStream = Stream<Update>;

    async fn sync(&self, request: Request<Streaming<SyncRequest>>) -> Reply<Self::SyncStream> {
        let (peer, requests) = request.by_agent()?;
        let session = Session::open(self.master.clone(), self.hub.clone(), peer)?;
        stream(Box::new((session, requests)), |mut state| async move {
            Ok(state.0.next(&mut state.1).await?.map(|update| (update, state)))
        })
    }

    async fn sign(&self, request: Request<SignRequest>) -> Reply<SignReply> {
        let (peer, request) = request.by_agent()?;
        let ask = Ask {
            web_root: request.web_root.map(|root| parse_all(&root.challenges)).transpose()?,
            ..ask(&peer, &request.declaration, &request.policy, &request.csr, &request.nonce)?
        };
        let (started, must_outlast) = (Instant::now(), Timestamp(request.must_outlast));
        let answer = issuance::answer(&self.master, &peer, &ask, must_outlast).await;
        self.metrics.count_sign(&answer, started.elapsed());
        reply(answer?)
    }

    async fn adopt(&self, request: Request<proto::AdoptRequest>) -> Reply<SignReply> {
        let (peer, request) = request.by_agent()?;
        let ask =
            ask(&peer, &request.declaration, &request.policy, &request.csr, &request.certificate)?;
        let certificate = Certificate::from_der(request.certificate.into()).map_err(Error::from)?;
        reply(issuance::adoption::adopt(&self.master, &peer, &ask, &certificate).await?)
    }

    async fn publish(&self, request: Request<proto::PublishRequest>) -> Reply<Empty> {
        let (peer, proto::PublishRequest { name, content }) = request.by_agent()?;
        match content.is_empty() {
            true => publishing::withdraw(&self.master, &peer, &parse(&name)?).await?,
            false => publishing::publish(&self.master, &peer, &parse(&name)?, &content).await?,
        }
        reply(Empty {})
    }

    async fn take_turn(&self, request: Request<TurnRequest>) -> Reply<TurnReply> {
        let (peer, TurnRequest { group, lease_seconds }) = request.by_agent()?;
        reply(
            match groups::take_turn(
                &self.master,
                &peer,
                &parse(&group)?,
                Span(lease_seconds.into()),
            )
            .await?
            {
                Turn::Granted => TurnReply { granted: true, ..TurnReply::default() },
                Turn::Taken(holder, until) => TurnReply {
                    granted: false,
                    reason: format!("it is {holder}'s turn in the group {group}"),
                    retry_seconds: until.since(Timestamp::now()).0 as u32 + 1,
                },
                Turn::Halted(failed) => TurnReply {
                    reason: format!("the group {group} is halted by a failure on {failed}"),
                    ..TurnReply::default()
                },
            },
        )
    }

    async fn end_turn(&self, request: Request<TurnResult>) -> Reply<Empty> {
        let (peer, TurnResult { group, error }) = request.by_agent()?;
        groups::end_turn(
            &self.master,
            &peer,
            &parse(&group)?,
            Some(&*error).filter(|error| !error.is_empty()),
        )
        .await?;
        reply(Empty {})
    }
}

fn ask(
    peer: &Peer,
    declaration: &str,
    policy: &str,
    csr: &Bytes,
    nonce: &[u8],
) -> Result<Ask, Error> {
    Ok(Ask {
        owner: Owner { agent: peer.id.clone(), declaration: parse(declaration)? },
        policy: parse(policy)?,
        csr: csr::verify(csr)?,
        der: csr.clone(),
        web_root: None,
        attempt: Fingerprint::of_parts([policy.as_bytes(), csr, nonce]),
        address: peer.address,
    })
}

impl From<issuance::Answer> for SignReply {
    fn from(answer: issuance::Answer) -> Self {
        let outcome = match answer {
            issuance::Answer::Issued(issued, intermediates) => {
                let intermediates = intermediates.iter().map(|above| above.der().to_vec().into());
                Outcome::Issued(proto::Issued {
                    chain: [issued.der].into_iter().chain(intermediates).collect(),
                    ca: issued.ca.to_string(),
                    issued_at: issued.issued_at.0,
                    revoked: issued.revoked.is_some(),
                })
            }
            issuance::Answer::Pending(id) => Outcome::Pending(id),
            issuance::Answer::Ordered(ordered) => {
                let (request, job) = *ordered;
                Outcome::Ordered(proto::Ordered {
                    request: request.id,
                    ca: job.ca.to_string(),
                    waiting: request.reason.unwrap_or_default(),
                    held_up: job.trouble.is_some(),
                    challenges: texts(job.ask.web_root.iter().flat_map(|_| &job.progress.http)),
                })
            }
            issuance::Answer::Refused(reason) => Outcome::Refused(reason),
        };
        Self { outcome: Some(outcome) }
    }
}
