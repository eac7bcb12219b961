//! Connects in the background, so that a master that is away holds up no repair.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use certmine_common::time::Timestamp;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::config::Config;
use crate::disk::Disk;
use crate::link::{Dial, Link, Session, Trouble};
use crate::reconcile;

/// Jitter adds up to as much again to each.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// A host that an operator has turned away asks ever more rarely, down to about this.
const LONGEST_PAUSE_WHEN_REFUSED: Duration = Duration::from_secs(600);
/// A session that ends sooner than this does not start the pauses afresh.
const STEADY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Dialer {
    /// At most one, which ends when this is dropped.
    attempt: JoinSet<Result<Session, Trouble>>,
    /// `None` before the first attempt, which does not pause.
    pauses: Option<ExponentialBackoff>,
    /// When the last attempt began, or succeeded.
    since: Option<Instant>,
    has_progressed: bool,
    refused_since: Option<Instant>,
}

impl Dialer {
    /// Starts an attempt if there is no session or its identity is due. Otherwise returns when it
    /// will be. The old session stays in use until the new one is open.
    pub(super) fn tend(
        &mut self,
        link: &Link,
        config: &Arc<Config>,
        disk: &Arc<dyn Disk>,
    ) -> Option<Timestamp> {
        if !self.attempt.is_empty() {
            return None;
        }
        if let Some(session) = &link.session {
            let renews_at = link.local(session.renews_at);
            if Timestamp::now() < renews_at && !session.orders.renew_identity {
                return Some(renews_at);
            }
        }
        let pause = self.pause();
        let should_renew = link.session.is_some();
        let should_wait = matches!(link.trouble, Some(Trouble::Waiting(_)));
        let (config, disk) = (config.clone(), disk.clone());
        self.attempt.spawn(async move {
            tokio::time::sleep(pause).await;
            Dial { should_renew, should_wait, ..reconcile::prepare_dial(&config, &*disk)? }
                .open()
                .await
        });
        None
    }

    /// Never returns while there is no attempt.
    pub(super) async fn finished(&mut self) -> Result<Session, Trouble> {
        let Some(result) = self.attempt.join_next().await else {
            return std::future::pending().await;
        };
        let result = result.map_err(anyhow::Error::from)?;
        // A long poll that ran its course is no failure.
        self.has_progressed = matches!(result, Ok(_) | Err(Trouble::Waiting(_)));
        let is_refused = matches!(result, Err(Trouble::Refused(_)));
        self.refused_since = is_refused.then(|| self.refused_since.unwrap_or_else(Instant::now));
        if result.is_ok() {
            self.since = Some(Instant::now());
        }
        result
    }

    fn pause(&mut self) -> Duration {
        let fresh = || {
            let builder = ExponentialBuilder::new().with_jitter().without_max_times();
            builder.with_min_delay(SHORTEST_PAUSE).with_max_delay(LONGEST_PAUSE).build()
        };
        let was_steady =
            self.has_progressed && self.since.is_some_and(|since| since.elapsed() >= STEADY);
        let pause = match &mut self.pauses {
            Some(pauses) => {
                if was_steady {
                    *pauses = fresh();
                }
                pauses.next().unwrap_or(LONGEST_PAUSE)
            }
            None => {
                self.pauses = Some(fresh());
                Duration::ZERO
            }
        };
        let refused_for = self.refused_since.map(|since| since.elapsed()).unwrap_or_default();
        let pause = pause + (refused_for / 2).min(LONGEST_PAUSE_WHEN_REFUSED);
        self.since = Some(Instant::now() + pause);
        pause
    }
}
