//! The store on sled.
//!
//! sled's `flush` does not sync its file, and it never syncs the side files that it uses for pages
//! over 128 KiB. So one thread gathers the waiting batches, writes them as one, syncs the file and
//! only then answers; and large values are cut into pieces that keep every page small.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::{Bound, Range};
use std::path::Path;
use std::sync::{Arc, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{oneshot, watch};

use super::log::{self, Link};
use super::{Batch, Snapshot, Store, Values};

/// A page holds about 16 values.
const PIECE: usize = 4000;
const CACHE: u64 = 32 << 20;
const MAX_GROUP: usize = 1024;
/// A sync costs as much CPU as several batches do. So the writer waits this long for each batch
/// that shared the last group, to gather more. A lone caller never waits.
const LINGER: Duration = Duration::from_micros(100);
const LONGEST_LINGER: Duration = Duration::from_micros(2000);

/// The first byte of a stored value: the rest is the value, or the number of its pieces.
const WHOLE: u8 = 0;
const IN_PIECES: u8 = 1;

type Job = (Batch, oneshot::Sender<bool>);

pub struct Sled {
    tree: Arc<Tree>,
    head: watch::Receiver<u64>,
    jobs: Option<mpsc::Sender<Job>>,
    writer: Option<JoinHandle<()>>,
}

struct Tree {
    db: sled::Db,
    /// The synced values of the keys that are being written. Readers get these instead, so nobody
    /// is told what a power cut could take back, and nobody waits for a sync.
    synced: RwLock<Values>,
    /// For each snapshot, the values that have been replaced since it was taken.
    snapshots: Mutex<Vec<Weak<RwLock<Values>>>>,
}

impl Sled {
    pub fn exists(dir: &Path) -> bool {
        dir.join("db").exists()
    }

    /// Opens the store in `dir`, or makes an empty one.
    pub fn open(dir: &Path) -> Result<Self> {
        wait_for_lock(dir);
        let db =
            sled::Config::new().path(dir).cache_capacity(CACHE).open().map_err(
                |error| match error.to_string().contains("could not acquire lock") {
                    true => anyhow!("another certmine is using it"),
                    false => error.into(),
                },
            )?;
        // A killed master may have left writes that were never synced, and they are readable now.
        db.flush()?;
        for path in [&dir.join("db"), &dir.join("conf"), dir, &dir.join("..")] {
            File::open(path)?.sync_all()?;
        }
        let tree = Arc::new(Tree { db, synced: RwLock::default(), snapshots: Mutex::default() });
        let last = tree
            .read(log::HEAD)?
            .map_or(Ok(Link::default()), |head| Link::decode(&head).map(|head| head.0))?;
        let (announce, head) = watch::channel(last.seq);
        let (jobs, queue) = mpsc::channel();
        let writer =
            Writer { tree: tree.clone(), file: File::open(dir.join("db"))?, last, announce };
        let writer = std::thread::Builder::new().name("store".into()).spawn(move || {
            if let Err(error) = writer.run(&queue) {
                // After a failed sync nobody knows what is on disk, so there is no safe retry.
                tracing::error!("cannot write to the store: {error:#}");
            }
        })?;
        Ok(Self { tree, head, jobs: Some(jobs), writer: Some(writer) })
    }
}

/// sled's own threads hold its lock for a moment after it is closed, and so does a master that
/// has just been killed. A lock that outlasts this is reported by the opening.
fn wait_for_lock(dir: &Path) {
    let is_held = || File::open(dir.join("db")).is_ok_and(|file| file.try_lock().is_err());
    for _ in (0..100).take_while(|_| is_held()) {
        std::thread::sleep(Duration::from_millis(20));
    }
}

impl Drop for Sled {
    /// Finishes the writes that are under way.
    fn drop(&mut self) {
        self.jobs = None;
        drop(self.writer.take().map(JoinHandle::join));
    }
}

#[tonic::async_trait]
impl Store for Sled {
    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        match self.tree.synced.read().get(key) {
            Some(value) => Ok(value.clone()),
            None => self.tree.read(key),
        }
    }

    async fn scan(&self, range: Range<&str>, limit: usize) -> Result<Vec<(String, Bytes)>> {
        self.tree.scan(&self.tree.synced.read(), range, limit)
    }

    async fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        let synced = self.tree.synced.read();
        let older = Arc::new(RwLock::new(synced.clone()));
        self.tree.snapshots.lock().push(Arc::downgrade(&older));
        Ok(Box::new(Frozen { tree: self.tree.clone(), older }))
    }

    async fn commit(&self, batch: Batch) -> Result<bool> {
        let (answer, answered) = oneshot::channel();
        // If the writer has stopped, the job is dropped, and with it the sender of the answer.
        drop(self.jobs.as_ref().map(|jobs| jobs.send((batch, answer))));
        answered.await.map_err(|_| anyhow!("the store cannot be written to; see the master's log"))
    }

    fn head(&self) -> watch::Receiver<u64> {
        self.head.clone()
    }
}

struct Frozen {
    tree: Arc<Tree>,
    older: Arc<RwLock<Values>>,
}

#[tonic::async_trait]
impl Snapshot for Frozen {
    async fn scan(&self, range: Range<&str>, limit: usize) -> Result<Vec<(String, Bytes)>> {
        self.tree.scan(&self.older.read(), range, limit)
    }
}

impl Tree {
    /// Where `older` has a key, its value stands in for the tree's.
    fn scan(
        &self,
        older: &Values,
        range: Range<&str>,
        limit: usize,
    ) -> Result<Vec<(String, Bytes)>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let kept =
            older.range::<str, _>((Bound::Included(range.start), Bound::Excluded(range.end)));
        let mut found: Vec<_> = kept
            .filter_map(|(key, value)| Some((key.clone(), value.clone()?)))
            .take(limit)
            .collect();
        let enough = found.len().saturating_add(limit);
        for entry in self.db.range(range) {
            let (key, stored) = entry?;
            let key = String::from_utf8(key.to_vec())?;
            if found.len() == enough {
                break;
            } else if !older.contains_key(&key) {
                let value = self.assemble(&key, &stored)?;
                found.push((key, value));
            }
        }
        found.sort_by(|a, b| a.0.cmp(&b.0));
        found.truncate(limit);
        Ok(found)
    }

    /// Keeps the values that are about to be replaced for everyone who must still see them.
    fn set_aside(&self, old: Values) {
        let mut synced = self.synced.write();
        self.snapshots.lock().retain(|snapshot| {
            let Some(snapshot) = snapshot.upgrade() else { return false };
            let mut older = snapshot.write();
            for (key, value) in &old {
                older.entry(key.clone()).or_insert_with(|| value.clone());
            }
            true
        });
        *synced = old;
    }

    fn read(&self, key: &str) -> Result<Option<Bytes>> {
        self.db.get(key)?.map(|stored| self.assemble(key, &stored)).transpose()
    }

    fn assemble(&self, key: &str, stored: &[u8]) -> Result<Bytes> {
        let damaged = || format!("the store's value at {key} is damaged");
        if let [WHOLE, value @ ..] = stored {
            return Ok(Bytes::copy_from_slice(value));
        }
        let count = stored
            .strip_prefix(&[IN_PIECES])
            .and_then(|count| count.try_into().ok())
            .with_context(damaged)?;
        let mut value = Vec::new();
        for index in 0..u32::from_be_bytes(count) {
            value.extend_from_slice(&self.db.get(piece_key(key, index))?.with_context(damaged)?);
        }
        Ok(value.into())
    }
}

/// Pieces sort after every key, so that no scan meets them.
fn piece_key(key: &str, index: u32) -> Vec<u8> {
    [&[0xff], key.as_bytes(), &[0], &index.to_be_bytes()].concat()
}

fn pieces(value: Option<&Bytes>) -> impl Iterator<Item = (u32, &[u8])> {
    (0..).zip(
        value.filter(|value| value.len() > PIECE).into_iter().flat_map(|value| value.chunks(PIECE)),
    )
}

struct Writer {
    tree: Arc<Tree>,
    file: File,
    last: Link,
    announce: watch::Sender<u64>,
}

impl Writer {
    fn run(mut self, queue: &mpsc::Receiver<Job>) -> Result<()> {
        let (mut others, mut ended) = (0, Instant::now());
        while let Ok(first) = queue.recv() {
            if others > 0 && ended.elapsed() < LONGEST_LINGER {
                std::thread::sleep((LINGER * others).min(LONGEST_LINGER));
            }
            let (mut before, mut writes, mut events) = (Values::new(), Values::new(), Vec::new());
            let mut answers = Vec::new();
            for (batch, answer) in [first].into_iter().chain(queue.try_iter().take(MAX_GROUP)) {
                let holds = self.holds(&batch.conditions, &writes, &mut before)?;
                if holds {
                    writes.extend(batch.writes);
                    events.extend(batch.events);
                }
                answers.push((answer, holds));
            }
            self.last.append(&events, &mut writes);
            if !writes.is_empty() {
                self.write(&writes, before)?;
                self.announce.send_replace(self.last.seq);
            }
            (others, ended) = (answers.len() as u32 - 1, Instant::now());
            for (answer, holds) in answers {
                // The caller may have gone, which changes nothing.
                let _ = answer.send(holds);
            }
        }
        Ok(())
    }

    /// `before` remembers what this group has read from the tree.
    fn holds(&self, conditions: &Values, writes: &Values, before: &mut Values) -> Result<bool> {
        for (key, expected) in conditions {
            if !before.contains_key(key) {
                before.insert(key.clone(), self.tree.read(key)?);
            }
            if writes.get(key).or(before.get(key)) != Some(expected) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn write(&self, writes: &Values, mut before: Values) -> Result<()> {
        let (mut batch, mut synced) = (sled::Batch::default(), BTreeMap::new());
        for (key, value) in writes {
            let old = before.remove(key).map_or_else(|| self.tree.read(key), Ok)?;
            pieces(old.as_ref()).for_each(|(index, _)| batch.remove(piece_key(key, index)));
            pieces(value.as_ref())
                .for_each(|(index, piece)| batch.insert(piece_key(key, index), piece));
            match (value, pieces(value.as_ref()).count() as u32) {
                (None, _) => batch.remove(&**key),
                (Some(value), 0) => batch.insert(&**key, [&[WHOLE], &value[..]].concat()),
                (Some(_), count) => {
                    batch.insert(&**key, [&[IN_PIECES], &count.to_be_bytes()[..]].concat())
                }
            }
            synced.insert(key.clone(), old);
        }
        self.tree.set_aside(synced);
        self.tree.db.apply_batch(batch)?;
        self.tree.db.flush()?;
        self.file.sync_data()?;
        self.tree.synced.write().clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::conformance;

    #[tokio::test(flavor = "multi_thread")]
    async fn conforms_and_keeps_everything_in_its_synced_file() {
        let dir = tempfile::tempdir().unwrap();
        conformance::check(|| Arc::new(Sled::open(dir.path()).unwrap())).await;
        assert_eq!(dir.path().join("blobs").read_dir().unwrap().count(), 0);
    }
}
