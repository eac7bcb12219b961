//! `certmine login`, and the connection of an operator on another machine.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use certmine_common::certificate::Certificate;
use certmine_common::channel::Channel;
use certmine_common::endpoint::Endpoint;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::key::{KeyType, PrivateKey};
use certmine_common::material::Material;
use certmine_common::name::Handle;
use certmine_common::program::{Exit, note, print, print_json};
use certmine_common::subject::Subject;
use certmine_common::text::printable;
use certmine_common::tls::{self, Holder, Trust};
use certmine_common::{csr, files};
use certmine_proto::logins_client::LoginsClient;
use certmine_proto::{LoginReply, LoginRequest};
use serde::{Deserialize, Serialize};
use serde_json::json;
use zeroize::Zeroizing;

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine login pki.example.com --pin sha256:… --name alice
  certmine operator accept alice --role approver --fingerprint sha256:…    (an admin)
  certmine status";

const VERSION: u32 = 1;

#[derive(clap::Args)]
pub(super) struct Login {
    /// The master, as HOST or HOST:PORT
    #[arg(value_name = "ADDR")]
    master: Endpoint,
    /// What `certmine pin` prints on the master
    #[arg(long, value_name = "P")]
    pin: Fingerprint,
    /// Your name in the audit log
    #[arg(long)]
    name: Handle,
}

impl Login {
    /// Safe to repeat: the key stays, whatever else changes.
    pub(super) async fn run(self, path: &Path, json: bool) -> Result<Exit> {
        let Self { master, pin, name } = self;
        // A wrong address or pin must not replace a login that works.
        let channel = dial(&master, Trust::Pin(pin), None).await?;
        let saved = Saved::update(path, |old| {
            let key =
                old.map_or_else(|| PrivateKey::generate(KeyType::default()), |old| Ok(old.key))?;
            Ok(Saved { version: VERSION, master, name, key, pin, roots: Vec::new(), revision: 0 })
        })?;
        let role = saved.prove(channel, path).await?.map(|(_, role, _)| role);
        let Saved { name, master, key, .. } = &saved;
        match (json, &role) {
            (true, _) => print_json(&json!({
                "name": name,
                "state": if role.is_some() { "accepted" } else { "pending" },
                "role": role,
                "fingerprint": key.public_key()?.fingerprint(),
            })),
            (false, Some(role)) => print(format_args!("{name} is {role} at {master}")),
            (false, None) => print(saved.pending()?),
        }?;
        Ok(if role.is_some() { Exit::Done } else { Exit::Waiting })
    }
}

/// `certmine/login.json` in the user's directory for configuration.
pub(super) fn default_path() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let dir = named.filter(|dir| dir.is_absolute());
    Some(dir.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("certmine/login.json"))
}

/// Gets a new identity for each command, so that none is ever expired or from a retired root.
pub(super) async fn connect(path: &Path) -> Result<Channel> {
    let missing = || format!("there is no login in {}; run `certmine login`", path.display());
    let saved = Saved::load(path)?.with_context(missing)?;
    let channel = dial(&saved.master, saved.trust(), None).await?;
    let Some((identity, _, trust)) = saved.prove(channel, path).await? else {
        bail!(saved.pending()?)
    };
    dial(&saved.master, trust, Some((&saved.key, &identity))).await
}

async fn dial(
    master: &Endpoint,
    trust: Trust,
    identity: Option<(&PrivateKey, &Certificate)>,
) -> Result<Channel> {
    let channel = Channel::connect(master, tls::client_config(trust, identity)?).await;
    channel.with_context(|| format!("cannot reach the master at {master}"))
}

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    master: Endpoint,
    name: Handle,
    /// The same for life: it is what the admin accepted.
    key: PrivateKey,
    /// How to know the master until the fleet's roots have arrived.
    pin: Fingerprint,
    roots: Vec<Certificate>,
    revision: u64,
}

impl Saved {
    fn load(path: &Path) -> Result<Option<Self>> {
        let shown = path.display();
        let bytes = files::if_found(std::fs::read(path).map(Zeroizing::new));
        let Some(bytes) = bytes.with_context(|| format!("cannot read {shown}"))? else {
            return Ok(None);
        };
        // The parser's own message could quote the key.
        let saved = serde_json::from_slice(&bytes).ok().filter(|it: &Self| it.version == VERSION);
        saved.map(Some).ok_or_else(|| {
            anyhow!("{shown} is damaged, or from a newer certmine; move it away to log in anew")
        })
    }

    /// Commands may run side by side, so each change is made under a lock on the directory.
    fn update(path: &Path, change: impl FnOnce(Option<Self>) -> Result<Self>) -> Result<Self> {
        let cannot = || format!("cannot write {}", path.display());
        let path = std::path::absolute(path)?;
        let dir = path.parent().with_context(cannot)?;
        DirBuilder::new().recursive(true).mode(0o700).create(dir).with_context(cannot)?;
        let lock = File::open(dir).with_context(cannot)?;
        lock.lock().with_context(cannot)?;
        let saved = change(Self::load(&path)?)?;
        let bytes = Zeroizing::new(serde_json::to_vec(&saved)?);
        files::write(&path, &bytes, 0o600).with_context(cannot)?;
        Ok(saved)
    }

    fn trust(&self) -> Trust {
        if self.roots.is_empty() { Trust::Pin(self.pin) } else { Trust::Roots(self.roots.clone()) }
    }

    /// Proves the key to the master. If it is accepted, returns its identity, its role, and how to
    /// know the master from now on.
    async fn prove(
        &self,
        channel: Channel,
        path: &Path,
    ) -> Result<Option<(Certificate, String, Trust)>> {
        let mark = Holder::Operator(self.name.clone()).mark();
        let csr = csr::create(&self.key, &Subject::default(), &[mark])?.into();
        let reply = LoginsClient::new(channel).login(LoginRequest { csr }).await?.into_inner();
        let LoginReply { certificate, role, fleet: Some(fleet) } = reply else { return Ok(None) };
        let mut trust = self.trust();
        if fleet.revision > self.revision {
            let roots = Material::read(&fleet.content)?.certificates;
            trust = Trust::Roots(roots.clone());
            let kept =
                Self::update(path, |now| match now.context("the login has been removed")? {
                    now if now.pin != self.pin || now.revision > fleet.revision => Ok(now),
                    now => Ok(Self { roots, revision: fleet.revision, ..now }),
                });
            // A login that is mounted read-only still works.
            if let Err(error) = kept {
                note(format_args!("warning: the fleet's roots were not saved: {error:#}"));
            }
        }
        Ok(Some((Certificate::from_der(certificate.into())?, printable(&role, 20), trust)))
    }

    fn pending(&self) -> Result<String> {
        let (name, key) = (&self.name, self.key.public_key()?.fingerprint());
        Ok(format!(
            "{name} is pending; ask an admin to run\n  certmine operator accept {name} --role ROLE --fingerprint {key}"
        ))
    }
}
