//! One step of a job: its claim, the call to the CA, and the commit of what came of it.

use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::Handle;
use certmine_common::time::{Span, Timestamp};
use serde::{Deserialize, Serialize};

use super::conclude;
use crate::context::Master;
use crate::error::{Error, Result, refused};
use crate::events::{Event, MASTER, Wake};
use crate::issuance::inventory::Slot;
use crate::issuance::job::{self, Job};
use crate::issuance::pace::LONGEST_RETRY_AFTER;
use crate::issuance::requests::Request;
use crate::issuance::{self, Route};
use crate::outside::Failure;
use crate::outside::anchors::{self, Chain};
use crate::outside::ca::{self, Authority, Order, Progress, Step};
use crate::store::{Record, Txn};

const LONGEST_STEP: Span = Span::minutes(15);
/// For a host to confirm what it has put in its web root.
const HOST_PATIENCE: Span = Span::minutes(2);
const LONGEST_PAUSE: Span = Span::minutes(5);
/// A job that nobody waits for is dropped after this many, which is about a day.
const MAX_SETBACKS: u32 = 300;
/// Up to this pause, a worker keeps its job and its connection.
const SHORT_PAUSE: Span = Span(2);

/// The job that is ordering a set of names, kept under `CA/NAMES`. Let's Encrypt answers a second
/// order for them with the first, and only one of the two keys could be certified.
#[derive(Serialize, Deserialize)]
struct Turn(String);

impl Record for Turn {
    const TABLE: &'static str = "ordering";
}

fn turn_key(job: &Job) -> String {
    format!("{}/{}", job.ca, job.ask.names_key())
}

enum Outcome {
    Issued(Certificate, Chain),
    Pending(String, Span),
    Refused(Failure),
    Setback(Failure),
    Tidied,
}

pub(super) async fn is_ready(
    tx: &mut Txn<'_>,
    job: &Job,
    worker: Fingerprint,
    now: Timestamp,
) -> Result<bool> {
    if (now < job.due && job.worker != Some(worker))
        || (job.awaits_host() && now < job.since + HOST_PATIENCE)
    {
        return Ok(false);
    }
    let needs_turn = !job.is_over && !job.progress.is_submitted;
    Ok(!needs_turn || tx.get(turn_key(job)).await?.is_none_or(|Turn(id)| id == job.id))
}

/// Takes steps until the job is gone or has to wait.
pub(super) async fn work(
    master: &Master,
    worker: Fingerprint,
    id: &str,
    name: &Handle,
) -> Result<()> {
    let config = master.config();
    let mut ca = config.outside.get(name).map(|ca| (ca, ca.connect(master.home(name))));
    while let Some((job, order)) = claim(master, worker, id).await? {
        let mut progress = job.progress.clone();
        let outcome = match &mut ca {
            Some((config, ca)) => {
                let step = take(&mut **ca, config, &job, &order, &mut progress);
                let late = |_| Failure::new(format!("a step took more than {LONGEST_STEP}"));
                tokio::time::timeout(LONGEST_STEP.duration(), step).await.map_err(late).flatten()
            }
            None if progress.dns.is_empty() && job.is_over => Ok(Outcome::Tidied),
            None => Err(Failure::new(format!("the configuration no longer has a [ca.{name}]"))),
        };
        match commit(master, &job, &progress, &outcome.unwrap_or_else(Outcome::Setback)).await? {
            Some(pause) if pause <= SHORT_PAUSE => tokio::time::sleep(pause.duration()).await,
            _ => break,
        }
    }
    Ok(())
}

async fn claim(master: &Master, worker: Fingerprint, id: &str) -> Result<Option<(Job, Order)>> {
    loop {
        let mut tx = master.db.begin(MASTER);
        let (now, Some(mut job)) = (tx.now, tx.get::<Job>(id).await?) else { return Ok(None) };
        if !is_ready(&mut tx, &job, worker, now).await? {
            return Ok(None);
        }
        // Once the CA has the CSR, its certificate is collected whatever has changed here.
        if !job.is_over && !job.progress.is_submitted {
            match reconsider(&mut tx, master, &job).await {
                Ok(true) => tx.put(turn_key(&job), &Turn(job.id.clone())),
                Ok(false) => {}
                Err(Error::Refused(why) | Error::NotFound(why)) => {
                    conclude::fail(&mut tx, master, &job, &Failure::new(why)).await?;
                    (job.is_over, job.setbacks) = (true, 0);
                }
                Err(error) => return Err(error),
            }
        }
        let slot = tx.get::<Slot>(&job.ask.owner).await?.unwrap_or_default();
        let replaces = job::latest(&mut tx, &job.ca, &slot).await?;
        let order = Order {
            csr: job.ask.csr.clone(),
            der: job.ask.der.clone(),
            replaces: replaces.map(|old| Certificate::from_der(old.der.into())).transpose()?,
            setbacks: job.setbacks,
        };
        (job.worker, job.steps, job.due) = (Some(worker), job.steps + 1, now + LONGEST_STEP);
        job.save(&mut tx);
        if tx.commit().await? {
            return Ok(Some((job, order)));
        }
    }
}

/// Refuses a job that is no longer wanted or granted. Says whether it has to hold the [`Turn`].
async fn reconsider(tx: &mut Txn<'_>, master: &Master, job: &Job) -> Result<bool> {
    if !Request::get(tx, &job.id).await?.is_ordered() {
        return Err(refused!("the request was denied"));
    }
    if job.awaits_host() {
        return Err(refused!("the host did not put the challenge in its web root in time"));
    }
    let config = master.config();
    let judged = issuance::judge_again(tx, master, &config, &job.ask).await?;
    match judged.route {
        Route::Outside(name, ca) if *name == job.ca && !judged.must_wait => {
            Ok(ca.terms().shares_orders)
        }
        _ => Err(refused!("its policy or its approval changed during the order")),
    }
}

async fn take(
    ca: &mut dyn Authority,
    config: &ca::Config,
    job: &Job,
    order: &Order,
    progress: &mut Progress,
) -> Result<Outcome, Failure> {
    if job.is_over {
        return ca.tidy(progress).await.map(|()| Outcome::Tidied);
    }
    let sent = match ca.advance(order, progress).await? {
        Step::Issued(sent) => sent,
        Step::Pending(words, pause) => return Ok(Outcome::Pending(words, pause)),
        Step::Refused(failure) => return Ok(Outcome::Refused(failure)),
    };
    let now = Timestamp::now();
    let leaf = match conclude::leaf(&sent, &order.csr, now) {
        Ok(leaf) => leaf,
        Err(wrong) => return Ok(Outcome::Refused(wrong.into())),
    };
    // An unknown root is only a setback: the certificate waits at the CA until the root is given.
    let known = anchors::known_roots(config.terms().roots_file)?;
    Ok(Outcome::Issued(leaf.clone(), Chain::find(leaf, &sent, &known, now)?))
}

/// Returns the pause before the next step, if there is one for this worker.
async fn commit(
    master: &Master,
    claimed: &Job,
    progress: &Progress,
    outcome: &Outcome,
) -> Result<Option<Span>> {
    loop {
        let mut tx = master.db.begin(MASTER);
        let job = tx.get::<Job>(&claimed.id).await?;
        let Some(mut job) = job.filter(|job| job.steps == claimed.steps) else { return Ok(None) };
        if job.progress != *progress {
            (job.progress, job.since) = (progress.clone(), tx.now);
        }
        if (job.is_over || progress.is_submitted)
            && tx.get(turn_key(&job)).await?.is_some_and(|Turn(id)| id == job.id)
        {
            tx.delete::<Turn>(turn_key(&job));
        }
        let pause = apply(&mut tx, master, &mut job, outcome).await?;
        match pause {
            Some(pause) => Job { worker: None, due: tx.now + pause, ..job }.save(&mut tx),
            None => tx.delete::<Job>(&job.id),
        }
        if tx.commit().await? {
            return Ok(pause);
        }
    }
}

/// Returns the pause before the next step, or `None` if the job has ended.
async fn apply(
    tx: &mut Txn<'_>,
    master: &Master,
    job: &mut Job,
    outcome: &Outcome,
) -> Result<Option<Span>> {
    let setbacks = std::mem::take(&mut job.setbacks);
    job.trouble = None;
    let ending = match outcome {
        Outcome::Tidied => return Ok(None),
        Outcome::Pending(words, least) => {
            let waits = if job.awaits_host() { "its host is to fill its web root" } else { words };
            tell(tx, job, waits).await?;
            // An order that has stood still for long is asked about less often.
            let pause = Span(tx.now.since(job.since).0 / 10).min(LONGEST_PAUSE);
            return Ok(Some(pause.max(*least).min(LONGEST_RETRY_AFTER)));
        }
        Outcome::Setback(failure) => {
            (job.setbacks, job.trouble) = (setbacks + 1, Some(failure.message.clone()));
            if tell(tx, job, &failure.message).await? || job.setbacks < MAX_SETBACKS {
                let asked = failure.retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER);
                let own = Span(2_u64.saturating_pow(setbacks)).min(LONGEST_PAUSE);
                return Ok(Some(own.max(Span(asked.0 + 1))));
            }
            Event::new("request.abandoned", &job.id).with("reason", failure).log(tx);
            if job.is_over {
                return Ok(None);
            }
            Ok(())
        }
        Outcome::Refused(failure) => Err(failure.clone()),
        Outcome::Issued(leaf, chain) => conclude::succeed(tx, job, leaf, chain).await?,
    };
    if let Err(Failure { message, retry_after }) = ending {
        let message = format!("the order at the CA {} failed: {message}", job.ca);
        conclude::fail(tx, master, job, &Failure { message, retry_after }).await?;
    }
    job.is_over = true;
    Ok(Some(Span(0)))
}

/// Tells the operator and the host what the request waits for. False if it no longer does.
async fn tell(tx: &mut Txn<'_>, job: &Job, words: &str) -> Result<bool> {
    let Some(request) = conclude::request(tx, job).await? else { return Ok(false) };
    if request.reason.as_deref() != Some(words) {
        let wake = Wake::Agent(job.ask.owner.agent.clone());
        Event::new("request.waiting", &job.id).with("reason", words).waking(wake).log(tx);
        tx.put(&job.id, &Request { reason: Some(words.into()), ..request });
    }
    Ok(true)
}
