//! The mine: named, versioned public material.

use std::ops::RangeInclusive;

use bytes::Bytes;
use certmine_common::material::Material;
use certmine_common::mine::MineName;
use certmine_common::time::{self, Timestamp};
use certmine_common::{Invalid, invalid};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, refused};
use crate::events::{Event, Wake};
use crate::store::{Db, Record, Txn};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub name: MineName,
    pub version: u64,
    /// Milliseconds since the epoch, or one more than the last; see `MineEntry` in the protocol.
    pub revision: u64,
    /// PEM in canonical order. It is empty after a deletion, which stays on record so that an
    /// agent can tell it from a name that was never published.
    pub content: Bytes,
    pub certificates: u32,
    pub crls: u32,
    pub public_keys: u32,
    /// The revisions that a restore may have lost. Hosts that have one of them keep it until an
    /// operator decides, whatever the master does to the entry by itself.
    pub lost: Option<RangeInclusive<u64>>,
}

impl Record for Entry {
    const TABLE: &'static str = "mine";
}

impl Entry {
    pub fn is_deleted(&self) -> bool {
        self.content.is_empty()
    }

    /// Whether a host that has this revision knows something that the master does not.
    pub fn is_behind(&self, revision: u64) -> bool {
        revision > self.revision || self.lost.as_ref().is_some_and(|lost| lost.contains(&revision))
    }

    pub fn updated(&self) -> Timestamp {
        Timestamp((self.revision / 1000) as i64)
    }
}

/// A number that rises with every call, even after a restore has taken `last` back.
pub fn rising(last: u64) -> u64 {
    (last + 1).max(time::clock().as_millis() as u64)
}

/// Sets an entry to the public part of `material`, or deletes it if that is empty. Says whether
/// that changed it.
pub async fn set(tx: &mut Txn<'_>, name: &MineName, material: &Material) -> Result<(Entry, bool)> {
    let old = tx.get::<Entry>(name).await?;
    Ok(replace(tx, name, old, material))
}

/// As [`set`], and every host takes the result, even one that has kept a revision lost in a restore.
pub async fn settle(
    tx: &mut Txn<'_>,
    name: &MineName,
    material: &Material,
) -> Result<(Entry, bool)> {
    Ok(match tx.get::<Entry>(name).await? {
        Some(old) if old.lost.is_some() => {
            (write(tx, name, Some(Entry { lost: None, ..old }), material), true)
        }
        old => replace(tx, name, old, material),
    })
}

fn replace(
    tx: &mut Txn<'_>,
    name: &MineName,
    old: Option<Entry>,
    material: &Material,
) -> (Entry, bool) {
    match old {
        Some(old) if old.content == material.public_pem() => (old, false),
        old => (write(tx, name, old, material), true),
    }
}

fn write(tx: &mut Txn<'_>, name: &MineName, old: Option<Entry>, material: &Material) -> Entry {
    let (version, revision, lost) =
        old.map_or((0, 0, None), |old| (old.version, old.revision, old.lost));
    let entry = Entry {
        name: name.clone(),
        version: version + 1,
        revision: rising(revision),
        content: material.public_pem().into(),
        lost,
        certificates: material.certificates.len() as u32,
        crls: material.crls.len() as u32,
        public_keys: material.public_keys.len() as u32,
    };
    tx.put(name, &entry);
    let kind = if entry.is_deleted() { "mine.deleted" } else { "mine.put" };
    Event::new(kind, name).with("version", entry.version).waking(Wake::Mine(name.clone())).log(tx);
    entry
}

pub async fn get(db: &Db, name: &MineName) -> Result<Entry> {
    db.get(name)
        .await?
        .ok_or_else(|| Error::NotFound(format!("the mine has no {name}; see `certmine mine list`")))
}

/// An operator's change. Empty material deletes the entry.
pub async fn edit(
    db: &Db,
    actor: &str,
    name: &MineName,
    material: &Material,
) -> Result<(Entry, bool)> {
    if name.is_reserved() {
        return Err(refused!(
            "{name} is not an operator's to change: ca/ and crl/ are the master's, and agent/ the agents'"
        ));
    }
    loop {
        let mut tx = db.begin(actor);
        let result = settle(&mut tx, name, material).await?;
        if tx.commit().await? {
            return Ok(result);
        }
    }
}

/// Reads a file for publication, in canonical order, with what is worth a warning.
pub fn publishable(file: &[u8], now: Timestamp) -> Result<(Material, Vec<String>), Invalid> {
    let mut material = Material::read(file)?;
    if !material.keys.is_empty() {
        return Err(invalid!(
            "it holds a private key, and the mine is public; take the key out of the file"
        ));
    }
    if !material.requests.is_empty() {
        return Err(invalid!(
            "it holds a certificate request; sign that with `certmine cert sign`"
        ));
    }
    if material.is_empty() {
        return Err(invalid!(
            "it holds no certificates; to empty an entry, use `certmine mine delete`"
        ));
    }
    if let Some(leaf) =
        material.certificates.iter().find(|found| !found.is_ca && !found.is_self_issued())
    {
        return Err(invalid!(
            "{} is not a CA certificate; publish the CA that signed it",
            leaf.describe()
        ));
    }
    material.sort();
    let expired = material.certificates.iter().filter(|certificate| certificate.not_after < now);
    let warnings = expired
        .map(|expired| format!("{} expired on {}", expired.describe(), expired.not_after))
        .collect();
    Ok((material, warnings))
}
