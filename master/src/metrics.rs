//! Figures for Prometheus. No label stands for an agent or a certificate.
//!
//! A scrape reads nothing from the store: it gets the counters and the last survey.

use std::time::Duration;

use arc_swap::ArcSwap;
use certmine_common::name::Handle;
use certmine_common::time::{Span, Timestamp};
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::authority::Ca;
use crate::authority::publish::CrlState;
use crate::context::Master;
use crate::error::{Result, refused};
use crate::hub::Hub;
use crate::issuance::Answer;
use crate::status;

const PREFIX: &str = "certmine";

type Label = [(&'static str, String); 1];

pub struct Metrics {
    live: Registry,
    surveyed: ArcSwap<Registry>,
    issued: Counter,
    pending: Counter,
    refused: Counter,
    failed: Counter,
    sign_time: Histogram,
    pub denied_calls: Counter,
    pub upkeep_failures: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut live = Registry::with_prefix(PREFIX);
        let signs = Family::<Label, Counter>::default();
        let [issued, pending, refused, failed] = ["issued", "pending", "refused", "failed"]
            .map(|outcome| signs.get_or_create_owned(&[("outcome", outcome.into())]));
        live.register("sign_requests", "Agents' requests for certificates", signs);
        let sign_time = Histogram::new(exponential_buckets(0.0005, 2.0, 15));
        live.register("sign_duration_seconds", "The time to answer one", sign_time.clone());
        let (denied_calls, upkeep_failures) = (Counter::default(), Counter::default());
        live.register("denied_calls", "Calls that the caller may not make", denied_calls.clone());
        live.register("upkeep_failures", "Failures of background work", upkeep_failures.clone());
        let surveyed = ArcSwap::default();
        Self {
            live,
            surveyed,
            issued,
            pending,
            refused,
            failed,
            sign_time,
            denied_calls,
            upkeep_failures,
        }
    }
}

impl Metrics {
    pub fn count_sign(&self, answer: &Result<Answer>, took: Duration) {
        self.sign_time.observe(took.as_secs_f64());
        match answer {
            Ok(Answer::Issued(..)) => self.issued.inc(),
            Ok(Answer::Pending(_) | Answer::Ordered(_)) => self.pending.inc(),
            Err(crate::error::Error::Internal(_)) => self.failed.inc(),
            Ok(Answer::Refused(_)) | Err(_) => self.refused.inc(),
        };
    }

    /// In the OpenMetrics text format.
    pub fn encode(&self) -> anyhow::Result<String> {
        let mut page = String::new();
        text::encode_registry(&mut page, &self.surveyed.load())?;
        text::encode(&mut page, &self.live)?;
        Ok(page)
    }

    /// Takes the figures of `certmine status` anew, so that an alert and that command agree.
    pub async fn survey(&self, master: &Master, hub: &Hub) -> Result<()> {
        let (mut status, now) = (status::status(master, hub).await?, Timestamp::now());
        let connected = status.agents.remove("connected").unwrap_or_default();
        let mut registry = Registry::with_prefix(PREFIX);
        for (name, help, value) in [
            ("agents_connected", "Agents with a stream to this master", connected),
            ("certificates_in_place", "Certificates in hosts' files", status.certificates_in_place),
            ("certificates_served", "Those that verify saw served", status.certificates_served),
            ("last_event", "The number of the last event", *master.db.0.head().borrow()),
            ("survey_timestamp_seconds", "When the gauges were taken", now.0 as u64),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }

        let agents = status.agents.into_iter().map(|(state, number)| (state, number as i64));
        registry.register("agents", "Agents by state", gauges("state", agents));
        let attention = status::kinds().map(|kind| {
            let number = status.attention.iter().filter(|item| item.kind == kind).count();
            (kind, number as i64)
        });
        registry.register("attention", "What status lists, by kind", gauges("kind", attention));

        let (mut tx, mut cas) = (master.db.begin(""), Vec::new());
        for (name, ca) in tx.list::<Ca>("").await? {
            let signer = master.keyring.signer(&mut tx, &ca.active).await?;
            cas.push((name, signer.end(now, Span(u64::MAX)).0));
        }
        registry.register("ca_expiry_timestamp_seconds", "When a CA ends", gauges("ca", cas));
        let crls = tx.list::<CrlState>("").await?;
        let crls = gauges("ca", crls.into_iter().map(|(name, crl)| (name, crl.next_update().0)));
        registry.register("crl_expiry_timestamp_seconds", "When a CA's latest CRL ends", crls);
        self.surveyed.store(registry.into());
        Ok(())
    }
}

fn gauges(
    label: &'static str,
    values: impl IntoIterator<Item = (String, i64)>,
) -> Family<Label, Gauge> {
    let family = Family::<Label, Gauge>::default();
    for (name, value) in values {
        family.get_or_create(&[(label, name)]).set(value);
    }
    family
}

/// Whether this master can serve a host: its store answers, and its fleet CA can sign.
pub async fn health(master: &Master) -> Result<()> {
    if master.db.0.head().has_changed().is_err() {
        return Err(refused!("the store has failed"));
    }
    let mut tx = master.db.begin("");
    match master.keyring.active(&mut tx, &Handle::fleet()).await?.certificate().not_after {
        end if end <= tx.now => Err(refused!("the fleet CA expired at {end}")),
        _ => Ok(()),
    }
}
