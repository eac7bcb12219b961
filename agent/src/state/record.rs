//! What is remembered of one declaration.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use certmine_common::certificate::Certificate;
use certmine_common::challenge::Challenge;
use certmine_common::der;
use certmine_common::files::{Access, Found};
use certmine_common::fingerprint::Fingerprint;
use certmine_common::key::PrivateKey;
use certmine_common::mine::{MineName, MinePattern};
use certmine_common::name::Handle;
use certmine_common::serial::Serial;
use certmine_common::time::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use zeroize::Zeroizing;

use super::{RECORDS, State};
use crate::config::Wanted;
use crate::schedule::{Life, Retry};
use crate::service::Expected;
use crate::trust::Survey;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    /// The latest that was issued, in place or not.
    pub(crate) credential: Option<Credential>,
    pub(crate) request: Option<Request>,
    /// What it has written into a web root.
    pub(crate) challenges: BTreeSet<PathBuf>,
    /// Of a `[keypair.NAME]`.
    pub(crate) key: Option<PrivateKey>,
    /// Stands for what the master last held of a `[publish.NAME]`.
    pub(crate) published: Option<Fingerprint>,
    /// What the files hold.
    pub(crate) installed: Snapshot,
    /// What they held when check, reload and verify last passed.
    pub(crate) settled: Snapshot,
    /// Those have yet to pass for `installed`.
    pub(crate) is_owed: bool,
    /// While a deployment is under way, the files that would bring `settled` back.
    pub(crate) fallback: Files,
    /// Certificates that have yet to be seen gone from the trust store.
    pub(crate) distrusted: BTreeSet<Fingerprint>,
    /// Of its store, if that is a database.
    pub(crate) survey: Option<Survey>,
    pub(crate) failure: Option<Failure>,
    /// Paces the reloads for files that something else keeps changing.
    pub(crate) repair: Option<Retry>,
    pub(crate) turn: Option<Turn>,
}

impl Record {
    pub(crate) fn load(state: State<'_>, name: &str) -> Result<Self> {
        let remedy = "remove it to start this declaration afresh";
        Ok(state.load(&path_of(name), remedy)?.unwrap_or_default())
    }

    pub(crate) fn save(&self, state: State<'_>, name: &str) -> Result<()> {
        match *self == Self::default() {
            true => state.remove(&path_of(name)),
            false => state.save(&path_of(name), self),
        }
    }

    /// What the master last said to its open request.
    pub(crate) fn answer(&self) -> Option<&Answer> {
        self.request.as_ref()?.answer.as_ref()
    }

    /// Notes that the service has taken `snapshot`.
    pub(crate) fn settle(&mut self, snapshot: Snapshot) {
        self.settled = snapshot.clone();
        self.installed = snapshot;
        self.is_owed = false;
        self.fallback.clear();
        self.distrusted.clear();
        self.failure = None;
    }

    /// Every certificate that is in use or may come back into use.
    pub(crate) fn serials(&self) -> impl Iterator<Item = &Serial> {
        let own = self.credential.iter().map(|credential| &credential.leaf.serial);
        own.chain(&self.installed.serials).chain(&self.settled.serials)
    }
}

fn path_of(name: &str) -> PathBuf {
    Path::new(RECORDS).join(format!("{name}.json"))
}

/// A key with its certificate.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Credential {
    pub(crate) wanted: Wanted,
    pub(crate) key: PrivateKey,
    pub(crate) leaf: Certificate,
    pub(crate) intermediates: Vec<Certificate>,
    pub(crate) ca: Handle,
    pub(crate) issued_at: Timestamp,
    /// The master said so as it handed the certificate over.
    pub(crate) came_revoked: bool,
}

impl Credential {
    pub(crate) fn life(&self) -> Life {
        Life::of(&self.leaf, self.issued_at)
    }

    pub(crate) fn chain(&self) -> Vec<Certificate> {
        [&self.leaf].into_iter().chain(&self.intermediates).cloned().collect()
    }

    pub(crate) fn is_revoked(&self, revoked: &BTreeSet<Serial>) -> bool {
        self.came_revoked || revoked.contains(&self.leaf.serial)
    }
}

/// Saved before it is sent, so that a retry gets the same certificate.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Request {
    pub(crate) reason: Reason,
    pub(crate) wanted: Wanted,
    pub(crate) key: PrivateKey,
    #[serde(with = "der")]
    pub(crate) csr: Vec<u8>,
    pub(crate) nonce: [u8; 16],
    pub(crate) answer: Option<Answer>,
}

/// Why a new certificate is needed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reason {
    First,
    Revoked,
    Changed,
    Ordered,
    Due,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    /// The ID that an operator approves.
    Pending(String),
    /// It waits for an outside CA.
    Ordered {
        waiting: String,
        is_held_up: bool,
        challenges: Vec<Challenge>,
    },
    Refused {
        error: String,
        retry: Retry,
    },
}

/// One state of a declaration's files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) files: BTreeMap<PathBuf, Mark>,
    /// Those that were found and left as they are, each with what would have been written.
    pub(crate) kept: BTreeMap<PathBuf, Fingerprint>,
    /// Stands for what a key store or a database holds, where the bytes cannot.
    pub(crate) recipe: Option<Fingerprint>,
    /// The trusted entries of a key store.
    pub(crate) trusted: BTreeSet<Fingerprint>,
    pub(crate) patterns: BTreeSet<MinePattern>,
    pub(crate) mine: BTreeMap<MineName, u64>,
    pub(crate) serials: BTreeSet<Serial>,
    pub(crate) expected: Option<Expected>,
    /// When the first of its own certificates or of its CRLs runs out.
    pub(crate) valid_until: Option<Timestamp>,
    /// For each of those, from when its replacement waits for no turn.
    pub(crate) urgent_at: BTreeSet<Timestamp>,
}

impl Snapshot {
    /// Whether both stand for the same files, though a key store's bytes differ each time.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let is_same = |((path, mark), (other_path, other)): ((_, &Mark), (_, &Mark))| {
            (path, mark.access) == (other_path, other.access)
                && (self.recipe.is_some() || mark.content == other.content)
        };
        (self.recipe, &self.serials, self.files.len())
            == (other.recipe, &other.serials, other.files.len())
            && self.files.iter().zip(&other.files).all(is_same)
    }
}

/// Enough to recognise a file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub(crate) content: Fingerprint,
    pub(crate) access: Access,
}

impl Mark {
    pub(crate) fn fits(&self, actual: &Self) -> bool {
        self.content == actual.content && self.access.is_met_by(&actual.access)
    }
}

/// What should be at each path: a file, or none.
pub(crate) type Files = BTreeMap<PathBuf, Option<File>>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct File {
    #[serde(serialize_with = "der::serialize", deserialize_with = "secret")]
    pub(crate) bytes: Zeroizing<Vec<u8>>,
    pub(crate) access: Access,
}

fn secret<'de, D: Deserializer<'de>>(from: D) -> Result<Zeroizing<Vec<u8>>, D::Error> {
    der::deserialize(from).map(Zeroizing::new)
}

impl File {
    pub(crate) fn found(found: Found) -> Option<Self> {
        match found {
            Found::File(bytes, access) => Some(Self { bytes, access }),
            Found::Nothing | Found::Other => None,
        }
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark { content: Fingerprint::of(&self.bytes), access: self.access }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) error: String,
    /// Stands for the files that failed. Others are worth a try at once.
    pub(crate) attempt: Fingerprint,
    pub(crate) is_rolled_back: bool,
    pub(crate) retry: Retry,
}

/// A reload group that waits for word from this host.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Turn {
    pub(crate) group: Handle,
    /// It has heard of the failure, and waits for the recovery.
    pub(crate) is_halted: bool,
}
