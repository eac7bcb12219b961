//! The agents that the master knows.

pub mod decide;
pub mod enrol;
pub mod reports;
pub mod tokens;

use std::fmt;
use std::net::IpAddr;

use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::AgentId;
use certmine_common::text::{is_printable, quoted};
use certmine_common::time::Timestamp;
use certmine_common::{Invalid, invalid};
use serde::{Deserialize, Serialize};

use crate::authority::sign::KeyId;
use crate::error::{Error, Result};
use crate::policy::{Asker, Labels};
use crate::store::{Record, Txn};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Pending,
    Accepted,
    Rejected,
    Revoked,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Agent {
    pub id: AgentId,
    pub state: State,
    pub key: Claim,
    pub labels: Labels,
    /// Other keys that have claimed the ID.
    pub rivals: Vec<Claim>,
    /// Rivals that an operator has turned down, so that they show no more.
    pub rejected_keys: Vec<Fingerprint>,
    /// A key of the fleet CA that is being replaced. An identity from it is to be renewed.
    pub leave_fleet_key: Option<KeyId>,
}

impl Record for Agent {
    const TABLE: &'static str = "agent";
}

impl Agent {
    pub async fn get(tx: &mut Txn<'_>, id: &AgentId) -> Result<Self> {
        tx.get(id).await?.ok_or_else(|| {
            Error::NotFound(format!("the master knows no agent {id}; see `certmine agent list`"))
        })
    }
}

/// A key, and where and when it first claimed an ID.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub fingerprint: Fingerprint,
    pub address: IpAddr,
    pub at: Timestamp,
}

/// What a connection's client certificate proved.
#[derive(Clone, Debug)]
pub struct Peer {
    pub id: AgentId,
    pub key: Fingerprint,
    pub fleet_key: KeyId,
    pub not_after: Timestamp,
    pub address: IpAddr,
    /// How events name it.
    pub actor: String,
}

impl Peer {
    /// Its record, provided that it is accepted now and with this key. A connection outlives both
    /// its certificate and a revocation, so every call asks.
    pub async fn agent(&self, tx: &mut Txn<'_>) -> Result<Agent> {
        let why = match tx.get::<Agent>(&self.id).await? {
            None => "is not known to the master".into(),
            Some(agent) if agent.key.fingerprint != self.key => "belongs to another key".into(),
            Some(agent) if agent.state != State::Accepted => format!("is {}", agent.state),
            Some(_) if self.not_after < tx.now => "has an identity that has expired".into(),
            Some(agent) => return Ok(agent),
        };
        Err(Error::Unauthenticated(format!("the agent {} {why}", self.id)))
    }

    pub fn asker<'a>(&self, agent: &'a Agent) -> Asker<'a> {
        Asker { id: &agent.id, labels: &agent.labels, address: Some(self.address) }
    }
}

/// When an agent last connected, left, or was found still there.
#[derive(Serialize, Deserialize)]
pub struct LastSeen {
    pub at: Timestamp,
}

impl Record for LastSeen {
    const TABLE: &'static str = "seen";
}

pub fn labels(typed: impl IntoIterator<Item = (String, String)>) -> Result<Labels, Invalid> {
    let label = |(key, value): (String, String)| match (1..=253).contains(&value.len())
        && value.chars().all(is_printable)
    {
        true => Ok((key.parse()?, value)),
        false => Err(invalid!(
            "the label {} needs a value of 1 to 253 printable characters",
            quoted(&key)
        )),
    };
    typed.into_iter().map(label).collect()
}
