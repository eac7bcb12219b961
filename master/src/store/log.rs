//! How events lie in a store: numbered from 1, each behind a hash that covers all before it.

use anyhow::{Context, Result};
use bytes::Bytes;
use certmine_common::fingerprint::Fingerprint;
use serde::{Deserialize, Serialize};

use super::Values;

pub const PREFIX: &str = "event/";
pub const HEAD: &str = "meta/head";

pub fn key(seq: u64) -> String {
    format!("{PREFIX}{seq:016x}")
}

/// A place in the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub seq: u64,
    pub hash: Fingerprint,
}

impl Link {
    /// Splits a stored event, or the stored head, into its link and the event's own bytes.
    pub fn decode(stored: &[u8]) -> Result<(Self, &[u8])> {
        let split = || {
            let (seq, rest) = stored.split_first_chunk()?;
            let (hash, event) = rest.split_first_chunk()?;
            Some((Self { seq: u64::from_be_bytes(*seq), hash: Fingerprint(*hash) }, event))
        };
        split().context("an entry of the event log is damaged")
    }

    pub fn next(self, event: &[u8]) -> Self {
        let seq = self.seq + 1;
        Self { seq, hash: Fingerprint::of_parts([&self.hash.0, &seq.to_be_bytes()[..], event]) }
    }

    /// Adds the writes that put `events` after this head, and moves it past them.
    pub fn append(&mut self, events: &[Bytes], writes: &mut Values) {
        for event in events {
            *self = self.next(event);
            writes.insert(key(self.seq), Some(self.encode(event)));
        }
        if !events.is_empty() {
            writes.insert(HEAD.into(), Some(self.encode(&[])));
        }
    }

    fn encode(self, event: &[u8]) -> Bytes {
        [&self.seq.to_be_bytes()[..], &self.hash.0, event].concat().into()
    }
}
