//! What agents say that they have in place.

use std::collections::BTreeMap;

use certmine_common::mine::{MineName, MinePattern};
use certmine_common::name::{AgentId, Handle};
use certmine_common::serial::Serial;
use certmine_common::text::printable;
use certmine_common::{Invalid, invalid};
use certmine_proto::{DeclarationReport, Report};
use serde::{Deserialize, Serialize};

use super::{Agent, State};
use crate::authority::sign::KeyId;
use crate::error::Result;
use crate::events::Event;
use crate::store::{Db, Record, Txn};

pub const MAX_DECLARATIONS: usize = 5000;
const MAX_TEXT: usize = 2000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reported {
    pub agent: AgentId,
    /// The key of the fleet CA behind the identity that it reported with.
    pub fleet_key: KeyId,
    #[serde(with = "protobuf")]
    pub report: Report,
}

impl Record for Reported {
    const TABLE: &'static str = "report";
}

/// An accepted agent with its last report, if it has made one.
#[derive(Clone, Debug)]
pub struct Host {
    pub agent: Agent,
    pub reported: Option<Reported>,
}

impl Host {
    pub async fn get(db: &Db, id: &AgentId) -> Result<Option<Self>> {
        match db.get::<Agent>(id).await? {
            Some(agent) if agent.state == State::Accepted => {
                Ok(Some(Self { agent, reported: db.get(id).await? }))
            }
            _ => Ok(None),
        }
    }

    pub async fn all(db: &Db) -> Result<Hosts> {
        Self::among(db, db.list("").await?).await
    }

    /// The accepted ones of `agents`.
    pub async fn among(db: &Db, agents: Vec<Agent>) -> Result<Hosts> {
        let accepted = agents.into_iter().filter(|agent| agent.state == State::Accepted);
        let mut hosts: Hosts =
            accepted.map(|agent| (agent.id.clone(), Self { agent, reported: None })).collect();
        for reported in db.list::<Reported>("").await? {
            if let Some(host) = hosts.get_mut(&reported.agent) {
                host.reported = Some(reported);
            }
        }
        Ok(hosts)
    }

    pub fn declarations(&self) -> &[DeclarationReport] {
        self.reported.as_ref().map_or(&[], |reported| &reported.report.declarations)
    }

    /// Its `[cert.NAME]`.
    pub fn certificate(&self, name: &Handle) -> Option<&DeclarationReport> {
        self.declarations()
            .iter()
            .find(|declaration| certificate_name(declaration) == Some(name.as_str()))
    }

    pub fn uses(&self, name: &MineName) -> bool {
        *name == MineName::anchors(&Handle::fleet())
            || self.declarations().iter().any(|declaration| uses(declaration, name))
    }

    /// Why it does not have this revision of an entry in place, if it uses the entry and does not.
    pub fn lacks(&self, name: &MineName, revision: u64) -> Option<String> {
        if *name == MineName::anchors(&Handle::fleet())
            && self.reported.as_ref().is_none_or(|last| last.report.fleet_revision < revision)
        {
            return Some(format!("has not stored {name}"));
        }
        let is_behind = |declaration: &&DeclarationReport| {
            uses(declaration, name)
                && declaration.mine.get(name.as_str()).is_none_or(|has| *has < revision)
        };
        let behind = self.declarations().iter().find(is_behind)?;
        Some(
            trouble(behind)
                .unwrap_or_else(|| format!("{} does not have the new {name}", behind.name)),
        )
    }
}

pub type Hosts = BTreeMap<AgentId, Host>;

pub fn certificate_name(declaration: &DeclarationReport) -> Option<&str> {
    declaration.name.strip_prefix("cert.")
}

pub fn uses(declaration: &DeclarationReport, name: &MineName) -> bool {
    !declaration.absent
        && declaration.patterns.iter().any(|pattern| {
            pattern.parse::<MinePattern>().is_ok_and(|pattern| pattern.matches(name))
        })
}

pub fn holds(declaration: &DeclarationReport, serial: &Serial) -> bool {
    declaration.serials.iter().any(|held| held == serial.as_str())
}

/// A declaration's error, or what it waits for.
pub fn trouble(declaration: &DeclarationReport) -> Option<String> {
    let text =
        [&declaration.error, &declaration.waiting].into_iter().find(|text| !text.is_empty())?;
    Some(format!("{}: {text}", declaration.name))
}

/// Makes a host's text safe to store and to show.
pub fn sanitise(mut report: Report) -> Result<Report, Invalid> {
    if report.declarations.len() > MAX_DECLARATIONS {
        return Err(invalid!("the report has more than {MAX_DECLARATIONS} declarations"));
    }
    let is_mine_name = |name: &String, _: &mut u64| name.parse::<MineName>().is_ok();
    let clean = |text: &mut String| *text = printable(text, MAX_TEXT);
    report.cached.retain(is_mine_name);
    [&mut report.error, &mut report.agent_version].into_iter().for_each(clean);
    for declaration in &mut report.declarations {
        let DeclarationReport {
            name, patterns, mine, serials, error, waiting, files, reload, ..
        } = declaration;
        mine.retain(is_mine_name);
        [name, error, waiting, reload]
            .into_iter()
            .chain(patterns)
            .chain(serials)
            .chain(files)
            .for_each(clean);
    }
    Ok(report)
}

/// Logs each declaration that has begun to fail, or has recovered. Routine reports make no event.
pub fn log_changes(tx: &mut Txn<'_>, id: &AgentId, old: &Report, new: &Report) {
    let failing = |report: &'_ Report| -> BTreeMap<String, String> {
        let errors =
            report.declarations.iter().map(|declaration| (&*declaration.name, &declaration.error));
        errors
            .chain([("host", &report.error)])
            .filter(|(_, error)| !error.is_empty())
            .map(|(name, error)| (name.into(), error.clone()))
            .collect()
    };
    let (old, new) = (failing(old), failing(new));
    for (name, error) in new.iter().filter(|(name, _)| !old.contains_key(*name)) {
        Event::new("deployment.failed", id).with("declaration", name).with("error", error).log(tx);
    }
    for name in old.keys().filter(|name| !new.contains_key(*name)) {
        Event::new("deployment.recovered", id).with("declaration", name).log(tx);
    }
}

mod protobuf {
    use prost::Message;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub(super) fn serialize<S: Serializer>(
        message: &impl Message,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&message.encode_to_vec())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>, M: Message + Default>(
        deserializer: D,
    ) -> Result<M, D::Error> {
        M::decode(<&[u8]>::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
