//! `agent.toml`, read into one model: each declaration is a list of outputs and a service.

mod format;
mod host;
mod relate;
mod stores;
mod tables;
mod values;
mod wanted;

use std::fmt;
use std::path::{Path, PathBuf};

use certmine_common::Invalid;
use certmine_common::config::Sources;
use certmine_common::endpoint::Endpoint;
use certmine_common::key::KeyType;
use certmine_common::mine::MinePattern;
use certmine_common::name::{AgentId, Handle};
pub(crate) use format::{Format, Keystore};
pub(crate) use host::{fqdn, hostname};
pub(crate) use values::Account;
pub(crate) use wanted::{Facts, Template, Wanted};

use crate::service::Service;
use crate::trust::Store;

pub const DEFAULT_STATE_DIR: &str = "/var/lib/certmine-agent";

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub masters: Vec<Endpoint>,
    /// When absent, whichever ID joined.
    pub id: Option<AgentId>,
    pub state_dir: PathBuf,
    pub(crate) declarations: Vec<Declaration>,
}

impl Config {
    /// Reads `path` and the `.d` directory beside it.
    pub fn load(path: &Path) -> Result<Self, Invalid> {
        Self::parse(&Sources::read(path)?)
    }

    pub fn parse(sources: &Sources) -> Result<Self, Invalid> {
        tables::read(sources)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Declaration {
    /// Such as `cert.web`.
    pub(crate) name: String,
    pub(crate) is_absent: bool,
    pub(crate) certificate: Option<Certified>,
    pub(crate) keypair: Option<Paired>,
    pub(crate) publication: Option<Publication>,
    pub(crate) outputs: Vec<Output>,
    pub(crate) service: Service,
}

impl Declaration {
    /// What its files are built from.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &Source> {
        self.outputs.iter().flat_map(|output| &output.sources)
    }

    /// The same, the anchors that its certificate is checked against, and what it publishes.
    pub(crate) fn inputs(&self) -> impl Iterator<Item = &Source> {
        self.sources()
            .chain(self.certificate.iter().flat_map(|certified| &certified.anchors))
            .chain(self.publication.iter().flat_map(|publication| &publication.sources))
    }

    /// The certificates in its files, its own first.
    pub(crate) fn certificates(&self) -> impl Iterator<Item = &Handle> {
        let used = self.sources().filter_map(|source| match source {
            Source::Cert(name) | Source::Leaf(name) => Some(name),
            _ => None,
        });
        self.certificate.iter().map(|certified| &certified.name).chain(used)
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.outputs.iter().filter_map(|output| match &output.place {
            Place::File(path) => Some(path),
            Place::Trust(_) => None,
        })
    }

    pub(crate) fn store(&self) -> Option<&Store> {
        self.outputs.iter().find_map(|output| match &output.place {
            Place::Trust(store) => Some(store),
            Place::File(_) => None,
        })
    }
}

/// What only a `[cert.NAME]` has.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Certified {
    pub(crate) name: Handle,
    pub(crate) template: Template,
    pub(crate) reuse_key: bool,
    /// Where it answers ACME challenges.
    pub(crate) web_root: Option<PathBuf>,
    pub(crate) has_placeholder: bool,
    /// The leaf must chain to one of these.
    pub(crate) anchors: Vec<Source>,
}

/// What only a `[keypair.NAME]` has.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Paired {
    pub(crate) name: Handle,
    /// When absent, whichever key the host has will do.
    pub(crate) key_type: Option<KeyType>,
}

/// What only a `[publish.NAME]` has. An absent one has no sources.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Publication {
    pub(crate) name: Handle,
    pub(crate) sources: Vec<Source>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Output {
    pub(crate) place: Place,
    pub(crate) sources: Vec<Source>,
    pub(crate) format: Format,
    pub(crate) ownership: Ownership,
    /// Another declaration builds the same file.
    pub(crate) is_shared: bool,
}

impl Output {
    /// Leaves aside what a `file:` source may hold.
    pub(crate) fn has_key(&self) -> bool {
        self.sources.iter().any(|source| matches!(source, Source::Key(_)))
    }

    pub(crate) fn has_leaf(&self) -> bool {
        self.sources.iter().any(|source| matches!(source, Source::Cert(_) | Source::Leaf(_)))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Place {
    File(PathBuf),
    Trust(Store),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ownership {
    pub(crate) owner: Option<Account>,
    pub(crate) group: Option<Account>,
    pub(crate) mode_with_key: u32,
    pub(crate) mode_without_key: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Source {
    Mine(MinePattern),
    File(PathBuf),
    Key(Handle),
    PublicKey(Handle),
    /// A leaf and its intermediates.
    Cert(Handle),
    Leaf(Handle),
    /// The intermediates alone.
    Chain(Handle),
    /// The mine's entry for whichever CA signed a certificate.
    Anchors(Handle),
    System,
}

impl Source {
    /// Whether it is part of a `[cert.NAME]`'s or a `[keypair.NAME]`'s own pair.
    pub(crate) fn is_of_pair(&self) -> bool {
        matches!(self, Self::Key(_) | Self::PublicKey(_) | Self::Cert(_) | Self::Leaf(_))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mine(pattern) => write!(f, "mine:{pattern}"),
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Key(name) => write!(f, "key:{name}"),
            Self::PublicKey(name) => write!(f, "public_key:{name}"),
            Self::Cert(name) => write!(f, "cert:{name}"),
            Self::Leaf(name) => write!(f, "leaf:{name}"),
            Self::Chain(name) => write!(f, "chain:{name}"),
            Self::Anchors(name) => write!(f, "the CA of cert.{name}"),
            Self::System => f.write_str("system"),
        }
    }
}

#[cfg(test)]
pub(crate) fn example(declarations: &str) -> Result<Config, Invalid> {
    let text = format!("master = [\"pki.example.com\"]\n{declarations}");
    Config::parse(&Sources::from_texts([(text, "agent.toml".into())]))
}
