//! The `certmine` command.

mod agent;
mod backup;
mod ca;
mod cert;
mod console;
mod events;
mod group;
mod init;
mod mine;
mod request;
mod rotate;
mod status;
mod table;
mod token;
mod wait;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use certmine_common::program::{self, Exit, LogOptions, print, print_json};
use certmine_common::text::count;
use clap::{Parser, Subcommand};
use serde_json::json;

use self::console::Console;
use crate::config::{self, Config};
use crate::state_dir::StateDir;

/// The master of a certmine fleet, and the commands to operate it
#[derive(Parser)]
#[command(name = "certmine", version, after_help = AFTER_HELP)]
pub struct Cli {
    /// The master's configuration
    #[arg(long, global = true, env = "CERTMINE_CONFIG", default_value = config::DEFAULT_PATH, value_name = "FILE", display_order = 900)]
    config: PathBuf,
    /// Print JSON, for scripts
    #[arg(long, global = true, display_order = 901)]
    json: bool,
    /// Go ahead without asking
    #[arg(long, short, global = true, display_order = 902)]
    yes: bool,
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "\
A first run:
  certmine init --name pki.example.com
  certmine serve
  certmine agent accept web1.example.com    (after `certmine-agent join` on that host)
  certmine status

Exit codes: 0 done or nothing to do, 1 failed, 2 wrong usage, 3 still waiting.";

#[derive(Subcommand)]
enum Command {
    /// Write master.toml, and make the fleet CA and the CA "main"
    #[command(after_help = "Example:\n  certmine init --name pki.example.com --name 10.0.0.5")]
    Init(init::Init),
    /// Run the master; SIGHUP reloads its configuration
    #[command(after_help = "Example:\n  certmine serve --log-level debug")]
    Serve(LogOptions),
    /// Print the fingerprint by which hosts know this master
    #[command(
        after_help = "Example:\n  ssh web1 certmine-agent join pki.example.com --pin \"$(certmine pin)\""
    )]
    Pin,
    /// Validate the configuration
    #[command(after_help = "Example:\n  certmine check && systemctl reload certmine")]
    Check,
    /// Make a master from a backup; it never overwrites one
    #[command(after_help = backup::EXAMPLES)]
    Restore(backup::Archive),
    #[command(flatten)]
    Remote(Remote),
}

/// The commands that go through the running master.
#[derive(Subcommand)]
enum Remote {
    /// Show what needs attention, then the state of the fleet
    #[command(after_help = "Example:\n  certmine status --json | jq '.attention[]'")]
    Status,
    /// List, accept, label and revoke hosts
    #[command(subcommand, after_help = agent::EXAMPLES)]
    Agent(agent::Command),
    /// Make tokens with which hosts join without an approval
    #[command(subcommand, after_help = token::EXAMPLES)]
    Token(token::Command),
    /// Approve and deny the requests that wait for an operator
    #[command(subcommand, after_help = request::EXAMPLES)]
    Request(request::Command),
    /// List, sign, renew and revoke certificates
    #[command(subcommand, after_help = cert::EXAMPLES)]
    Cert(cert::Command),
    /// List, create and rotate CAs
    #[command(subcommand, after_help = ca::EXAMPLES)]
    Ca(ca::Command),
    /// Publish CA certificates to the fleet
    #[command(subcommand, after_help = mine::EXAMPLES)]
    Mine(mine::Command),
    /// Show whose turn it is to reload, and resume a halted group
    #[command(subcommand, after_help = group::EXAMPLES)]
    Group(group::Command),
    /// Write all of the master's state to an encrypted file
    #[command(after_help = backup::EXAMPLES)]
    Backup(backup::Archive),
    /// Print the audit log
    #[command(after_help = events::EXAMPLES)]
    Events(events::Events),
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let mut runtime = match cli.command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let result = runtime
        .enable_all()
        .build()
        .context("cannot start")
        .and_then(|runtime| runtime.block_on(cli.run()));
    // The master's own words, without gRPC's wrapping.
    program::finish(result.map_err(|error| match error.downcast_ref::<tonic::Status>() {
        Some(status) if std::error::Error::source(status).is_some() => {
            anyhow!("the connection to the master was lost")
        }
        Some(status) => {
            let context = error.chain().take_while(|cause| !cause.is::<tonic::Status>());
            anyhow!(
                "{}{}",
                context.map(|cause| format!("{cause}: ")).collect::<String>(),
                status.message()
            )
        }
        None => error,
    }))
}

impl Cli {
    async fn run(self) -> Result<Exit> {
        match self.command {
            Command::Init(init) => init.run(&self.config, self.json).await?,
            Command::Serve(log) => {
                log.start(self.json);
                crate::server::serve(&self.config).await?;
            }
            Command::Restore(archive) => archive.restore(&self.config, self.json).await?,
            Command::Pin => {
                let pin = StateDir(&config::state_dir(&self.config)?)
                    .pin()?
                    .context("this master has no pin yet; run `certmine init`")?;
                if self.json { print_json(&json!({ "pin": pin })) } else { print(pin) }?;
            }
            Command::Check => {
                let Config { policies, groups, .. } = Config::load(&self.config)?;
                match self.json {
                    true => print_json(
                        &json!({ "valid": true, "policies": Vec::from_iter(policies.keys()), "groups": Vec::from_iter(groups.keys()) }),
                    ),
                    false => print(format_args!(
                        "{} is valid, with {}",
                        self.config.display(),
                        count(policies.len() + groups.len(), "rule")
                    )),
                }?;
            }
            Command::Remote(command) => {
                return command
                    .run(&mut Console::connect(&self.config, self.json, self.yes).await?)
                    .await;
            }
        }
        Ok(Exit::Done)
    }
}

impl Remote {
    async fn run(self, console: &mut Console) -> Result<Exit> {
        match self {
            Self::Status => status::run(console).await,
            Self::Agent(command) => command.run(console).await,
            Self::Token(command) => command.run(console).await,
            Self::Request(command) => command.run(console).await,
            Self::Cert(command) => command.run(console).await,
            Self::Ca(command) => command.run(console).await,
            Self::Mine(command) => command.run(console).await,
            Self::Group(command) => command.run(console).await,
            Self::Backup(archive) => archive.backup(console).await,
            Self::Events(command) => command.run(console).await,
        }
    }
}

#[test]
fn the_command_line_is_consistent() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
