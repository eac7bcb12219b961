//! The daemon's log, in which a lasting condition appears once.

use std::collections::HashMap;

use certmine_common::time::Timestamp;
use tracing::{error, info, warn};

use crate::link::{Link, Trouble};
use crate::reconcile::Outcome;

#[derive(Default)]
pub(super) struct Log {
    link: Option<Option<Trouble>>,
    host_error: String,
    /// The error and the wait of each declaration that has either.
    conditions: HashMap<String, [Option<String>; 2]>,
}

impl Log {
    pub(super) fn link(&mut self, link: &Link) {
        if self.link.as_ref() != Some(&link.trouble) {
            match &link.trouble {
                None => info!("connected to the master"),
                Some(Trouble::Waiting(why)) => info!("{why}"),
                Some(Trouble::Away(why)) => warn!("{why}; working from the cache and trying again"),
                Some(Trouble::Refused(why)) => error!("{why}"),
            }
            self.link = Some(link.trouble.clone());
        }
    }

    pub(super) fn pass(&mut self, outcomes: &[Outcome], host_error: &str) {
        if self.host_error != host_error && !host_error.is_empty() {
            error!("{host_error}");
        }
        host_error.clone_into(&mut self.host_error);
        let now = Timestamp::now();
        let before = std::mem::take(&mut self.conditions);
        for outcome in outcomes {
            let condition = Some([outcome.error.clone(), outcome.waiting.clone()])
                .filter(|both| *both != [None, None]);
            if outcome.changed || before.get(&outcome.name) != condition.as_ref() {
                let line = outcome.describe(false, now);
                match (&outcome.error, outcome.retry_at) {
                    (None, _) => info!("{line}"),
                    (_, None) => warn!("{line}"),
                    (_, Some(time)) => warn!("{line}; retrying {}", time.relative_to(now)),
                }
            }
            self.conditions.extend(condition.map(|condition| (outcome.name.clone(), condition)));
        }
    }
}
