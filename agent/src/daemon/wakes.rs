//! The wakes of a real host: signals, the wall clock and inotify. Nothing polls.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use certmine_common::config::drop_in_dir;
use certmine_common::systemd;
use certmine_common::time::Timestamp;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep_until};

use super::alarm::{Alarm, Rang};
use super::watch::{ANY, Changed, Watcher};
use super::{Wake, Wakes};
use crate::config::{Config, Format, Keystore, Place, Source};
use crate::disk::{Disk, HostDisk};
use crate::keystore::Password;
use crate::state::RECORDS;
use crate::trust::{SYSTEMS, Store};

/// Saving a file takes an editor several steps.
const SETTLE: Duration = Duration::from_millis(30);

pub struct HostWakes {
    config_path: PathBuf,
    /// What the last good configuration reads and writes.
    files: Vec<PathBuf>,
    disk: Arc<HostDisk>,
    watcher: Watcher,
    /// A change that has been seen, and when to act on it.
    changed: Option<(Changed, Instant)>,
    alarm: Alarm,
    hangup: Signal,
    terminate: Signal,
    interrupt: Signal,
}

impl HostWakes {
    /// Also loads the configuration, once a change to it can no longer be missed.
    pub fn start(config_path: &Path, disk: Arc<HostDisk>) -> Result<(Self, Config)> {
        let mut wakes = Self {
            config_path: std::path::absolute(config_path)?,
            files: Vec::new(),
            disk,
            watcher: Watcher::new()
                .context("cannot watch files; raise fs.inotify.max_user_instances")?,
            changed: None,
            alarm: Alarm::new()?,
            hangup: signal(SignalKind::hangup())?,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        };
        let config = wakes.load()?;
        Ok((wakes, config))
    }

    fn load(&mut self) -> Result<Config, certmine_common::Invalid> {
        self.watch();
        let config = Config::load(&self.config_path)?;
        self.files = files_of(&config, &*self.disk);
        self.watch();
        Ok(config)
    }

    fn watch(&mut self) {
        let dir = drop_in_dir(&self.config_path);
        // Each drop-in is named too, as it may be a link.
        let drop_ins = self.disk.list(&dir).unwrap_or_default();
        let config = drop_ins.into_iter().chain([self.config_path.clone(), dir.join(ANY)]);
        let files = self.files.iter().map(|path| (path.clone(), Changed::Files));
        self.watcher.watch(config.map(|path| (path, Changed::Config)).chain(files));
    }

    fn note(&mut self, change: Changed) {
        let (changed, _) = self.changed.get_or_insert((change, Instant::now() + SETTLE));
        *changed = change.max(*changed);
    }
}

impl Wakes for HostWakes {
    async fn next(&mut self, deadline: Option<Timestamp>) -> Result<Wake> {
        if let Some(change) = self.watcher.drain(&self.disk.take_written())? {
            self.note(change);
        }
        loop {
            let settled_at = self.changed.map(|(_, time)| time);
            let change = tokio::select! {
                _ = self.terminate.recv() => return Ok(Wake::Stop),
                _ = self.interrupt.recv() => return Ok(Wake::Stop),
                _ = self.hangup.recv() => return Ok(Wake::Reload { config: systemd::reloading(|| self.load()), is_forced: true }),
                rang = self.alarm.wait(deadline) => return Ok(match rang? {
                    Rang::OnTime => Wake::Look,
                    Rang::ClockStepped => Wake::ClockStepped,
                }),
                () = sleep_until(settled_at.unwrap_or_else(Instant::now)), if settled_at.is_some() => break,
                change = self.watcher.changed() => change?,
            };
            self.note(change);
        }
        if let Some((Changed::Config, _)) = self.changed.take() {
            return Ok(Wake::Reload { config: self.load(), is_forced: false });
        }
        // A directory or a link on the way to a file may have come or gone.
        self.watch();
        Ok(Wake::Look)
    }
}

fn files_of(config: &Config, disk: &dyn Disk) -> Vec<PathBuf> {
    // An `apply` beside the daemon changes the records, and with them the daemon's timers.
    let mut files = vec![config.state_dir.join(RECORDS).join(ANY)];
    for declaration in &config.declarations {
        for output in &declaration.outputs {
            match &output.place {
                Place::File(path) => files.push(path.clone()),
                Place::Trust(Store::System) => {
                    files.extend(SYSTEMS.iter().map(|system| Path::new(system.anchors).join(ANY)))
                }
                Place::Trust(store @ Store::Database(_)) => files.extend(store.locate(disk)),
                Place::Trust(store) => files.extend(store.locate(disk).map(|dir| dir.join(ANY))),
            }
            if let Format::Keystore(Keystore { password: Password::File(path), .. }) =
                &output.format
            {
                files.push(path.clone());
            }
        }
        for source in declaration.inputs() {
            match source {
                Source::File(path) => files.push(path.clone()),
                Source::System => files.extend(SYSTEMS.iter().map(|system| system.bundle.into())),
                _ => {}
            }
        }
    }
    files.sort();
    files.dedup();
    files
}
