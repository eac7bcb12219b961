//! The people who use the `certmine` command from other machines.

pub mod decide;
pub mod login;

use std::fmt;

use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::Handle;
use certmine_common::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::agents::Claim;
use crate::error::{Error, Result};
use crate::store::{Record, Txn};

/// Each may do all that those before it may.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Reads everything but secrets
    Viewer,
    /// Also decides on pending agents and requests
    Approver,
    /// Does everything
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Someone whom an admin has accepted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operator {
    pub name: Handle,
    pub key: Fingerprint,
    pub role: Role,
    pub accepted_at: Timestamp,
    /// None of these has the name again. It holds `key` while the operator is revoked.
    revoked_keys: Vec<Fingerprint>,
}

impl Record for Operator {
    const TABLE: &'static str = "operator";
}

impl Operator {
    pub fn is_revoked(&self) -> bool {
        self.revoked_keys.contains(&self.key)
    }
}

/// The keys that wait for an admin. They share one record, so that their number is a condition of
/// the batch that adds one.
#[derive(Default, Serialize, Deserialize)]
pub struct Waiting(pub Vec<(Handle, Claim)>);

impl Record for Waiting {
    const TABLE: &'static str = "logins";
}

impl Waiting {
    const KEY: &str = "pending";
    const MAX: usize = 32;

    pub async fn get(tx: &mut Txn<'_>) -> Result<Self> {
        Ok(tx.get(Self::KEY).await?.unwrap_or_default())
    }

    /// Drops some of the claims, and says how many.
    pub async fn remove(tx: &mut Txn<'_>, goes: impl Fn(&Handle, &Claim) -> bool) -> Result<usize> {
        let mut waiting = Self::get(tx).await?;
        let gone = waiting.0.extract_if(.., |(name, claim)| goes(name, claim)).count();
        if gone > 0 {
            tx.put(Self::KEY, &waiting);
        }
        Ok(gone)
    }

    fn has(&self, name: &Handle, key: Fingerprint) -> bool {
        self.0.iter().any(|(claimed, claim)| claimed == name && claim.fingerprint == key)
    }

    fn is_full(&self) -> bool {
        self.0.len() >= Self::MAX
    }
}

/// What a connection's client certificate proved.
#[derive(Clone, Debug)]
pub struct Peer {
    pub name: Handle,
    pub key: Fingerprint,
    pub not_after: Timestamp,
}

impl Peer {
    /// Its role, provided that it is accepted now and with this key.
    pub async fn role(&self, tx: &mut Txn<'_>) -> Result<Role> {
        let why = match tx.get::<Operator>(&self.name).await? {
            None => "is not known to the master",
            Some(operator) if operator.revoked_keys.contains(&self.key) => "is revoked",
            Some(operator) if operator.key != self.key => "has another key",
            Some(operator) => return Ok(operator.role),
        };
        Err(Error::Unauthenticated(format!("the operator {} {why}", self.name)))
    }
}
