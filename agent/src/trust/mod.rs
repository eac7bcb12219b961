//! The places where programs look for the CAs to trust. What is ours there is named `certmine-`.

mod containerd;
mod database;
pub(crate) mod directory;
mod java;
mod nss;
mod system;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::material::Material;
pub(crate) use containerd::Containerd;
pub(crate) use database::{Database, Survey, Workplace};
pub(crate) use java::Java;
pub(crate) use nss::Nss;
pub(crate) use system::{SYSTEMS, System};

use crate::disk::Disk;
use crate::state::cannot;

const OURS: &str = "certmine-";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Store {
    System,
    /// One that is read as it is, such as Docker's for a registry.
    Directory(PathBuf),
    Containerd(Containerd),
    Database(Database),
}

impl Store {
    /// The directory or the file that certmine changes.
    pub(crate) fn locate(&self, disk: &dyn Disk) -> Result<PathBuf> {
        match self {
            Self::System => Ok(System::of_this_host(disk)?.anchors.into()),
            Self::Directory(dir) => Ok(dir.clone()),
            Self::Containerd(containerd) => Ok(containerd.dir(disk)),
            Self::Database(database) => database.locate(disk),
        }
    }
}

/// Named by content, because Debian overlooks a file that changes under the same name.
pub(crate) fn name_of(fingerprint: &Fingerprint) -> String {
    format!("{OURS}{}", fingerprint.hex(32))
}

/// `None` for a name that is not one of ours.
fn fingerprint_in(name: &str) -> Option<Fingerprint> {
    name.strip_prefix(OURS)?.parse().ok().filter(|fingerprint| name_of(fingerprint) == name)
}

fn certificates_in(disk: &dyn Disk, path: &Path) -> Result<Vec<Certificate>> {
    let read = || anyhow::Ok(Material::read(&disk.read(path)?)?.certificates);
    read().with_context(|| cannot("read", path))
}
