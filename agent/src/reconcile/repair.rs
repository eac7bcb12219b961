//! Undoing what something else has done to a declaration's files, without a storm of reloads.

use anyhow::Result;
use certmine_common::time::{Span, Timestamp};

use super::target::Target;
use super::{Item, Pass, install};
use crate::schedule::Retry;
use crate::state::Record;

const FIRST_PAUSE: Span = Span(2);
/// With no repair for this long after a pause, the next pause is the first again.
const CALM: Span = Span::minutes(1);

impl Pass<'_> {
    /// Until when deploying the same again has to wait.
    pub(super) fn repair_pause(&self, record: &Record, target: &Target) -> Option<Timestamp> {
        let retry = record.repair.filter(|retry| !retry.is_due(Timestamp::now()))?;
        (!self.options.is_eager && target.snapshot.is_like(&record.installed)).then_some(retry.at)
    }

    /// Restores the files where no reload follows now: another owner or mode needs none, and
    /// during a pause it is owed.
    pub(super) fn repair(&mut self, item: &mut Item<'_>, target: &mut Target) -> Result<()> {
        if target.changes.is_empty()
            || target.changes.values().any(Option::is_none)
            || !target.snapshot.is_like(&item.record.installed)
        {
            return Ok(());
        }
        let has_content = target.changes.iter().all(|(path, new)| {
            let old = target.previous[path].as_ref();
            old.zip(new.as_ref()).is_some_and(|(old, new)| old.bytes == new.bytes)
        });
        if !has_content || item.record.installed.files != target.snapshot.files {
            if self.repair_pause(&item.record, target).is_none() {
                return Ok(());
            }
            (item.record.installed, item.record.is_owed) = (target.snapshot.clone(), true);
        }
        let (mut changes, previous) =
            (std::mem::take(&mut target.changes), std::mem::take(&mut target.previous));
        let paths: Vec<_> = changes.keys().cloned().collect();
        changes.retain(|path, _| !self.written.contains(path));
        if !self.options.is_dry {
            install::replace(self.state.disk, &changes, &previous, || item.save(self.state))?;
        }
        self.written.extend(paths.iter().cloned());
        item.outcome.files = paths;
        Ok(())
    }
}

/// Whether deploying `target` would only make up for what something else has changed.
pub(super) fn is_repair(record: &Record, target: &Target) -> bool {
    let is_retry = record.failure.is_some() && target.changes.is_empty();
    !is_retry && target.snapshot.is_like(&record.installed)
}

/// The pause after a repair that has run a declaration's commands.
pub(super) fn next_pause(last: Option<Retry>, now: Timestamp) -> Retry {
    Retry::after(last.filter(|last| now < last.at + CALM), FIRST_PAUSE, now)
}
