//! What became of each target of a command that takes several.

use certmine_proto::{Change, Changes};

use crate::error::{Error, Result};

pub enum Outcome {
    Changed(String),
    Unchanged(String),
}

impl Outcome {
    pub fn changed(message: impl Into<String>) -> Result<Self> {
        Ok(Self::Changed(message.into()))
    }

    pub fn unchanged(message: impl Into<String>) -> Result<Self> {
        Ok(Self::Unchanged(message.into()))
    }
}

#[derive(Default)]
pub struct Outcomes(Changes);

impl Outcomes {
    /// One target's refusal leaves the others alone; the master's own fault ends the command. So
    /// whatever can refuse must do it before it writes to the transaction.
    pub fn add(&mut self, id: impl ToString, outcome: Result<Outcome>) -> Result<()> {
        let (changed, failed, message) = match outcome {
            Ok(Outcome::Changed(message)) => (true, false, message),
            Ok(Outcome::Unchanged(message)) => (false, false, message),
            Err(error @ Error::Internal(_)) => return Err(error),
            Err(error) => (false, true, error.to_string()),
        };
        self.0.changes.push(Change { id: id.to_string(), changed, failed, message });
        Ok(())
    }

    pub fn extend(&mut self, more: Self) {
        self.0.changes.extend(more.0.changes);
    }
}

impl From<Outcomes> for Changes {
    fn from(outcomes: Outcomes) -> Self {
        outcomes.0
    }
}

/// Runs `$outcome` for each target in one transaction, and starts again until that commits.
macro_rules! for_each_target {
    ($db:expr, $actor:expr, $targets:expr, |$tx:ident, $target:ident| $outcome:expr) => {
        loop {
            let mut $tx = $db.begin($actor);
            let mut outcomes = $crate::outcome::Outcomes::default();
            for $target in $targets {
                outcomes.add($target, $outcome)?;
            }
            if $tx.commit().await? {
                break Ok(outcomes);
            }
        }
    };
}
pub(crate) use for_each_target;
