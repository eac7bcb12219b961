//! A simulated host's files.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use certmine_agent::disk::{Disk, Lock};
use certmine_common::files::{Access, Found};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use zeroize::Zeroizing;

/// Paths compare as bytes, which is much quicker than by their components.
type Files = Mutex<BTreeMap<std::ffi::OsString, (Vec<u8>, Access)>>;

#[derive(Default)]
pub struct MemoryDisk {
    files: Files,
    staged: Files,
    lock: Arc<tokio::sync::Mutex<()>>,
}

impl Disk for MemoryDisk {
    fn read(&self, path: &Path) -> io::Result<Zeroizing<Vec<u8>>> {
        match self.inspect(path)? {
            Found::File(bytes, _) => Ok(bytes),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    fn inspect(&self, path: &Path) -> io::Result<Found> {
        let file = self.files.lock().get(path.as_os_str()).cloned();
        Ok(file.map_or(Found::Nothing, |(bytes, access)| Found::File(bytes.into(), access)))
    }

    fn exists(&self, path: &Path) -> bool {
        self.files.lock().keys().any(|file| Path::new(file).starts_with(path))
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<PathBuf>> {
        let files = self.files.lock();
        let paths = files.keys().map(Path::new);
        let is_inside = |path: &&Path| path.parent().map(Path::as_os_str) == Some(dir.as_os_str());
        Ok(paths.filter(is_inside).map(Path::to_owned).collect())
    }

    fn stage(&self, path: &Path, bytes: &[u8], access: Access) -> io::Result<()> {
        self.staged.lock().insert(path.into(), (bytes.into(), access));
        Ok(())
    }

    fn commit(&self, path: &Path) -> io::Result<()> {
        let (path, file) =
            self.staged.lock().remove_entry(path.as_os_str()).ok_or(ErrorKind::NotFound)?;
        self.files.lock().insert(path, file);
        Ok(())
    }

    fn discard(&self, path: &Path) {
        self.staged.lock().remove(path.as_os_str());
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.discard(path);
        self.files.lock().remove(path.as_os_str());
        Ok(())
    }

    fn lock<'a>(&'a self, _: &'a Path) -> BoxFuture<'a, io::Result<Lock>> {
        Box::pin(async { Ok(Box::new(self.lock.clone().lock_owned().await) as Lock) })
    }
}
