//! The directory in which containerd looks for one registry's CAs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use certmine_common::certificate::Certificate;
use certmine_common::files::if_found;

use super::certificates_in;
use crate::disk::Disk;
use crate::state::cannot;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Containerd {
    /// Its `config_path`.
    pub(crate) root: PathBuf,
    pub(crate) registry: String,
}

impl Containerd {
    /// One file with a lasting name, so that a `hosts.toml` can refer to it.
    pub(crate) const FILE: &str = "certmine.crt";

    /// containerd prefers `HOST_PORT_` to `HOST:PORT`, and reads only the first that it finds.
    pub(super) fn dir(&self, disk: &dyn Disk) -> PathBuf {
        let spelled = self.registry.rsplit_once(':');
        let preferred = spelled.map(|(host, port)| self.root.join(format!("{host}_{port}_")));
        preferred.filter(|dir| disk.exists(dir)).unwrap_or_else(|| self.root.join(&self.registry))
    }

    pub(crate) fn read_back(
        disk: &dyn Disk,
        dir: &Path,
        wanted: &BTreeSet<Certificate>,
    ) -> Result<()> {
        if wanted.is_empty() {
            return Ok(());
        }
        let (file, hosts) = (dir.join(Self::FILE), dir.join("hosts.toml"));
        let is_intact = certificates_in(disk, &file)?.iter().eq(wanted);
        ensure!(is_intact, "another program has changed {}", file.display());
        let text = if_found(disk.read(&hosts)).with_context(|| cannot("read", &hosts))?;
        let text = text.unwrap_or_default();
        let names_it = |line: &str| line.split('#').take(1).any(|code| code.contains(Self::FILE));
        ensure!(
            text.is_empty() || String::from_utf8_lossy(&text).lines().any(names_it),
            "containerd takes only the CAs that {} names; add ca = \"{}\" there",
            hosts.display(),
            Self::FILE
        );
        Ok(())
    }
}
