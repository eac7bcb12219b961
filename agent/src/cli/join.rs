//! `join`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use certmine_common::config::read_file;
use certmine_common::endpoint::Endpoint;
use certmine_common::files;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::AgentId;
use certmine_common::program::{Exit, note, print, print_json};
use certmine_common::text::{self, list};
use certmine_common::token::Token;
use serde_json::json;

use crate::config::{self, Config, DEFAULT_STATE_DIR};
use crate::disk::HostDisk;
use crate::join::{Applicant, Standing};
use crate::state::{Identity, State, cannot};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("proof").required(true))]
pub(super) struct Arguments {
    /// The master, as HOST or HOST:PORT
    #[arg(value_name = "ADDR")]
    master: Endpoint,
    /// From `certmine token create`. The host is accepted at once
    // A string, since clap would quote a mistyped token in its error.
    #[arg(long, group = "proof")]
    token: Option<String>,
    /// Read the token from this file, which keeps it out of the process list
    #[arg(long, group = "proof", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// From `certmine pin`. An operator then accepts the host
    #[arg(long, group = "proof")]
    pin: Option<String>,
    /// This host's ID [default: its FQDN]
    #[arg(long)]
    id: Option<AgentId>,
    /// Where to keep the identity and the issued keys [default: /var/lib/certmine-agent]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Wait until an operator has decided
    #[arg(long)]
    wait: bool,
}

impl Arguments {
    fn proof(&self) -> Result<(Fingerprint, Option<Token>)> {
        let token: Token = match (&self.token, &self.token_file) {
            (Some(token), _) => token.parse()?,
            (_, Some(path)) => text::decode(&read_file(path, 4096)?).parse()?,
            _ => return Ok((self.pin.as_deref().unwrap_or_default().parse()?, None)),
        };
        Ok((token.pin, Some(token)))
    }

    fn agree_with(&self, config: &Config) -> Result<()> {
        let masters = list(&config.masters);
        ensure!(
            config.masters.contains(&self.master),
            "its master is {masters}, not {}",
            self.master
        );
        if let (Some(given), Some(id)) = (&self.id, &config.id) {
            ensure!(given == id, "its id is {id}, not {given}");
        }
        if let Some(given) = &self.state_dir {
            let (given, dir) = (std::path::absolute(given)?, &config.state_dir);
            ensure!(given == *dir, "its state_dir is {}, not {}", dir.display(), given.display());
        }
        Ok(())
    }
}

pub(super) async fn join(arguments: Arguments, path: &Path, json: bool) -> Result<Exit> {
    let (pin, token) = arguments.proof()?;
    let existing = path.exists().then(|| Config::load(path)).transpose()?;
    let (state_dir, configured_id) = match &existing {
        Some(config) => {
            arguments.agree_with(config).with_context(|| {
                format!(
                    "{} exists and disagrees with the arguments, so change one of them",
                    path.display()
                )
            })?;
            (config.state_dir.clone(), config.id.clone())
        }
        None => {
            (std::path::absolute(arguments.state_dir.unwrap_or(DEFAULT_STATE_DIR.into()))?, None)
        }
    };
    HostDisk::make_private(&state_dir).with_context(|| cannot("create", &state_dir))?;
    let disk = &HostDisk::default();
    let joined = Identity::find(State { disk, dir: &state_dir, is_read_only: true })?;
    let id = match arguments.id.or(configured_id).or(joined.map(|identity| identity.id)) {
        Some(id) => id,
        None => default_id().context("this host's name makes no ID; pass --id")?,
    };
    let applicant =
        Applicant { disk, state_dir: &state_dir, master: arguments.master, id, pin, token };

    let fingerprint = applicant.prepare().await?;
    let mut standing = applicant.ask().await?;
    let say = |line: String| if json { Ok(()) } else { print(line) };
    if existing.is_none() {
        write_config(path, &applicant).with_context(|| cannot("write", path))?;
        say(format!("wrote {}", path.display()))?;
    }
    say(format!("the key of {} has the fingerprint {fingerprint}", applicant.id))?;
    if let Standing::Waiting(why) = &standing {
        if json {
            note(why)
        } else {
            print(why)?
        }
        if arguments.wait {
            applicant.wait().await?;
            standing = Standing::Accepted;
        }
    }
    let (state, exit) = match standing {
        Standing::Accepted => ("accepted", Exit::Done),
        Standing::Waiting(_) => ("pending", Exit::Waiting),
    };
    if json {
        print_json(&json!({ "id": applicant.id, "state": state, "fingerprint": fingerprint }))?;
    } else if exit == Exit::Done {
        print(format!(
            "{} is accepted; next, start the service certmine-agent, or run `certmine-agent run` or `apply`",
            applicant.id
        ))?;
    }
    Ok(exit)
}

fn default_id() -> Result<AgentId> {
    let name = config::fqdn().or_else(|_| config::hostname())?;
    ensure!(name.split('.').next() != Some("localhost"), "it is {name}");
    Ok(name.parse()?)
}

fn write_config(
    path: &Path,
    Applicant { master, id, state_dir, .. }: &Applicant<'_>,
) -> Result<()> {
    let state_dir =
        toml::Value::from(state_dir.to_str().context("the state directory's name is not UTF-8")?);
    let text = format!(
        r#"master = ["{master}"]
id = "{id}"
state_dir = {state_dir}

# Declare certificates, bundles and trust here, or in *.toml files in the .d directory beside this.
#
# [cert.web]
# key_file = "/etc/ssl/private/web.key"
# cert_file = "/etc/ssl/certs/web.crt"
# reload = ["systemctl", "reload", "nginx"]
"#
    );
    Ok(files::write(path, text.as_bytes(), 0o644)?)
}
