//! Deployment as a transaction: install, check, reload, verify, and roll back where that helps.

use anyhow::Result;
use certmine_common::time::{Span, Timestamp};
use futures_util::future::join_all;

use super::plan::{self, Step};
use super::sources::{Blocked, Sources};
use super::stores::Trust;
use super::target::{Planner, Target};
use super::{Item, PROBES, Pass, install, pairs, repair};
use crate::disk::Disk;
use crate::schedule::Retry;
use crate::service::{Command, Once};
use crate::state::{Failure, Files, Record};

const FIRST_PAUSE: Span = Span(5);

/// A declaration that has something to deploy.
pub(super) struct Job<'a, 'config> {
    pub(super) item: &'a mut Item<'config>,
    pub(super) target: Target,
    /// The files now on disk are ones to go back to.
    may_return: bool,
    is_repair: bool,
    failed: Option<(Stage, String)>,
    is_rolled_back: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Install,
    Check,
    Reload,
    Verify,
}

impl Pass<'_> {
    pub(super) async fn deploy(&mut self, items: &mut [Item<'_>]) {
        let (mut together, mut alone) = (Vec::new(), Vec::new());
        let targets = self.plan(items);
        for (item, target) in items.iter_mut().zip(targets) {
            let mut target = match target {
                Some(Ok(target)) => target,
                Some(Err(blocked)) => {
                    item.outcome.block(blocked);
                    if let Err(error) = self.stand_in(item) {
                        item.outcome.fail(error);
                    }
                    continue;
                }
                None => continue,
            };
            if let Err(error) =
                self.move_in(item, &mut target).and_then(|()| self.repair(item, &mut target))
            {
                item.outcome.fail(error);
                continue;
            }
            let retry = item.record.failure.as_ref().map(|failure| failure.retry);
            let is_paused = !self.options.is_eager
                && retry.is_some_and(|retry| !retry.is_due(Timestamp::now()));
            let step = self.known().step(&item.record, &target, is_paused);
            let may_return = self.known().could_return(&item.record, &target);
            let is_repair = repair::is_repair(&item.record, &target);
            if let (Step::Deploy | Step::DeployAlone, Some(end)) =
                (step, self.repair_pause(&item.record, &target))
            {
                item.outcome.wait(format!(
                    "something else keeps changing its files, so the next reload is at {end}"
                ));
                item.outcome.wake_by(end);
                continue;
            }
            let mut job =
                Job { item, target, may_return, is_repair, failed: None, is_rolled_back: false };
            match step {
                Step::Keep => job.settle(),
                Step::Pause => self.note_pause(job.item),
                _ if self.options.is_dry => {
                    job.item.outcome.backups = self.back_up(&job.target).unwrap_or_default();
                    job.foretell();
                }
                Step::Deploy => together.push(job),
                Step::DeployAlone => alone.push(vec![job]),
            }
        }
        for jobs in [together].into_iter().chain(alone) {
            self.round(jobs).await;
        }
    }

    /// `None` for a declaration whose record is damaged.
    fn plan(&self, items: &[Item<'_>]) -> Vec<Option<Result<Target, Blocked>>> {
        let mut planner =
            Planner::new(Sources::new(self.state.disk, &self.mine, items), self.known(), items);
        // Where two disagree about a shared file, the one that has been writing it comes first.
        let is_new = |item: &Item<'_>| {
            item.declaration.files().any(|path| !item.record.installed.files.contains_key(path))
        };
        let mut order: Vec<_> =
            items.iter().enumerate().filter(|(_, item)| item.is_usable()).collect();
        order.sort_by_key(|(_, item)| is_new(item));
        let mut targets: Vec<_> = items.iter().map(|_| None).collect();
        for (index, item) in order {
            targets[index] = Some(planner.target(item));
        }
        pairs::keep_together(items, &mut targets);
        targets
    }

    fn note_pause(&self, Item { record, outcome, .. }: &mut Item<'_>) {
        let Some(failure) = &record.failure else { return };
        outcome.retry_at = Some(failure.retry.at);
        outcome.wake_by(failure.retry.at);
        if let (true, Some(end)) = (failure.is_rolled_back, record.settled.valid_until) {
            outcome.wake_by(self.link.local(end));
        }
    }

    async fn round(&mut self, jobs: Vec<Job<'_, '_>>) {
        let (mut jobs, held_back) = self.take_turns(jobs).await;
        for mut job in
            held_back.into_iter().filter(|job| plan::is_broken(&job.item.record, &job.target))
        {
            job.may_return = false;
            if let Err(error) = self.install(&mut job) {
                job.item.outcome.fail(error);
            }
        }
        for some in jobs.chunks_mut(PROBES) {
            join_all(some.iter_mut().map(Job::see_if_it_works)).await;
        }
        for job in &mut jobs {
            job.failed =
                self.install(job).err().map(|error| (Stage::Install, format!("{error:#}")));
        }

        let mut once = Once::default();
        for job in jobs.iter_mut().filter(|job| job.failed.is_none()) {
            let updated = self.update_store(job, &mut once).await;
            job.failed = updated.err().map(|error| (Stage::Install, format!("{error:#}")));
        }
        for job in &mut jobs {
            job.advance(Stage::Check, &mut once, self.state.disk).await;
        }
        // Before any reload, which for another declaration might load these files too.
        self.roll_back(&mut jobs, &[Stage::Check]).await;
        for job in &mut jobs {
            job.advance(Stage::Reload, &mut once, self.state.disk).await;
        }
        for some in jobs.chunks_mut(PROBES) {
            join_all(some.iter_mut().map(Job::verify)).await;
        }
        self.roll_back(&mut jobs, &[Stage::Reload, Stage::Verify]).await;

        for mut job in jobs {
            if job.is_repair && job.has_service() {
                let record = &mut job.item.record;
                record.repair = Some(repair::next_pause(record.repair, Timestamp::now()));
            }
            job.conclude();
            self.note_pause(job.item);
            if let Err(error) = job.item.save(self.state) {
                job.item.outcome.fail(error);
            }
        }
    }

    fn install(&mut self, job: &mut Job<'_, '_>) -> Result<()> {
        let has_service = job.has_service();
        job.item.outcome.backups = self.back_up(&job.target)?;
        let Job { item, target, may_return, .. } = job;
        let (declaration, before) = (item.declaration, item.record.clone());
        let record = &mut item.record;
        if target.has_deletion {
            record.fallback.clear();
        }
        // A fallback that is there already is from a pass that was cut short, and is the older.
        if *may_return || !record.fallback.is_empty() {
            let is_own = |path: &_| {
                let mut outputs = declaration.files().zip(&declaration.outputs);
                outputs.any(|(file, output)| file == path && !output.is_shared)
            };
            for (path, file) in target.previous.iter().filter(|(path, _)| is_own(*path)) {
                record.fallback.entry(path.clone()).or_insert_with(|| file.clone());
            }
        }
        record.installed = target.snapshot.clone();
        record.is_owed = true;
        record.distrusted.extend(&target.distrusted);

        let changed: Vec<_> = target.changes.keys().cloned().collect();
        target.changes.retain(|path, _| !self.written.contains(path));
        // Without a service, the files themselves tell a later pass all that it needs.
        let record_debt = || if has_service { item.save(self.state) } else { Ok(()) };
        if let Err(error) =
            install::replace(self.state.disk, &target.changes, &target.previous, record_debt)
        {
            item.record = before;
            return Err(error);
        }
        self.written.extend(changed.iter().cloned());
        item.outcome.files = changed;
        Ok(())
    }

    /// Brings back the old files of the jobs that failed at one of `stages`.
    async fn roll_back(&self, jobs: &mut [Job<'_, '_>], stages: &[Stage]) {
        let mut returned: Vec<(&mut Job<'_, '_>, Stage, Files)> = Vec::new();
        for job in jobs {
            let record = &job.item.record;
            let Some((stage, error)) =
                job.failed.as_mut().filter(|(stage, _)| stages.contains(stage))
            else {
                continue;
            };
            if !record.fallback.is_empty() && self.known().is_valid(&record.settled) {
                let stage = *stage;
                match install::swap(self.state.disk, &record.fallback) {
                    Ok(newer) => returned.push((job, stage, newer)),
                    Err(cause) => *error += &format!("; could not roll back: {cause:#}"),
                }
            }
        }
        let mut once = Once::default();
        let mut hopeless = Vec::new();
        for (job, stage, newer) in returned {
            // With `verify`, the service was seen to work. Without, the failed step has to show it.
            let was_seen = job.item.declaration.service.verify.is_some();
            let again = match stage {
                Stage::Check if was_seen => Ok(()),
                Stage::Check => job.run(Stage::Check, &mut once, self.state.disk).await,
                _ => job.run(Stage::Reload, &mut once, self.state.disk).await,
            };
            job.is_rolled_back = true;
            if again.is_err() && !was_seen {
                hopeless.push((job, newer));
            }
        }
        for (job, newer) in hopeless {
            job.is_rolled_back = install::swap(self.state.disk, &newer).is_err();
        }
    }
}

impl Job<'_, '_> {
    fn has_service(&self) -> bool {
        let service = &self.item.declaration.service;
        self.commands().next().is_some()
            || service.haproxy.is_some()
            || service.verify.is_some()
            || service.group.is_some()
    }

    pub(super) fn commands(&self) -> impl Iterator<Item = Command> {
        let service = &self.item.declaration.service;
        let update = self.target.trust.as_ref().and_then(Trust::command);
        [update, service.check.clone(), service.reload.clone()].into_iter().flatten()
    }

    fn foretell(&mut self) {
        self.item.outcome.files = self.target.changes.keys().cloned().collect();
        self.item.outcome.files.extend(self.target.trust.as_ref().and_then(Trust::stale_file));
        self.item.outcome.reloaded = self.item.declaration.service.reloader().is_some();
        self.item.outcome.changed = true;
    }

    async fn see_if_it_works(&mut self) {
        if let (true, Some(verify)) = (self.may_return, &self.item.declaration.service.verify) {
            self.may_return = match &self.item.record.settled.expected {
                Some(expected) => verify.look_for(expected).await.is_ok(),
                None => false,
            };
        }
    }

    async fn run(&self, stage: Stage, once: &mut Once, disk: &dyn Disk) -> Result<(), String> {
        let service = &self.item.declaration.service;
        if let (Stage::Reload, Some(haproxy)) = (stage, &service.haproxy) {
            return haproxy.load(disk, service.timeout).await;
        }
        let (name, command) = match stage {
            Stage::Check => ("check", &service.check),
            _ => ("reload", &service.reload),
        };
        let Some(command) = command else { return Ok(()) };
        once.run(command, service.timeout).await.map_err(|error| format!("the {name} {error}"))
    }

    async fn advance(&mut self, stage: Stage, once: &mut Once, disk: &dyn Disk) {
        if self.failed.is_none() {
            self.failed = self.run(stage, once, disk).await.err().map(|error| (stage, error));
        }
    }

    async fn verify(&mut self) {
        let (verify, expected) =
            (&self.item.declaration.service.verify, &self.target.snapshot.expected);
        if let (None, Some(verify), Some(expected)) = (&self.failed, verify, expected) {
            self.failed = verify.wait_for(expected).await.err().map(|error| (Stage::Verify, error));
            self.item.outcome.served = self.failed.is_none().then_some(true);
        }
    }

    fn settle(&mut self) {
        let record = &mut self.item.record;
        match self.item.declaration.is_absent {
            true => {
                let (turn, published) = (record.turn.take(), record.published);
                *record =
                    Record { turn, published, survey: record.survey.take(), ..Record::default() };
            }
            false => record.settle(std::mem::take(&mut self.target.snapshot)),
        }
    }

    fn conclude(&mut self) {
        let Item { declaration, record, outcome, .. } = &mut *self.item;
        let Some((_, error)) = self.failed.take() else {
            outcome.reloaded = declaration.service.reloader().is_some();
            outcome.changed = true;
            return self.settle();
        };
        let (attempt, is_rolled_back) = (self.target.fingerprint(), self.is_rolled_back);
        let last = record.failure.take().filter(|last| last.attempt == attempt);
        let retry = Retry::after(last.map(|last| last.retry), FIRST_PAUSE, Timestamp::now());
        if is_rolled_back {
            record.settle(record.settled.clone());
            outcome.files.clear();
        }
        record.fallback.clear();
        record.failure = Some(Failure { error, attempt, is_rolled_back, retry });
    }
}
