//! Who may make which call. This is the only place that decides it, and it denies by default.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use certmine_common::certificate::Certificate;
use certmine_common::tls::Holder;

use crate::agents::Peer;
use crate::authority::sign::KeyId;
use crate::context::Master;
use crate::error::{Error, Result};
use crate::operators::{self, Role};
use crate::store::{Db, Proviso, Txn};

/// The least role for each call of `Operators`. A call that is not here is open to nobody.
fn least_role(call: &str) -> Option<Role> {
    match call {
        "GetStatus" | "Wait" | "ListAgents" | "GetAgent" | "ListTokens" | "ListRequests"
        | "GetRequest" | "ListCertificates" | "GetCertificate" | "ListCas" | "GetCa"
        | "PlanRotation" | "ListMine" | "GetEntry" | "ListGroups" | "ListEvents"
        | "VerifyEvents" | "TestPolicy" | "ListOperators" => Some(Role::Viewer),

        "AcceptAgents" | "RejectAgents" | "ApproveRequests" | "DenyRequests"
        | "WithdrawRequests" => Some(Role::Approver),

        // Labels and tokens widen what policy grants, forgetting frees an ID for another key, and
        // `SignCertificate` needs no agent. An approver could reach past the policies with any.
        "LabelAgents" | "CreateToken" | "ForgetAgents" | "SignCertificate" | "RevokeAgents"
        | "RevokeTokens" | "RevokeCertificates" | "RenewCertificates" | "CreateCa"
        | "RequestCa" | "ImportCa" | "RotateCa" | "PutEntry" | "DeleteEntry" | "SettleEntries"
        | "Backup" | "ConfirmBackup" | "ResumeGroup" | "AppointOperator" | "RevokeOperators" => {
            Some(Role::Admin)
        }

        _ => None,
    }
}

/// Known from the connection alone, never from what a message says.
#[derive(Clone, Debug)]
pub enum Caller {
    /// Someone without a client certificate.
    Nobody(IpAddr),
    Agent(Arc<Peer>),
    Operator(Arc<operators::Peer>),
    /// Someone who can open the socket in the state directory, as events name them. An admin.
    Local(Arc<str>),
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
            Some((certificate, Holder::Operator(name))) => {
                Self::Operator(Arc::new(operators::Peer {
                    name,
                    key: certificate.public_key.fingerprint(),
                    not_after: certificate.not_after,
                }))
            }
            Some((_, Holder::Master)) | None => Self::Nobody(address),
        }
    }
}

pub(super) enum Service {
    Enrolment,
    Logins,
    Health,
    Agents,
    /// With a mandate, unless the caller is local.
    Operators(Option<(Mandate, Proviso)>),
}

pub(super) async fn authorise(master: &Master, caller: &Caller, path: &str) -> Result<Service> {
    let (service, call) = path.rsplit_once('/').unwrap_or_default();
    match (service, caller) {
        ("/grpc.health.v1.Health", _) => Ok(Service::Health),
        ("/certmine.v1.Logins", Caller::Nobody(_)) => Ok(Service::Logins),
        ("/certmine.v1.Enrolment", Caller::Nobody(_) | Caller::Agent(_)) => Ok(Service::Enrolment),
        ("/certmine.v1.Agents", Caller::Agent(peer)) => {
            peer.agent(&mut master.db.begin(&peer.actor)).await.map(|_| Service::Agents)
        }
        ("/certmine.v1.Operators", Caller::Local(_)) => {
            least_role(call).map(|_| Service::Operators(None)).ok_or_else(denied)
        }
        ("/certmine.v1.Operators", Caller::Operator(peer)) => {
            let mut tx = master.db.begin("");
            if peer.not_after < tx.now {
                let why = "your identity has expired; run the command again";
                return Err(Error::Unauthenticated(why.into()));
            }
            let mandate =
                Mandate { peer: peer.clone(), least: least_role(call).ok_or_else(denied)? };
            mandate.check(&mut tx).await?;
            Ok(Service::Operators(Some((mandate, tx.into_proviso()))))
        }
        (_, Caller::Nobody(_)) => {
            Err(Error::Unauthenticated("this call needs a certificate from the fleet CA".into()))
        }
        _ => Err(denied()),
    }
}

/// What has to stay true for as long as a remote operator's call lasts.
#[derive(Clone)]
pub(super) struct Mandate {
    peer: Arc<operators::Peer>,
    least: Role,
}

impl Mandate {
    async fn check(&self, tx: &mut Txn<'_>) -> Result<()> {
        let (name, least) = (&self.peer.name, self.least);
        match self.peer.role(tx).await? {
            role if role >= least => Ok(()),
            role => {
                Err(Error::Denied(format!("this needs the role {least}, and {name} is {role}")))
            }
        }
    }

    /// Returns when it is no longer true. It looks after every commit, and each second for one that
    /// came before it began to watch.
    pub(super) async fn lapse(self, db: Db) -> Error {
        let mut head = db.0.head();
        head.mark_unchanged();
        loop {
            if let Ok(Err(closed)) =
                tokio::time::timeout(Duration::from_secs(1), head.changed()).await
            {
                return anyhow::Error::from(closed).context("the store has failed").into();
            }
            if let Err(error) = self.check(&mut db.begin("")).await {
                return error;
            }
        }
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
            (Some(Caller::Local(actor)), message) => Ok((actor, message)),
            (Some(Caller::Operator(peer)), message) => {
                Ok((format!("operator:{}", peer.name).into(), message))
            }
            _ => Err(denied()),
        }
    }
}

impl<T> Called<T> for tonic::Request<T> {
    fn split(mut self) -> (Option<Caller>, T) {
        (self.extensions_mut().remove(), self.into_inner())
    }
}
