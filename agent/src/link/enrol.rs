//! The call without a client certificate, by which a host joins and renews its identity.

use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use certmine_common::certificate::Certificate;
use certmine_common::channel::Channel;
use certmine_common::csr;
use certmine_common::endpoint::Endpoint;
use certmine_common::key::PrivateKey;
use certmine_common::name::Name;
use certmine_common::subject::Subject;
use certmine_common::time::Timestamp;
use certmine_common::tls::{self, Trust};
use certmine_common::token::Token;
use certmine_proto::enrol_reply::State as Decision;
use certmine_proto::enrolment_client::EnrolmentClient;
use certmine_proto::{EnrolReply, EnrolRequest, MineEntry};
use rustls::CertificateError;
use tonic::Code;

use super::{CALL_TIMEOUT, Trouble, explain, within};
use crate::state::{Grant, Identity, Mine, State};

/// How long the master may hold its answer for an operator.
const LONG_POLL: Duration = Duration::from_secs(60);

pub(crate) struct Enrolment<'a> {
    pub(crate) master: &'a Endpoint,
    pub(crate) trust: &'a Trust,
    pub(crate) identity: &'a Identity,
    pub(crate) token: Option<&'a Token>,
    pub(crate) should_wait: bool,
}

/// What an accepted host gets.
pub(crate) struct Enrolled {
    pub(crate) grant: Grant,
    pub(crate) fleet: MineEntry,
}

impl Enrolled {
    pub(crate) fn store(
        self,
        state: State<'_>,
        identity: &mut Identity,
        mine: &mut Mine,
    ) -> Result<()> {
        mine.offer(state, &self.fleet)?;
        identity.grant = Some(self.grant);
        identity.save(state)
    }
}

impl Enrolment<'_> {
    pub(crate) async fn send(&self) -> Result<Enrolled, Trouble> {
        let (master, id) = (self.master, &self.identity.id);
        let request = self.request()?;
        let mut client = EnrolmentClient::new(connect(master, self.trust, None).await?);
        let limit = CALL_TIMEOUT + if self.should_wait { LONG_POLL } else { Duration::ZERO };
        let reply =
            within(limit, client.enrol(request)).await.map_err(|status| match status.code() {
                Code::PermissionDenied | Code::InvalidArgument => {
                    Trouble::Refused(format!("the master refused {id}: {}", explain(&status)))
                }
                _ => Trouble::Away(format!(
                    "cannot enrol with the master at {master}: {}",
                    explain(&status)
                )),
            })?;
        let reply = reply.into_inner();
        let again = format!("to start again, run `certmine agent forget {id}` on the master");
        Err(match reply.state() {
            Decision::Accepted => return Ok(self.accepted(reply)?),
            Decision::Pending => Trouble::Waiting(format!(
                "{id} is pending; on the master, run `certmine agent accept {id}`"
            )),
            Decision::Conflict => Trouble::Waiting(format!(
                "conflict: another key has claimed {id}; on the master, see `certmine agent show {id}`"
            )),
            Decision::Rejected => {
                Trouble::Refused(format!("an operator has rejected {id}; {again}"))
            }
            Decision::Revoked => Trouble::Refused(format!("an operator has revoked {id}; {again}")),
        })
    }

    /// Only sees whether the server is the one that `trust` describes.
    pub(crate) async fn recognise(&self) -> Result<()> {
        connect(self.master, self.trust, None).await.map(drop)
    }

    fn request(&self) -> Result<EnrolRequest> {
        let names = [Name::Dns(self.identity.id.clone())];
        let csr = csr::create(&self.identity.key, &Subject::default_for(&names), &names)?.into();
        let token = self.token.map(Token::expose).unwrap_or_default();
        Ok(EnrolRequest { csr, token, wait: self.should_wait })
    }

    fn accepted(&self, reply: EnrolReply) -> Result<Enrolled> {
        let certificate = Certificate::from_der(reply.certificate.into())?;
        let is_ours = certificate.public_key == self.identity.key.public_key()?;
        ensure!(is_ours, "the master sent an identity for another key");
        let fleet = reply.fleet.filter(|fleet| fleet.name == Mine::fleet_name().as_str());
        let fleet = fleet
            .ok_or_else(|| anyhow!("the master sent an identity without the fleet's roots"))?;
        Ok(Enrolled { grant: Grant { certificate, issued_at: Timestamp(reply.issued_at) }, fleet })
    }
}

pub(super) async fn connect(
    master: &Endpoint,
    trust: &Trust,
    identity: Option<(&PrivateKey, &Certificate)>,
) -> Result<Channel> {
    let tls = tls::client_config(trust.clone(), identity)?;
    let channel = Channel::connect(master, tls).await;
    channel.map_err(|error| anyhow!("cannot reach the master at {master}: {}", diagnose(&error)))
}

fn diagnose(error: &io::Error) -> String {
    use CertificateError::*;

    let Some(rustls::Error::InvalidCertificate(error)) =
        error.get_ref().and_then(|e| e.downcast_ref())
    else {
        return error.to_string();
    };
    match error {
        NotValidYet | NotValidYetContext { .. } => {
            "clock skew: its certificate is not valid yet by this host's clock; set the time on both".into()
        }
        Expired | ExpiredContext { .. } => {
            "clock skew: its certificate has expired by this host's clock; set the time on both".into()
        }
        UnknownIssuer | BadSignature => {
            "its certificate is not from the fleet CA that this host knows by its pin; \
             to move to another master, remove the state directory and join again".into()
        }
        Other(cause) => cause.to_string(),
        other => other.to_string(),
    }
}
