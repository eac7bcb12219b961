//! The one door through which a pass reaches files.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use certmine_common::files::{self, Access, Found};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use zeroize::Zeroizing;

/// Holds a state directory until it is dropped.
pub type Lock = Box<dyn Send + Sync>;

/// Files, with the meanings that [`files`] gives to these names.
pub trait Disk: Send + Sync {
    fn read(&self, path: &Path) -> io::Result<Zeroizing<Vec<u8>>>;
    fn inspect(&self, path: &Path) -> io::Result<Found>;
    fn exists(&self, path: &Path) -> bool;
    /// The paths in `dir`, in order, other than hidden ones. A missing directory has none.
    fn list(&self, dir: &Path) -> io::Result<Vec<PathBuf>>;
    fn stage(&self, path: &Path, bytes: &[u8], access: Access) -> io::Result<()>;
    fn commit(&self, path: &Path) -> io::Result<()>;
    fn discard(&self, path: &Path);
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Waits until no other pass works in the state directory `dir`.
    fn lock<'a>(&'a self, dir: &'a Path) -> BoxFuture<'a, io::Result<Lock>>;
}

/// This host's file system.
#[derive(Default)]
pub struct HostDisk {
    written: Mutex<Vec<PathBuf>>,
}

impl HostDisk {
    /// Makes `dir` and keeps other users out of it. One that is in use already keeps its mode.
    pub fn make_private(dir: &Path) -> io::Result<()> {
        if let Some(parent) = dir.parent() {
            fs::create_dir_all(parent)?;
        }
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        match fs::read_dir(dir)?.next() {
            None => fs::set_permissions(dir, Permissions::from_mode(0o700)),
            Some(_) => Ok(()),
        }
    }

    /// What was replaced or removed since the last call.
    pub(crate) fn take_written(&self) -> Vec<PathBuf> {
        std::mem::take(&mut self.written.lock())
    }
}

impl Disk for HostDisk {
    fn read(&self, path: &Path) -> io::Result<Zeroizing<Vec<u8>>> {
        files::read(path)
    }

    fn inspect(&self, path: &Path) -> io::Result<Found> {
        files::inspect(path)
    }

    fn exists(&self, path: &Path) -> bool {
        path.exists()
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in files::if_found(fs::read_dir(dir))?.into_iter().flatten() {
            let entry = entry?;
            if !entry.file_name().as_encoded_bytes().starts_with(b".") {
                paths.push(entry.path());
            }
        }
        paths.sort();
        Ok(paths)
    }

    fn stage(&self, path: &Path, bytes: &[u8], access: Access) -> io::Result<()> {
        files::stage(path, bytes, access)
    }

    fn commit(&self, path: &Path) -> io::Result<()> {
        files::commit(path).inspect(|()| self.written.lock().push(path.to_owned()))
    }

    fn discard(&self, path: &Path) {
        files::discard(path);
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        files::remove(path).inspect(|()| self.written.lock().push(path.to_owned()))
    }

    fn lock<'a>(&'a self, dir: &'a Path) -> BoxFuture<'a, io::Result<Lock>> {
        Box::pin(async move {
            let dir = File::open(dir)?;
            // Whoever can write the state decides what this host trusts.
            let meta = dir.metadata()?;
            if meta.uid() != nix::unistd::geteuid().as_raw() {
                return Err(io::Error::other("it belongs to another user; run as its owner"));
            }
            if meta.mode() & 0o022 != 0 {
                return Err(io::Error::other("other users can write there; give it mode 0700"));
            }
            let locked = match dir.try_lock() {
                Ok(()) => dir,
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) => {
                    tokio::task::spawn_blocking(move || dir.lock().map(|()| dir)).await??
                }
            };
            Ok(Box::new(locked) as Lock)
        })
    }
}
