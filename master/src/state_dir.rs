//! What lies in the master's state directory.

use std::ffi::CString;
use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use certmine_common::files;
use certmine_common::fingerprint::Fingerprint;
use nix::unistd::{Gid, Uid, User, geteuid, initgroups, setgid, setgroups, setuid};

#[derive(Clone, Copy)]
pub struct StateDir<'a>(pub &'a Path);

impl StateDir<'_> {
    pub fn create(self) -> io::Result<()> {
        self.0.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        DirBuilder::new().recursive(true).mode(0o700).create(self.0)
    }

    /// Makes a process of root's the directory's owner for good, so that the service can open
    /// whatever it writes there. Call it after the last step that needs root.
    pub fn become_owner(self) -> Result<()> {
        let change = || -> Result<()> {
            let Some(dir) = files::if_found(self.0.metadata())? else { return Ok(()) };
            let (uid, gid) = (Uid::from_raw(dir.uid()), Gid::from_raw(dir.gid()));
            if uid.is_root() || !geteuid().is_root() {
                return Ok(());
            }
            let user = User::from_uid(uid)?;
            let gid = user.as_ref().map_or(gid, |user| user.gid);
            match user {
                Some(user) => initgroups(&CString::new(user.name)?, gid)?,
                None => setgroups(&[])?,
            }
            setgid(gid)?;
            Ok(setuid(uid)?)
        };
        change().with_context(|| format!("cannot act as the owner of {}", self.0.display()))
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
