//! Removing what has outlived its retention, in batches that leave room for other work.

use certmine_common::time::{Span, Timestamp};

use crate::agents::reports::{self, Host};
use crate::agents::tokens::Grant;
use crate::agents::{self, Agent};
use crate::audit;
use crate::config::Retention;
use crate::error::Result;
use crate::events::{Event, MASTER};
use crate::issuance::inventory::{Foreign, Issued, Owner, Slot, Unowned, Withdrawn, expiry_key};
use crate::issuance::pace::Pace;
use crate::issuance::requests::{self, Approved, Request};
use crate::operators::Waiting;
use crate::store::{Db, Record, Txn, end_of};

/// One round over the store. Events after `through` stay, however old.
pub async fn prune(db: &Db, keep: &Retention, through: u64) -> Result<()> {
    let (all, now) = (end_of(""), Timestamp::now());
    let expired = expiry_key(now - keep.certificates);
    sweep::<Issued>(db, keep, &expired).await?;
    sweep::<Foreign>(db, keep, &expired).await?;
    sweep::<Request>(db, keep, &all).await?;
    sweep::<Slot>(db, keep, &all).await?;
    sweep::<Pace>(db, keep, &all).await?;
    sweep::<Grant>(db, keep, &all).await?;
    sweep::<Agent>(db, keep, &all).await?;

    let mut tx = db.begin(MASTER);
    let gone = Waiting::remove(&mut tx, |_, claim| claim.at + keep.pending < now).await?;
    // If a login got in first, the next round does it.
    commit(tx, "logins", gone).await?;
    loop {
        let mut tx = db.begin(MASTER);
        match audit::prune(&mut tx, now - keep.events, through).await? {
            0 => return Ok(()),
            gone => commit(tx, "events", gone).await?,
        };
    }
}

async fn commit(mut tx: Txn<'_>, what: &str, gone: usize) -> Result<bool> {
    if gone > 0 {
        Event::new("store.pruned", what).with("count", gone).log(&mut tx);
    }
    tx.commit().await
}

#[tonic::async_trait]
trait Perishable: Record + Send + Sync {
    const PLURAL: &'static str;

    /// Whether the record at `key` is of no more use. If so, this deletes what goes with it.
    async fn lapses(&self, tx: &mut Txn<'_>, key: &str, keep: &Retention) -> Result<bool>;
}

/// Goes through the records before the key `to`.
async fn sweep<T: Perishable>(db: &Db, keep: &Retention, to: &str) -> Result<()> {
    let mut pages = db.pages::<T>("", to);
    while let Some(keys) = pages.next_keys().await? {
        // A rehearsal picks them, so that the records that stay are no conditions of the batch.
        let mut keys = delete::<T>(&mut db.begin(MASTER), keys, keep).await?;
        loop {
            let mut tx = db.begin(MASTER);
            keys = delete::<T>(&mut tx, keys, keep).await?;
            if commit(tx, T::PLURAL, keys.len()).await? {
                break;
            }
        }
    }
    Ok(())
}

/// Returns the keys of those that lapsed.
async fn delete<T: Perishable>(
    tx: &mut Txn<'_>,
    keys: Vec<String>,
    keep: &Retention,
) -> Result<Vec<String>> {
    let mut gone = Vec::new();
    for key in keys {
        if let Some(record) = tx.get::<T>(&key).await?
            && record.lapses(tx, &key, keep).await?
        {
            tx.delete::<T>(&key);
            gone.push(key);
        }
    }
    Ok(gone)
}

/// Whether an accepted agent still reports that it wants this certificate.
async fn is_declared(db: &Db, owner: &Owner) -> Result<bool> {
    let host = Host::get(db, &owner.agent).await?;
    Ok(host.is_some_and(|host| host.certificate(&owner.declaration).is_some_and(|it| !it.absent)))
}

fn is_older(time: Timestamp, age: Span, tx: &Txn<'_>) -> bool {
    time + age < tx.now
}

#[tonic::async_trait]
impl Perishable for Issued {
    const PLURAL: &'static str = "certificates";

    /// Only the oldest of a declaration goes: the others are the way to it, and it may outlast them.
    async fn lapses(&self, tx: &mut Txn<'_>, key: &str, keep: &Retention) -> Result<bool> {
        if !is_older(self.not_after, keep.certificates, tx) {
            return Ok(false);
        }
        if let Some(previous) = &self.previous
            && tx.get::<Self>(previous).await?.is_some()
        {
            return Ok(false);
        }
        // `status` must go on naming a host that is stuck with it.
        if let Some(owner) = &self.owner {
            let host = Host::get(tx.db, &owner.agent).await?;
            if host.iter().flat_map(Host::declarations).any(|it| reports::holds(it, &self.serial)) {
                return Ok(false);
            }
        } else {
            tx.delete::<Unowned>(key);
        }
        if self.revoked.is_some() {
            tx.delete::<Withdrawn>(key);
        }
        Ok(true)
    }
}

#[tonic::async_trait]
impl Perishable for Foreign {
    const PLURAL: &'static str = "adopted certificates";

    async fn lapses(&self, tx: &mut Txn<'_>, _: &str, keep: &Retention) -> Result<bool> {
        delete::<Issued>(tx, vec![self.0.to_string()], keep).await?;
        Ok(tx.get::<Issued>(&self.0).await?.is_none())
    }
}

#[tonic::async_trait]
impl Perishable for Request {
    const PLURAL: &'static str = "requests";

    /// One stays while its approval or its denial has an effect, as `request withdraw` needs it.
    async fn lapses(&self, tx: &mut Txn<'_>, _: &str, keep: &Retention) -> Result<bool> {
        let (owner, is_pending) = (&self.ask.owner, self.state == requests::State::Pending);
        if !is_older(self.created, if is_pending { keep.pending } else { keep.requests }, tx) {
            return Ok(false);
        }
        if self.state == requests::State::Issued {
            let approval = tx.get(Approved::key(&owner.agent, self.ask.scope())).await?;
            return Ok(approval.is_none_or(|Approved(id)| id != self.id));
        }
        Ok(!is_declared(tx.db, owner).await?)
    }
}

#[tonic::async_trait]
impl Perishable for Slot {
    const PLURAL: &'static str = "declarations";

    async fn lapses(&self, tx: &mut Txn<'_>, key: &str, _: &Retention) -> Result<bool> {
        if let Some(latest) = &self.latest
            && tx.get::<Issued>(latest).await?.is_some()
        {
            return Ok(false);
        }
        if let Some(id) = &self.request
            && tx.get::<Request>(id).await?.is_some()
        {
            return Ok(false);
        }
        let (agent, declaration) = key.split_once('/').unwrap_or_default();
        let owner = Owner { agent: agent.parse()?, declaration: declaration.parse()? };
        Ok(!is_declared(tx.db, &owner).await?)
    }
}

#[tonic::async_trait]
impl Perishable for Pace {
    const PLURAL: &'static str = "back-offs";

    async fn lapses(&self, tx: &mut Txn<'_>, _: &str, _: &Retention) -> Result<bool> {
        Ok(self.is_spent(tx.now))
    }
}

#[tonic::async_trait]
impl Perishable for Grant {
    const PLURAL: &'static str = "tokens";

    async fn lapses(&self, tx: &mut Txn<'_>, _: &str, keep: &Retention) -> Result<bool> {
        Ok(is_older(self.expires, keep.tokens, tx))
    }
}

#[tonic::async_trait]
impl Perishable for Agent {
    const PLURAL: &'static str = "claims";

    /// Only a claim that no operator has touched. A host that still runs makes it again.
    async fn lapses(&self, tx: &mut Txn<'_>, _: &str, keep: &Retention) -> Result<bool> {
        Ok(self.state == agents::State::Pending
            && self.labels.is_empty()
            && self.rejected_keys.is_empty()
            && self.rivals.iter().chain([&self.key]).all(|it| is_older(it.at, keep.pending, tx)))
    }
}
