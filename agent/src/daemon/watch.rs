//! Notices changes to paths, including paths that do not exist yet or that lead through links.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use tokio::net::unix::pipe::Receiver;

use super::alarm::readiness;

/// As the last part of a path, stands for every name that is not hidden.
pub(super) const ANY: &str = "*";
const MAX_LINKS: usize = 40;

/// What a change means. The greater includes the lesser.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Changed {
    Files,
    Config,
}

pub(super) struct Watcher {
    inotify: Inotify,
    ready: Receiver,
    names: HashMap<WatchDescriptor, HashMap<OsString, Changed>>,
}

impl Watcher {
    pub(super) fn new() -> io::Result<Self> {
        let inotify = Inotify::init()?;
        Ok(Self { ready: readiness(&inotify)?, inotify, names: HashMap::new() })
    }

    /// Watches exactly `paths` from now on.
    pub(super) fn watch(&mut self, paths: impl IntoIterator<Item = (PathBuf, Changed)>) {
        let mask = WatchMask::CLOSE_WRITE
            | WatchMask::CREATE
            | WatchMask::DELETE
            | WatchMask::MOVE
            | WatchMask::ATTRIB
            | WatchMask::DELETE_SELF
            | WatchMask::MOVE_SELF;
        let mut watches = self.inotify.watches();
        let before = std::mem::take(&mut self.names);
        let mut unwatched = BTreeSet::new();
        for (path, meaning) in paths {
            for (dir, name) in deciding_names(path) {
                match watches.add(&dir, mask) {
                    Ok(watch) => {
                        let known = self.names.entry(watch).or_default().entry(name);
                        known.and_modify(|old| *old = meaning.max(*old)).or_insert(meaning);
                    }
                    Err(error) => drop(unwatched.insert(format!("{}: {error}", dir.display()))),
                }
            }
        }
        for why in unwatched {
            tracing::warn!("cannot watch {why}; send SIGHUP after a change there");
        }
        for watch in before.into_keys().filter(|watch| !self.names.contains_key(watch)) {
            // It is gone already if its directory is.
            drop(watches.remove(watch));
        }
    }

    pub(super) async fn changed(&mut self) -> io::Result<Changed> {
        loop {
            self.ready.readable().await?;
            // This clears the readiness, as the drain will leave nothing to read.
            drop(self.ready.try_io(|| Err::<(), _>(ErrorKind::WouldBlock.into())));
            if let Some(changed) = self.drain(&[])? {
                return Ok(changed);
            }
        }
    }

    /// Reads what has happened so far, less one replacement or removal for each of `ours`.
    pub(super) fn drain(&mut self, ours: &[PathBuf]) -> io::Result<Option<Changed>> {
        let mut expected: HashMap<&OsStr, usize> = HashMap::new();
        for name in ours.iter().filter_map(|path| path.file_name()) {
            *expected.entry(name).or_default() += 1;
        }
        let mut is_ours = |name: &OsStr, mask: EventMask| match expected.get_mut(name) {
            Some(count @ 1..) if mask.intersects(EventMask::MOVED_TO | EventMask::DELETE) => {
                *count -= 1;
                true
            }
            _ => false,
        };
        let (mut changed, mut buffer) = (None, [0; 4096]);
        loop {
            let events = match self.inotify.read_events(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(changed),
                other => other?,
            };
            for event in events {
                changed = changed.max(match (self.names.get(&event.wd), event.name) {
                    _ if event.mask.contains(EventMask::Q_OVERFLOW) => Some(Changed::Config),
                    (None, _) => None,
                    (Some(names), None) => names.values().max().copied(),
                    (Some(names), Some(name)) => {
                        let is_hidden = name.as_encoded_bytes().starts_with(b".");
                        let any = names.get(OsStr::new(ANY)).filter(|_| !is_hidden);
                        names.get(name).max(any).copied().filter(|_| !is_ours(name, event.mask))
                    }
                });
            }
        }
    }
}

/// The directory entries on which `path` depends: each link on the way, and then the first that
/// is missing, or else the last.
fn deciding_names(mut path: PathBuf) -> Vec<(PathBuf, OsString)> {
    let mut names = Vec::new();
    while names.len() < MAX_LINKS {
        let mut ancestors: Vec<&Path> = path.ancestors().collect();
        ancestors.reverse();
        let is_plain_dir = |path: &Path| path.symlink_metadata().is_ok_and(|meta| meta.is_dir());
        let stop = ancestors.into_iter().find(|path| !is_plain_dir(path)).unwrap_or(&path);
        let (Some(dir), Some(name)) = (stop.parent(), stop.file_name()) else { break };
        names.push((dir.to_owned(), name.to_owned()));
        let (Ok(target), Ok(rest)) = (stop.read_link(), path.strip_prefix(stop)) else { break };
        path = dir.join(target).components().chain(rest.components()).collect();
    }
    names
}

#[cfg(test)]
mod tests {
    use std::fs;

    use certmine_common::files;

    use super::*;

    #[tokio::test]
    async fn sees_missing_directories_and_others_writes_but_not_ours() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("later/file");
        let mut watcher = Watcher::new().unwrap();
        watcher.watch([(path.clone(), Changed::Files)]);
        fs::write(dir.path().join("unrelated"), "").unwrap();
        assert_eq!(watcher.drain(&[]).unwrap(), None);
        fs::create_dir(dir.path().join("later")).unwrap();
        assert_eq!(watcher.changed().await.unwrap(), Changed::Files);

        watcher.watch([(path.clone(), Changed::Files)]);
        let ours = [path.clone()];
        files::write(&path, b"ours", 0o600).unwrap();
        assert_eq!(watcher.drain(&ours).unwrap(), None);
        files::write(&path, b"ours", 0o600).unwrap();
        files::write(&path, b"theirs", 0o600).unwrap();
        assert_eq!(watcher.drain(&ours).unwrap(), Some(Changed::Files));
    }

    #[test]
    fn a_link_and_its_target_both_decide() {
        let dir = tempfile::tempdir().unwrap();
        let dir = dir.path().canonicalize().unwrap();
        fs::create_dir(dir.join("v1")).unwrap();
        std::os::unix::fs::symlink("v1", dir.join("live")).unwrap();
        let expected = [(dir.clone(), "live".into()), (dir.join("v1"), "ca.crt".into())];
        assert_eq!(deciding_names(dir.join("live/ca.crt")), expected);
    }
}
