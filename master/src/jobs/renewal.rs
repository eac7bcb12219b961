//! Renewing when an outside CA says so. The agent's own timer runs all the same.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::serial::Serial;
use certmine_common::time::{Span, Timestamp};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::context::Master;
use crate::error::Result;
use crate::events::MASTER;
use crate::issuance;
use crate::issuance::inventory::{Issued, expiry_key};
use crate::issuance::job::Watch;
use crate::outside::ca::Advice;

const AT_ONCE: usize = 4;
const AFTER_FAILURE: Span = Span::hours(1);
const LONGEST_PAUSE: Span = Span::days(1);

pub async fn follow_advice(master: Arc<Master>) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if let Err(error) = ask_about_due(&master).await {
            tracing::error!("cannot follow the CAs' advice on renewals: {error}");
        }
    }
}

async fn ask_about_due(master: &Master) -> Result<()> {
    let mut due = master.db.pages::<Watch>("", &expiry_key(Timestamp::now() + Span(1)));
    while let Some(keys) = due.next_keys().await? {
        let asking = stream::iter(keys).map(|key| ask_about(master, key));
        asking.buffer_unordered(AT_ONCE).try_collect::<()>().await?;
    }
    Ok(())
}

async fn ask_about(master: &Master, key: String) -> Result<()> {
    let config = master.config();
    let Some(Watch(serial)) = master.db.get(&key).await? else { return Ok(()) };
    let issued = master.db.get::<Issued>(&serial).await?.filter(|issued| {
        let is_done = issued.superseded || issued.renew || issued.revoked.is_some();
        !is_done && Timestamp::now() < issued.not_after
    });
    let mut advice = Ok(None);
    if let Some(issued) = &issued
        && let Some(ca) = config.outside.get(&issued.ca)
    {
        let certificate = Certificate::from_der(issued.der.to_vec())?;
        advice = ca.connect(master.home(&issued.ca)).advise(&certificate).await;
    }

    let mut tx = master.db.begin(MASTER);
    let (now, Some(watch)) = (tx.now, tx.get::<Watch>(&key).await?) else { return Ok(()) };
    tx.delete::<Watch>(&key);
    let next = match advice.map(|advice| advice.zip(issued)) {
        Ok(None) => None,
        Ok(Some((Advice { window, ask_again }, issued))) => {
            // A CA that finds every new certificate due must not cause a storm of orders.
            let backoff = config.outside[&issued.ca].terms().backoff;
            let at = moment(&window, &serial).max(issued.issued_at + backoff);
            if at <= now {
                issuance::order_renewal(&mut tx, &serial).await?;
            }
            (at > now).then(|| at.min(now + ask_again.min(LONGEST_PAUSE)))
        }
        Err(failure) => {
            tracing::warn!(%serial, "its CA did not say when to renew it: {failure}");
            Some(now + failure.retry_after.unwrap_or_default().clamp(AFTER_FAILURE, LONGEST_PAUSE))
        }
    };
    next.inspect(|at| watch.schedule(&mut tx, *at));
    // If something got in first, the next round asks again.
    tx.commit().await.map(drop)
}

/// Spread evenly over the window, and the same for every master and after every restart.
fn moment(window: &Range<Timestamp>, serial: &Serial) -> Timestamp {
    let share = u64::from(Fingerprint::of(serial.as_str().as_bytes()).0[0]);
    window.start + Span(window.end.since(window.start).0 * share / 256)
}
