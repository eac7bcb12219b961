//! Requests that need an operator, and the approvals that they leave behind.

use std::fmt;
use std::net::IpAddr;

use certmine_common::csr::VerifiedCsr;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::{AgentId, Handle};
use certmine_common::serial::Serial;
use certmine_common::text::{list, quoted};
use certmine_common::time::Timestamp;
use serde::{Deserialize, Serialize};

use super::inventory::{Owner, Slot};
use crate::error::{Error, Result};
use crate::events::{Event, Wake};
use crate::store::{Record, Txn};

/// An agent's request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ask {
    pub owner: Owner,
    pub policy: Handle,
    pub csr: VerifiedCsr,
    /// The same for every retry of this request, and for no other.
    pub attempt: Fingerprint,
    pub address: IpAddr,
}

impl Ask {
    /// What an approval covers: the policy, the subject and the set of names.
    pub fn scope(&self) -> Fingerprint {
        let mut names: Vec<_> = self.csr.names.iter().map(ToString::to_string).collect();
        names.sort();
        Fingerprint::of_parts(
            [self.policy.to_string(), self.csr.subject.to_string()].into_iter().chain(names),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Pending,
    Failed,
    Denied,
    Issued,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// Random, so that a host cannot put other names behind an ID that an operator has looked at.
    pub id: String,
    pub ask: Ask,
    pub created: Timestamp,
    pub state: State,
    /// Why it was denied or failed.
    pub reason: Option<String>,
    pub serial: Option<Serial>,
}

impl Record for Request {
    const TABLE: &'static str = "request";
}

impl Request {
    pub async fn get(tx: &mut Txn<'_>, id: &str) -> Result<Self> {
        let missing = || format!("there is no request {}; see `certmine request list`", quoted(id));
        tx.get(id.trim().to_ascii_lowercase()).await?.ok_or_else(|| Error::NotFound(missing()))
    }

    /// Saves it with an event that wakes its agent.
    pub(super) fn save(&self, tx: &mut Txn<'_>, kind: &str) {
        tx.put(&self.id, self);
        let event =
            self.reason.iter().fold(self.event(kind), |event, reason| event.with("reason", reason));
        event
            .waking(
                (self.state != State::Pending).then(|| Wake::Agent(self.ask.owner.agent.clone())),
            )
            .log(tx);
    }

    pub(super) fn event(&self, kind: &str) -> Event {
        Event::new(kind, &self.id)
            .with("agent", &self.ask.owner.agent)
            .with("policy", &self.ask.policy)
            .with("names", list(&self.ask.csr.names))
    }

    /// The pending or denied request for this attempt, made if there is none. A declaration has
    /// one such request at most, so a newer attempt replaces an older.
    pub(super) async fn queue(tx: &mut Txn<'_>, ask: &Ask, slot: &mut Slot) -> Result<Self> {
        if let Some(id) = &slot.request
            && let Some(open) = tx.get::<Self>(id).await?
            && open.ask.attempt == ask.attempt
            && matches!(open.state, State::Pending | State::Denied)
        {
            return Ok(open);
        }
        Self::drop_open(tx, slot);
        let id = hex::encode(certmine_common::random::bytes::<6>());
        let request = Self {
            id,
            ask: ask.clone(),
            created: tx.now,
            state: State::Pending,
            reason: None,
            serial: None,
        };
        request.save(tx, "request.pending");
        slot.request = Some(request.id.clone());
        tx.put(&ask.owner, slot);
        Ok(request)
    }

    pub(super) fn drop_open(tx: &mut Txn<'_>, slot: &mut Slot) {
        if let Some(id) = slot.request.take() {
            tx.delete::<Self>(id);
        }
    }
}

/// Kept under `AGENT/SCOPE`. It holds the ID of the request that was approved.
#[derive(Serialize, Deserialize)]
pub struct Approved(pub String);

impl Record for Approved {
    const TABLE: &'static str = "approval";
}

impl Approved {
    pub fn key(agent: &AgentId, scope: Fingerprint) -> String {
        format!("{agent}/{scope}")
    }
}

/// Drops an agent's open requests and its approvals.
pub async fn clear(tx: &mut Txn<'_>, agent: &AgentId) -> Result<()> {
    for (declaration, mut slot) in tx.list::<Slot>(format!("{agent}/")).await? {
        if slot.request.is_some() {
            Request::drop_open(tx, &mut slot);
            tx.put(format_args!("{agent}/{declaration}"), &slot);
        }
    }
    for scope in tx.list::<Approved>(format!("{agent}/")).await?.keys() {
        tx.delete::<Approved>(format_args!("{agent}/{scope}"));
    }
    Ok(())
}
