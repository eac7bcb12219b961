//! The `certmine-agent` command.

mod join;
mod pass;
mod salt;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use certmine_common::program::{self, Exit, LogOptions, print, print_json};
use certmine_common::text::count;
use certmine_common::time::Span;
use clap::{Parser, Subcommand};
use serde_json::json;

use crate::config::Config;
use crate::daemon::{self, HostWakes};
use crate::disk::HostDisk;

/// Keeps this host's certificates and trust current.
#[derive(Parser)]
#[command(
    name = "certmine-agent",
    version,
    after_help = "\
Examples:
  certmine-agent join pki.example.com --pin sha256:…
  certmine-agent apply --dry-run
  certmine-agent run

Exit codes: 0 done, 1 failed, 2 wrong usage, 3 waiting for an operator, a CA or a turn"
)]
pub struct Cli {
    /// The configuration. The *.toml files in the .d directory beside it are read too
    #[arg(long, global = true, value_name = "FILE", env = "CERTMINE_AGENT_CONFIG")]
    #[arg(default_value = "/etc/certmine/agent.toml")]
    config: PathBuf,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Enrol this host with a master, and write agent.toml if there is none
    #[command(after_help = "\
Examples:
  certmine-agent join pki.example.com --token-file /run/join-token
  certmine-agent join pki.example.com --pin sha256:… --id web1.example.com --wait")]
    Join(join::Arguments),
    /// Keep everything current until stopped
    #[command(after_help = "\
SIGHUP reads the configuration again and retries whatever has failed.

Example:
  certmine-agent run --log-level warn")]
    Run(LogOptions),
    /// Bring everything up to date once, and say what changed
    #[command(after_help = "\
It is safe beside a running daemon.

Examples:
  certmine-agent apply --dry-run
  certmine-agent apply --json | jq .changed")]
    Apply {
        /// Only say what would change
        #[arg(long)]
        dry_run: bool,
        /// How long to wait for an order at an outside CA
        #[arg(long, value_name = "DURATION", default_value = "3m")]
        timeout: Span,
    },
    /// Show what is in place, without asking the master
    #[command(
        after_help = "Example:\n  certmine-agent status --json | jq '.declarations[].not_after'"
    )]
    Status,
    /// Validate the configuration
    #[command(after_help = "Example:\n  certmine-agent check --config ./agent.toml")]
    Check,
    /// Print the declarations for a Salt pillar, and what could not be carried over
    #[command(
        after_help = "Example:\n  certmine-agent import-salt pillar.sls > /etc/certmine/agent.d/salt.toml"
    )]
    ImportSalt {
        /// A pillar of salt-formula-salt, in YAML
        file: PathBuf,
    },
}

pub fn main() -> ExitCode {
    program::finish(execute(Cli::parse()))
}

fn execute(Cli { config, json, command }: Cli) -> Result<Exit> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        match command {
            Command::Join(arguments) => join::join(arguments, &config, json).await,
            Command::Run(log) => run(&config, &log, json).await,
            Command::Apply { dry_run, timeout } => {
                pass::apply(&load(&config)?, dry_run, timeout, json).await
            }
            Command::Status => pass::status(&load(&config)?, json).await,
            Command::ImportSalt { file } => salt::import(&file, json),
            Command::Check => check(&config, json),
        }
    });
    // A name lookup that hangs must not keep the process.
    runtime.shutdown_background();
    result
}

fn load(path: &Path) -> Result<Config> {
    Config::load(path).map_err(|error| with_next_step(error.into(), path))
}

fn with_next_step(error: anyhow::Error, config: &Path) -> anyhow::Error {
    match config.try_exists() {
        Ok(false) => anyhow::anyhow!("{error}; run `certmine-agent join` first, or pass --config"),
        _ => error,
    }
}

async fn run(path: &Path, log: &LogOptions, json: bool) -> Result<Exit> {
    log.start(json);
    let disk = Arc::new(HostDisk::default());
    let (wakes, config) =
        HostWakes::start(path, disk.clone()).map_err(|error| with_next_step(error, path))?;
    daemon::run(config, disk, wakes).await?;
    Ok(Exit::Done)
}

fn check(path: &Path, json: bool) -> Result<Exit> {
    let config = load(path)?;
    let names: Vec<_> = config.declarations.iter().map(|declaration| &declaration.name).collect();
    match json {
        true => print_json(&json!({ "valid": true, "declarations": names }))?,
        false => {
            print(format!("{} is valid: {}", path.display(), count(names.len(), "declaration")))?
        }
    }
    Ok(Exit::Done)
}
