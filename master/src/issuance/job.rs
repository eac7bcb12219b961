//! A request that an outside CA is to answer, as it is stored.

use certmine_common::challenge::Challenge;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::Handle;
use certmine_common::serial::Serial;
use certmine_common::time::Timestamp;
use serde::{Deserialize, Serialize};

use super::inventory::{Issued, Slot, expiry_key};
use super::pace::{self, Pace};
use super::requests::{Ask, Request, State};
use crate::error::{Error, Result};
use crate::events::{Event, Wake};
use crate::outside::ca::{self, Progress};
use crate::store::{Db, Record, Txn};

/// Kept under its request's ID. It outlasts that request for as long as it has to clean up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub id: String,
    pub ca: Handle,
    pub ask: Ask,
    pub progress: Progress,
    /// When `progress` last changed.
    pub since: Timestamp,
    /// The time of its next step or, during one, from when another master may take over.
    pub due: Timestamp,
    /// The master that is taking a step.
    pub worker: Option<Fingerprint>,
    /// Counts the steps begun. Only the last to begin may commit its result.
    pub steps: u64,
    /// How many steps in a row have failed, and why the last did.
    pub setbacks: u32,
    pub trouble: Option<String>,
    /// All that is left is to clean up.
    pub is_over: bool,
}

impl Record for Job {
    const TABLE: &'static str = "job";
}

/// What `http_listen` answers, kept under `TOKEN/JOB`.
#[derive(Serialize, Deserialize)]
pub struct Served(pub Challenge);

impl Record for Served {
    const TABLE: &'static str = "challenge";
}

impl Served {
    pub async fn find(db: &Db, token: &str) -> Result<Option<Challenge>> {
        let found = db.list::<Self>(format!("{token}/")).await?;
        Ok(found.into_iter().map(|served| served.0).find(|served| served.token() == token))
    }
}

/// A certificate to ask its CA about, kept under the time to do so.
#[derive(Serialize, Deserialize)]
pub struct Watch(pub Serial);

impl Record for Watch {
    const TABLE: &'static str = "advice";
}

impl Watch {
    pub fn schedule(&self, tx: &mut Txn<'_>, at: Timestamp) {
        tx.put(format_args!("{}-{}", expiry_key(at), self.0), self);
    }
}

impl Job {
    /// The job that a declaration's open request has, if that is this attempt at this CA.
    pub(super) async fn find(
        tx: &mut Txn<'_>,
        ca: &Handle,
        ask: &Ask,
        slot: &Slot,
    ) -> Result<Option<(Request, Self)>> {
        let Some(request) = Request::open(tx, ask, slot).await?.filter(Request::is_ordered) else {
            return Ok(None);
        };
        let job = tx.get::<Self>(&request.id).await?.filter(|job| job.ca == *ca);
        Ok(job.map(|job| (request, job)))
    }

    /// Makes `request` a job, unless its declaration has to pause. A refusal writes nothing.
    pub(super) async fn start(
        tx: &mut Txn<'_>,
        (name, config): (&Handle, &ca::Config),
        request: Request,
        slot: &mut Slot,
    ) -> Result<(Request, Self)> {
        let (ask, now) = (request.ask.clone(), tx.now);
        let mut pace = tx.get::<Pace>(ask.pace_key(name)).await?.unwrap_or_default();
        let fresh = latest(tx, name, slot).await?.filter(|latest| pace::is_fresh(latest, now));
        if let Some(objection) = pace.objection(fresh.as_ref(), now) {
            return Err(Error::Refused(objection));
        }
        pace.begin(config.terms().backoff, now);
        tx.put(ask.pace_key(name), &pace);

        let reason = Some("it is in the queue".into());
        let request = Request { state: State::Pending, ca: Some(name.clone()), reason, ..request };
        request.make_open(tx, slot);
        tx.put(&request.id, &request);
        request.event("request.ordered").with("ca", name).waking(Wake::Cas).log(tx);
        let job = Self {
            id: request.id.clone(),
            ca: name.clone(),
            ask,
            progress: Progress::default(),
            since: now,
            due: now,
            worker: None,
            steps: 0,
            setbacks: 0,
            trouble: None,
            is_over: false,
        };
        tx.put(&job.id, &job);
        Ok((request, job))
    }

    /// Takes in what the host now says of its web root.
    pub(super) fn hear(&mut self, tx: &mut Txn<'_>, ask: &Ask) {
        if self.ask.web_root != ask.web_root {
            let was_waiting = self.awaits_host();
            self.ask.web_root.clone_from(&ask.web_root);
            tx.put(&self.id, self);
            if was_waiting && !self.awaits_host() {
                Event::new("request.challenges_placed", &self.id).waking(Wake::Cas).log(tx);
            }
        }
    }

    /// Whether its host has a web root, and has yet to confirm a challenge there.
    pub fn awaits_host(&self) -> bool {
        let Progress { http, is_announced, .. } = &self.progress;
        let lacks = |placed: &Vec<Challenge>| http.iter().any(|one| !placed.contains(one));
        !self.is_over && !is_announced && self.ask.web_root.as_ref().is_some_and(lacks)
    }

    /// Saves it, and has its challenges served for as long as it needs them.
    pub fn save(&self, tx: &mut Txn<'_>) {
        tx.put(&self.id, self);
        for challenge in &self.progress.http {
            let key = format!("{}/{}", challenge.token(), self.id);
            match self.is_over {
                true => tx.delete::<Served>(key),
                false => tx.put(key, &Served(challenge.clone())),
            }
        }
    }
}

/// A declaration's latest certificate, if that is from `ca`.
pub async fn latest(tx: &mut Txn<'_>, ca: &Handle, slot: &Slot) -> Result<Option<Issued>> {
    let Some(serial) = &slot.latest else { return Ok(None) };
    Ok(tx.get::<Issued>(serial).await?.filter(|issued| issued.ca == *ca))
}
