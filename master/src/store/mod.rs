//! Durable storage behind one small interface: reads, and conditional atomic batches.
//!
//! Every rule that must hold between concurrent callers is a condition on a batch. None is a lock
//! in this process, so the rules hold just as well between several masters on one store.

pub mod log;
mod records;
pub mod sled;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use bytes::Bytes;
use tokio::sync::watch;

pub use self::records::{Db, Pages, Proviso, Record, Txn};

/// The version of the keys and records. A store of a higher version is not opened.
pub const FORMAT: u32 = 1;

#[tonic::async_trait]
pub trait Store: Send + Sync {
    /// Reads see only what is on disk.
    async fn get(&self, key: &str) -> Result<Option<Bytes>>;

    /// The first `limit` entries in `range`, in the order of their keys.
    async fn scan(&self, range: Range<&str>, limit: usize) -> Result<Vec<(String, Bytes)>>;

    /// The store as it is now, for as long as that is held. Writers do not wait for it.
    async fn snapshot(&self) -> Result<Box<dyn Snapshot>>;

    /// Applies all of the batch and returns true once it is on disk, or applies none of it and
    /// returns false because a condition does not hold.
    async fn commit(&self, batch: Batch) -> Result<bool>;

    /// The number of the last event. It is marked as changed by every commit, with or without
    /// events, before that commit returns. It closes when the store has failed for good.
    fn head(&self) -> watch::Receiver<u64>;
}

#[tonic::async_trait]
pub trait Snapshot: Send + Sync {
    /// As [`Store::scan`].
    async fn scan(&self, range: Range<&str>, limit: usize) -> Result<Vec<(String, Bytes)>>;
}

/// `None` stands for an absent key, in a condition and in a write.
pub type Values = BTreeMap<String, Option<Bytes>>;

#[derive(Clone, Debug, Default)]
pub struct Batch {
    pub conditions: Values,
    pub writes: Values,
    /// The store appends these to the [`log`], without a gap.
    pub events: Vec<Bytes>,
}

/// The first key after all that start with `prefix`. Keys are printable ASCII.
pub fn end_of(prefix: &str) -> String {
    format!("{prefix}\x7f")
}

#[cfg(test)]
mod conformance;
