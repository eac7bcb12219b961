//! Replacing a declaration's files together.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::disk::Disk;
use crate::state::{File, Files, cannot};

/// Stages every file, calls `before_first_rename`, and only then changes what a service can see.
/// If a rename fails, those before it are undone, so that no pair stays half replaced.
pub(super) fn replace(
    disk: &dyn Disk,
    files: &Files,
    previous: &Files,
    before_first_rename: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let staged = files.iter().try_for_each(|(path, file)| stage(disk, path, file));
    let result = staged.and_then(|()| before_first_rename()).and_then(|()| {
        files.iter().try_for_each(|(path, file)| {
            commit(disk, path, file).inspect_err(|_| {
                for (path, old) in previous
                    .range::<PathBuf, _>(..path)
                    .filter(|(path, _)| files.contains_key(*path))
                {
                    // The first error is the one to report, and the next pass repairs what is left.
                    drop(stage(disk, path, old).and_then(|()| commit(disk, path, old)));
                }
            })
        })
    });
    result.inspect_err(|_| files.keys().for_each(|path| disk.discard(path)))
}

/// Puts `files` in place, and returns what they replaced.
pub(super) fn swap(disk: &dyn Disk, files: &Files) -> Result<Files> {
    let look = |path: &PathBuf| {
        let found = disk.inspect(path).with_context(|| cannot("read", path))?;
        Ok((path.clone(), File::found(found)))
    };
    let previous = files.keys().map(look).collect::<Result<_>>()?;
    replace(disk, files, &previous, || Ok(()))?;
    Ok(previous)
}

fn stage(disk: &dyn Disk, path: &Path, file: &Option<File>) -> Result<()> {
    let Some(File { bytes, access }) = file else { return Ok(()) };
    disk.stage(path, bytes, *access).with_context(|| cannot("write", path))
}

fn commit(disk: &dyn Disk, path: &Path, file: &Option<File>) -> Result<()> {
    match file {
        Some(_) => disk.commit(path).with_context(|| cannot("replace", path)),
        None => disk.remove(path).with_context(|| cannot("remove", path)),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use certmine_common::files::Access;

    use super::*;
    use crate::disk::HostDisk;

    #[test]
    fn a_rename_that_fails_undoes_those_before_it() {
        let (dir, disk) = (tempfile::tempdir().unwrap(), HostDisk::default());
        let [cert, key] = ["cert", "key"].map(|name| dir.path().join(name));
        let pair = |content: &str| {
            let file =
                File { bytes: content.as_bytes().to_vec().into(), access: Access::mode(0o600) };
            Files::from([(cert.clone(), Some(file.clone())), (key.clone(), Some(file))])
        };
        swap(&disk, &pair("old")).unwrap();
        let block_the_key = || Ok(fs::remove_file(&key).and_then(|()| fs::create_dir(&key))?);
        assert!(replace(&disk, &pair("new"), &pair("old"), block_the_key).is_err());
        assert_eq!(fs::read(&cert).unwrap(), b"old");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
    }
}
