//! `certmine init`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use certmine_common::config::Sources;
use certmine_common::endpoint::{Endpoint, MASTER_PORT};
use certmine_common::files;
use certmine_common::name::Name;
use certmine_common::program::{note, print, print_json};
use certmine_common::text::texts;
use serde_json::json;
use toml::Value;

use crate::config::{self, Config};
use crate::context::Master;
use crate::state_dir::StateDir;

#[derive(clap::Args)]
pub(super) struct Init {
    /// A name or an address of this master; repeat it for more [default: this host's name]
    #[arg(long = "name", value_name = "HOST", value_parser = Name::host)]
    names: Vec<Name>,
    /// Where to listen for agents [default: port 7443 on every address]
    #[arg(long, value_name = "ADDR", value_parser = config::listen_address)]
    listen: Option<SocketAddr>,
    /// Where to keep the store and the key file [default: /var/lib/certmine]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

const POLICIES: &str = r#"
# A host gets a certificate for its own ID.
[policy.host]
ca = "main"
names = ["{id}"]

# Anything else waits for `certmine request approve`.
[policy.reviewed]
ca = "main"
approval = "manual"
any_name = true
"#;

impl Init {
    pub(super) async fn run(self, path: &Path, json: bool) -> Result<()> {
        let is_new =
            !path.try_exists().with_context(|| format!("cannot read {}", path.display()))?;
        if is_new {
            let text = self.text()?;
            Config::parse(&Sources::from_texts([(text.clone(), path.into())]), path)?;
            write_config(path, &text)?;
        }
        let config = Config::load(path)?;
        if !self.agrees_with(&config)? {
            note(format_args!(
                "{} exists and was left as it is, though it differs from these options; edit it to change them",
                path.display()
            ));
        }
        let master = Endpoint {
            host: config.names[0].to_string(),
            port: config.listen.map_or(MASTER_PORT, |listen| listen.port()),
        };
        let state_dir = config.state_dir.clone();
        StateDir(&state_dir).become_owner()?;
        let (pin, made) = Master::init(config, &crate::actor::own()).await?;
        if json {
            return print_json(
                &json!({ "pin": pin, "changed": made || is_new, "config": path, "state_dir": state_dir }),
            );
        }
        match made {
            true => print(format_args!(
                "Made the fleet CA and the CA \"main\" in {}, configured by {}.\n\
                 Keep a copy of master.key from there: the CAs' keys are encrypted with it.",
                state_dir.display(),
                path.display()
            )),
            false => print("This master is already set up; nothing was changed."),
        }?;
        print(format_args!(
            "\nPin: {pin}\n\nStart it with `systemctl enable --now certmine` or `certmine serve`, then on each host run:\n  certmine-agent join {master} --pin {pin}"
        ))
    }

    fn text(&self) -> Result<String> {
        let mut names = texts(&self.names);
        if names.is_empty() {
            let host = nix::unistd::gethostname()?;
            names.push(
                Name::host(&host.to_string_lossy())
                    .context("this host's name will not do; give one with --name")?
                    .to_string(),
            );
        }
        let state_dir = std::path::absolute(
            self.state_dir.as_deref().unwrap_or(config::DEFAULT_STATE_DIR.as_ref()),
        )?;
        let listen = match self.listen {
            Some(listen) => format!("listen = \"{listen}\""),
            None => format!(
                "# listen = \"127.0.0.1:{MASTER_PORT}\"  # port {MASTER_PORT} on every address when absent"
            ),
        };
        Ok(format!(
            "{listen}\nnames = {}\nstate_dir = {}\n{POLICIES}",
            Value::from(names),
            Value::try_from(state_dir)?
        ))
    }

    fn agrees_with(&self, config: &Config) -> Result<bool> {
        let state_dir = self.state_dir.as_ref().map(std::path::absolute).transpose()?;
        Ok(self.names.iter().all(|name| config.names.contains(name))
            && self.listen.is_none_or(|listen| Some(listen) == config.listen)
            && state_dir.is_none_or(|dir| dir == config.state_dir))
    }
}

pub(super) fn write_config(path: &Path, text: &str) -> Result<()> {
    files::write(path, text.as_bytes(), 0o644).with_context(|| {
        format!(
            "cannot write {}; run this as root, or name another file with --config",
            path.display()
        )
    })
}
