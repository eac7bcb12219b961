//! Files that the agent did not write: an equivalent one stays, and any other is backed up.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use certmine_common::certificate::Certificate;
use certmine_common::files::Access;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::material::Material;
use serde::Serialize;

use super::placeholder::is_placeholder;
use super::target::Target;
use super::{Item, Pass, install};
use crate::config::{Output, Source};
use crate::disk::Disk;
use crate::state::{File, cannot};

/// In the state directory, where no service looks.
const BACKUPS: &str = "backups";

#[derive(Serialize)]
pub(crate) struct Backup {
    pub(crate) file: PathBuf,
    pub(crate) backup: PathBuf,
}

/// The paths that some declaration has taken charge of.
pub(super) fn own_paths<'a>(items: &'a [Item<'_>]) -> BTreeSet<&'a Path> {
    let snapshots = items.iter().flat_map(|item| [&item.record.installed, &item.record.settled]);
    snapshots.flat_map(|snapshot| snapshot.files.keys()).map(PathBuf::as_path).collect()
}

/// Gives `file` the bytes that are at `path`, if they were found there and say the same. They
/// stay until the file's content changes.
pub(super) fn keep_equivalent(
    disk: &dyn Disk,
    target: &mut Target,
    item: &Item<'_>,
    (output, path): (&Output, &Path),
    file: &mut File,
) {
    let (declaration, installed) = (item.declaration, &item.record.installed);
    let (is_own, is_paired) =
        (declaration.certificate.is_some(), output.sources.iter().any(Source::is_of_pair));
    let known = installed.files.get(path);
    if !(is_own || is_paired) || (known.is_some() && !installed.kept.contains_key(path)) {
        return;
    }
    let (Ok(found), rendered) = (disk.read(path), Fingerprint::of(&file.bytes)) else { return };
    let is_kept = match known {
        Some(mark) => installed.kept[path] == rendered && mark.content == Fingerprint::of(&found),
        None => is_equivalent(&found, &file.bytes, is_own && is_paired),
    };
    if is_kept {
        target.snapshot.kept.insert(path.to_owned(), rendered);
        target.is_moving_in |= is_paired && installed.files.is_empty();
        file.bytes = found;
    }
}

/// With `may_lack_roots`, it makes no difference that only one of the two has roots: a server's
/// own chain works alike with and without them.
fn is_equivalent(found: &[u8], wanted: &[u8], may_lack_roots: bool) -> bool {
    // Only PEM is written where no format was asked for.
    let (true, Ok(mut found), Ok(mut wanted)) =
        (wanted.starts_with(b"-----"), Material::read(found), Material::read(wanted))
    else {
        return false;
    };
    let is_root = |certificate: &Certificate| certificate.is_self_issued();
    if may_lack_roots && [&found, &wanted].iter().any(|one| !one.certificates.iter().any(is_root)) {
        found.certificates.retain(|certificate| !is_root(certificate));
        wanted.certificates.retain(|certificate| !is_root(certificate));
    }
    // A service takes the first certificate for its own.
    let leaf = wanted.certificates.first().filter(|first| !first.is_ca);
    let has_leaf_first = leaf.is_none_or(|leaf| found.certificates.first() == Some(leaf));
    let [found, wanted] = [found, wanted].map(|mut material| {
        material.sort();
        let keys: Vec<_> = material.keys.drain(..).map(|key| key.public_key()).collect();
        (keys, material)
    });
    has_leaf_first && found == wanted
}

impl Pass<'_> {
    /// Makes the changes that a service which already has its pair cannot notice: a file that was
    /// missing, or another owner or mode. With no others, nothing is left to reload for.
    pub(super) fn move_in(&mut self, item: &mut Item<'_>, target: &mut Target) -> Result<()> {
        let disk = self.state.disk;
        let is_unseen = |path: &PathBuf| {
            target.snapshot.kept.contains_key(path)
                || !disk.exists(path)
                || self.written.contains(path)
        };
        if !target.is_moving_in || !target.changes.keys().all(is_unseen) {
            return Ok(());
        }
        if !self.options.is_dry {
            install::replace(disk, &target.changes, &target.previous, || Ok(()))?;
        }
        item.outcome.files = std::mem::take(&mut target.changes).into_keys().collect();
        self.written.extend(item.outcome.files.iter().cloned());
        Ok(())
    }

    /// Durably copies the foreign files that `target` would replace or remove.
    pub(super) fn back_up(&self, target: &Target) -> Result<Vec<Backup>> {
        let mut backups = Vec::new();
        for path in target.foreign.iter().filter(|path| !self.written.contains(*path)) {
            let (Some(Some(old)), Some(name)) = (target.previous.get(path), path.file_name())
            else {
                continue;
            };
            if is_placeholder(&old.bytes)
                || target.changes[path].as_ref().is_some_and(|new| new.bytes == old.bytes)
            {
                continue;
            }
            // Named by what it holds, so that a retry makes no second and overwrites no other.
            let id = Fingerprint::of_parts([path.as_os_str().as_encoded_bytes(), &old.bytes]);
            let backup = self.state.dir.join(BACKUPS).join(id.hex(8)).join(name);
            if !self.options.is_dry {
                let (disk, access) = (self.state.disk, Access::mode(old.access.mode & 0o600));
                let saved = disk.stage(&backup, &old.bytes, access);
                saved
                    .and_then(|()| disk.commit(&backup))
                    .with_context(|| cannot("back up", path))?;
            }
            backups.push(Backup { file: path.clone(), backup });
        }
        Ok(backups)
    }
}
