//! The master's side of one agent's `Sync` stream.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use certmine_common::fingerprint::Fingerprint;
use certmine_common::material::Material;
use certmine_common::mine::{MineName, MinePattern};
use certmine_common::name::Handle;
use certmine_common::serial::Serial;
use certmine_common::time::Timestamp;
use certmine_common::{Invalid, invalid};
use certmine_proto::{self as proto, MineEntry, Orders, Report, SyncRequest, Update};
use tokio::time::Instant;

use crate::agents::reports::{self, MAX_DECLARATIONS, Reported};
use crate::agents::{LastSeen, Peer};
use crate::context::Master;
use crate::error::Result;
use crate::hub::{Hub, Interest, Subscription};
use crate::issuance::inventory::{self, Issued};
use crate::mine::Entry;
use crate::revocation;

/// The most content in one message, so that a large entry costs each stream little memory.
const PIECE: usize = 32 * 1024;
/// How stale a connected agent's "last seen" may be after a crash of the master.
const SEEN_INTERVAL: Duration = Duration::from_secs(1800);

pub struct Session {
    master: Arc<Master>,
    hub: Arc<Hub>,
    peer: Arc<Peer>,
    subscription: Subscription,
    interest: Arc<Interest>,
    serials: Vec<Serial>,
    /// What the agent has, or will once it has read what was sent.
    revisions: BTreeMap<String, u64>,
    /// CRLs that the agent has handed back after a restore, and whether ours may now replace them.
    handed_back: BTreeMap<MineName, bool>,
    /// The rest of the one update that is being sent.
    outbox: VecDeque<Update>,
    note_seen_at: Instant,
}

impl Session {
    pub fn open(master: Arc<Master>, hub: Arc<Hub>, peer: Arc<Peer>) -> Result<Self> {
        Ok(Self {
            subscription: hub.connect(&peer.id)?,
            master,
            hub,
            peer,
            interest: Arc::default(),
            serials: Vec::new(),
            revisions: BTreeMap::new(),
            handed_back: BTreeMap::new(),
            outbox: VecDeque::new(),
            note_seen_at: Instant::now(),
        })
    }

    /// The next message for the agent, or `None` once it has hung up. This is only called when
    /// the connection can take more, which is what keeps a slow agent from costing anything.
    pub async fn next(
        &mut self,
        requests: &mut tonic::Streaming<SyncRequest>,
    ) -> Result<Option<Update>> {
        while self.outbox.is_empty() {
            self.outbox.shrink_to_fit();
            // The work is boxed, so that an idle stream does not carry room for it.
            tokio::select! {
                request = requests.message() => match request {
                    Ok(Some(request)) => Box::pin(self.answer(request)).await?,
                    Err(status) if status.code() == tonic::Code::OutOfRange => return Err(invalid!("{}", status.message()).into()),
                    Ok(None) | Err(_) => return Ok(None),
                },
                is_personal = self.subscription.woken() => Box::pin(self.push(is_personal)).await?,
                () = tokio::time::sleep_until(self.note_seen_at) => {
                    self.note_seen();
                    self.note_seen_at = Instant::now() + SEEN_INTERVAL;
                }
            }
        }
        Ok(self.outbox.pop_front())
    }

    async fn answer(&mut self, request: SyncRequest) -> Result<()> {
        let has_interest = request.interest.is_some();
        if let Some(interest) = request.interest {
            self.set_interest(interest)?;
        }
        for held in request.held {
            self.take_back(held).await?;
        }
        if let Some(report) = request.report {
            record(&self.master, &self.peer, report).await?;
        }
        if has_interest || request.id != 0 {
            self.hub.catch_up().await;
            let orders = Some(self.orders().await?);
            self.send(Update { answers: request.id, orders, ..Update::default() });
        }
        Ok(())
    }

    async fn push(&mut self, is_personal: bool) -> Result<()> {
        let orders = if is_personal { Some(self.orders().await?) } else { None };
        self.send(Update { orders, retry: is_personal, ..Update::default() });
        Ok(())
    }

    fn set_interest(&mut self, interest: proto::Interest) -> Result<(), Invalid> {
        fn parse<T: std::str::FromStr<Err = Invalid>>(texts: &[String]) -> Result<Vec<T>, Invalid> {
            match texts.len() > 2 * MAX_DECLARATIONS {
                true => Err(invalid!(
                    "an agent may follow no more than {} patterns, certificates or groups",
                    2 * MAX_DECLARATIONS
                )),
                false => texts.iter().map(|text| text.parse()).collect(),
            }
        }
        self.interest = Arc::new(Interest {
            patterns: parse(&interest.patterns)?,
            groups: parse(&interest.groups)?,
        });
        self.serials = parse(&interest.serials)?;
        self.revisions = interest.revisions;
        self.subscription.set_interest(self.interest.clone());
        Ok(())
    }

    /// The entries of CRLs of which the agent has a revision that a restore has lost.
    fn wanted(&self) -> impl Iterator<Item = (MineName, Handle, u64)> {
        self.hub.entries(&self.interest.patterns).into_iter().filter_map(|(name, entry)| {
            let revision = *self.revisions.get(name.as_str())?;
            let is_lost =
                entry.lost.as_ref()?.contains(&revision) && !self.handed_back.contains_key(&name);
            let ca = name.as_str().strip_prefix("crl/").filter(|_| is_lost)?.parse().ok()?;
            Some((name, ca, revision))
        })
    }

    async fn take_back(&mut self, held: MineEntry) -> Result<()> {
        let Some((name, ca, revision)) =
            self.wanted().find(|(name, ..)| name.as_str() == held.name)
        else {
            return Ok(());
        };
        let crls = Material::read(&held.content)?.crls;
        let is_covered =
            revocation::relearn(&self.master, &self.peer.actor, &ca, revision, &crls).await?;
        self.handed_back.insert(name, is_covered);
        Ok(())
    }

    /// Fails, and so ends the stream, once the agent is no longer accepted.
    async fn orders(&self) -> Result<Orders> {
        let mut tx = self.master.db.begin(&self.peer.actor);
        let agent = self.peer.agent(&mut tx).await?;
        let mut orders = Orders {
            wanted: self.wanted().map(|(name, ..)| name.to_string()).collect(),
            ..Orders::default()
        };
        for (name, entry) in self.hub.entries(&[MinePattern::published_by(&agent.id)]) {
            let digest = match entry.lost {
                Some(_) => Vec::new(),
                None if entry.is_deleted() => continue,
                None => Fingerprint::of(&entry.content).0.to_vec(),
            };
            orders.published.insert(name.to_string(), digest.into());
        }
        for serial in &self.serials {
            let issued = tx.db.get::<Issued>(serial).await?;
            orders.unknown.extend(issued.is_none().then(|| serial.to_string()));
            match issued
                .filter(|issued| issued.owner.as_ref().is_some_and(|owner| owner.agent == agent.id))
            {
                Some(Issued { revoked: Some(_), .. }) => orders.revoked.push(serial.to_string()),
                Some(Issued { renew: true, .. }) => orders.renew.push(serial.to_string()),
                _ => {}
            }
        }
        // After an abort, the key that it was told to leave may be the one that signs again.
        orders.renew_identity = agent.leave_fleet_key.as_ref() == Some(&self.peer.fleet_key)
            && self.master.keyring.active(&mut tx, &Handle::fleet()).await?.keys[0]
                != self.peer.fleet_key;
        Ok(orders)
    }

    /// Sends `last` with the entries that the agent lacks, unless there is nothing to say.
    fn send(&mut self, last: Update) {
        let (mut entries, mut size) = (Vec::new(), 0);
        for entry in self.hub.entries(&self.interest.patterns).values() {
            let may_replace = |has| {
                has < entry.revision
                    && (!entry.is_behind(has) || self.handed_back.get(&entry.name) == Some(&true))
            };
            if self.revisions.get(entry.name.as_str()).is_some_and(|has| !may_replace(*has)) {
                continue;
            }
            self.revisions.insert(entry.name.to_string(), entry.revision);
            for start in (0..entry.content.len().max(1)).step_by(PIECE) {
                let content = entry.content.slice(start..entry.content.len().min(start + PIECE));
                size += content.len() + entry.name.as_str().len();
                if size > PIECE && !entries.is_empty() {
                    self.outbox.push_back(Update {
                        more: true,
                        entries: std::mem::take(&mut entries),
                        ..Update::default()
                    });
                    size = content.len();
                }
                entries.push(MineEntry { content, ..MineEntry::from(&**entry) });
            }
        }
        if !entries.is_empty() || last.orders.is_some() {
            self.outbox.push_back(Update { entries, now: Timestamp::now().0, ..last });
        }
    }

    /// In the background, as nobody is told that this is stored.
    fn note_seen(&self) {
        let (db, peer) = (self.master.db.clone(), self.peer.clone());
        tokio::spawn(async move {
            let mut tx = db.begin(&peer.actor);
            peer.agent(&mut tx).await?;
            tx.put(&peer.id, &LastSeen { at: tx.now });
            tx.commit().await
        });
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.note_seen();
    }
}

/// Stores a report, if it differs from the last, with all that follows from it.
pub async fn record(master: &Master, peer: &Peer, report: Report) -> Result<()> {
    let (id, report) = (&peer.id, reports::sanitise(report)?);
    let new = Reported { agent: id.clone(), fleet_key: peer.fleet_key.clone(), report };
    loop {
        let mut tx = master.db.begin(&peer.actor);
        peer.agent(&mut tx).await?;
        let old = tx.get::<Reported>(id).await?;
        if old.as_ref() == Some(&new) {
            return Ok(());
        }
        let old = old.map(|old| old.report).unwrap_or_default();
        inventory::supersede(&mut tx, id, &old, &new.report).await?;
        reports::log_changes(&mut tx, id, &old, &new.report);
        tx.put(id, &new);
        if tx.commit().await? {
            return Ok(());
        }
    }
}

impl From<&Entry> for MineEntry {
    fn from(entry: &Entry) -> Self {
        Self {
            name: entry.name.to_string(),
            version: entry.version,
            revision: entry.revision,
            deleted: entry.is_deleted(),
            content: entry.content.clone(),
        }
    }
}
