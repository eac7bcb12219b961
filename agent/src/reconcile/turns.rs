//! Reload groups, whose members deploy one at a time.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use certmine_common::name::Handle;
use certmine_common::text::printable;
use certmine_common::time::{Span, Timestamp};
use tonic::Code;

use super::deploy::Job;
use super::{Item, Outcome, Pass, plan};
use crate::link::{MAX_TEXT, explain};
use crate::state::Turn;

/// For writing the files and for the calls around a turn.
const LEASE_MARGIN: Span = Span(5);
const PAUSE_AFTER_FAILED_CALL: Span = Span(5);

enum Denied {
    NotNow { reason: String, retry_at: Option<Timestamp> },
    NotAMember(String),
}

impl Denied {
    fn note(&self, group: &Handle, outcome: &mut Outcome) {
        match self {
            Self::NotNow { reason, retry_at } => {
                outcome.wait(format!("no turn to reload yet: {reason}"));
                retry_at.inspect(|time| outcome.wake_by(*time));
            }
            Self::NotAMember(why) => {
                outcome.fail(format!("no turn in the reload group {group}: {why}"))
            }
        }
    }
}

impl Pass<'_> {
    /// Splits `jobs` into those that may go ahead and those that must wait.
    pub(super) async fn take_turns<'a, 'config>(
        &mut self,
        jobs: Vec<Job<'a, 'config>>,
    ) -> (Vec<Job<'a, 'config>>, Vec<Job<'a, 'config>>) {
        let lease = lease(&jobs);
        let (mut ready, mut held_back, mut answers) = (Vec::new(), Vec::new(), HashMap::new());
        for job in jobs {
            let Some(group) = &job.item.declaration.service.group else {
                ready.push(job);
                continue;
            };
            if !answers.contains_key(group) {
                answers.insert(group, self.ask_for_turn(group, lease).await);
            }
            match (&answers[group], plan::urgent_at(&job.item.record, &job.target)) {
                (Ok(()), _) => {
                    job.item.record.turn = Some(Turn { group: group.clone(), is_halted: false });
                    ready.push(job);
                }
                (Err(_), Some(urgent_at)) if urgent_at <= self.known().now => ready.push(job),
                (Err(denied), urgent_at) => {
                    denied.note(group, &mut job.item.outcome);
                    urgent_at.inspect(|time| job.item.outcome.wake_by(self.link.local(*time)));
                    held_back.push(job);
                }
            }
        }
        (ready, held_back)
    }

    async fn ask_for_turn(&mut self, group: &Handle, lease: Span) -> Result<(), Denied> {
        let Some(session) = &mut self.link.session else {
            return Err(Denied::NotNow { reason: "the master is away".to_owned(), retry_at: None });
        };
        let (reason, pause) = match session.take_turn(group, lease).await {
            Ok(reply) if reply.granted => return Ok(()),
            Ok(reply) => (printable(&reply.reason, MAX_TEXT), Span(reply.retry_seconds.into())),
            Err(status) if status.code() == Code::PermissionDenied => {
                return Err(Denied::NotAMember(explain(&status)));
            }
            Err(status) => (explain(&status), PAUSE_AFTER_FAILED_CALL),
        };
        Err(Denied::NotNow {
            reason,
            retry_at: (pause > Span(0)).then(|| Timestamp::now() + pause),
        })
    }

    /// Tells each group that waits for word how this host fared, in this pass or an earlier one.
    pub(super) async fn end_turns(&mut self, items: &mut [Item<'_>]) {
        let (Some(session), false) = (&mut self.link.session, self.options.is_dry) else { return };
        let mut groups: BTreeMap<Handle, Vec<&mut Item<'_>>> = BTreeMap::new();
        for item in items {
            if let Some(turn) = &item.record.turn {
                groups.entry(turn.group.clone()).or_default().push(item);
            }
        }
        for (group, members) in groups {
            let failure = |item: &Item<'_>| {
                Some(format!("{}: {}", item.declaration.name, item.record.failure.as_ref()?.error))
            };
            let is_told = |item: &Item<'_>| {
                item.record.failure.is_some()
                    && item.record.turn.as_ref().is_some_and(|turn| turn.is_halted)
            };
            if members.iter().all(|item| is_told(item)) {
                continue;
            }
            let error = members.iter().find_map(|item| failure(item)).unwrap_or_default();
            let ended = session.end_turn(&group, error).await;
            // A host that has left the group has nothing more to tell it.
            let is_heard = ended.err().is_none_or(|status| status.code() == Code::PermissionDenied);
            for Item { record, outcome, .. } in members {
                match is_heard {
                    true => {
                        record.turn = record
                            .failure
                            .as_ref()
                            .map(|_| Turn { group: group.clone(), is_halted: true })
                    }
                    false => outcome.wake_by(Timestamp::now() + PAUSE_AFTER_FAILED_CALL),
                }
            }
        }
    }
}

/// The longest that a round can take: each command twice, in case of a rollback, and the probes.
fn lease(jobs: &[Job<'_, '_>]) -> Span {
    let mut limits = HashMap::new();
    let (mut patience, mut commits) = (Duration::ZERO, Duration::ZERO);
    for job in jobs {
        let service = &job.item.declaration.service;
        for command in job.commands() {
            limits.entry(command).or_insert(service.timeout);
        }
        commits += service.haproxy.as_ref().map_or(Duration::ZERO, |_| service.timeout);
        patience =
            patience.max(service.verify.as_ref().map_or(Duration::ZERO, |verify| verify.patience));
    }
    Span(2 * (limits.values().sum::<Duration>() + commits + patience).as_secs() + LEASE_MARGIN.0)
}
