//! What lies in the master's state directory.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use certmine_common::files;
use certmine_common::fingerprint::Fingerprint;

#[derive(Clone, Copy)]
pub struct StateDir<'a>(pub &'a Path);

impl StateDir<'_> {
    pub fn create(self) -> io::Result<()> {
        self.0.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        DirBuilder::new().recursive(true).mode(0o700).create(self.0)
    }

    pub fn store(self) -> PathBuf {
        self.0.join("store")
    }

    pub fn key_file(self) -> PathBuf {
        self.0.join("master.key")
    }

    /// A copy of the pin, so that `certmine pin` needs no running master. `init` writes it last.
    pub fn pin(self) -> Result<Option<Fingerprint>> {
        let path = self.0.join("pin");
        let read = || {
            Ok::<_, anyhow::Error>(
                files::if_found(std::fs::read_to_string(&path))?
                    .map(|pin| pin.parse())
                    .transpose()?,
            )
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn set_pin(self, pin: Fingerprint) -> Result<()> {
        if self.pin().ok().flatten() == Some(pin) {
            return Ok(());
        }
        let path = self.0.canonicalize()?.join("pin");
        files::write(&path, format!("{pin}\n").as_bytes(), 0o644)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Calls `with` on the operators' socket. A socket's path is limited to 107 bytes, so this one
    /// leads through a descriptor of the directory, however deep that lies.
    pub fn socket<T>(self, with: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let dir = File::open(self.0)?;
        with(Path::new(&format!("/proc/self/fd/{}/master.sock", dir.as_raw_fd())))
    }
}
