//! The decisions of a pass. Nothing here does any I/O.

use std::collections::BTreeSet;

use certmine_common::serial::Serial;
use certmine_common::time::Timestamp;

use super::target::Target;
use crate::config::Wanted;
use crate::state::{Credential, Reason, Record, Snapshot};

/// The time, and what the master has said about this host's certificates.
#[derive(Clone, Copy)]
pub(super) struct Known<'a> {
    /// By the master's clock where it can be had, so that skew causes no renewal.
    pub(super) now: Timestamp,
    pub(super) revoked: &'a BTreeSet<Serial>,
}

impl Known<'_> {
    pub(super) fn reason_to_request(
        self,
        credential: Option<&Credential>,
        wanted: &Wanted,
        is_ordered: impl FnOnce(&Serial) -> bool,
    ) -> Option<Reason> {
        match credential {
            None => Some(Reason::First),
            Some(held) if held.is_revoked(self.revoked) => Some(Reason::Revoked),
            Some(held) if !held.wanted.is_like(wanted) => Some(Reason::Changed),
            Some(held) if is_ordered(&held.leaf.serial) => Some(Reason::Ordered),
            Some(held) => (self.now >= held.life().renews_at()).then_some(Reason::Due),
        }
    }

    /// Whether a service could still work with these files.
    pub(super) fn is_valid(self, snapshot: &Snapshot) -> bool {
        snapshot.valid_until.is_none_or(|end| self.now < end)
            && snapshot.serials.is_disjoint(self.revoked)
    }

    /// Whether the files on disk now are worth coming back to.
    pub(super) fn could_return(self, record: &Record, target: &Target) -> bool {
        let was_deployed = !record.is_owed && !record.settled.files.is_empty();
        was_deployed && target.is_reversible && self.is_valid(&record.settled)
    }

    /// `is_paused` says that the time for a retry has not come.
    pub(super) fn step(self, record: &Record, target: &Target, is_paused: bool) -> Step {
        let has_changes = !target.changes.is_empty();
        let is_stale = target.trust.as_ref().is_some_and(|trust| trust.is_stale);
        if !has_changes
            && !is_stale
            && !record.is_owed
            && !is_news(&record.installed, &target.snapshot)
        {
            return Step::Keep;
        }
        let Some(failure) = &record.failure else { return Step::Deploy };
        let can_wait = match failure.is_rolled_back {
            true => self.could_return(record, target),
            // A write that failed is tried at every pass, unless that would take a turn each time.
            false => !has_changes || (!record.is_owed && record.turn.is_some()),
        };
        match failure.is_rolled_back {
            _ if is_paused && can_wait && failure.attempt == target.fingerprint() => Step::Pause,
            true => Step::DeployAlone,
            false => Step::Deploy,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Keep,
    /// It failed, and nothing has changed since.
    Pause,
    Deploy,
    /// It broke its service last time, and must not take down others that share its commands.
    DeployAlone,
}

/// Whether the service has yet to see something that another declaration has written already.
fn is_news(installed: &Snapshot, next: &Snapshot) -> bool {
    let differs = |(path, mark)| next.files.get(path).is_some_and(|next| next.content != mark);
    installed.files.iter().map(|(path, mark)| (path, mark.content)).any(differs)
        || installed.expected.as_ref().zip(next.expected.as_ref()).is_some_and(|(a, b)| a != b)
}

/// Whether files must be written even without a turn, since the service could not start with what
/// is there: one is missing, or a crash has left them half replaced.
pub(super) fn is_broken(record: &Record, target: &Target) -> bool {
    let is_missing =
        |(path, next): (_, &Option<_>)| next.is_some() && target.previous[path].is_none();
    let was_begun = record.is_owed && record.installed.files == target.snapshot.files;
    target.changes.iter().any(is_missing) || (was_begun && !target.changes.is_empty())
}

/// From when the replacement of `record`'s certificates or CRLs waits for no turn.
pub(super) fn urgent_at(record: &Record, target: &Target) -> Option<Timestamp> {
    record.settled.urgent_at.difference(&target.snapshot.urgent_at).next().copied()
}

#[cfg(test)]
mod tests {
    use certmine_common::files::Access;
    use certmine_common::time::Span;

    use super::*;
    use crate::schedule::Retry;
    use crate::state::{Failure, File};

    static NONE_REVOKED: BTreeSet<Serial> = BTreeSet::new();
    const KNOWN: Known<'_> = Known { now: Timestamp(100), revoked: &NONE_REVOKED };

    /// One file with the certificate `serial`, which the disk lacks if `is_change`.
    fn target(serial: &str, is_change: bool) -> Target {
        let file = File { bytes: serial.as_bytes().to_vec().into(), access: Access::mode(0o600) };
        let snapshot = Snapshot {
            files: [("/a".into(), file.mark())].into(),
            serials: [serial.parse().unwrap()].into(),
            valid_until: Some(Timestamp(200)),
            urgent_at: [Timestamp(179 + serial.parse::<i64>().unwrap())].into(),
            ..Snapshot::default()
        };
        let changes = is_change.then(|| ("/a".into(), Some(file))).into_iter().collect();
        Target { snapshot, changes, is_reversible: true, ..Target::default() }
    }

    fn settled(serial: &str) -> Record {
        let mut record = Record::default();
        record.settle(target(serial, false).snapshot);
        record
    }

    fn rolled_back_from(serial: &str) -> Record {
        let failure = Failure {
            error: String::new(),
            attempt: target(serial, true).fingerprint(),
            is_rolled_back: true,
            retry: Retry::after(None, Span(5), KNOWN.now),
        };
        Record { failure: Some(failure), ..settled("01") }
    }

    #[test]
    fn only_a_change_or_a_debt_causes_a_deployment() {
        let step =
            |record, serial, is_change| KNOWN.step(&record, &target(serial, is_change), false);
        assert_eq!(step(settled("01"), "01", false), Step::Keep);
        assert_eq!(step(Record::default(), "01", false), Step::Keep);
        assert_eq!(step(settled("01"), "01", true), Step::Deploy);
        assert_eq!(step(Record { is_owed: true, ..settled("01") }, "01", false), Step::Deploy);
        // A shared file that another declaration has written.
        assert_eq!(step(settled("01"), "02", false), Step::Deploy);
    }

    #[test]
    fn a_rollback_pauses_only_while_the_old_files_will_do() {
        let (record, next) = (rolled_back_from("02"), target("02", true));
        assert_eq!(KNOWN.step(&record, &next, true), Step::Pause);
        assert_eq!(KNOWN.step(&record, &next, false), Step::DeployAlone);
        assert_eq!(KNOWN.step(&record, &target("03", true), true), Step::DeployAlone);
        assert_eq!(KNOWN.step(&record, &target("01", false), true), Step::Keep);
        let revoked = &["01".parse().unwrap()].into();
        for known in [Known { now: Timestamp(200), ..KNOWN }, Known { revoked, ..KNOWN }] {
            assert_eq!(known.step(&record, &next, true), Step::DeployAlone);
            assert!(!known.could_return(&record, &next));
        }
    }

    #[test]
    fn there_is_no_way_back_from_a_first_or_an_unsettled_install() {
        let next = target("02", true);
        assert!(KNOWN.could_return(&settled("01"), &next));
        assert!(!KNOWN.could_return(&Record::default(), &next));
        assert!(!KNOWN.could_return(&Record { is_owed: true, ..settled("01") }, &next));
    }

    #[test]
    fn only_replacing_what_runs_out_is_urgent() {
        assert_eq!(urgent_at(&settled("01"), &target("02", true)), Some(Timestamp(180)));
        assert_eq!(urgent_at(&settled("01"), &target("01", true)), None);
    }
}
