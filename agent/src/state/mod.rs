//! What survives a restart: the identity, the mine cache and a record of each declaration.
//!
//! Every pass reads it anew under the directory's lock, so `apply` and the daemon can take turns.

mod identity;
mod mine;
mod record;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use certmine_common::files::{Access, if_found};
pub(crate) use identity::{Grant, Identity};
pub(crate) use mine::{Entry, Mine};
pub(crate) use record::{
    Answer, Credential, Failure, File, Files, Mark, Reason, Record, Request, Snapshot, Turn,
};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::disk::{Disk, Lock};

const VERSION: u32 = 1;
/// The directory of the records.
pub(crate) const RECORDS: &str = "declarations";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    data: T,
}

/// A state directory.
#[derive(Clone, Copy)]
pub(crate) struct State<'a> {
    pub(crate) disk: &'a dyn Disk,
    pub(crate) dir: &'a Path,
    /// Changes are then kept in memory only.
    pub(crate) is_read_only: bool,
}

impl State<'_> {
    pub(crate) async fn lock(&self) -> Result<Lock> {
        let lock = self.disk.lock(self.dir).await;
        lock.with_context(|| cannot("use the state directory", self.dir))
    }

    /// `remedy` says what to do if the file is damaged.
    fn load<T: DeserializeOwned>(&self, name: &Path, remedy: &str) -> Result<Option<T>> {
        let path = self.dir.join(name);
        let shown = path.display();
        let bytes =
            if_found(self.disk.read(&path)).with_context(|| format!("cannot read {shown}"))?;
        let Some(bytes) = bytes else { return Ok(None) };
        if let Ok(Versioned { version: VERSION, data }) = serde_json::from_slice(&bytes) {
            return Ok(Some(data));
        }
        // The parser's own message could quote a key.
        match serde_json::from_slice::<Versioned<IgnoredAny>>(&bytes).map(|file| file.version) {
            Ok(VERSION) | Err(_) => bail!("{shown} is damaged; restore it, or {remedy}"),
            Ok(version) => bail!("{shown} has format version {version}; upgrade certmine-agent"),
        }
    }

    fn save(&self, name: &Path, data: &impl Serialize) -> Result<()> {
        if self.is_read_only {
            return Ok(());
        }
        let path = self.dir.join(name);
        let bytes = Zeroizing::new(serde_json::to_vec(&Versioned { version: VERSION, data })?);
        let saved = self.disk.stage(&path, &bytes, Access::mode(0o600));
        saved.and_then(|()| self.disk.commit(&path)).with_context(|| cannot("write", &path))
    }

    fn remove(&self, name: &Path) -> Result<()> {
        if self.is_read_only {
            return Ok(());
        }
        let path = self.dir.join(name);
        self.disk.remove(&path).with_context(|| cannot("remove", &path))
    }

    fn list(&self, name: &str) -> Result<Vec<PathBuf>> {
        let dir = self.dir.join(name);
        self.disk.list(&dir).with_context(|| cannot("list", &dir))
    }
}

/// The start of an error about a file.
pub(crate) fn cannot(verb: &str, path: &Path) -> String {
    format!("cannot {verb} {}", path.display())
}
