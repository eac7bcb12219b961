//! Working through the requests that wait for outside CAs, away from the calls of the fleet.
//!
//! A job moves in steps. A master claims it in the store, calls the CA, and commits what came of
//! that on the condition that nobody has claimed it since.

mod conclude;
mod renewal;
mod step;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::Handle;
use certmine_common::time::Timestamp;
use tokio::sync::watch;
use tokio::task::{self, JoinSet};

pub use self::renewal::follow_advice;
use crate::context::Master;
use crate::error::Result;
use crate::issuance::job::Job;

/// For each CA, so that a slow one holds up no other.
const AT_ONCE: usize = 8;
const TICK: Duration = Duration::from_secs(1);

struct Workers {
    master: Arc<Master>,
    /// The same after a restart, so that this master need not wait out its own claims.
    name: Fingerprint,
    tasks: JoinSet<Result<()>>,
    /// The job and the CA of each task.
    busy: HashMap<task::Id, (String, Handle)>,
}

/// `wakes` is marked when a job may have become ready.
pub async fn run(master: Arc<Master>, mut wakes: watch::Receiver<()>) {
    let (host, config) = (nix::unistd::gethostname().unwrap_or_default(), master.config());
    let name = Fingerprint::of_parts(
        [&host, config.state_dir.as_os_str()].map(|part| part.as_encoded_bytes()),
    );
    let mut workers = Workers { master, name, tasks: JoinSet::new(), busy: HashMap::new() };
    loop {
        if let Err(error) = workers.start().await {
            tracing::error!("cannot read the jobs: {error}");
        }
        tokio::select! {
            _ = tokio::time::timeout(TICK, wakes.changed()) => {}
            Some(ended) = workers.tasks.join_next_with_id() => {
                let (task, result) = ended
                    .unwrap_or_else(|cut| (cut.id(), Err(anyhow::Error::from(cut).into())));
                if let (Some((id, _)), Err(error)) = (workers.busy.remove(&task), result) {
                    tracing::error!(request = %id, "the order cannot go on for now: {error}");
                    tokio::time::sleep(TICK).await;
                }
            }
        }
    }
}

impl Workers {
    async fn start(&mut self) -> Result<()> {
        let (db, now) = (&self.master.db, Timestamp::now());
        let mut jobs = db.list::<Job>("").await?;
        jobs.sort_by_key(|job| job.due);
        for job in jobs {
            let same_ca = || self.busy.values().filter(|(_, ca)| *ca == job.ca);
            if same_ca().count() < AT_ONCE
                && same_ca().all(|(id, _)| *id != job.id)
                && step::is_ready(&mut db.begin(""), &job, self.name, now).await?
            {
                let (master, name) = (self.master.clone(), self.name);
                let (id, ca) = (job.id.clone(), job.ca.clone());
                let task =
                    self.tasks.spawn(async move { step::work(&master, name, &id, &ca).await });
                self.busy.insert(task.id(), (job.id, job.ca));
            }
        }
        Ok(())
    }
}
