//! When a rotation moves on. It goes by the hosts' reports, never by a clock, and does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use certmine_common::mine::MineName;
use certmine_common::name::{AgentId, Handle};
use certmine_common::serial::Serial;
use certmine_common::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::agents::reports::Hosts;
use crate::authority::sign::KeyId;
use crate::issuance::inventory::Issued;
use crate::store::Record;

pub const DEFAULT_RATE: u32 = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Both keys are trusted and the old one signs.
    Publish,
    /// Both are trusted and the new one signs.
    Reissue,
    /// Only the new one is trusted.
    Retire,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub ca: Handle,
    pub phase: Phase,
    /// The key that is to go. After an abort, that is the newer one.
    pub leaving: KeyId,
    /// The revisions that hosts must have in place before publish or retire ends.
    pub awaited: BTreeMap<MineName, u64>,
    pub confirmed: bool,
    pub aborted: bool,
    /// The old key was withdrawn at the start, and there is no way back.
    pub compromised: bool,
    /// IDs and serials that an operator has waived.
    pub skipped: BTreeSet<String>,
    /// Renewals a second. 0 is no limit.
    pub rate: u32,
}

impl Record for Rotation {
    const TABLE: &'static str = "rotation";
}

/// Something to be replaced that has not been told so.
#[derive(Clone, Debug, PartialEq)]
pub enum Order {
    Certificate(Serial),
    Identity(AgentId),
}

#[derive(Debug, Default)]
pub struct Survey {
    /// Each host or lone certificate that the phase concerns, with why it holds the phase up.
    pub concerned: BTreeMap<String, Option<String>>,
    pub orders: Vec<Order>,
}

impl Survey {
    pub fn waiting(&self) -> impl Iterator<Item = (&String, &String)> {
        self.concerned.iter().filter_map(|(id, reason)| Some((id, reason.as_ref()?)))
    }
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Wait,
    /// Every host is ready, and only an operator can vouch for the clients outside the fleet.
    AskOperator,
    Enter(Phase),
    Finish,
}

impl Rotation {
    /// `certificates` must hold every unexpired certificate under the leaving key when the phase
    /// is reissue.
    pub fn survey(&self, hosts: &Hosts, certificates: &[Issued], now: Timestamp) -> Survey {
        let mut survey = Survey::default();
        let mut note = |id: String, reason: Option<String>| {
            let reason = reason.filter(|_| !self.skipped.contains(&id));
            let known = survey.concerned.entry(id).or_default();
            *known = known.take().or(reason);
        };
        if self.phase != Phase::Reissue {
            for (id, host) in
                hosts.iter().filter(|(_, host)| self.awaited.keys().any(|name| host.uses(name)))
            {
                note(
                    id.to_string(),
                    self.awaited.iter().find_map(|(name, revision)| host.lacks(name, *revision)),
                );
            }
        } else if self.ca.is_fleet() {
            for (id, host) in hosts {
                let is_behind = host
                    .reported
                    .as_ref()
                    .is_none_or(|reported| reported.fleet_key == self.leaving);
                note(
                    id.to_string(),
                    is_behind.then(|| "has not connected with a new identity".into()),
                );
                if is_behind && host.agent.leave_fleet_key.as_ref() != Some(&self.leaving) {
                    survey.orders.push(Order::Identity(id.clone()));
                }
            }
        } else {
            for issued in certificates.iter().filter(|issued| issued.keys.contains(&self.leaving)) {
                let host = issued.owner.as_ref().and_then(|owner| hosts.get(&owner.agent));
                let is_live = issued.state(host, now).is_live();
                let holds_up = is_live && !self.skipped.contains(issued.serial.as_str());
                note(issued.holder(), holds_up.then(|| issued.why_not_replaced(host)));
                // A waived host gets its order too, and finds it when it comes back.
                if is_live && host.is_some() && !issued.renew && !issued.superseded {
                    survey.orders.push(Order::Certificate(issued.serial.clone()));
                }
            }
        }
        survey
    }

    pub fn next(&self, survey: &Survey) -> Step {
        match self.phase {
            _ if survey.waiting().next().is_some() || !survey.orders.is_empty() => Step::Wait,
            Phase::Publish if !self.confirmed => Step::AskOperator,
            Phase::Publish => Step::Enter(Phase::Reissue),
            Phase::Reissue => Step::Enter(Phase::Retire),
            Phase::Retire => Step::Finish,
        }
    }

    /// The phase from which an abort goes on, with the two keys' parts exchanged, if one can.
    pub fn way_back(&self) -> Option<Phase> {
        match self.phase {
            _ if self.compromised => None,
            // Nothing was signed with the new key, so it can go at once.
            Phase::Publish => Some(Phase::Retire),
            Phase::Reissue => Some(Phase::Reissue),
            Phase::Retire => None,
        }
    }
}
