//! Where hosts know more than a restored master does.

use std::collections::{BTreeMap, HashMap};

use certmine_common::material::Material;
use certmine_common::mine::MineName;
use certmine_common::name::AgentId;
use serde::{Deserialize, Serialize};

use crate::agents::reports::Hosts;
use crate::error::{Error, Result};
use crate::mine::{self, Entry};
use crate::outcome::Outcome;
use crate::store::{Db, Record, Txn};

/// At `restore/last`.
#[derive(Serialize, Deserialize)]
pub struct Restored {
    /// The time of the restore, as the mine's revisions count it.
    pub revision: u64,
}

impl Record for Restored {
    const TABLE: &'static str = "restore";
}

/// For each entry, the hosts that have kept a version that the master lacks.
pub type Differences = BTreeMap<MineName, Vec<AgentId>>;

pub async fn find(db: &Db, hosts: &Hosts) -> Result<Differences> {
    let mut differences = Differences::new();
    let Some(restored) = db.get::<Restored>("last").await? else { return Ok(differences) };
    let entries: HashMap<_, _> =
        db.list::<Entry>("").await?.into_iter().map(|entry| (entry.name.clone(), entry)).collect();
    for reported in hosts.values().filter_map(|host| host.reported.as_ref()) {
        for (name, &revision) in &reported.report.cached {
            if entries
                .get(&**name)
                .map_or(revision <= restored.revision, |entry| entry.is_behind(revision))
            {
                differences.entry(name.parse()?).or_default().push(reported.agent.clone());
            }
        }
    }
    Ok(differences)
}

/// Has every host take the master's version of an entry, which is a deletion if it has none.
pub async fn settle(
    tx: &mut Txn<'_>,
    name: &MineName,
    differences: &Differences,
) -> Result<Outcome> {
    let (material, message) = match tx.get::<Entry>(name).await? {
        Some(entry) if entry.lost.is_none() => return Outcome::unchanged("nothing to settle"),
        Some(entry) => (Material::read(&entry.content)?, "hosts now take the master's version"),
        None if differences.contains_key(name) => {
            (Material::default(), "the master has none, so hosts now drop theirs")
        }
        None => return Err(Error::NotFound(format!("neither the mine nor any host has {name}"))),
    };
    mine::settle(tx, name, &material).await?;
    Outcome::changed(message)
}
