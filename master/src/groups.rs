//! Reload groups: one member reloads at a time, and a failure halts the rest.

use std::collections::BTreeSet;

use certmine_common::name::{AgentId, Handle};
use certmine_common::text::printable;
use certmine_common::time::{Span, Timestamp};
use serde::{Deserialize, Serialize};

use crate::agents::Peer;
use crate::context::Master;
use crate::error::{Error, Result};
use crate::events::{Event, Wake};
use crate::outcome::Outcome;
use crate::store::{Record, Txn};

const MAX_LEASE: Span = Span::hours(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Group {
    turn: Option<(AgentId, Timestamp)>,
    /// Who failed, and how.
    pub halt: Option<(AgentId, String)>,
    /// Hosts that an operator has resumed the group in spite of. Their retries do not halt it
    /// again until they have once succeeded.
    excused: BTreeSet<AgentId>,
}

impl Record for Group {
    const TABLE: &'static str = "group";
}

#[derive(Debug, PartialEq)]
pub enum Turn {
    Granted,
    /// Until another's lease ends at the latest.
    Taken(AgentId, Timestamp),
    Halted(AgentId),
}

impl Group {
    pub fn holder(&self, now: Timestamp) -> Option<&AgentId> {
        self.turn.as_ref().filter(|(_, until)| now <= *until).map(|(holder, _)| holder)
    }

    fn take(&mut self, agent: &AgentId, lease: Span, now: Timestamp) -> Turn {
        match (&self.halt, &self.turn) {
            (Some((failed, _)), _) if failed != agent => Turn::Halted(failed.clone()),
            (_, Some((holder, until))) if holder != agent && now <= *until => {
                Turn::Taken(holder.clone(), *until)
            }
            _ => {
                self.turn = Some((agent.clone(), now + lease.min(MAX_LEASE)));
                Turn::Granted
            }
        }
    }

    fn end(&mut self, agent: &AgentId, error: Option<&str>) {
        self.turn.take_if(|(holder, _)| holder == agent);
        match error {
            Some(_) if self.halt.is_some() || self.excused.contains(agent) => {}
            Some(error) => self.halt = Some((agent.clone(), printable(error, 2000))),
            None => {
                self.halt.take_if(|(failed, _)| failed == agent);
                self.excused.remove(agent);
            }
        }
    }
}

pub async fn take_turn(master: &Master, peer: &Peer, name: &Handle, lease: Span) -> Result<Turn> {
    change(master, peer, name, |group, now| group.take(&peer.id, lease, now)).await
}

pub async fn end_turn(
    master: &Master,
    peer: &Peer,
    name: &Handle,
    error: Option<&str>,
) -> Result<()> {
    change(master, peer, name, |group, _| group.end(&peer.id, error)).await
}

async fn change<T>(
    master: &Master,
    peer: &Peer,
    name: &Handle,
    apply: impl Fn(&mut Group, Timestamp) -> T,
) -> Result<T> {
    loop {
        let mut tx = master.db.begin(&peer.actor);
        let (agent, config) = (peer.agent(&mut tx).await?, master.config());
        let rule = config.groups.get(name).ok_or_else(|| {
            Error::Denied(format!("the master's configuration has no [group.{name}]"))
        })?;
        rule.admits(&peer.asker(&agent)).map_err(|why| {
            Error::Denied(format!("group {name} does not admit {}: {why}", peer.id))
        })?;

        let old = tx.get::<Group>(name).await?.unwrap_or_default();
        let mut group = old.clone();
        let result = apply(&mut group, tx.now);
        if group != old {
            tx.put(name, &group);
            let event = match (&old.halt, &group.halt) {
                (None, Some((_, error))) => Event::new("group.halted", name).with("error", error),
                (Some(_), None) => Event::new("group.recovered", name),
                _ if group.holder(tx.now) == Some(&peer.id) => Event::new("group.turn_taken", name),
                _ => Event::new("group.turn_ended", name),
            };
            event.waking(group.turn.is_none().then(|| Wake::Group(name.clone()))).log(&mut tx);
        }
        if tx.commit().await? {
            return Ok(result);
        }
    }
}

pub async fn resume(tx: &mut Txn<'_>, master: &Master, name: &Handle) -> Result<Outcome> {
    let mut group = tx.get::<Group>(name).await?.unwrap_or_default();
    let Some((failed, _)) = group.halt.take() else {
        return match master.config().groups.contains_key(name) {
            true => Outcome::unchanged("not halted"),
            false => {
                Err(Error::NotFound(format!("there is no group {name}; see `certmine group list`")))
            }
        };
    };
    let message = format!("resumed in spite of {failed}");
    Event::new("group.resumed", name)
        .with("excused", &failed)
        .waking(Wake::Group(name.clone()))
        .log(tx);
    group.excused.insert(failed);
    tx.put(name, &group);
    Outcome::changed(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_are_exclusive_until_they_end_or_expire() {
        let [a, b]: [AgentId; 2] = ["a", "b"].map(|id| id.parse().unwrap());
        let (mut group, lease) = (Group::default(), Span(10));
        assert_eq!(group.take(&a, lease, Timestamp(0)), Turn::Granted);
        assert_eq!(group.take(&b, lease, Timestamp(10)), Turn::Taken(a.clone(), Timestamp(10)));
        assert_eq!(group.take(&b, lease, Timestamp(11)), Turn::Granted);
        group.end(&a, None);
        assert_eq!(group.holder(Timestamp(12)), Some(&b));

        group.end(&b, Some("reload failed"));
        assert_eq!(group.take(&a, lease, Timestamp(99)), Turn::Halted(b.clone()));
        assert_eq!(group.take(&b, lease, Timestamp(99)), Turn::Granted);
        group.end(&b, None);
        assert_eq!(group.take(&a, lease, Timestamp(99)), Turn::Granted);
    }
}
