//! What both programs do alike: exit codes, output and logs.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use tracing::Level;
use tracing::level_filters::LevelFilter;

use crate::systemd::Journal;

/// How a command ended. clap exits with 2 on wrong usage by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    /// For an approval or for other hosts.
    Waiting = 3,
}

/// Turns a command's result into the process's, and prints its error.
pub fn finish(result: anyhow::Result<Exit>) -> ExitCode {
    let exit = result.unwrap_or_else(|error| {
        if error.is::<ReaderLeft>() {
            return Exit::Done;
        }
        let line = format!("error: {error:#}");
        match Journal::find() {
            Some(journal) => drop(journal.at(Level::ERROR).write_all((line + "\n").as_bytes())),
            None => note(line),
        }
        if error.is::<WrongUsage>() { Exit::Usage } else { Exit::Failed }
    });
    ExitCode::from(exit as u8)
}

/// Wrong usage that clap cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct WrongUsage(pub &'static str);

/// Standard output went to a program that has read enough, such as `head`.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
struct ReaderLeft;

/// Writes a line to standard output. Unlike `println!`, it does not panic on a closed pipe.
pub fn print(line: impl Display) -> anyhow::Result<()> {
    write(format!("{line}\n").as_bytes())
}

pub fn write(bytes: &[u8]) -> anyhow::Result<()> {
    io::stdout().write_all(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => ReaderLeft.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    })
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// Writes a line for people to standard error, where a failure has nowhere to be reported.
pub fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// The options of a command that keeps running.
#[derive(Clone, Debug, clap::Args)]
pub struct LogOptions {
    /// The least important messages to log: error, warn, info or debug
    #[arg(long, env = "CERTMINE_LOG", default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
}

impl LogOptions {
    /// Starts logging to standard error.
    pub fn start(&self, json: bool) {
        use tracing_subscriber::prelude::*;

        let ours =
            tracing_subscriber::filter::Targets::new().with_target("certmine", self.log_level);
        let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
        let lines = match (Journal::find(), json) {
            (None, false) => lines.boxed(),
            (None, true) => lines.json().flatten_event(true).boxed(),
            // The journal keeps the time and the level itself.
            (Some(journal), false) => {
                lines.with_writer(journal).without_time().with_level(false).boxed()
            }
            (Some(journal), true) => lines.with_writer(journal).json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines.with_filter(ours)).init();
    }
}
