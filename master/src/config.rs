//! `master.toml`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use certmine_common::config::{Sources, Tables};
use certmine_common::endpoint::Endpoint;
use certmine_common::name::{DnsName, Handle, Name};
use certmine_common::text::quoted;
use certmine_common::time::Span;
use certmine_common::{Invalid, invalid};
use serde::Deserialize;
use toml::Spanned;

use crate::outside::ca;
use crate::policy::{Policy, Rule};

pub const DEFAULT_PATH: &str = "/etc/certmine/master.toml";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/certmine";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    listen: Option<Spanned<String>>,
    names: Spanned<Vec<Name>>,
    state_dir: Option<PathBuf>,
    http_listen: Option<Spanned<String>>,
    http_url: Option<Spanned<String>>,
    metrics_listen: Option<Spanned<String>>,
    identity_lifetime: Option<Span>,
    crl_lifetime: Option<Span>,
    silent_after: Option<Span>,
    reload_grace: Option<Span>,
    #[serde(default)]
    retention: Retention,
    #[serde(default)]
    ca: BTreeMap<Handle, ca::Config>,
    #[serde(default)]
    policy: Tables<Handle, Policy>,
    #[serde(default)]
    group: BTreeMap<Handle, Rule>,
    #[serde(default)]
    publish: BTreeMap<Handle, Rule>,
}

#[derive(Clone, Debug)]
pub struct Config {
    /// `None` is the default port on every address.
    pub listen: Option<SocketAddr>,
    pub names: Vec<Name>,
    pub state_dir: PathBuf,
    pub http_listen: Option<SocketAddr>,
    /// Where certificates say that their CA and its CRL are, without a final slash.
    pub http_url: Option<String>,
    pub metrics_listen: Option<SocketAddr>,
    pub identity_lifetime: Span,
    pub crl_lifetime: Span,
    /// How long an agent may be away before `status` says so.
    pub silent_after: Span,
    /// How long a service may take to act on a reload whose command has returned.
    pub reload_grace: Span,
    pub retention: Retention,
    /// The CAs that are not the master's own.
    pub outside: BTreeMap<Handle, ca::Config>,
    pub policies: BTreeMap<Handle, Policy>,
    pub groups: BTreeMap<Handle, Rule>,
    pub publications: BTreeMap<Handle, Rule>,
    /// The text of all this, for backups.
    pub sources: Sources,
}

/// How long the store keeps what is over.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub events: Span,
    /// After they expire.
    pub certificates: Span,
    pub requests: Span,
    /// After they expire.
    pub tokens: Span,
    /// Claims and requests that nobody has decided.
    pub pending: Span,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            // A yearly audit finds the whole year.
            events: Span::days(400),
            certificates: Span::days(90),
            requests: Span::days(90),
            tokens: Span::days(30),
            pending: Span::days(30),
        }
    }
}

impl Retention {
    /// The time between two rounds of pruning.
    pub fn interval(&self) -> Span {
        let Self { events, certificates, requests, tokens, pending } = *self;
        [events, certificates, requests, tokens, pending]
            .into_iter()
            .fold(Span::hours(1), Span::min)
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Invalid> {
        Self::parse(&read(path)?, path)
    }

    pub fn parse(sources: &Sources, path: &Path) -> Result<Self, Invalid> {
        let file: File = sources.parse()?;
        let names = file.names.get_ref();
        if names.is_empty() || !names.iter().all(|name| matches!(name, Name::Dns(_) | Name::Ip(_)))
        {
            return Err(sources.error(
                file.names.span(),
                "`names` must list the master's host names or addresses",
            ));
        }
        for (name, policy) in &file.policy {
            policy
                .get_ref()
                .check()
                .map_err(|cause| sources.error(policy.span(), format!("policy {name}: {cause}")))?;
        }
        let address = |text: Option<Spanned<String>>| {
            text.map(|text| {
                listen_address(text.get_ref()).map_err(|cause| sources.error(text.span(), cause))
            })
            .transpose()
        };
        let http_listen = address(file.http_listen)?;
        let http_url = match file.http_url {
            Some(url) => {
                Some(http_url(url.get_ref()).map_err(|cause| sources.error(url.span(), cause))?)
            }
            None => http_listen.map(|listen| {
                format!("http://{}", Endpoint { host: names[0].to_string(), port: listen.port() })
            }),
        };
        Ok(Self {
            listen: address(file.listen)?,
            names: file.names.into_inner(),
            state_dir: resolve_state_dir(path, file.state_dir),
            http_listen,
            http_url,
            metrics_listen: address(file.metrics_listen)?,
            retention: file.retention,
            identity_lifetime: file.identity_lifetime.unwrap_or(Span::days(7)),
            crl_lifetime: file.crl_lifetime.unwrap_or(Span::days(7)),
            silent_after: file.silent_after.unwrap_or(Span::hours(1)),
            reload_grace: file.reload_grace.unwrap_or(Span(5)),
            outside: file.ca,
            policies: file
                .policy
                .into_iter()
                .map(|(name, policy)| (name, policy.into_inner()))
                .collect(),
            groups: file.group,
            publications: file.publish,
            sources: sources.clone(),
        })
    }

    /// For what only the master's own CAs can do.
    pub fn ensure_local(&self, name: &Handle) -> Result<(), Invalid> {
        match self.outside.contains_key(name) {
            true => Err(invalid!(
                "{name} is an outside CA, which only issues to agents; name another CA"
            )),
            false => Ok(()),
        }
    }

    /// Whether a name is the master's own, which no agent may take as its ID.
    pub fn is_own_name(&self, name: &DnsName) -> bool {
        self.names.iter().any(|own| matches!(own, Name::Dns(own) if own == name))
    }
}

fn read(path: &Path) -> Result<Sources, Invalid> {
    match path.try_exists() {
        Ok(false) => Err(invalid!(
            "{} does not exist; run `certmine init`, or name another file with --config",
            path.display()
        )),
        _ => Sources::read(path),
    }
}

/// Reads no more than it must, so that a mistake in a policy keeps nobody from the running master.
pub fn state_dir(path: &Path) -> Result<PathBuf, Invalid> {
    #[derive(Deserialize)]
    struct Located {
        state_dir: Option<PathBuf>,
    }
    Ok(resolve_state_dir(path, read(path)?.parse::<Located>()?.state_dir))
}

/// A relative one starts from the configuration's directory.
fn resolve_state_dir(config: &Path, state_dir: Option<PathBuf>) -> PathBuf {
    config
        .with_file_name(".")
        .join(state_dir.unwrap_or(DEFAULT_STATE_DIR.into()))
        .components()
        .collect()
}

pub fn listen_address(text: &str) -> Result<SocketAddr, Invalid> {
    text.trim().parse().map_err(|_| {
        invalid!(
            "{} is not an address and a port, such as 0.0.0.0:7443 or [::1]:7443",
            quoted(text)
        )
    })
}

fn http_url(text: &str) -> Result<String, Invalid> {
    match text.parse() {
        Ok(Name::Uri(url)) if url.as_str().starts_with("http://") => {
            Ok(url.as_str().trim_end_matches('/').into())
        }
        _ => Err(invalid!(
            "{} is not a URL such as http://pki.example.com; clients fetch CRLs without TLS",
            quoted(text)
        )),
    }
}
