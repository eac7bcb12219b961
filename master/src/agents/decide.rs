//! An operator's decisions on claims and labels.

use std::fmt;

use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::{AgentId, Handle};
use certmine_common::text::list;

use super::{Agent, State};
use crate::error::{Error, Result, refused};
use crate::events::Event;
use crate::outcome::Outcome;
use crate::policy::Labels;
use crate::store::Txn;

const MAX_LABELS: usize = 100;

/// An ID with the key that the operator means.
pub struct Target {
    pub id: AgentId,
    pub key: Fingerprint,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}

impl Target {
    /// The agent, provided that the ID is this key's.
    pub async fn agent(&self, tx: &mut Txn<'_>) -> Result<Agent> {
        let agent = Agent::get(tx, &self.id).await?;
        if agent.key.fingerprint == self.key { Ok(agent) } else { Err(self.other_key(&agent)) }
    }

    fn other_key(&self, agent: &Agent) -> Error {
        refused!(
            "{} has the key {}, not {}; see `certmine agent show {0}`",
            self.id,
            agent.key.fingerprint,
            self.key
        )
    }

    fn event(&self, kind: &str) -> Event {
        Event::of_agent(kind, &self.id).with("fingerprint", self.key)
    }
}

/// Accepting one of several keys that claim an ID rejects the others.
pub async fn accept(tx: &mut Txn<'_>, target: &Target) -> Result<Outcome> {
    let (mut agent, id) = (Agent::get(tx, &target.id).await?, &target.id);
    let mut message = "accepted";
    let rival = agent.rivals.iter_mut().find(|rival| rival.fingerprint == target.key);
    match (agent.state, rival) {
        (State::Revoked, _) => {
            return Err(refused!(
                "{id} is revoked; to admit it again, `certmine agent forget {id}` first"
            ));
        }
        (State::Accepted, Some(_)) => {
            return Err(refused!(
                "{id} is accepted with another key; if the host was rebuilt, `certmine agent forget {id}` first"
            ));
        }
        (_, Some(rival)) => {
            std::mem::swap(rival, &mut agent.key);
            // Or an approver could take an admin's labels for a key of their own.
            if !std::mem::take(&mut agent.labels).is_empty() {
                message = "accepted, without the labels that were set for the other key";
            }
        }
        _ if agent.key.fingerprint != target.key => return Err(target.other_key(&agent)),
        (State::Accepted, None) => return Outcome::unchanged("already accepted"),
        (State::Pending | State::Rejected, None) => {}
    }
    agent.state = State::Accepted;
    agent.rejected_keys.extend(agent.rivals.drain(..).map(|rival| rival.fingerprint));
    tx.put(id, &agent);
    target.event("agent.accepted").log(tx);
    Outcome::changed(message)
}

/// Turns down a pending claim, or a rival's claim to any ID.
pub async fn reject(tx: &mut Txn<'_>, target: &Target) -> Result<Outcome> {
    let (mut agent, id) = (Agent::get(tx, &target.id).await?, &target.id);
    let rival = agent.rivals.iter().position(|rival| rival.fingerprint == target.key);
    let message = match (agent.state, rival) {
        (_, Some(rival)) => {
            agent.rejected_keys.push(agent.rivals.remove(rival).fingerprint);
            format!("rejected the other key, {}", target.key)
        }
        _ if agent.rejected_keys.contains(&target.key) => {
            return Outcome::unchanged("that key is already rejected");
        }
        _ if agent.key.fingerprint != target.key => return Err(target.other_key(&agent)),
        (State::Pending, None) => {
            agent.state = State::Rejected;
            "rejected".into()
        }
        (State::Accepted, None) => {
            return Err(refused!("{id} is accepted; cut it off with `certmine agent revoke {id}`"));
        }
        (state, None) => return Outcome::unchanged(format!("already {state}")),
    };
    tx.put(id, &agent);
    target.event("agent.rejected").log(tx);
    Outcome::changed(message)
}

pub async fn label(
    tx: &mut Txn<'_>,
    id: &AgentId,
    set: &Labels,
    remove: &[Handle],
) -> Result<Outcome> {
    let mut agent = Agent::get(tx, id).await?;
    let before = agent.labels.clone();
    agent.labels.retain(|key, _| !remove.contains(key));
    agent.labels.extend(set.clone());
    if agent.labels.len() > MAX_LABELS {
        return Err(refused!("{id} would have more than {MAX_LABELS} labels"));
    }
    let labels = list(agent.labels.iter().map(|(key, value)| format!("{key}={value}")));
    let message =
        if labels.is_empty() { "has no labels".into() } else { format!("has the labels {labels}") };
    if agent.labels == before {
        return Outcome::unchanged(message);
    }
    tx.put(id, &agent);
    Event::of_agent("agent.labelled", id).with("labels", labels).log(tx);
    Outcome::changed(message)
}
