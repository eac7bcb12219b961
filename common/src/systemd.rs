//! What a daemon tells systemd, and how it writes to the journal. Elsewhere this does nothing.

use std::io::{self, Write};

use sd_notify::NotifyState;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

/// The variables that systemd means for the daemon alone, not for the commands that it runs.
pub const VARIABLES: [&str; 4] =
    ["NOTIFY_SOCKET", "WATCHDOG_PID", "WATCHDOG_USEC", "JOURNAL_STREAM"];

/// Says that the daemon has started. If the unit has a watchdog, a task then feeds it, so that a
/// runtime which has stopped running its tasks is restarted.
pub fn ready() {
    notify(NotifyState::Ready);
    if let Some(limit) = sd_notify::watchdog_enabled() {
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(limit / 2).await;
                notify(NotifyState::Watchdog);
            }
        });
    }
}

/// Shows the unit as reloading while `reload` runs.
pub fn reloading<T>(reload: impl FnOnce() -> T) -> T {
    notify(NotifyState::Reloading);
    let result = reload();
    notify(NotifyState::Ready);
    result
}

fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(std::slice::from_ref(&state)) {
        tracing::warn!("cannot tell systemd {state}: {error}");
    }
}

/// Standard error, where the journal reads it.
pub(crate) struct Journal;

impl Journal {
    /// The variable is inherited by processes whose output goes elsewhere, so it must name ours.
    pub(crate) fn find() -> Option<Self> {
        let stream = std::env::var("JOURNAL_STREAM").ok()?;
        let ours = nix::sys::stat::fstat(io::stderr()).ok()?;
        (stream == format!("{}:{}", ours.st_dev, ours.st_ino)).then_some(Self)
    }

    pub(crate) fn at(&self, level: Level) -> Entries {
        Entries(match level {
            Level::ERROR => b"<3>",
            Level::WARN => b"<4>",
            Level::INFO => b"<6>",
            _ => b"<7>",
        })
    }
}

impl MakeWriter<'_> for Journal {
    type Writer = Entries;

    fn make_writer(&self) -> Entries {
        self.at(Level::INFO)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Entries {
        self.at(*event.level())
    }
}

/// Takes whole lines and puts a priority before each, so that no text can choose its own.
pub(crate) struct Entries(&'static [u8]);

impl Write for Entries {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        let lines = text.split_inclusive(|&byte| byte == b'\n');
        let marked: Vec<_> = lines.flat_map(|line| [self.0, line]).collect();
        io::stderr().write_all(&marked.concat()).map(|()| text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
