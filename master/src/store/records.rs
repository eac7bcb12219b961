//! Typed records and optimistic transactions on top of a store.
//!
//! A record is MessagePack with named fields, so a field with a default can be added without a
//! new format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use certmine_common::time::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Batch, Store, Values, end_of, log};
use crate::error::{Error, Result};

const PAGE: usize = 500;

pub trait Record: Serialize + DeserializeOwned {
    /// Its keys are `TABLE/…`.
    const TABLE: &'static str;
}

fn full_key<T: Record>(key: impl Display) -> String {
    let mut full = String::with_capacity(96);
    write!(full, "{}/{key}", T::TABLE).expect("a string takes any text");
    full
}

fn encode(record: &impl Serialize) -> Bytes {
    let mut bytes = Vec::with_capacity(1024);
    rmp_serde::encode::write_named(&mut bytes, record).expect("records are plain data");
    bytes.into()
}

fn decode<T: Record>(key: &str, value: &[u8]) -> Result<T> {
    Ok(rmp_serde::from_slice(value)
        .with_context(|| format!("the store's record at {key} is damaged"))?)
}

#[derive(Clone)]
pub struct Db(pub Arc<dyn Store>);

impl Db {
    pub async fn get<T: Record>(&self, key: impl Display) -> Result<Option<T>> {
        let key = full_key::<T>(key);
        self.0.get(&key).await?.map(|value| decode(&key, &value)).transpose()
    }

    /// The records whose keys start with `prefix`.
    pub async fn list<T: Record>(&self, prefix: impl Display) -> Result<Vec<T>> {
        let prefix = prefix.to_string();
        let (mut pages, mut all) = (self.pages(&prefix, &end_of(&prefix)), Vec::new());
        while let Some(page) = pages.next().await? {
            all.extend(page);
        }
        Ok(all)
    }

    /// The records from key `from` up to key `to`, in constant memory.
    pub fn pages<T: Record>(&self, from: &str, to: &str) -> Pages<T> {
        Pages {
            db: self.clone(),
            from: full_key::<T>(from),
            to: full_key::<T>(to),
            record: PhantomData,
        }
    }

    /// `actor` is named in the transaction's events.
    pub fn begin<'a>(&'a self, actor: &'a str) -> Txn<'a> {
        Txn { db: self, actor, now: Timestamp::now(), batch: Batch::default() }
    }
}

pub struct Pages<T> {
    db: Db,
    from: String,
    to: String,
    record: PhantomData<fn() -> T>,
}

impl<T: Record> Pages<T> {
    pub async fn next(&mut self) -> Result<Option<Vec<T>>> {
        let decode = |(key, value): &(String, Bytes)| decode(key, value);
        self.scan().await?.map(|page| page.iter().map(decode).collect()).transpose()
    }

    /// The next page as the keys that [`Txn::get`] takes.
    pub async fn next_keys(&mut self) -> Result<Option<Vec<String>>> {
        let rest = |(key, _): (String, Bytes)| key[T::TABLE.len() + 1..].to_owned();
        Ok(self.scan().await?.map(|page| page.into_iter().map(rest).collect()))
    }

    async fn scan(&mut self) -> Result<Option<Vec<(String, Bytes)>>> {
        let page = self.db.0.scan(&self.from..&self.to, PAGE).await?;
        let Some((last, _)) = page.last() else { return Ok(None) };
        if page.len() == PAGE {
            self.from = format!("{last} ");
            // A long scan must not keep other calls waiting.
            tokio::task::yield_now().await;
        } else {
            self.from.clone_from(&self.to);
        }
        Ok(Some(page))
    }
}

/// Reads that become the conditions of the writes that follow. When [`Txn::commit`] returns false,
/// something that it read has changed, and the caller starts again.
pub struct Txn<'a> {
    pub db: &'a Db,
    pub actor: &'a str,
    pub now: Timestamp,
    batch: Batch,
}

impl Txn<'_> {
    pub async fn get<T: Record>(&mut self, key: impl Display) -> Result<Option<T>> {
        let key = full_key::<T>(key);
        if !self.batch.writes.contains_key(&key) && !self.batch.conditions.contains_key(&key) {
            self.batch.conditions.insert(key.clone(), self.db.0.get(&key).await?);
        }
        let value = self.batch.writes.get(&key).unwrap_or_else(|| &self.batch.conditions[&key]);
        value.as_ref().map(|value| decode(&key, value)).transpose()
    }

    /// The records under `prefix` by the rest of their keys, with this transaction's writes. A
    /// listing is no condition: [`get`](Self::get) a record that every writer of it changes too.
    pub async fn list<T: Record>(&self, prefix: impl Display) -> Result<BTreeMap<String, T>> {
        let from = full_key::<T>(prefix);
        let to = end_of(&from);
        let stored = self.db.0.scan(&from..&to, usize::MAX).await?;
        let mut values: BTreeMap<_, _> =
            stored.iter().map(|(key, value)| (key, Some(value))).collect();
        values.extend(
            self.batch.writes.range(from.clone()..to).map(|(key, value)| (key, value.as_ref())),
        );
        let present = values.into_iter().filter_map(|(key, value)| Some((key, value?)));
        present
            .map(|(key, value)| Ok((key[from.len()..].to_owned(), decode(key, value)?)))
            .collect()
    }

    pub fn put<T: Record>(&mut self, key: impl Display, record: &T) {
        self.batch.writes.insert(full_key::<T>(key), Some(encode(record)));
    }

    pub fn delete<T: Record>(&mut self, key: impl Display) {
        self.batch.writes.insert(full_key::<T>(key), None);
    }

    pub fn append(&mut self, event: &impl Serialize) {
        self.batch.events.push(encode(event));
    }

    /// For writes that depend on nothing that was read.
    pub async fn commit_unconditionally(mut self) -> Result<()> {
        self.batch.conditions.clear();
        while !(Self { batch: self.batch.clone(), ..self }).commit().await? {}
        Ok(())
    }

    pub fn delete_event(&mut self, seq: u64) {
        self.batch.writes.insert(log::key(seq), None);
    }

    /// What has been read, as a condition of other transactions.
    pub fn into_proviso(self) -> Proviso {
        Proviso(self.batch.conditions)
    }

    #[must_use = "false means that nothing was written"]
    pub async fn commit(mut self) -> Result<bool> {
        if self.batch.writes.is_empty() && self.batch.events.is_empty() {
            return Ok(true);
        }
        let proviso = PROVISO.try_with(Values::clone).unwrap_or_default();
        self.batch.conditions.extend(proviso.clone());
        if self.db.0.commit(self.batch).await? {
            return Ok(true);
        }
        for (key, value) in proviso {
            if self.db.0.get(&key).await? != value {
                return Err(Error::Denied("your access changed during the command".into()));
            }
        }
        Ok(false)
    }
}

/// The records that give a caller the right to a call.
pub struct Proviso(Values);

tokio::task_local! {
    static PROVISO: Values;
}

impl Proviso {
    /// Makes them conditions of every commit in `call`, so that none lands after they have changed.
    pub async fn over<F: Future>(self, call: F) -> F::Output {
        PROVISO.scope(self.0, call).await
    }
}

#[tokio::test]
async fn nothing_commits_once_its_proviso_has_changed() {
    #[derive(Serialize, serde::Deserialize)]
    struct Number(u8);
    impl Record for Number {
        const TABLE: &'static str = "number";
    }
    let dir = tempfile::tempdir().unwrap();
    let db = Db(Arc::new(super::sled::Sled::open(dir.path()).unwrap()));
    let put = async |key: &str| {
        let mut tx = db.begin("");
        tx.put(key, &Number(1));
        tx.commit().await
    };
    let mut tx = db.begin("");
    tx.get::<Number>("right").await.unwrap();
    let call = async {
        assert!(put("before").await.unwrap() && put("right").await.unwrap());
        put("after").await
    };
    assert!(matches!(tx.into_proviso().over(call).await, Err(Error::Denied(_))));
    assert!(db.get::<Number>("after").await.unwrap().is_none());
}
