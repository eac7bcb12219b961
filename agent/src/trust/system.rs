//! The operating system's trust store.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use zeroize::Zeroizing;

use super::{Java, OURS, Workplace, certificates_in, directory, fingerprint_in};
use crate::disk::Disk;
use crate::keystore::Password;
use crate::service::Command;
use crate::state::State;

/// A store that takes one certificate per file and compiles them with a command.
#[derive(Debug)]
pub(crate) struct System {
    /// A path that none of the systems after it has.
    marker: &'static str,
    pub(crate) anchors: &'static str,
    /// The compiled result.
    pub(crate) bundle: &'static str,
    /// Where the distribution keeps its own roots.
    vendor: &'static [&'static str],
    program: &'static str,
    arguments: &'static [&'static str],
    arguments_after_removal: &'static [&'static str],
    java: Cacerts,
}

/// How the update reaches Java's key store.
#[derive(Debug)]
enum Cacerts {
    /// It is built anew, with nothing but the system's anchors.
    Generated(&'static str),
    /// A hook adds to it, and may never hear of a removal.
    Amended(&'static str),
}

const RHEL: System = System {
    marker: "/etc/pki/ca-trust/source/anchors",
    anchors: "/etc/pki/ca-trust/source/anchors",
    bundle: "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    vendor: &["/usr/share/pki/ca-trust-source", "/usr/share/pki/ca-trust-source/anchors"],
    program: "update-ca-trust",
    arguments: &["extract"],
    arguments_after_removal: &["extract"],
    java: Cacerts::Generated("/etc/pki/ca-trust/extracted/java/cacerts"),
};

const ARCH: System = System {
    marker: "/etc/ca-certificates/trust-source",
    anchors: "/etc/ca-certificates/trust-source/anchors",
    bundle: "/etc/ca-certificates/extracted/tls-ca-bundle.pem",
    vendor: &[
        "/usr/share/ca-certificates/trust-source",
        "/usr/share/ca-certificates/trust-source/anchors",
    ],
    java: Cacerts::Generated("/etc/ca-certificates/extracted/java-cacerts.jks"),
    ..RHEL
};

const DEBIAN: System = System {
    marker: "/etc/ca-certificates.conf",
    anchors: "/usr/local/share/ca-certificates",
    bundle: "/etc/ssl/certs/ca-certificates.crt",
    vendor: &["/usr/share/ca-certificates/mozilla"],
    // cron leaves /usr/sbin out of the path.
    program: "/usr/sbin/update-ca-certificates",
    arguments: &[],
    // A plain run leaves the removed certificate's links behind.
    arguments_after_removal: &["--fresh"],
    java: Cacerts::Amended("/etc/ssl/certs/java/cacerts"),
};

const SUSE: System = System {
    marker: "/etc/pki/trust/anchors",
    anchors: "/etc/pki/trust/anchors",
    bundle: "/var/lib/ca-certificates/ca-bundle.pem",
    vendor: &["/usr/share/pki/trust", "/usr/share/pki/trust/anchors"],
    java: Cacerts::Generated("/var/lib/ca-certificates/java-cacerts"),
    ..DEBIAN
};

const ALPINE: System = System {
    marker: "/etc/alpine-release",
    arguments_after_removal: &[],
    java: Cacerts::Generated("/etc/ssl/certs/java/cacerts"),
    ..DEBIAN
};

pub(crate) const SYSTEMS: &[System] = &[RHEL, ARCH, SUSE, ALPINE, DEBIAN];

impl System {
    pub(crate) fn of_this_host(disk: &dyn Disk) -> Result<&'static Self> {
        SYSTEMS.iter().find(|system| disk.exists(system.marker.as_ref())).context(
            "found no trust store of Debian, RHEL, SUSE, Alpine or Arch; \
             install the package ca-certificates",
        )
    }

    pub(super) fn generates(&self, keystore: &Path) -> bool {
        matches!(self.java, Cacerts::Generated(path) if keystore == Path::new(path))
    }

    pub(crate) fn update(&self, is_after_removal: bool) -> Command {
        let arguments =
            if is_after_removal { self.arguments_after_removal } else { self.arguments };
        Command::new(self.program, arguments)
    }

    fn ours(&self, disk: &dyn Disk) -> Result<BTreeSet<Fingerprint>> {
        let files = directory::ours(disk, self.anchors.as_ref())?;
        Ok(files.into_iter().map(|(_, fingerprint)| fingerprint).collect())
    }

    /// What the system trusts apart from certmine.
    pub(crate) fn own_roots(&self, disk: &dyn Disk) -> Result<Vec<Certificate>> {
        let ours = self.ours(disk)?;
        let mut roots = certificates_in(disk, self.bundle.as_ref())?;
        if !ours.is_empty() {
            let shipped = certificates_under(disk, self.vendor)?;
            roots.retain(|root| !ours.contains(&root.fingerprint()) || shipped.contains(root));
        }
        let (bundle, program) = (self.bundle, self.program);
        ensure!(
            !roots.is_empty(),
            "{bundle} holds none of the system's roots; run {program}, or reinstall ca-certificates"
        );
        Ok(roots)
    }

    /// Confirms that the update compiled our files in, and left `removed` out.
    pub(crate) fn read_back(&self, disk: &dyn Disk, removed: &BTreeSet<Fingerprint>) -> Result<()> {
        let (bundle, program) = (self.bundle, self.program);
        let mut compiled = certificates_in(disk, bundle.as_ref())?;
        let trusted: BTreeSet<_> = compiled.iter().map(Certificate::fingerprint).collect();
        let files = directory::ours(disk, self.anchors.as_ref())?;
        if let Some((path, _)) = files.iter().find(|(_, ours)| !trusted.contains(ours)) {
            bail!("{program} succeeded, but {bundle} lacks {}", path.display());
        }
        compiled.retain(|root| removed.contains(&root.fingerprint()));
        if !compiled.is_empty() {
            // That the distribution or an administrator trusts it too is not ours to undo.
            let copies = certificates_under(disk, &[self.vendor, &[self.anchors]].concat())?;
            if let Some(left) = compiled.iter().find(|root| !copies.contains(*root)) {
                bail!("{program} succeeded, but {bundle} still trusts {}", left.describe());
            }
        }
        Ok(())
    }

    /// Takes out of Java's key store what Debian's hook made of files that we have removed.
    pub(crate) async fn tell_java(&self, state: State<'_>, limit: Duration) -> Result<()> {
        let (Cacerts::Amended(path), disk) = (&self.java, state.disk) else { return Ok(()) };
        let at = Workplace { state, path: path.as_ref(), limit };
        // Debian keeps it as JKS, whose aliases are plain text.
        let has_ours =
            |bytes: &[u8]| String::from_utf8_lossy(bytes).contains(&format!("debian:{OURS}"));
        if !disk.read(at.path).is_ok_and(|bytes| has_ours(&bytes)) {
            return Ok(());
        }
        let java = Java { home: None, keystore: None, password: debians_password(disk) };
        let ours = self.ours(disk)?;
        let is_stale = |alias: &String| {
            let name = alias.strip_prefix("debian:").and_then(|file| file.strip_suffix(".pem"));
            name.and_then(fingerprint_in).is_some_and(|entry| !ours.contains(&entry))
        };
        let stale: Vec<_> = java.aliases(at).await?.into_iter().filter(is_stale).collect();
        java.change(at, &[], &stale).await?;
        if !stale.is_empty() && java.aliases(at).await?.iter().any(is_stale) {
            bail!("keytool succeeded, but {path} still trusts a removed CA");
        }
        Ok(())
    }
}

fn certificates_under(disk: &dyn Disk, dirs: &[&str]) -> Result<BTreeSet<Certificate>> {
    let mut all = BTreeSet::new();
    for dir in dirs {
        let paths = disk.list(dir.as_ref())?;
        all.extend(paths.iter().flat_map(|path| certificates_in(disk, path)).flatten());
    }
    Ok(all)
}

fn debians_password(disk: &dyn Disk) -> Password {
    let settings = disk.read("/etc/default/cacerts".as_ref()).unwrap_or_default();
    let mut lines = str::from_utf8(&settings).unwrap_or_default().lines();
    let set = lines.find_map(|line| line.trim().strip_prefix("storepass="));
    let password = set.map_or(Password::CUSTOMARY, |value| value.trim_matches(['\'', '"']));
    Password::Text(Zeroizing::new(password.to_owned()))
}
