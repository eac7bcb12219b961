//! Whether a change has taken effect on every host, for `--wait`.

use std::collections::{BTreeMap, VecDeque};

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

/// A quick look ends after this many that are still outstanding, so that waiting for a large fleet
/// reads each host little more than once.
const MISSES: usize = 50;

/// What is still outstanding. A look drops what is done, and puts what is not at the back.
pub enum Goal {
    Entry { name: MineName, revision: u64, agents: VecDeque<AgentId>, total: usize },
    Renewal { serials: VecDeque<Serial>, total: usize },
    Rotation(Handle),
}

#[derive(Default)]
pub struct Progress {
    pub total: usize,
    pub done: usize,
    /// Who holds it up, and why. Only a thorough look finds all.
    pub waiting: BTreeMap<String, String>,
    pub is_over: bool,
}

impl Goal {
    pub async fn entry(db: &Db, name: MineName, revision: u64) -> Result<Self> {
        let hosts = Host::all(db).await?;
        let agents: VecDeque<_> =
            hosts.into_iter().filter(|(_, host)| host.uses(&name)).map(|(id, _)| id).collect();
        Ok(Self::Entry { name, revision, total: agents.len(), agents })
    }

    pub fn renewal(serials: Vec<Serial>) -> Self {
        Self::Renewal { total: serials.len(), serials: serials.into() }
    }

    pub async fn look(&mut self, db: &Db, is_thorough: bool) -> Result<Progress> {
        let (mut waiting, most) = (Vec::new(), if is_thorough { usize::MAX } else { MISSES });
        let (total, left) = match self {
            Self::Entry { name, revision, agents, total } => {
                for _ in 0..agents.len() {
                    let Some(id) = agents.pop_front_if(|_| waiting.len() < most) else { break };
                    if let Some(reason) =
                        Host::get(db, &id).await?.and_then(|host| host.lacks(name, *revision))
                    {
                        waiting.push((id.to_string(), reason));
                        agents.push_back(id);
                    }
                    tokio::task::consume_budget().await;
                }
                (*total, agents.len())
            }
            Self::Renewal { serials, total } => {
                let (mut hosts, now) = (HostCache::default(), Timestamp::now());
                for _ in 0..serials.len() {
                    let Some(serial) = serials.pop_front_if(|_| waiting.len() < most) else {
                        break;
                    };
                    let Some(issued) = db.get::<Issued>(&serial).await? else { continue };
                    let host = hosts.of(db, &issued).await?;
                    // Running out or being revoked ends a certificate, but does not replace it.
                    if !issued.superseded || issued.state(host, now).is_live() {
                        waiting.push((issued.holder(), issued.why_not_replaced(host)));
                        serials.push_back(serial);
                    }
                    tokio::task::consume_budget().await;
                }
                (*total, serials.len())
            }
            Self::Rotation(ca) => return rotation(db, ca).await,
        };
        Ok(Progress {
            total,
            done: total - left,
            waiting: waiting.into_iter().collect(),
            is_over: left == 0,
        })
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
