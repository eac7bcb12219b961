//! One pass: catch up with the master, request certificates, plan, deploy and report.

mod adopt;
mod deploy;
mod encode;
mod foreign;
mod install;
mod interest;
mod issue;
mod keypair;
mod outcome;
mod pairs;
mod placeholder;
mod plan;
mod publish;
mod remind;
mod render;
mod repair;
mod report;
mod sources;
mod stores;
mod target;
mod turns;
mod web_root;

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use certmine_common::time::Timestamp;
use certmine_proto::Report;
use futures_util::future::join_all;
pub(crate) use outcome::{Outcome, Summary};

use crate::config::{Config, Declaration};
use crate::disk::Disk;
use crate::link::{Dial, Link};
use crate::state::{Identity, Mine, Record, State};

/// How many services are probed at a time.
const PROBES: usize = 64;

#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    /// Only plan: write nothing and request nothing.
    pub(crate) is_dry: bool,
    /// Try at once whatever is pausing after a failure.
    pub(crate) is_eager: bool,
}

/// A declaration, what is remembered of it, and what this pass has made of it.
struct Item<'a> {
    declaration: &'a Declaration,
    record: Record,
    /// `None` if the record is damaged, in which case nothing is done.
    saved: Option<Record>,
    outcome: Outcome,
}

impl<'a> Item<'a> {
    fn load(state: State<'_>, declaration: &'a Declaration) -> Self {
        let mut outcome = Outcome {
            name: declaration.name.clone(),
            absent: declaration.is_absent,
            ..Outcome::default()
        };
        let saved =
            Record::load(state, &declaration.name).map_err(|error| outcome.fail(error)).ok();
        Self { declaration, record: saved.clone().unwrap_or_default(), saved, outcome }
    }

    fn is_usable(&self) -> bool {
        self.saved.is_some()
    }

    fn save(&mut self, state: State<'_>) -> Result<()> {
        if self.saved.as_ref().is_some_and(|saved| *saved != self.record) {
            self.record.save(state, &self.declaration.name)?;
            self.saved = Some(self.record.clone());
        }
        Ok(())
    }

    /// Looks at what the service serves, unless the deployment has just done so.
    async fn probe(&mut self, now: Timestamp) {
        let Some(verify) = &self.declaration.service.verify else { return };
        self.outcome.wake_by(now + verify.interval);
        if let (None, Some(expected)) = (self.outcome.served, &self.record.installed.expected) {
            let result = verify.look_for(expected).await;
            self.outcome.served = Some(result.is_ok());
            if let (Err(error), false, None) = (result, self.record.is_owed, &self.record.failure) {
                self.outcome.fail(error);
            }
        }
    }
}

/// What all declarations share during a pass.
struct Pass<'a> {
    state: State<'a>,
    identity: Identity,
    mine: Mine,
    link: &'a mut Link,
    options: Options,
    /// The outputs that this pass has replaced, so that a shared one is written once.
    written: HashSet<PathBuf>,
}

/// Reads what connecting needs. Without the lock, it may be stale, which the next pass mends.
pub(crate) fn prepare_dial(config: &Config, disk: &dyn Disk) -> Result<Dial> {
    let state = State { disk, dir: &config.state_dir, is_read_only: true };
    let identity = Identity::load(state, config.id.as_ref())?;
    let mine = Mine::load(state)?;
    Ok(Dial {
        masters: config.masters.clone(),
        trust: mine.trust(identity.pin)?,
        interest: interest::of(&load_items(state, config), &mine),
        identity,
        should_renew: false,
        should_wait: false,
    })
}

/// Makes one pass. An error is one that kept it from looking at any declaration.
pub(crate) async fn run(
    config: &Config,
    disk: &dyn Disk,
    link: &mut Link,
    options: Options,
) -> Result<(Summary, Report)> {
    let state = State { disk, dir: &config.state_dir, is_read_only: options.is_dry };
    let _lock = if options.is_dry { None } else { Some(state.lock().await?) };
    let (identity, mine) = (Identity::load(state, config.id.as_ref())?, Mine::load(state)?);
    let mut pass = Pass { state, identity, mine, link, options, written: HashSet::new() };
    let mut items = load_items(state, config);

    pass.catch_up(&items).await?;
    pass.obtain_keys(&mut items).await;
    pass.obtain_certificates(&mut items).await?;
    pass.publish(&mut items).await?;
    pass.survey_stores(&mut items).await;
    pass.deploy(&mut items).await;
    pass.end_turns(&mut items).await;

    let now = Timestamp::now();
    for some in items.chunks_mut(PROBES) {
        join_all(some.iter_mut().map(|item| item.probe(now))).await;
    }
    for item in &mut items {
        if let Err(error) = item.save(state) {
            item.outcome.fail(error);
        }
        item.outcome.conclude(&item.record);
        item.outcome.changed |= options.is_dry && item.outcome.needs.is_some();
    }
    let report = report::of(&items, &pass.mine);
    let outcomes = items.into_iter().map(|item| item.outcome).collect();
    Ok((Summary::new(pass.identity.id, outcomes, pass.link), report))
}

/// The report of a host on which no pass can run. It still names what each declaration uses, so
/// that a rotation waits for it.
pub(crate) fn failed_report(config: &Config, disk: &dyn Disk, error: &anyhow::Error) -> Report {
    let state = State { disk, dir: &config.state_dir, is_read_only: true };
    let mine = Mine::load(state).unwrap_or_default();
    Report { error: format!("{error:#}"), ..report::of(&load_items(state, config), &mine) }
}

fn load_items<'a>(state: State<'_>, config: &'a Config) -> Vec<Item<'a>> {
    config.declarations.iter().map(|declaration| Item::load(state, declaration)).collect()
}
