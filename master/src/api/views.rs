//! The master's records as operators see them.

use std::collections::BTreeMap;

use certmine_common::certificate::{self, Certificate};
use certmine_common::key::PublicKey;
use certmine_common::name::Handle;
use certmine_common::serial::Serial;
use certmine_common::text::{printable, texts};
use certmine_common::time::Timestamp;
use certmine_proto as proto;

use super::Api;
use crate::agents::reports::Host;
use crate::agents::tokens::Grant;
use crate::agents::{Agent, LastSeen};
use crate::authority::Ca;
use crate::error::Result;
use crate::events::Event;
use crate::groups::Group;
use crate::issuance::inventory::{Issued, State};
use crate::issuance::job::Job;
use crate::issuance::requests::{Approved, Request};
use crate::mine::Entry;
use crate::operators::{Operator, Waiting};
use crate::outside::anchors::Chain;
use crate::outside::ca;
use crate::policy::Labels;
use crate::rotation::driver::Standing;
use crate::rotation::phases::{Rotation, Step};
use crate::store::log::Link;

fn labels(labels: Labels) -> BTreeMap<String, String> {
    labels.into_iter().map(|(key, value)| (key.to_string(), value)).collect()
}

fn key_type(key: &PublicKey) -> Result<String> {
    Ok(key.algorithm()?.to_string())
}

impl Api {
    pub(super) async fn agent_view(&self, agent: Agent) -> Result<proto::Agent> {
        let connected = self.hub.is_connected(&agent.id);
        let last_seen = match connected {
            true => Some(Timestamp::now()),
            false => self.master.db.get::<LastSeen>(&agent.id).await?.map(|seen| seen.at),
        };
        let conflicts = agent.rivals.iter().map(|rival| proto::Conflict {
            fingerprint: rival.fingerprint.to_string(),
            address: rival.address.to_string(),
            claimed_at: rival.at.to_string(),
        });
        Ok(proto::Agent {
            id: agent.id.to_string(),
            state: agent.state.to_string(),
            connected,
            fingerprint: agent.key.fingerprint.to_string(),
            conflicts: conflicts.collect(),
            labels: labels(agent.labels),
            address: agent.key.address.to_string(),
            claimed_at: agent.key.at.to_string(),
            last_seen: last_seen.map(|at| at.to_string()),
        })
    }

    pub(super) async fn request_view(&self, request: Request) -> Result<proto::Request> {
        let Request { id, ask, created, state, ca, reason, serial } = request;
        let job = self.master.db.get::<Job>(&id).await?;
        let approval =
            self.master.db.get::<Approved>(Approved::key(&ask.owner.agent, ask.scope())).await?;
        Ok(proto::Request {
            id,
            agent: ask.owner.agent.to_string(),
            policy: ask.policy.to_string(),
            names: texts(&ask.csr.names),
            state: state.to_string(),
            subject: ask.csr.subject.to_string(),
            declaration: ask.owner.declaration.to_string(),
            key_type: key_type(&ask.csr.public_key)?,
            address: ask.address.to_string(),
            created: created.to_string(),
            reason,
            ca: ca.map(|ca| ca.to_string()),
            order: job.and_then(|job| job.progress.handle).map(|url| printable(&url, 500)),
            subordinate_ca: ask.csr.asks_for_ca,
            covers_renewals: approval.is_some() && serial.is_some(),
            serial: serial.map(|serial| serial.to_string()),
        })
    }

    pub(super) async fn certificate_details(
        &self,
        issued: Issued,
    ) -> Result<proto::CertificateDetails> {
        let (master, leaf) = (&self.master, Certificate::from_der(issued.der.to_vec())?);
        let mut tx = master.db.begin("");
        let chain = issued.intermediates(&mut tx, &master.keyring).await?.unwrap_or_default();
        let host = match &issued.owner {
            Some(owner) => Host::get(&master.db, &owner.agent).await?,
            None => None,
        };
        let state = issued.state(host.as_ref(), tx.now);
        Ok(proto::CertificateDetails {
            subject: leaf.describe(),
            issuer: certificate::describe(&leaf.issuer_der),
            key_type: key_type(&leaf.public_key)?,
            fingerprint: leaf.fingerprint().to_string(),
            not_before: leaf.not_before.to_string(),
            pem: [&leaf].into_iter().chain(&chain).map(Certificate::to_pem).collect(),
            certificate: Some(certificate((issued, state))),
        })
    }

    pub(super) async fn ca_view(&self, ca: Ca) -> Result<proto::Ca> {
        let master = &self.master;
        let signer = master.keyring.signer(&mut master.db.begin(""), &ca.active).await?;
        let (certificate, limits) = (signer.certificate(), &signer.limits[0]);
        Ok(proto::Ca {
            name: ca.name.to_string(),
            r#type: "local".into(),
            url: None,
            parent: ca.parent.map(|parent| parent.to_string()),
            subject: certificate.describe(),
            key_type: key_type(&certificate.public_key)?,
            fingerprint: certificate.fingerprint().to_string(),
            not_after: certificate.not_after.to_string(),
            pem: certificate.to_pem(),
            permitted: texts(&limits.permitted),
            excluded: texts(&limits.excluded),
            warnings: texts(
                limits
                    .cannot_sign_crls
                    .then_some("its key usage lacks cRLSign, so clients will refuse its CRLs"),
            ),
            rotation: master
                .db
                .get::<Rotation>(&ca.name)
                .await?
                .map(|rotation| rotation.phase.to_string()),
            policies: self.policies_of(&ca.name),
        })
    }

    /// It shows the latest of the issuers that the CA has sent, and none before the first order.
    pub(super) async fn outside_view(&self, name: &Handle, ca: &ca::Config) -> Result<proto::Ca> {
        let terms = ca.terms();
        let mut view = proto::Ca {
            name: name.to_string(),
            r#type: terms.kind.into(),
            url: Some(terms.url.into()),
            policies: self.policies_of(name),
            ..Default::default()
        };
        let chains = Chain::all(&self.master.db, name).await?;
        if let Some(issuer) = chains.iter().map(Chain::issuer).max_by_key(|it| it.not_before) {
            view.subject = issuer.describe();
            view.key_type = key_type(&issuer.public_key).unwrap_or_default();
            view.fingerprint = issuer.fingerprint().to_string();
            (view.not_after, view.pem) = (issuer.not_after.to_string(), issuer.to_pem());
        }
        Ok(view)
    }

    fn policies_of(&self, ca: &Handle) -> Vec<String> {
        let config = self.master.config();
        texts(config.policies.iter().filter(|(_, policy)| policy.ca == *ca).map(|(name, _)| name))
    }

    /// An agent that is away cannot act, and that is the first thing to know.
    pub(super) fn waiter(&self, id: &str, reason: &str) -> proto::Waiter {
        let is_away =
            id.parse::<Serial>().is_err() && id.parse().is_ok_and(|id| !self.hub.is_connected(&id));
        proto::Waiter {
            id: id.into(),
            reason: format!("{}{reason}", if is_away { "not connected; " } else { "" }),
        }
    }

    pub(super) fn rotation_view(&self, ca: &Handle, standing: Option<Standing>) -> proto::Rotation {
        let Some(Standing { rotation, survey, step }) = standing else {
            return proto::Rotation {
                ca: ca.to_string(),
                phase: "done".into(),
                ..Default::default()
            };
        };
        proto::Rotation {
            ca: ca.to_string(),
            phase: rotation.phase.to_string(),
            needs_continue: step == Step::AskOperator,
            aborted: rotation.aborted,
            waiting: survey.waiting().map(|(id, reason)| self.waiter(id, reason)).collect(),
            skipped: texts(rotation.skipped),
            total: survey.concerned.len() as u64,
        }
    }
}

pub(super) fn certificate((issued, state): (Issued, State)) -> proto::Certificate {
    proto::Certificate {
        serial: issued.serial.to_string(),
        agent: issued.owner.as_ref().map(|owner| owner.agent.to_string()),
        ca: issued.ca.to_string(),
        names: issued.names,
        not_after: issued.not_after.to_string(),
        state: state.to_string(),
        declaration: issued.owner.map(|owner| owner.declaration.to_string()),
        policy: issued.policy.to_string(),
        issued_at: issued.issued_at.to_string(),
        revoked_at: issued.revoked.map(|(at, _)| at.to_string()),
        revocation_reason: issued.revoked.map(|(_, reason)| reason.to_string()),
    }
}

pub(super) fn token(grant: Grant) -> proto::Token {
    proto::Token {
        id: grant.id(),
        pattern: grant.pattern.to_string(),
        state: grant.state(Timestamp::now()).into(),
        uses_left: grant.uses_left,
        expires: grant.expires.to_string(),
        labels: labels(grant.labels),
    }
}

pub(super) fn operators(known: Vec<Operator>, waiting: Waiting) -> proto::OperatorList {
    let known = known.into_iter().map(|operator| proto::Operator {
        name: operator.name.to_string(),
        state: if operator.is_revoked() { "revoked" } else { "accepted" }.into(),
        role: (!operator.is_revoked()).then(|| operator.role.to_string()),
        fingerprint: operator.key.to_string(),
        since: operator.accepted_at.to_string(),
        address: None,
    });
    let waiting = waiting.0.into_iter().map(|(name, claim)| proto::Operator {
        name: name.to_string(),
        state: "pending".into(),
        role: None,
        fingerprint: claim.fingerprint.to_string(),
        since: claim.at.to_string(),
        address: Some(claim.address.to_string()),
    });
    proto::OperatorList { operators: known.chain(waiting).collect() }
}

pub(super) fn entry(entry: &Entry) -> proto::Entry {
    proto::Entry {
        name: entry.name.to_string(),
        version: entry.version,
        revision: entry.revision,
        deleted: entry.is_deleted(),
        updated: entry.updated().to_string(),
        certificates: entry.certificates,
        crls: entry.crls,
        public_keys: entry.public_keys,
    }
}

pub(super) fn group(name: &Handle, group: Group) -> proto::Group {
    let turn = group.holder(Timestamp::now()).map(ToString::to_string);
    let (halted_by, error) = group.halt.map(|(agent, error)| (agent.to_string(), error)).unzip();
    let state = match (&halted_by, &turn) {
        (Some(_), _) => "halted",
        (None, Some(_)) => "reloading",
        (None, None) => "idle",
    };
    proto::Group { name: name.to_string(), state: state.into(), turn, halted_by, error }
}

pub(super) fn event((link, event): (Link, Event)) -> proto::Event {
    let Event { time, actor, kind, subject, details, .. } = event;
    proto::Event {
        seq: link.seq,
        time: time.to_string(),
        actor,
        kind,
        subject,
        details,
        hash: link.hash.to_string(),
    }
}
