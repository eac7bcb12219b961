//! Whether a change has taken effect on every host, for `--wait`.

use std::collections::BTreeMap;

use certmine_common::mine::MineName;
use certmine_common::name::{AgentId, Handle};
use certmine_common::serial::Serial;
use certmine_common::time::Timestamp;

use crate::agents::reports::Host;
use crate::error::Result;
use crate::issuance::inventory::{HostCache, Issued};
use crate::rotation::driver::{self, Standing};
use crate::rotation::phases::Step;
use crate::store::Db;

/// What is still outstanding. Each look drops what is done, so later looks cost less.
pub enum Goal {
    Entry { name: MineName, revision: u64, agents: Vec<AgentId>, total: usize },
    Renewal { serials: Vec<Serial>, total: usize },
    Rotation(Handle),
}

#[derive(Default)]
pub struct Progress {
    pub total: usize,
    pub done: usize,
    /// Who holds it up, and why.
    pub waiting: BTreeMap<String, String>,
    pub is_over: bool,
}

impl Goal {
    pub async fn entry(db: &Db, name: MineName, revision: u64) -> Result<Self> {
        let hosts = Host::all(db).await?;
        let agents: Vec<_> =
            hosts.into_iter().filter(|(_, host)| host.uses(&name)).map(|(id, _)| id).collect();
        Ok(Self::Entry { name, revision, total: agents.len(), agents })
    }

    pub fn renewal(serials: Vec<Serial>) -> Self {
        Self::Renewal { total: serials.len(), serials }
    }

    pub async fn look(&mut self, db: &Db) -> Result<Progress> {
        let mut waiting = BTreeMap::new();
        let (total, left) = match self {
            Self::Entry { name, revision, agents, total } => {
                for id in std::mem::take(agents) {
                    if let Some(reason) =
                        Host::get(db, &id).await?.and_then(|host| host.lacks(name, *revision))
                    {
                        waiting.insert(id.to_string(), reason);
                        agents.push(id);
                    }
                    tokio::task::consume_budget().await;
                }
                (*total, agents.len())
            }
            Self::Renewal { serials, total } => {
                let (mut hosts, now) = (HostCache::default(), Timestamp::now());
                for serial in std::mem::take(serials) {
                    let Some(issued) = db.get::<Issued>(&serial).await? else { continue };
                    let host = hosts.of(db, &issued).await?;
                    // Running out or being revoked ends a certificate, but does not replace it.
                    if !issued.superseded || issued.state(host, now).is_live() {
                        waiting.insert(issued.holder(), issued.why_not_replaced(host));
                        serials.push(serial);
                    }
                    tokio::task::consume_budget().await;
                }
                (*total, serials.len())
            }
            Self::Rotation(ca) => return rotation(db, ca).await,
        };
        Ok(Progress { total, done: total - left, waiting, is_over: left == 0 })
    }
}

async fn rotation(db: &Db, ca: &Handle) -> Result<Progress> {
    let Some(rotation) = db.get(ca).await? else {
        return Ok(Progress { is_over: true, ..Progress::default() });
    };
    let Standing { survey, step, .. } = driver::look(db, rotation).await?;
    let waiting: BTreeMap<_, _> =
        survey.waiting().map(|(id, reason)| (id.clone(), reason.clone())).collect();
    let total = survey.concerned.len();
    Ok(Progress { total, done: total - waiting.len(), waiting, is_over: step == Step::AskOperator })
}
