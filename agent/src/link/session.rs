//! One connection to the master, and its Sync stream.

use std::collections::{BTreeMap, BTreeSet};

use bytes::BytesMut;
use certmine_common::channel::Channel;
use certmine_common::files;
use certmine_common::name::Handle;
use certmine_common::time::{Span, Timestamp};
use certmine_proto::agents_client::AgentsClient;
use certmine_proto::{
    AdoptRequest, Interest, MineEntry, Orders, PublishRequest, Report, SignReply, SignRequest,
    SyncRequest, TurnReply, TurnRequest, TurnResult, Update,
};
use futures_util::{FutureExt, stream};
use tokio::sync::mpsc;
use tonic::{Response, Status, Streaming};

use super::{CALL_TIMEOUT, Enrolled, within};

pub(crate) struct Session {
    client: AgentsClient<Channel>,
    requests: mpsc::Sender<SyncRequest>,
    updates: Streaming<Update>,
    last_id: u64,
    /// As last sent, with the revisions of all that has come since.
    interest: Interest,
    reported: Option<Report>,
    /// The entries of an update that is still arriving.
    arriving: Vec<(MineEntry, BytesMut)>,
    /// Entries that no pass has taken yet.
    entries: BTreeMap<String, MineEntry>,
    /// A new identity that no pass has stored yet.
    pub(crate) enrolled: Option<Enrolled>,
    pub(crate) orders: Orders,
    /// Whatever waited or was refused is worth another try.
    should_retry: bool,
    /// The declarations that could not make use of such a try, and get it in the next pass.
    pub(crate) postponed: BTreeSet<String>,
    /// An update has come that no pass has acted on.
    has_news: bool,
    /// The seconds by which the master's clock is ahead.
    pub(crate) skew: i64,
    /// When the identity in use is due, by the master's clock.
    pub(crate) renews_at: Timestamp,
}

impl Session {
    /// Returns once the master has answered `interest`.
    pub(super) async fn open(
        channel: Channel,
        interest: Interest,
        renews_at: Timestamp,
    ) -> Result<Self, Status> {
        let mut client = AgentsClient::new(channel);
        let (requests, mut queue) = mpsc::channel(2);
        let asked_at = Timestamp::now();
        send(
            &requests,
            SyncRequest { id: 1, interest: Some(interest.clone()), ..Default::default() },
        )
        .await?;
        let call = client.sync(stream::poll_fn(move |context| queue.poll_recv(context)));
        let updates = within(CALL_TIMEOUT, call).await?.into_inner();
        let mut session = Self {
            client,
            requests,
            updates,
            last_id: 1,
            interest,
            reported: None,
            arriving: Vec::new(),
            entries: BTreeMap::new(),
            enrolled: None,
            orders: Orders::default(),
            should_retry: true,
            postponed: BTreeSet::new(),
            has_news: true,
            skew: 0,
            renews_at,
        };
        session.answer(asked_at).await?;
        Ok(session)
    }

    /// Waits for news, and takes in all that has come, so that a burst costs one pass.
    pub(super) async fn listen(&mut self) -> Result<(), Status> {
        while !self.has_news {
            self.receive().await?;
        }
        while self.receive().now_or_never().transpose()?.is_some() {}
        Ok(())
    }

    pub(super) async fn await_retry(&mut self) -> Result<(), Status> {
        while !self.should_retry {
            self.receive().await?;
        }
        Ok(())
    }

    /// Notes that a pass acts on all that has come. True if what was waiting deserves a retry.
    pub(crate) fn take_news(&mut self) -> bool {
        self.has_news = false;
        std::mem::take(&mut self.should_retry)
    }

    /// Lets the news wake nobody again. The next pass still acts on it.
    pub(crate) fn shelve_news(&mut self) {
        self.has_news = false;
    }

    pub(crate) fn take_entries(&mut self) -> impl Iterator<Item = MineEntry> + use<> {
        std::mem::take(&mut self.entries).into_values()
    }

    /// Whether the master sends all that `interest` needs, and the cache has all that it has sent.
    pub(crate) fn covers(&self, interest: &Interest) -> bool {
        let sent = &self.interest;
        let is_cached = |(name, revision)| interest.revisions.get(name) >= Some(revision);
        (&sent.patterns, &sent.groups) == (&interest.patterns, &interest.groups)
            && interest.serials.iter().all(|serial| sent.serials.binary_search(serial).is_ok())
            && sent.revisions.iter().all(is_cached)
    }

    pub(crate) async fn subscribe(&mut self, interest: Interest) -> Result<(), Status> {
        self.interest = interest.clone();
        self.exchange(SyncRequest { interest: Some(interest), ..Default::default() }).await
    }

    /// Gets the master's latest state and its time.
    pub(crate) async fn refresh(&mut self) -> Result<(), Status> {
        self.exchange(SyncRequest::default()).await
    }

    /// Sends a report that differs from the last, without waiting for an answer.
    pub(crate) async fn report(&mut self, report: Report) -> Result<(), Status> {
        if self.reported.as_ref() != Some(&report) {
            self.reported = Some(report.clone());
            send(&self.requests, SyncRequest { report: Some(report), ..Default::default() })
                .await?;
        }
        Ok(())
    }

    /// Returns once the master has stored the report.
    pub(crate) async fn report_and_wait(&mut self, report: Report) -> Result<(), Status> {
        self.exchange(SyncRequest { report: Some(report), ..Default::default() }).await
    }

    /// Gives a restored master the entries that it has asked for, and gets its latest state.
    pub(crate) async fn hand_back(&mut self, held: Vec<MineEntry>) -> Result<(), Status> {
        self.exchange(SyncRequest { held, ..Default::default() }).await
    }

    pub(crate) async fn adopt(&mut self, request: AdoptRequest) -> Result<SignReply, Status> {
        within(CALL_TIMEOUT, self.client.adopt(request)).await.map(Response::into_inner)
    }

    pub(crate) async fn publish(&mut self, request: PublishRequest) -> Result<(), Status> {
        within(CALL_TIMEOUT, self.client.publish(request)).await.map(drop)
    }

    pub(crate) fn sign(
        &self,
        request: SignRequest,
    ) -> impl Future<Output = Result<SignReply, Status>> + Send + use<> {
        let mut client = self.client.clone();
        within(CALL_TIMEOUT, async move { client.sign(request).await.map(Response::into_inner) })
    }

    pub(crate) async fn take_turn(
        &mut self,
        group: &Handle,
        lease: Span,
    ) -> Result<TurnReply, Status> {
        let lease_seconds = lease.0.try_into().unwrap_or(u32::MAX);
        let call = self.client.take_turn(TurnRequest { group: group.to_string(), lease_seconds });
        within(CALL_TIMEOUT, call).await.map(Response::into_inner)
    }

    pub(crate) async fn end_turn(&mut self, group: &Handle, error: String) -> Result<(), Status> {
        let call = self.client.end_turn(TurnResult { group: group.to_string(), error });
        within(CALL_TIMEOUT, call).await.map(drop)
    }

    async fn exchange(&mut self, request: SyncRequest) -> Result<(), Status> {
        self.last_id += 1;
        let asked_at = Timestamp::now();
        send(&self.requests, SyncRequest { id: self.last_id, ..request }).await?;
        self.answer(asked_at).await
    }

    /// Only an answer can measure the skew, as other updates may have lain unread for long.
    async fn answer(&mut self, asked_at: Timestamp) -> Result<(), Status> {
        loop {
            let update = within(CALL_TIMEOUT, self.receive()).await?;
            if update.answers == self.last_id {
                let nearest = update.now.max(asked_at.0).min(Timestamp::now().0);
                self.skew = update.now.saturating_sub(nearest);
                return Ok(());
            }
        }
    }

    /// Takes in one message. Entries count only when their update is whole.
    async fn receive(&mut self) -> Result<Update, Status> {
        let message = self.updates.message().await?;
        let mut update = message.ok_or_else(|| Status::unavailable("it closed the stream"))?;
        for mut entry in update.entries.drain(..) {
            let part = std::mem::take(&mut entry.content);
            match self.arriving.last_mut().filter(|(last, _)| last.name == entry.name) {
                Some((_, content)) if content.len() as u64 > files::MAX_SIZE => {
                    return Err(Status::out_of_range("it sent a mine entry that is too large"));
                }
                Some((_, content)) => content.extend_from_slice(&part),
                None => self.arriving.push((entry, part.into())),
            }
        }
        if !update.more {
            for (entry, content) in self.arriving.drain(..) {
                let known = self.interest.revisions.entry(entry.name.clone()).or_default();
                if entry.revision > *known {
                    *known = entry.revision;
                    let entry = MineEntry { content: content.freeze(), ..entry };
                    self.entries.insert(entry.name.clone(), entry);
                }
            }
            if let Some(orders) = update.orders.take() {
                self.orders = orders;
            }
            self.should_retry |= update.retry;
            self.has_news = true;
        }
        Ok(update)
    }
}

/// If the stream has ended, reading from it tells why.
async fn send(requests: &mpsc::Sender<SyncRequest>, request: SyncRequest) -> Result<(), Status> {
    within(CALL_TIMEOUT, requests.send(request).map(|_| Ok(()))).await
}
