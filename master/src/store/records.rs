//! Typed records and optimistic transactions on top of a store.
//!
//! A record is MessagePack with named fields, so a field with a default can be added without a
//! new format.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use certmine_common::time::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Batch, Store, end_of};
use crate::error::Result;

const PAGE: usize = 500;

pub trait Record: Serialize + DeserializeOwned {
    /// Its keys are `TABLE/…`.
    const TABLE: &'static str;
}

fn full_key<T: Record>(key: impl Display) -> String {
    format!("{}/{key}", T::TABLE)
}

fn encode(record: &impl Serialize) -> Bytes {
    rmp_serde::to_vec_named(record).expect("records are plain data").into()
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
        let page = self.db.0.scan(&self.from..&self.to, PAGE).await?;
        let Some((last, _)) = page.last() else { return Ok(None) };
        if page.len() == PAGE {
            self.from = format!("{last} ");
            // A long scan must not keep other calls waiting.
            tokio::task::yield_now().await;
        } else {
            self.from.clone_from(&self.to);
        }
        page.iter().map(|(key, value)| decode(key, value)).collect::<Result<_>>().map(Some)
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
    pub async fn commit_unconditionally(self) -> Result<()> {
        Ok(self
            .db
            .0
            .commit(Batch { conditions: Default::default(), ..self.batch })
            .await
            .map(drop)?)
    }

    #[must_use = "false means that nothing was written"]
    pub async fn commit(self) -> Result<bool> {
        Ok((self.batch.writes.is_empty() && self.batch.events.is_empty())
            || self.db.0.commit(self.batch).await?)
    }
}
