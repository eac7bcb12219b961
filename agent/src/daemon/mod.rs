//! When to run a pass. Events only wake the daemon: each pass compares everything anew.

mod alarm;
mod dialer;
mod log;
mod wakes;
mod watch;

use std::sync::Arc;

use anyhow::Result;
use certmine_common::Invalid;
use certmine_common::systemd;
use certmine_common::time::{Span, Timestamp};
use dialer::Dialer;
use log::Log;
pub use wakes::HostWakes;

use crate::config::Config;
use crate::disk::Disk;
use crate::link::Link;
use crate::reconcile::{self, Options};
use crate::schedule::Retry;

/// How long the first pass waits for the master before it works from the cache.
const HEAD_START: Span = Span(3);
const FIRST_PAUSE: Span = Span(2);

/// A reason on this host to look again.
pub enum Wake {
    /// The time asked for has come, or a file has changed.
    Look,
    ClockStepped,
    /// The configuration was read again, on SIGHUP if `is_forced`.
    Reload {
        config: Result<Config, Invalid>,
        is_forced: bool,
    },
    Stop,
}

/// Where a daemon's wakes come from, apart from its master.
pub trait Wakes: Send {
    /// Waits for the next, until `deadline` at most. Nothing may be lost if this is cancelled.
    fn next(&mut self, deadline: Option<Timestamp>) -> impl Future<Output = Result<Wake>> + Send;
}

/// Runs until `wakes` says to stop.
pub fn run(
    config: Config,
    disk: Arc<dyn Disk>,
    mut wakes: impl Wakes,
) -> impl Future<Output = Result<()>> + Send {
    let mut daemon = Daemon {
        config: Arc::new(config),
        config_error: None,
        disk,
        link: Link::default(),
        dialer: Dialer::default(),
        log: Log::default(),
        retry: None,
        deadline: Some(Timestamp::now() + HEAD_START),
    };
    async move {
        // A host that has not joined gains nothing by waiting.
        reconcile::prepare_dial(&daemon.config, &*daemon.disk)?;
        // Not waiting for the master: a boot must not depend on it.
        systemd::ready();
        while let Some(options) = daemon.sleep(&mut wakes).await? {
            // Boxed, so that an idle daemon does not hold a pass's memory.
            Box::pin(daemon.pass(options)).await;
        }
        Ok(())
    }
}

struct Daemon {
    /// The last that loaded.
    config: Arc<Config>,
    config_error: Option<String>,
    disk: Arc<dyn Disk>,
    link: Link,
    dialer: Dialer,
    log: Log,
    /// For failures that no event ends, such as a full disk or a user that does not exist yet.
    retry: Option<Retry>,
    deadline: Option<Timestamp>,
}

impl Daemon {
    /// Returns when a pass is due, or `None` to stop.
    async fn sleep(&mut self, wakes: &mut impl Wakes) -> Result<Option<Options>> {
        let mut options = Options::default();
        loop {
            let renews_at = self.dialer.tend(&self.link, &self.config, &self.disk);
            tokio::select! {
                wake = wakes.next(self.deadline.into_iter().chain(renews_at).min()) => match wake? {
                    Wake::Look => {}
                    Wake::ClockStepped => self.link.refresh().await,
                    Wake::Reload { config, is_forced } => options.is_eager = self.reload(config) || is_forced,
                    Wake::Stop => return Ok(None),
                },
                () = self.link.listen() => self.log.link(&self.link),
                result = self.dialer.finished() => {
                    let is_first_word = self.link.session.is_none() && self.link.trouble.is_none();
                    let is_connected = result.is_ok();
                    match (result, &self.link.session) {
                        (Err(trouble), Some(_)) => tracing::warn!("cannot renew the identity yet: {trouble}"),
                        (result, _) => self.link = result.into(),
                    }
                    self.log.link(&self.link);
                    if !is_connected && !is_first_word {
                        continue;
                    }
                }
            }
            return Ok(Some(options));
        }
    }

    /// True if the configuration has changed.
    fn reload(&mut self, config: Result<Config, Invalid>) -> bool {
        self.config_error = config.as_ref().err().map(|error| {
            format!("the configuration does not load, so the last good one stays in use: {error}")
        });
        let Some(config) = config.ok().filter(|config| *config != *self.config) else {
            return false;
        };
        let old = &self.config;
        if (&config.masters, &config.id, &config.state_dir)
            != (&old.masters, &old.id, &old.state_dir)
        {
            (self.link, self.dialer) = Default::default();
        }
        tracing::info!("loaded the changed configuration");
        self.config = Arc::new(config);
        true
    }

    async fn pass(&mut self, options: Options) {
        let started = Timestamp::now();
        let (outcomes, report) =
            match reconcile::run(&self.config, &*self.disk, &mut self.link, options).await {
                Ok((summary, report)) => (summary.declarations, report),
                Err(error) => {
                    // The retry below looks again. News left standing would do so without a pause.
                    if let Some(session) = &mut self.link.session {
                        session.shelve_news();
                    }
                    (Vec::new(), reconcile::failed_report(&self.config, &*self.disk, &error))
                }
            };
        let has_failed =
            !report.error.is_empty() || outcomes.iter().any(|outcome| outcome.error.is_some());
        self.retry = has_failed.then(|| Retry::after(self.retry, FIRST_PAUSE, Timestamp::now()));
        let times = outcomes.iter().filter_map(|outcome| outcome.wake_at);
        let soonest = times.chain(self.retry.map(|retry| retry.at)).min();
        self.deadline = soonest.map(|time| time.max(started + Span(1)));

        let own = Some(report.error.clone()).filter(|error| !error.is_empty());
        let errors: Vec<_> = [own, self.config_error.clone(), self.link.skew_error()]
            .into_iter()
            .flatten()
            .collect();
        let report = certmine_proto::Report { error: errors.join("; "), ..report };
        self.log.pass(&outcomes, &report.error);
        if let Some(session) = &mut self.link.session {
            let result = session.report(report).await;
            self.link.check(result);
        }
    }
}
