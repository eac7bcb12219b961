//! Files that are replaced whole or not at all, in directories that other users may write to.
//!
//! Paths are walked one component at a time, so that a link planted in a service's directory
//! cannot send a write, or a read of ours, somewhere else.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, open, openat, readlinkat, renameat};
use nix::sys::stat::{FileStat, Mode, SFlag, fstat, fstatat, mkdirat};
use nix::unistd::{UnlinkatFlags, geteuid, unlinkat};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

/// The largest file that is read. The public roots together are about 200 KiB.
pub const MAX_SIZE: u64 = 64 << 20;
const MAX_LINKS: usize = 40;
const WALK: OFlag =
    OFlag::O_PATH.union(OFlag::O_DIRECTORY).union(OFlag::O_NOFOLLOW).union(OFlag::O_CLOEXEC);

/// Who owns a file and who may read it. An absent ID is the one that a new file gets by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mode: u32,
}

impl Access {
    pub const fn mode(mode: u32) -> Self {
        Self { uid: None, gid: None, mode }
    }

    /// Whether a file that has `actual` is as this asks.
    pub fn is_met_by(&self, actual: &Self) -> bool {
        self.mode == actual.mode
            && self.uid.is_none_or(|uid| actual.uid == Some(uid))
            && self.gid.is_none_or(|gid| actual.gid == Some(gid))
    }
}

/// What is at a path.
pub enum Found {
    Nothing,
    File(Zeroizing<Vec<u8>>, Access),
    /// A link, a FIFO, a device or an oversized file, which a rename can still replace.
    Other,
}

/// Replaces `path` atomically and durably, and makes its parents. Two writers of one path must
/// take turns.
pub fn write(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    stage(path, bytes, Access::mode(mode))?;
    commit(path).inspect_err(|_| discard(path))
}

/// Writes and syncs the next content of `path` beside it, under a name that [`commit`] knows.
pub fn stage(path: &Path, bytes: &[u8], access: Access) -> io::Result<()> {
    let (dir, name) = Dir::of(path, Missing::Create)?;
    let staged = staged_name(name);
    dir.unlink(&staged)?;
    let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
    let mut file = File::from(openat(&dir.fd, &*staged, flags, Mode::empty())?);
    let mut fill = || {
        fchown(&file, access.uid, access.gid).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot set its owner and group: {error}"))
        })?;
        file.set_permissions(Permissions::from_mode(access.mode))?;
        file.write_all(bytes)?;
        file.sync_all()
    };
    fill().inspect_err(|_| drop(dir.unlink(&staged)))
}

/// Durably puts what was staged for `path` in its place. A link there is replaced, not followed.
pub fn commit(path: &Path) -> io::Result<()> {
    let (dir, name) = Dir::of(path, Missing::Fail)?;
    renameat(&dir.fd, &*staged_name(name), &dir.fd, name)?;
    dir.reopen()?.sync_all()
}

/// Drops what was staged for `path`. If that fails, the next [`stage`] does it.
pub fn discard(path: &Path) {
    if let Ok((dir, name)) = Dir::of(path, Missing::Fail) {
        drop(dir.unlink(&staged_name(name)));
    }
}

/// Durably removes `path`, if it is there, and anything staged for it.
pub fn remove(path: &Path) -> io::Result<()> {
    let Some((dir, name)) = if_found(Dir::of(path, Missing::Fail))? else { return Ok(()) };
    dir.unlink(&staged_name(name))?;
    dir.unlink(name)?;
    dir.reopen()?.sync_all()
}

/// Looks at `path` itself, as [`commit`] would replace it.
pub fn inspect(path: &Path) -> io::Result<Found> {
    match if_found(Dir::of(path, Missing::Fail))? {
        Some((dir, name)) => dir.inspect(name),
        None => Ok(Found::Nothing),
    }
}

/// Reads a regular file, through links that only root or this user can have made.
pub fn read(path: &Path) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let (dir, name) = Dir::of(&path, Missing::Fail)?;
        match dir.inspect(name)? {
            Found::File(bytes, _) => return Ok(bytes),
            Found::Nothing => return Err(Errno::ENOENT.into()),
            Found::Other => match dir.link_target(name)? {
                Some(target) => path = target,
                None => {
                    let limit = MAX_SIZE >> 20;
                    let why = format!("it is not a regular file of at most {limit} MiB");
                    return Err(io::Error::other(why));
                }
            },
        }
    }
    Err(Errno::ELOOP.into())
}

/// Turns "no such file" into `None`.
pub fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The name is fixed, so that crashes leave at most one such file behind.
fn staged_name(name: &OsStr) -> OsString {
    [".".as_ref(), name, ".certmine-new".as_ref()].into_iter().collect()
}

fn kind(stat: &FileStat) -> SFlag {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT
}

#[derive(Clone, Copy, PartialEq)]
enum Missing {
    Create,
    Fail,
}

struct Dir {
    fd: OwnedFd,
    /// The way here, free of links.
    path: PathBuf,
}

impl Dir {
    /// The directory that holds `path`, and the name in it.
    fn of(path: &Path, missing: Missing) -> io::Result<(Self, &OsStr)> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Errno::EISDIR.into());
        };
        Ok((Self::walk(parent, missing, MAX_LINKS)?, name))
    }

    fn walk(path: &Path, missing: Missing, links_left: usize) -> io::Result<Self> {
        let start = if path.has_root() { "/" } else { "." };
        let mut dir = Self { fd: open(start, WALK, Mode::empty())?, path: start.into() };
        let mut rest = path.components();
        while let Some(component) = rest.next() {
            if matches!(component, Component::RootDir | Component::CurDir) {
                continue;
            }
            let name = component.as_os_str();
            dir.fd = match openat(&dir.fd, name, WALK, Mode::empty()) {
                Ok(fd) => fd,
                Err(Errno::ENOENT) if missing == Missing::Create => dir.make(name)?,
                Err(error @ (Errno::ENOTDIR | Errno::ELOOP)) => {
                    let target = dir.link_target(name)?.ok_or(error)?;
                    let links_left = links_left.checked_sub(1).ok_or(Errno::ELOOP)?;
                    return Self::walk(&target.join(rest.as_path()), missing, links_left);
                }
                Err(error) => return Err(error.into()),
            };
            dir.path.push(name);
        }
        Ok(dir)
    }

    fn make(&self, name: &OsStr) -> io::Result<OwnedFd> {
        match mkdirat(&self.fd, name, Mode::from_bits_truncate(0o755)) {
            Err(Errno::EEXIST) => return Ok(openat(&self.fd, name, WALK, Mode::empty())?),
            other => other?,
        }
        let made = File::from(openat(&self.fd, name, WALK - OFlag::O_PATH, Mode::empty())?);
        // A strict umask would keep the service from its own files.
        let inherited = made.metadata()?.mode() & Mode::S_ISGID.bits();
        made.set_permissions(Permissions::from_mode(0o755 | inherited))?;
        self.reopen()?.sync_all()?;
        Ok(made.into())
    }

    /// Where `name` points, if it is a link. One that another user could have made is an error.
    fn link_target(&self, name: &OsStr) -> io::Result<Option<PathBuf>> {
        let link = fstatat(&self.fd, name, AtFlags::AT_SYMLINK_NOFOLLOW)?;
        if kind(&link) != SFlag::S_IFLNK {
            return Ok(None);
        }
        let dir = fstat(&self.fd)?;
        let is_ours = |stat: &FileStat| stat.st_uid == 0 || stat.st_uid == geteuid().as_raw();
        if is_ours(&link) && is_ours(&dir) && dir.st_mode & 0o022 == 0 {
            return Ok(Some(self.path.join(readlinkat(&self.fd, name)?)));
        }
        let why = format!(
            "{} is a symbolic link that another user could have made; give the real path instead",
            self.path.join(name).display()
        );
        Err(io::Error::new(ErrorKind::PermissionDenied, why))
    }

    fn inspect(&self, name: &OsStr) -> io::Result<Found> {
        match fstatat(&self.fd, name, AtFlags::AT_SYMLINK_NOFOLLOW).map(|stat| kind(&stat)) {
            Ok(SFlag::S_IFREG) => {}
            Ok(SFlag::S_IFDIR) => return Err(Errno::EISDIR.into()),
            Ok(_) => return Ok(Found::Other),
            Err(Errno::ENOENT) => return Ok(Found::Nothing),
            Err(error) => return Err(error.into()),
        }
        // It may have become a link or a FIFO since.
        let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let file = File::from(openat(&self.fd, name, flags, Mode::empty())?);
        let meta = file.metadata()?;
        if !meta.is_file() || meta.len() > MAX_SIZE {
            return Ok(Found::Other);
        }
        let mut bytes = Zeroizing::new(Vec::with_capacity(meta.len() as usize + 1));
        file.take(MAX_SIZE).read_to_end(&mut bytes)?;
        let (uid, gid) = (Some(meta.uid()), Some(meta.gid()));
        Ok(Found::File(bytes, Access { uid, gid, mode: meta.mode() & 0o7777 }))
    }

    fn unlink(&self, name: &OsStr) -> io::Result<()> {
        match unlinkat(&self.fd, name, UnlinkatFlags::NoRemoveDir) {
            Err(Errno::ENOENT) => Ok(()),
            other => Ok(other?),
        }
    }

    /// A descriptor that can be synced, which one opened for walking cannot.
    fn reopen(&self) -> io::Result<File> {
        Ok(openat(&self.fd, ".", WALK - OFlag::O_PATH, Mode::empty())?.into())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    fn private_dir() -> tempfile::TempDir {
        tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap()
    }

    fn mode(path: &Path) -> u32 {
        fs::metadata(path).unwrap().mode() & 0o777
    }

    #[test]
    fn writes_with_parents_and_leaves_nothing_else() {
        let dir = private_dir();
        let path = dir.path().join("a/b/key");
        write(&path, b"one", 0o644).unwrap();
        write(&path, b"two", 0o600).unwrap();
        assert_eq!(*read(&path).unwrap(), b"two");
        assert_eq!(
            [mode(&path), mode(&dir.path().join("a")), mode(dir.path())],
            [0o600, 0o755, 0o700]
        );
        assert_eq!(fs::read_dir(dir.path().join("a/b")).unwrap().count(), 1);
    }

    #[test]
    fn staging_changes_nothing_until_the_commit() {
        let dir = private_dir();
        let path = dir.path().join("key");
        write(&path, b"old", 0o600).unwrap();
        stage(&path, b"new", Access::mode(0o600)).unwrap();
        assert_eq!(*read(&path).unwrap(), b"old");
        commit(&path).unwrap();
        assert_eq!(*read(&path).unwrap(), b"new");
    }

    #[test]
    fn links_at_the_name_and_the_staged_name_are_replaced() {
        let dir = private_dir();
        let (path, other) = (dir.path().join("key"), dir.path().join("other"));
        fs::write(&other, "other").unwrap();
        symlink(&other, &path).unwrap();
        symlink(&other, dir.path().join(staged_name("key".as_ref()))).unwrap();
        assert_eq!(*read(&path).unwrap(), b"other");
        write(&path, b"key", 0o600).unwrap();
        assert_eq!(fs::read(&other).unwrap(), b"other");
        assert_eq!(fs::read(&path).unwrap(), b"key");
    }

    #[test]
    fn links_are_followed_only_where_others_cannot_write() {
        let dir = private_dir();
        fs::create_dir(dir.path().join("real")).unwrap();
        symlink("real", dir.path().join("link")).unwrap();
        let path = dir.path().join("link/file");
        write(&path, b"one", 0o644).unwrap();
        fs::set_permissions(dir.path(), Permissions::from_mode(0o770)).unwrap();
        assert_eq!(write(&path, b"two", 0o644).unwrap_err().kind(), ErrorKind::PermissionDenied);
        assert_eq!(fs::read(dir.path().join("real/file")).unwrap(), b"one");
    }

    #[test]
    fn fifos_huge_files_and_loops_are_refused() {
        let dir = private_dir();
        nix::unistd::mkfifo(&dir.path().join("fifo"), Mode::S_IRWXU).unwrap();
        File::create(dir.path().join("huge")).unwrap().set_len(MAX_SIZE + 1).unwrap();
        symlink("loop", dir.path().join("loop")).unwrap();
        for name in ["fifo", "huge", "loop", "loop/file"] {
            assert!(read(&dir.path().join(name)).is_err(), "{name}");
        }
    }
}
