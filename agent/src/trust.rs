//! The operating system's trust store.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::material::Material;

use crate::disk::Disk;
use crate::service::Command;

const OURS: &str = "certmine-";

/// A store that takes one certificate per file and compiles them with a command.
#[derive(Debug)]
pub(crate) struct Store {
    /// A path that only a system with this store has.
    marker: &'static str,
    pub(crate) anchors: &'static str,
    /// The compiled result.
    pub(crate) bundle: &'static str,
    /// Where the distribution keeps its own roots.
    vendor: &'static str,
    program: &'static str,
    arguments: &'static [&'static str],
    arguments_after_removal: &'static [&'static str],
}

pub(crate) const STORES: &[Store] = &[
    Store {
        marker: "/etc/pki/ca-trust/source/anchors",
        anchors: "/etc/pki/ca-trust/source/anchors",
        bundle: "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        vendor: "/usr/share/pki/ca-trust-source",
        program: "update-ca-trust",
        arguments: &["extract"],
        arguments_after_removal: &["extract"],
    },
    Store {
        marker: "/etc/ca-certificates.conf",
        anchors: "/usr/local/share/ca-certificates",
        bundle: "/etc/ssl/certs/ca-certificates.crt",
        vendor: "/usr/share/ca-certificates/mozilla",
        // cron leaves /usr/sbin out of the path.
        program: "/usr/sbin/update-ca-certificates",
        arguments: &[],
        // A plain run leaves the removed certificate's links behind.
        arguments_after_removal: &["--fresh"],
    },
];

impl Store {
    pub(crate) fn of_this_system(disk: &dyn Disk) -> Result<&'static Self> {
        STORES.iter().find(|store| disk.exists(store.marker.as_ref())).context(
            "found neither Debian's nor RHEL's trust store; install the package ca-certificates",
        )
    }

    /// Named by content, because Debian overlooks a file that changes under the same name.
    pub(crate) fn path_of(&self, certificate: &Certificate) -> PathBuf {
        Path::new(self.anchors).join(format!("{OURS}{}.crt", certificate.fingerprint().hex(32)))
    }

    /// The files that certmine put there, with the fingerprints that their names give.
    pub(crate) fn ours(&self, disk: &dyn Disk) -> Result<Vec<(PathBuf, Fingerprint)>> {
        let paths = disk.list(self.anchors.as_ref());
        let paths = paths.with_context(|| format!("cannot list {}", self.anchors))?;
        let named = |path: PathBuf| {
            let digits = path.file_name()?.to_str()?.strip_prefix(OURS)?.strip_suffix(".crt")?;
            digits.parse().ok().map(|fingerprint| (path.clone(), fingerprint))
        };
        Ok(paths.into_iter().filter_map(named).collect())
    }

    pub(crate) fn update(&self, is_after_removal: bool) -> Command {
        let arguments =
            if is_after_removal { self.arguments_after_removal } else { self.arguments };
        Command::new(self.program, arguments)
    }

    /// What the system trusts apart from certmine.
    pub(crate) fn own_roots(&self, disk: &dyn Disk) -> Result<Vec<Certificate>> {
        let ours: BTreeSet<_> = self.ours(disk)?.into_iter().map(|(_, ours)| ours).collect();
        let mut roots = certificates_in(disk, self.bundle.as_ref())?;
        roots.retain(|root| !ours.contains(&root.fingerprint()));
        Ok(roots)
    }

    /// Confirms that the update compiled our files in, and left `removed` out.
    pub(crate) fn read_back(&self, disk: &dyn Disk, removed: &BTreeSet<Fingerprint>) -> Result<()> {
        let (bundle, program) = (self.bundle, self.program);
        let compiled = certificates_in(disk, bundle.as_ref())?;
        let trusted: BTreeSet<_> = compiled.iter().map(Certificate::fingerprint).collect();
        if let Some((path, _)) = self.ours(disk)?.iter().find(|(_, ours)| !trusted.contains(ours)) {
            bail!("{program} succeeded, but {bundle} lacks {}", path.display());
        }
        for left in compiled.iter().filter(|root| removed.contains(&root.fingerprint())) {
            if !self.has_another_copy(disk, left)? {
                bail!("{program} succeeded, but {bundle} still trusts {}", left.describe());
            }
        }
        Ok(())
    }

    /// Whether the distribution or an administrator trusts it too, which is not ours to undo.
    fn has_another_copy(&self, disk: &dyn Disk, root: &Certificate) -> Result<bool> {
        let paths = [disk.list(self.anchors.as_ref())?, disk.list(self.vendor.as_ref())?].concat();
        Ok(paths.iter().any(|path| certificates_in(disk, path).is_ok_and(|all| all.contains(root))))
    }
}

fn certificates_in(disk: &dyn Disk, path: &Path) -> Result<Vec<Certificate>> {
    let read = || anyhow::Ok(Material::read(&disk.read(path)?)?.certificates);
    read().with_context(|| format!("cannot read {}", path.display()))
}
