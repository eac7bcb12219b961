//! The event log: the audit trail, and what wakes the agents.

use std::collections::BTreeMap;

use anyhow::Context;
use certmine_common::mine::MineName;
use certmine_common::name::{AgentId, Handle};
use certmine_common::time::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::store::log::{self, Link};
use crate::store::{Db, Txn};

/// The actor of what the master does by itself.
pub const MASTER: &str = "master";

const PAGE: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    pub actor: String,
    /// Such as `cert.issued`.
    pub kind: String,
    pub subject: String,
    pub details: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wake: Option<Wake>,
}

/// Whom an event concerns. A wake carries nothing: the woken read the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Wake {
    /// Its state, labels, requests or certificates.
    Agent(AgentId),
    Mine(MineName),
    Group(Handle),
    /// A CA's keys or rotation.
    Cas,
}

impl Event {
    pub fn new(kind: &str, subject: impl ToString) -> Self {
        Self {
            time: Timestamp::default(),
            actor: String::new(),
            kind: kind.into(),
            subject: subject.to_string(),
            details: BTreeMap::new(),
            wake: None,
        }
    }

    /// An event about an agent, which wakes it.
    pub fn of_agent(kind: &str, id: &AgentId) -> Self {
        Self::new(kind, id).waking(Wake::Agent(id.clone()))
    }

    pub fn with(mut self, key: &str, value: impl ToString) -> Self {
        self.details.insert(key.into(), value.to_string());
        self
    }

    pub fn waking(self, wake: impl Into<Option<Wake>>) -> Self {
        Self { wake: wake.into(), ..self }
    }

    /// Commits the event with the transaction, under its time and actor.
    pub fn log(self, tx: &mut Txn<'_>) {
        tx.append(&Self { time: tx.now, actor: tx.actor.into(), ..self });
    }
}

/// A page of the events from `first` to `last`, read as [`Event`] or as some of its fields.
pub async fn read<T: DeserializeOwned>(db: &Db, first: u64, last: u64) -> Result<Vec<(Link, T)>> {
    read_some(db, first, last, PAGE).await
}

async fn read_some<T: DeserializeOwned>(
    db: &Db,
    first: u64,
    last: u64,
    limit: usize,
) -> Result<Vec<(Link, T)>> {
    let stored = db.0.scan(&log::key(first)..&log::key(last + 1), limit).await?;
    let decode = |(key, stored): &(String, bytes::Bytes)| {
        let (link, event) = Link::decode(stored)?;
        Ok((
            link,
            rmp_serde::from_slice(event)
                .with_context(|| format!("the store's record at {key} is damaged"))?,
        ))
    };
    stored.iter().map(decode).collect()
}

/// The number of the first event at or after `time`.
pub async fn first_since(db: &Db, time: Timestamp) -> Result<u64> {
    let last = *db.0.head().borrow();
    let (mut low, mut high) = (1, last + 1);
    while low < high {
        let middle = low.midpoint(high);
        match read_some::<Event>(db, middle, last, 1).await?.pop() {
            Some((link, event)) if event.time < time => low = link.seq + 1,
            _ => high = middle,
        }
    }
    Ok(low)
}
