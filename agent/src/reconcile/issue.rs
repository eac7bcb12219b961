//! Getting certificates. A new key stays in the state directory until its certificate has come.

use anyhow::{Context, Result, bail, ensure};
use certmine_common::certificate::Certificate;
use certmine_common::csr::MAX_NAMES;
use certmine_common::key::{Algorithm, KeyType, PrivateKey};
use certmine_common::random;
use certmine_common::text::{list, printable, texts};
use certmine_common::time::{Span, Timestamp};
use certmine_proto::sign_reply::Outcome as Reply;
use certmine_proto::{Issued, Ordered, SignReply, SignRequest, WebRoot};
use futures_util::{StreamExt, stream};
use tonic::Status;

use super::plan::Known;
use super::{Item, Pass};
use crate::config::{Certified, Facts, Wanted};
use crate::link::{MAX_TEXT, explain};
use crate::schedule::Retry;
use crate::state::{Answer, Credential, Reason, Record, Request};

/// Each with the index of its item.
type Requests = Vec<(usize, SignRequest)>;

const CALLS_AT_ONCE: usize = 16;
const FIRST_PAUSE: Span = Span(1);

impl Pass<'_> {
    pub(super) fn known(&self) -> Known<'_> {
        let now = Timestamp(Timestamp::now().0.saturating_add(self.link.skew()));
        Known { now, revoked: self.mine.revoked() }
    }

    pub(super) async fn obtain_certificates(&mut self, items: &mut [Item<'_>]) -> Result<()> {
        let undecided = self.adopt_certificates(items).await?;
        let mut facts = Facts::of(&self.identity.id);
        let session = self.link.session.as_mut();
        let mut postponed = session.map(|it| std::mem::take(&mut it.postponed)).unwrap_or_default();
        // The answer to a request from long ago may be expired or revoked, and needs a second round.
        for is_eager in [self.options.is_eager, false] {
            let is_woken = self.link.session.as_mut().is_some_and(|session| session.take_news());
            let mut requests = Vec::new();
            for (index, item) in items.iter_mut().enumerate() {
                let should_retry = postponed.remove(&item.declaration.name) || is_eager || is_woken;
                if item.is_usable() && !undecided.contains(&index) {
                    match self.prepare(item, &mut facts, should_retry).await {
                        Ok(request) => {
                            requests.extend(request.map(|request| (index, request)));
                            continue;
                        }
                        Err(error) => item.outcome.fail(error),
                    }
                }
                if should_retry {
                    self.postpone(item);
                }
            }
            if requests.is_empty() {
                break;
            }
            let confirmations = self.submit(items, requests).await;
            self.submit(items, confirmations).await;
            self.catch_up(items).await?;
        }
        for item in items.iter_mut().filter(|item| item.is_usable()) {
            self.tend_web_root(item);
            self.note_next_request(item);
        }
        Ok(())
    }

    /// Has the next pass ask again, since the master says only once that an answer is ready.
    fn postpone(&mut self, item: &Item<'_>) {
        if let Some(session) = &mut self.link.session {
            session.postponed.insert(item.declaration.name.clone());
        }
    }

    /// Returns the requests to send again, to say that their challenges are now in place.
    async fn submit(&mut self, items: &mut [Item<'_>], requests: Requests) -> Requests {
        let Some(session) = &self.link.session else { return Vec::new() };
        let calls: Vec<_> = requests.iter().map(|(_, it)| session.sign(it.clone())).collect();
        let replies: Vec<_> = stream::iter(calls).buffered(CALLS_AT_ONCE).collect().await;
        let (mut again, mut has_order_ended) = (Vec::new(), false);
        for ((index, request), reply) in requests.into_iter().zip(replies) {
            let item = &mut items[index];
            let was_ordered = matches!(item.record.answer(), Some(Answer::Ordered { .. }));
            // The order goes on without this call, and needs its challenges.
            if let (true, Err(status)) = (was_ordered, &reply) {
                item.outcome.fail(format!("cannot ask about the order: {}", explain(status)));
                self.postpone(item);
                continue;
            }
            if take_reply(&mut item.record, reply) {
                (item.outcome.issued, item.outcome.needs) = (true, None);
                has_order_ended |= was_ordered;
            }
            if let Err(error) = item.save(self.state) {
                item.outcome.fail(error);
                self.postpone(item);
            }
            let challenges = texts(self.tend_web_root(item));
            if !challenges.is_empty()
                && request.web_root.as_ref().is_some_and(|said| said.challenges != challenges)
            {
                again.push((
                    index,
                    SignRequest { web_root: Some(WebRoot { challenges }), ..request },
                ));
            }
        }
        // An outside CA's root is published with the certificate, and may still be on its way.
        if has_order_ended {
            self.link.refresh().await;
        }
        again
    }

    /// The request to send now, if any. It is on disk by then.
    async fn prepare(
        &self,
        item: &mut Item<'_>,
        facts: &mut Facts,
        should_retry: bool,
    ) -> Result<Option<SignRequest>> {
        let Some(certified) = &item.declaration.certificate else { return Ok(None) };
        let (wanted, record) = (certified.template.fill(facts)?, &mut item.record);
        let session = self.link.session.as_ref();
        let is_ordered = |serial: &_| match session {
            Some(session) => session.orders.renew.contains(&ToString::to_string(serial)),
            None => {
                record.request.as_ref().is_some_and(|request| request.reason == Reason::Ordered)
            }
        };
        let reason =
            self.known().reason_to_request(record.credential.as_ref(), &wanted, is_ordered);
        item.outcome.needs = reason;
        record.request = record.request.take().and_then(|old| carry_over(old, reason?, &wanted));
        let (Some(reason), Some(_), false) = (reason, session, self.options.is_dry) else {
            return Ok(None);
        };

        let held = record.credential.as_ref();
        let request = match &mut record.request {
            Some(request) => request,
            none => none.insert(new_request(certified, held, wanted, reason).await?),
        };
        let is_due = match &request.answer {
            None => true,
            Some(Answer::Pending(_) | Answer::Ordered { .. }) => should_retry,
            Some(Answer::Refused { retry, .. }) => should_retry || retry.is_due(Timestamp::now()),
        };
        let mut request = is_due.then(|| SignRequest {
            declaration: certified.name.to_string(),
            policy: request.wanted.policy.to_string(),
            csr: request.csr.clone().into(),
            nonce: request.nonce.to_vec().into(),
            must_outlast: held
                .filter(|_| reason == Reason::Due)
                .map_or(0, |held| held.leaf.not_after.0),
            web_root: None,
        });
        if let Some(request) = request.as_mut().filter(|_| certified.web_root.is_some()) {
            request.web_root = Some(WebRoot { challenges: texts(self.tend_web_root(item)) });
        }
        item.save(self.state)?;
        Ok(request)
    }

    fn note_next_request(&self, Item { declaration, record, outcome, .. }: &mut Item<'_>) {
        if declaration.certificate.is_none() {
            return;
        }
        // Without a session, it is the reconnection that wakes the daemon.
        let is_online = self.link.session.is_some();
        match (record.answer(), &record.credential) {
            (Some(Answer::Pending(id)), _) => outcome.wait(format!(
                "request {id} is pending approval; on the master, run `certmine request approve {id}`"
            )),
            (Some(Answer::Ordered { waiting, is_held_up, .. }), _) => {
                outcome.wait(waiting.clone());
                outcome.is_ordering = !is_held_up && outcome.error.is_none();
            }
            (Some(Answer::Refused { error, retry }), _) => {
                outcome.fail(error);
                is_online.then(|| outcome.wake_by(retry.at));
            }
            (None, Some(held)) if is_online && outcome.error.is_none() => {
                outcome.wake_by(self.link.local(held.life().renews_at()));
            }
            (None, _) => {}
        }
    }
}

/// A request under way serves a new reason too, unless a revocation has put its key in doubt.
fn carry_over(mut request: Request, reason: Reason, wanted: &Wanted) -> Option<Request> {
    if request.reason != reason {
        if reason == Reason::Revoked {
            return None;
        }
        request.reason = reason;
        request.answer.take_if(|answer| matches!(answer, Answer::Refused { .. }));
    }
    request.wanted.is_like(wanted).then_some(request)
}

async fn new_request(
    certified: &Certified,
    held: Option<&Credential>,
    wanted: Wanted,
    reason: Reason,
) -> Result<Request> {
    let may_reuse = certified.reuse_key && reason != Reason::Revoked;
    let key = match held.filter(|held| may_reuse && held.wanted.key_type == wanted.key_type) {
        Some(held) => held.key.clone(),
        None => generate(wanted.key_type).await?,
    };
    let csr = wanted.request(&key)?;
    Ok(Request { reason, wanted, key, csr, nonce: random::bytes(), answer: None })
}

pub(super) async fn generate(key_type: KeyType) -> Result<PrivateKey> {
    let generate = move || PrivateKey::generate(key_type);
    Ok(match key_type.algorithm() {
        // This can take seconds, in which the connection must still answer pings.
        Algorithm::Rsa(_) => tokio::task::spawn_blocking(generate).await??,
        _ => generate()?,
    })
}

/// True if the reply brought a certificate.
fn take_reply(record: &mut Record, reply: Result<SignReply, Status>) -> bool {
    let Some(request) = &mut record.request else { return false };
    let error = match reply.map(|reply| reply.outcome) {
        Ok(Some(Reply::Issued(issued))) => match accept(&request.wanted, &request.key, issued) {
            Ok(credential) => {
                (record.credential, record.request) = (Some(credential), None);
                return true;
            }
            Err(error) => format!("the master's certificate cannot be used: {error:#}"),
        },
        Ok(Some(Reply::Pending(id))) => {
            request.answer = Some(Answer::Pending(printable(&id, MAX_TEXT)));
            return false;
        }
        Ok(Some(Reply::Ordered(order))) => match read_order(order) {
            Ok(answer) => {
                request.answer = Some(answer);
                return false;
            }
            Err(error) => format!("the master's answer cannot be used: {error:#}"),
        },
        Ok(Some(Reply::Refused(why))) => {
            format!("the request was refused: {}", printable(&why, MAX_TEXT))
        }
        Ok(None) => "the master's answer is of an unknown kind; upgrade certmine-agent".to_owned(),
        Err(status) => format!("the request failed: {}", explain(&status)),
    };
    let last = match request.answer {
        Some(Answer::Refused { retry, .. }) => Some(retry),
        _ => None,
    };
    let retry = Retry::after(last, FIRST_PAUSE, Timestamp::now());
    request.answer = Some(Answer::Refused { error, retry });
    false
}

fn read_order(Ordered { request, ca, waiting, held_up, challenges }: Ordered) -> Result<Answer> {
    ensure!(challenges.len() <= MAX_NAMES, "it has more challenges than a certificate has names");
    Ok(Answer::Ordered {
        waiting: printable(&format!("request {request} is with the CA {ca}: {waiting}"), MAX_TEXT),
        is_held_up: held_up,
        challenges: challenges.iter().map(|text| text.parse()).collect::<Result<_, _>>()?,
    })
}

pub(super) fn accept(wanted: &Wanted, key: &PrivateKey, issued: Issued) -> Result<Credential> {
    let mut chain = issued.chain.into_iter().map(|der| Certificate::from_der(der.into()));
    let leaf = chain.next().context("its chain is empty")??;
    ensure!(leaf.public_key == key.public_key()?, "it is for another key");
    if !wanted.has_names(&leaf.names) {
        bail!("it is for {}, not for {}", list(&leaf.names), list(&wanted.names));
    }
    let intermediates: Vec<_> = chain.collect::<Result<_, _>>()?;
    for (below, above) in [&leaf].into_iter().chain(&intermediates).zip(&intermediates) {
        ensure!(
            below.is_signed_by(above),
            "its chain has {}, which did not sign the certificate before it",
            above.describe()
        );
    }
    Ok(Credential {
        wanted: wanted.clone(),
        key: key.clone(),
        leaf,
        intermediates,
        ca: issued.ca.parse()?,
        issued_at: Timestamp(issued.issued_at),
        came_revoked: issued.revoked,
    })
}
