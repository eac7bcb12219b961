//! Who may make which call. This is the only place that decides it, and it denies by default.

use std::net::IpAddr;
use std::sync::Arc;

use certmine_common::certificate::Certificate;
use certmine_common::tls::Holder;

use crate::agents::Peer;
use crate::authority::sign::KeyId;
use crate::context::Master;
use crate::error::{Error, Result};

/// Known from the connection alone, never from what a message says.
#[derive(Clone, Debug)]
pub enum Caller {
    /// Someone without a client certificate.
    Nobody(IpAddr),
    Agent(Arc<Peer>),
    /// Someone who can open the socket in the state directory, as events name them.
    Operator(Arc<str>),
}

impl Caller {
    /// `certificate` is one that the handshake has verified against the fleet CA.
    pub fn from_tls(certificate: Option<&Certificate>, address: IpAddr) -> Self {
        match certificate.and_then(|certificate| Some((certificate, Holder::of(certificate)?))) {
            Some((certificate, Holder::Agent(id))) => Self::Agent(Arc::new(Peer {
                actor: format!("agent:{id}"),
                id,
                key: certificate.public_key.fingerprint(),
                fleet_key: KeyId::that_signed(certificate),
                not_after: certificate.not_after,
                address,
            })),
            Some((_, Holder::Master)) | None => Self::Nobody(address),
        }
    }
}

pub(super) enum Service {
    Enrolment,
    Agents,
    Operators,
}

pub(super) async fn authorise(master: &Master, caller: &Caller, path: &str) -> Result<Service> {
    let service =
        path.strip_prefix("/certmine.v1.").and_then(|call| call.split_once('/')).map(|call| call.0);
    match (service, caller) {
        (Some("Enrolment"), Caller::Nobody(_) | Caller::Agent(_)) => Ok(Service::Enrolment),
        (Some("Agents"), Caller::Agent(peer)) => {
            peer.agent(&mut master.db.begin(&peer.actor)).await.map(|_| Service::Agents)
        }
        (Some("Operators"), Caller::Operator(_)) => Ok(Service::Operators),
        (_, Caller::Nobody(_)) => {
            Err(Error::Unauthenticated("this call needs a certificate from the fleet CA".into()))
        }
        _ => Err(denied()),
    }
}

fn denied() -> Error {
    Error::Denied("this call is not open to this caller".into())
}

/// The caller that [`authorise`] let through, in the form that each service needs.
pub(super) trait Called<T>: Sized {
    fn split(self) -> (Option<Caller>, T);

    fn by_host(self) -> Result<(IpAddr, T)> {
        match self.split() {
            (Some(Caller::Nobody(address)), message) => Ok((address, message)),
            (Some(Caller::Agent(peer)), message) => Ok((peer.address, message)),
            _ => Err(denied()),
        }
    }

    fn by_agent(self) -> Result<(Arc<Peer>, T)> {
        match self.split() {
            (Some(Caller::Agent(peer)), message) => Ok((peer, message)),
            _ => Err(denied()),
        }
    }

    fn by_operator(self) -> Result<(Arc<str>, T)> {
        match self.split() {
            (Some(Caller::Operator(actor)), message) => Ok((actor, message)),
            _ => Err(denied()),
        }
    }
}

impl<T> Called<T> for tonic::Request<T> {
    fn split(mut self) -> (Option<Caller>, T) {
        (self.extensions_mut().remove(), self.into_inner())
    }
}
