//! Follows the event log and wakes the calls that an event concerns.
//!
//! A wake is a flag, not a message. However slow an agent is, nothing queues up for it: when it
//! is ready, it is sent the difference between what it has and how things are then.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use certmine_common::mine::{MineName, MinePattern};
use certmine_common::name::{AgentId, Handle};
use parking_lot::{Mutex, RwLock};
use serde::Deserialize;
use tokio::sync::{Notify, watch};

use crate::error::{Error, Result};
use crate::events::{self, Wake};
use crate::mine::Entry;
use crate::store::Db;

/// The daemon, `apply` beside it, and connections that have died unnoticed.
const MAX_CALLS_PER_AGENT: usize = 16;

pub struct Hub {
    db: Db,
    mine: RwLock<BTreeMap<MineName, Arc<Entry>>>,
    mailboxes: Mutex<HashMap<AgentId, Vec<Arc<Mailbox>>>>,
    /// The last event that has had its effect here.
    seen: watch::Sender<u64>,
    cas: watch::Sender<()>,
}

#[derive(Default)]
pub struct Interest {
    pub patterns: Vec<MinePattern>,
    pub groups: Vec<Handle>,
}

#[derive(Default)]
struct Mailbox {
    /// `None` for a host that only waits to be accepted.
    interest: Mutex<Option<Arc<Interest>>>,
    /// Something other than the mine has changed.
    is_personal: AtomicBool,
    bell: Notify,
}

impl Mailbox {
    fn ring(&self, is_personal: bool) {
        self.is_personal.fetch_or(is_personal, Ordering::AcqRel);
        self.bell.notify_one();
    }
}

/// One call's place in the hub, until it is dropped.
pub struct Subscription {
    hub: Arc<Hub>,
    id: AgentId,
    mailbox: Arc<Mailbox>,
}

impl Subscription {
    pub fn set_interest(&self, interest: Arc<Interest>) {
        *self.mailbox.interest.lock() = Some(interest);
    }

    /// Waits for a wake, and says whether it was for more than the mine.
    pub async fn woken(&self) -> bool {
        self.mailbox.bell.notified().await;
        self.mailbox.is_personal.swap(false, Ordering::AcqRel)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut all = self.hub.mailboxes.lock();
        if let Some(own) = all.get_mut(&self.id) {
            own.retain(|mailbox| !Arc::ptr_eq(mailbox, &self.mailbox));
            if own.is_empty() {
                all.remove(&self.id);
            }
        }
    }
}

impl Hub {
    pub async fn new(db: &Db) -> Result<Arc<Self>> {
        let seen = watch::Sender::new(*db.0.head().borrow());
        let mine = db
            .list::<Entry>("")
            .await?
            .into_iter()
            .map(|entry| (entry.name.clone(), Arc::new(entry)))
            .collect();
        Ok(Arc::new(Self {
            db: db.clone(),
            mine: RwLock::new(mine),
            mailboxes: Mutex::default(),
            seen,
            cas: watch::Sender::new(()),
        }))
    }

    pub fn subscribe(self: &Arc<Self>, id: &AgentId) -> Subscription {
        let mailbox = Arc::<Mailbox>::default();
        self.mailboxes.lock().entry(id.clone()).or_default().push(mailbox.clone());
        Subscription { hub: self.clone(), id: id.clone(), mailbox }
    }

    /// For an agent's stream. Hosts that merely claim its ID do not count against it.
    pub fn connect(self: &Arc<Self>, id: &AgentId) -> Result<Subscription> {
        let subscription = self.subscribe(id);
        subscription.set_interest(Arc::default());
        match self.streams(id) > MAX_CALLS_PER_AGENT {
            true => {
                Err(Error::Refused(format!("{id} already has {MAX_CALLS_PER_AGENT} streams open")))
            }
            false => Ok(subscription),
        }
    }

    pub fn is_connected(&self, id: &AgentId) -> bool {
        self.streams(id) > 0
    }

    fn streams(&self, id: &AgentId) -> usize {
        self.mailboxes
            .lock()
            .get(id)
            .into_iter()
            .flatten()
            .filter(|mailbox| mailbox.interest.lock().is_some())
            .count()
    }

    /// Marked as changed when a CA's keys or rotation have.
    pub fn ca_changes(&self) -> watch::Receiver<()> {
        self.cas.subscribe()
    }

    /// Has every agent try again what was refused, as after a change of the policies.
    pub fn wake_all(&self) {
        self.mailboxes.lock().values().flatten().for_each(|mailbox| mailbox.ring(true));
    }

    /// Returns when all that was committed before the call has had its effect here.
    pub async fn catch_up(&self) {
        let head = *self.db.0.head().borrow();
        drop(self.seen.subscribe().wait_for(|seen| *seen >= head).await);
    }

    /// The entries that match, deletions included, each once.
    pub fn entries(&self, patterns: &[MinePattern]) -> BTreeMap<MineName, Arc<Entry>> {
        let mine = self.mine.read();
        let matching = patterns.iter().flat_map(|pattern| {
            let from = mine.range::<str, _>((
                std::ops::Bound::Included(pattern.prefix()),
                std::ops::Bound::Unbounded,
            ));
            from.take_while(|(name, _)| name.as_str().starts_with(pattern.prefix()))
                .filter(|(name, _)| pattern.matches(name))
        });
        matching.map(|(name, entry)| (name.clone(), entry.clone())).collect()
    }

    /// Follows the log until the store fails.
    pub async fn run(&self) -> anyhow::Result<std::convert::Infallible> {
        #[derive(Deserialize)]
        struct Waking {
            wake: Option<Wake>,
        }

        let mut head = self.db.0.head();
        loop {
            let mut seen = *self.seen.borrow();
            let last = *head.wait_for(|last| *last > seen).await.context("the store has failed")?;
            // One commit's entries reach an agent together, so all is read before anyone is woken.
            let mut wakes = Vec::new();
            while seen < last {
                let events = events::read::<Waking>(&self.db, seen + 1, last).await?;
                seen = events.last().map_or(last, |(link, _)| link.seq);
                wakes.extend(events.into_iter().filter_map(|(_, event)| event.wake));
            }
            self.deliver(wakes).await?;
            self.seen.send_replace(last);
        }
    }

    async fn deliver(&self, wakes: Vec<Wake>) -> Result<()> {
        let (mut entries, mut agents, mut groups) = (BTreeMap::new(), Vec::new(), Vec::new());
        for wake in wakes {
            match wake {
                Wake::Mine(name) => entries.extend(
                    self.db.get::<Entry>(&name).await?.map(|entry| (name, Arc::new(entry))),
                ),
                Wake::Agent(id) => agents.push(id),
                Wake::Group(name) => groups.push(name),
                Wake::Cas => self.cas.send_replace(()),
            }
        }
        if !entries.is_empty() {
            self.mine.write().extend(entries.clone());
        }
        let mailboxes = self.mailboxes.lock();
        agents
            .iter()
            .filter_map(|id| mailboxes.get(id))
            .flatten()
            .for_each(|mailbox| mailbox.ring(true));
        if entries.is_empty() && groups.is_empty() {
            return Ok(());
        }
        for mailbox in mailboxes.values().flatten() {
            let Some(interest) = &*mailbox.interest.lock() else { continue };
            let has_turn = interest.groups.iter().any(|group| groups.contains(group));
            if has_turn
                || interest
                    .patterns
                    .iter()
                    .any(|pattern| entries.keys().any(|name| pattern.matches(name)))
            {
                mailbox.ring(has_turn);
            }
        }
        Ok(())
    }
}
