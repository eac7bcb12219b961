//! A directory with one certificate in each file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;

use super::{certificates_in, fingerprint_in, name_of};
use crate::disk::Disk;
use crate::state::cannot;

/// Debian, Docker and Kolla all overlook other suffixes.
pub(crate) fn path_of(dir: &Path, certificate: &Certificate) -> PathBuf {
    dir.join(name_of(&certificate.fingerprint()) + ".crt")
}

/// The files that certmine put there, with the fingerprints that their names give.
pub(crate) fn ours(disk: &dyn Disk, dir: &Path) -> Result<Vec<(PathBuf, Fingerprint)>> {
    let paths = disk.list(dir).with_context(|| cannot("list", dir))?;
    let named = |path: PathBuf| {
        let fingerprint = fingerprint_in(path.file_name()?.to_str()?.strip_suffix(".crt")?)?;
        Some((path, fingerprint))
    };
    Ok(paths.into_iter().filter_map(named).collect())
}

/// Confirms that our files hold `wanted` and nothing else.
pub(crate) fn read_back(disk: &dyn Disk, dir: &Path, wanted: &BTreeSet<Certificate>) -> Result<()> {
    let mut found = BTreeSet::new();
    for (path, _) in ours(disk, dir)? {
        found.extend(certificates_in(disk, &path)?);
    }
    ensure!(found == *wanted, "another program has changed certmine's files in {}", dir.display());
    Ok(())
}
