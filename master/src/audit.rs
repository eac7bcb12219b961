//! Checking the event log's chain of hashes, and shortening it so that it can still be checked.

use certmine_common::fingerprint::Fingerprint;
use certmine_common::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, refused};
use crate::events::Event;
use crate::store::log::{self, Link};
use crate::store::{Db, Record, Txn};

const PAGE: usize = 1000;

/// The last event that was pruned. The chain is checked from here.
#[derive(Default, Serialize, Deserialize)]
struct Pruned(Link);

impl Record for Pruned {
    const TABLE: &'static str = "meta";
}

const PRUNED: &str = "pruned";

/// An unbroken chain, from the event after `base` to `head`.
pub struct Chain {
    pub base: Link,
    pub head: Link,
}

/// `known` is a hash from an earlier day, which shows a chain that was rewritten as a whole.
pub async fn verify(db: &Db, known: Option<Fingerprint>) -> Result<Chain> {
    let base = async || Ok::<_, Error>(db.get::<Pruned>(PRUNED).await?.unwrap_or_default().0);
    loop {
        let from = base().await?;
        match follow(db, from, known).await {
            // Pruning has overtaken the check.
            Err(Error::Refused(_)) if base().await? != from => {}
            result => return result,
        }
    }
}

async fn follow(db: &Db, base: Link, known: Option<Fingerprint>) -> Result<Chain> {
    let (head, mut last) = (stored_head(db).await?, base);
    let mut is_found = known.is_none_or(|known| known == base.hash);
    while last.seq < head.seq {
        let page = db.0.scan(&log::key(last.seq + 1)..&log::key(head.seq + 1), PAGE).await?;
        if page.is_empty() {
            let (last, head) = (last.seq, head.seq);
            return Err(broken(format!("it ends at event {last}, though {head} were written")));
        }
        for (key, stored) in &page {
            last = step(last, key, stored)?.0;
            is_found |= known == Some(last.hash);
        }
        tokio::task::yield_now().await;
    }
    let goes_on = db.0.get(&log::key(head.seq + 1)).await?.is_some();
    if last != head || (goes_on && stored_head(db).await? == head) {
        return Err(broken(format!("its head, at event {}, is not its last event", head.seq)));
    }
    match known.filter(|_| !is_found) {
        None => Ok(Chain { base, head }),
        Some(known) => Err(refused!(
            "no event from {} on has the hash {known}: the log was rewritten or restored, or that event was pruned",
            base.seq + 1
        )),
    }
}

async fn stored_head(db: &Db) -> Result<Link> {
    match db.0.get(log::HEAD).await? {
        Some(head) => Ok(Link::decode(&head).map_err(|_| broken("its head is damaged".into()))?.0),
        None => Ok(Link::default()),
    }
}

/// The link and the bytes of a stored event, provided that it is the one after `last`.
fn step<'a>(last: Link, key: &str, stored: &'a [u8]) -> Result<(Link, &'a [u8])> {
    let seq = last.seq + 1;
    match Link::decode(stored) {
        _ if key != log::key(seq) => Err(broken(format!("event {seq} is missing"))),
        Ok((link, event)) if link == last.next(event) => Ok((link, event)),
        _ => Err(broken(format!("event {seq} has been changed"))),
    }
}

fn broken(how: String) -> Error {
    refused!("the event log is broken: {how}")
}

/// Removes a page of the oldest events, up to number `through`, that are from before `time`, and
/// says how many. It fails where the chain is broken, so that it never removes the evidence.
pub async fn prune(tx: &mut Txn<'_>, time: Timestamp, through: u64) -> Result<usize> {
    let Pruned(base) = tx.get(PRUNED).await?.unwrap_or_default();
    let mut last = base;
    for (key, stored) in tx.db.0.scan(&log::key(base.seq + 1)..&log::key(through + 1), PAGE).await?
    {
        let (link, event) = step(last, &key, &stored)?;
        if rmp_serde::from_slice::<Event>(event).map_err(anyhow::Error::from)?.time >= time {
            break;
        }
        tx.delete_event(link.seq);
        last = link;
    }
    if last != base {
        tx.put(PRUNED, &Pruned(last));
    }
    Ok((last.seq - base.seq) as usize)
}
