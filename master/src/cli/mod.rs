//! The `certmine` command.

mod agent;
mod backup;
mod ca;
mod cert;
mod console;
mod events;
mod group;
mod import;
mod init;
mod login;
mod mine;
mod operator;
mod policy;
mod request;
mod rotate;
mod salt;
mod status;
mod table;
mod token;
mod wait;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use certmine_common::program::{self, Exit, LogOptions, print, print_json};
use certmine_common::text::count;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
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
    /// Use the master of this login [default: ~/.config/certmine/login.json, if it exists and no
    /// configuration is named]
    #[arg(long, global = true, env = "CERTMINE_LOGIN", value_name = "FILE", display_order = 900)]
    login: Option<PathBuf>,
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
    /// Print the policies for a Salt pillar, and what could not be carried over
    #[command(
        after_help = "Example:\n  certmine import-salt pillar.sls > /etc/certmine/master.d/salt.toml"
    )]
    ImportSalt {
        /// A pillar of salt-formula-salt, in YAML
        file: PathBuf,
    },
    /// Make a master from a backup; it never overwrites one
    #[command(after_help = backup::EXAMPLES)]
    Restore(backup::Archive),
    /// Make a key on this machine, with which to operate a master elsewhere
    #[command(after_help = login::EXAMPLES)]
    Login(login::Login),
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
    /// List, create, import and rotate CAs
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
    /// Try a request against the policies
    #[command(subcommand, after_help = policy::EXAMPLES)]
    Policy(policy::Command),
    /// List, accept and revoke those who operate the master from elsewhere
    #[command(subcommand, after_help = operator::EXAMPLES)]
    Operator(operator::Command),
    /// Print or verify the audit log
    #[command(after_help = events::EXAMPLES)]
    Events(events::Events),
}

pub fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // What is typed outranks the environment, and that a login in its usual place.
    let (config, login) = (matches.value_source("config"), matches.value_source("login"));
    if login.is_none() && config == Some(ValueSource::DefaultValue) {
        cli.login = login::default_path().filter(|path| path.exists());
    } else if login < config && !matches!(cli.command, Command::Login(_)) {
        cli.login = None;
    }
    let mut runtime = match cli.command {
        Command::Serve(_) => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let result = runtime
        .enable_all()
        .thread_name("certmine")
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
            Command::ImportSalt { file } => salt::import(&file, self.json)?,
            Command::Pin => {
                let pin = StateDir(&config::state_dir(&self.config)?)
                    .pin()?
                    .context("this master has no pin yet; run `certmine init`")?;
                if self.json { print_json(&json!({ "pin": pin })) } else { print(pin) }?;
            }
            Command::Check => {
                let Config { policies, groups, publications, .. } = Config::load(&self.config)?;
                match self.json {
                    true => print_json(
                        &json!({ "valid": true, "policies": Vec::from_iter(policies.keys()), "groups": Vec::from_iter(groups.keys()) }),
                    ),
                    false => print(format_args!(
                        "{} is valid, with {}",
                        self.config.display(),
                        count(policies.len() + groups.len() + publications.len(), "rule")
                    )),
                }?;
            }
            Command::Login(command) => {
                let path = self.login.or_else(login::default_path);
                let path = path.context("there is no home directory; name a file with --login")?;
                return command.run(&path, self.json).await;
            }
            Command::Remote(command) => {
                let channel = match &self.login {
                    Some(path) => login::connect(path).await?,
                    None => Console::socket(&self.config).await?,
                };
                return command.run(&mut Console::new(channel, self.json, self.yes)).await;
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
            Self::Policy(command) => command.run(console).await,
            Self::Operator(command) => command.run(console).await,
            Self::Events(command) => command.run(console).await,
        }
    }
}

#[test]
fn the_command_line_is_consistent() {
    Cli::command().debug_assert();
}
