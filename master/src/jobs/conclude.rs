//! The two ends of a job: a certificate on record, or a failure and a pause.

use certmine_common::certificate::Certificate;
use certmine_common::csr::VerifiedCsr;
use certmine_common::text::list;
use certmine_common::time::Timestamp;
use certmine_common::{Invalid, invalid};

use crate::context::Master;
use crate::error::Result;
use crate::issuance;
use crate::issuance::inventory::{Issued, Slot};
use crate::issuance::job::{self, Job, Watch};
use crate::issuance::pace::{self, Pace};
use crate::issuance::requests::{Approved, Request, State};
use crate::outside::Failure;
use crate::outside::anchors::Chain;
use crate::store::Txn;

/// The first of what a CA has sent, if that is exactly what was asked for.
pub(super) fn leaf<'a>(
    sent: &'a [Certificate],
    csr: &VerifiedCsr,
    now: Timestamp,
) -> Result<&'a Certificate, Invalid> {
    let leaf = sent.first().ok_or_else(|| invalid!("it sent no certificate"))?;
    let has_names =
        leaf.names.len() == csr.names.len() && csr.names.iter().all(|it| leaf.names.contains(it));
    let fault = match leaf {
        _ if leaf.public_key != csr.public_key => "is for another key".into(),
        _ if !has_names => format!("is for {}, not for {}", list(&leaf.names), list(&csr.names)),
        _ if leaf.is_ca != csr.asks_for_ca => format!("has CA:{}", leaf.is_ca),
        _ if leaf.not_after <= now => format!("expired at {}", leaf.not_after),
        _ => return Ok(leaf),
    };
    Err(invalid!("the certificate that it sent, {}, {fault}", leaf.serial))
}

/// The job's request, if that still waits for it.
pub(super) async fn request(tx: &mut Txn<'_>, job: &Job) -> Result<Option<Request>> {
    Ok(tx.get::<Request>(&job.id).await?.filter(Request::is_ordered))
}

pub(super) async fn succeed(
    tx: &mut Txn<'_>,
    job: &Job,
    leaf: &Certificate,
    chain: &Chain,
) -> Result<Result<(), Failure>> {
    let (ask, ca, now) = (&job.ask, &job.ca, tx.now);
    if tx.get::<Issued>(&leaf.serial).await?.is_some() {
        return Ok(Err(Failure::new(format!("the serial {} is on record already", leaf.serial))));
    }
    chain.keep(tx, ca, leaf.not_after).await?;
    let issued = Issued::under(leaf, ca, chain.id(), &ask.policy, now);
    let Some(request) = request(tx, job).await? else {
        // Nobody gets it, but it exists, and an operator can revoke it.
        issuance::record(tx, &Issued { superseded: true, ..issued });
        return Ok(Ok(()));
    };

    let slot = tx.get::<Slot>(&ask.owner).await?.unwrap_or_default();
    let is_spare = job::latest(tx, ca, &slot).await?.is_some_and(|old| pace::is_fresh(&old, now));
    let mut pace = tx.get::<Pace>(ask.pace_key(ca)).await?.unwrap_or_default();
    pace.succeed(is_spare, now);
    tx.put(ask.pace_key(ca), &pace);

    // The approved request may have been replaced, and `request withdraw` needs one that stays.
    let key = Approved::key(&ask.owner.agent, ask.scope());
    let approval = tx.get::<Approved>(&key).await?.map(|_| ask.scope());
    if approval.is_some() {
        tx.put(key, &Approved(job.id.clone()));
    }
    let issued = issuance::deliver(tx, Issued { approval, ..issued }, ask, &slot);
    Watch(issued.serial.clone()).schedule(tx, now);
    Request { state: State::Issued, reason: None, serial: Some(issued.serial), ..request }
        .save(tx, "request.issued");
    Ok(Ok(()))
}

pub(super) async fn fail(
    tx: &mut Txn<'_>,
    master: &Master,
    job: &Job,
    failure: &Failure,
) -> Result<()> {
    let Some(request) = request(tx, job).await? else { return Ok(()) };
    if let Some(ca) = master.config().outside.get(&job.ca) {
        let key = job.ask.pace_key(&job.ca);
        let mut pace = tx.get::<Pace>(&key).await?.unwrap_or_default();
        pace.fail(&job.id, failure, ca.terms().backoff, tx.now);
        tx.put(key, &pace);
    }
    Request { state: State::Failed, reason: Some(failure.message.clone()), ..request }
        .save(tx, "request.failed");
    Ok(())
}
