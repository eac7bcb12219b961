//! Requests that wait for an operator or an outside CA, and the approvals that they leave behind.

use std::fmt;
use std::net::IpAddr;

use bytes::Bytes;
use certmine_common::challenge::Challenge;
use certmine_common::csr::VerifiedCsr;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::{AgentId, Handle};
use certmine_common::serial::Serial;
use certmine_common::text::{list, quoted, texts};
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
    /// The CSR as it came, for an outside CA.
    pub der: Bytes,
    /// What the host has put in its web root, if it has one.
    pub web_root: Option<Vec<Challenge>>,
    /// The same for every retry of this request, and for no other.
    pub attempt: Fingerprint,
    pub address: IpAddr,
}

impl Ask {
    /// What an approval covers: the policy, the subject, the set of names, and a leaf or a CA.
    pub fn scope(&self) -> Fingerprint {
        Fingerprint::of_parts(
            [
                self.policy.to_string(),
                self.csr.subject.to_string(),
                self.csr.asks_for_ca.to_string(),
            ]
            .into_iter()
            .chain(self.sorted_names()),
        )
    }

    /// Stands for the set of names.
    pub fn names_key(&self) -> String {
        Fingerprint::of_parts(self.sorted_names()).hex(16)
    }

    pub fn pace_key(&self, ca: &Handle) -> String {
        format!("{}/{ca}/{}", self.owner, self.names_key())
    }

    fn sorted_names(&self) -> Vec<String> {
        let mut names = texts(&self.csr.names);
        names.sort();
        names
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
    /// The outside CA that it has gone to.
    pub ca: Option<Handle>,
    /// Why it was denied or failed, or what it waits for at that CA.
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

    /// Whether it waits for an outside CA, and not for an operator.
    pub fn is_ordered(&self) -> bool {
        self.state == State::Pending && self.ca.is_some()
    }

    /// Saves it with an event that wakes its agent.
    pub fn save(&self, tx: &mut Txn<'_>, kind: &str) {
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
            .with("for", if self.ask.csr.asks_for_ca { "a CA" } else { "a leaf" })
    }

    pub(super) fn new(ask: &Ask, now: Timestamp) -> Self {
        Self {
            id: hex::encode(certmine_common::random::bytes::<6>()),
            ask: ask.clone(),
            created: now,
            state: State::Pending,
            ca: None,
            reason: None,
            serial: None,
        }
    }

    /// The declaration's open request, if that is this attempt.
    pub(super) async fn open(tx: &mut Txn<'_>, ask: &Ask, slot: &Slot) -> Result<Option<Self>> {
        let Some(id) = &slot.request else { return Ok(None) };
        Ok(tx.get::<Self>(id).await?.filter(|open| open.ask.attempt == ask.attempt))
    }

    /// This attempt's request for an operator, made if there is none.
    pub(super) async fn queue(tx: &mut Txn<'_>, ask: &Ask, slot: &mut Slot) -> Result<Self> {
        let open = Self::open(tx, ask, slot).await?;
        if let Some(open) = open.filter(|open| open.state == State::Pending && open.ca.is_none()) {
            return Ok(open);
        }
        let request = Self::new(ask, tx.now);
        request.make_open(tx, slot);
        request.save(tx, "request.pending");
        Ok(request)
    }

    /// A declaration has one open request at most, so a newer attempt replaces an older.
    pub(super) fn make_open(&self, tx: &mut Txn<'_>, slot: &mut Slot) {
        Self::drop_open(tx, slot);
        slot.request = Some(self.id.clone());
        tx.put(&self.ask.owner, slot);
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
