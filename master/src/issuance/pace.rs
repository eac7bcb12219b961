//! How often one declaration may order the same names from an outside CA. The key is no part of
//! it, so a host that keeps making new ones gains nothing.

use certmine_common::time::{Span, Timestamp};
use serde::{Deserialize, Serialize};

use super::inventory::Issued;
use crate::outside::Failure;
use crate::store::Record;

const LONGEST_PAUSE: Span = Span::days(1);
/// A `Retry-After` beyond this is taken for a mistake.
pub const LONGEST_RETRY_AFTER: Span = Span::days(31);
/// Let's Encrypt gives five certificates a week for one set of names.
const SPARES: usize = 2;
const SPARES_PERIOD: Span = Span::days(7);

/// Kept under `OWNER/CA/NAMES`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pace {
    /// Orders since the last certificate. Each counts from its start, so that dropping one is no
    /// cheaper than failing.
    tries: u32,
    until: Timestamp,
    /// The end of the CA's own `Retry-After`, which no operator lifts.
    ca_until: Timestamp,
    /// The last order's request, and why it failed.
    failure: Option<(String, String)>,
    /// When certificates were issued although the last had no need of replacing.
    spares: Vec<Timestamp>,
}

impl Record for Pace {
    const TABLE: &'static str = "pace";
}

/// Whether a certificate has no need of replacing, so that another would be a spare.
pub fn is_fresh(issued: &Issued, now: Timestamp) -> bool {
    let is_young = now.since(issued.issued_at) < issued.not_after.since(now);
    is_young && !issued.renew && issued.revoked.is_none()
}

impl Pace {
    /// Why there can be no order now. `fresh` is the declaration's certificate, if that is.
    pub fn objection(&self, fresh: Option<&Issued>, now: Timestamp) -> Option<String> {
        let until = self.until.max(self.ca_until);
        if now < until {
            return Some(match &self.failure {
                Some((_, why)) if now < self.ca_until => {
                    format!("{why}; no new order before {until}")
                }
                Some((id, why)) => format!(
                    "{why}; no new order before {until}, or `certmine request withdraw {id}`"
                ),
                None => format!("its last order was dropped; no new order before {until}"),
            });
        }
        let free_at = *self.spares.iter().nth_back(SPARES - 1)? + SPARES_PERIOD;
        let serial = &fresh.filter(|_| now < free_at)?.serial;
        Some(format!(
            "this host keeps asking for certificates that it has had; no new order before {free_at}, or `certmine cert renew {serial}`"
        ))
    }

    pub fn begin(&mut self, backoff: Span, now: Timestamp) {
        (self.tries, self.failure) = (self.tries.saturating_add(1), None);
        self.until = now + self.pause(backoff);
    }

    pub fn fail(&mut self, id: &str, failure: &Failure, backoff: Span, now: Timestamp) {
        self.until = now + self.pause(backoff);
        self.failure = Some((id.into(), failure.message.clone()));
        if let Some(wait) = failure.retry_after {
            // The clock counts whole seconds, and the wait must not come out short.
            self.ca_until = now + wait.min(LONGEST_RETRY_AFTER) + Span(1);
        }
    }

    pub fn succeed(&mut self, is_spare: bool, now: Timestamp) {
        let mut spares = std::mem::take(&mut self.spares);
        spares.retain(|at| now < *at + SPARES_PERIOD);
        spares.extend(is_spare.then_some(now));
        *self = Self { spares, ..Self::default() };
    }

    /// An operator's word that the cause is mended.
    pub fn lift(&mut self) {
        (self.tries, self.until) = (0, Timestamp::default());
    }

    /// Whether it no longer makes a difference.
    pub fn is_spent(&self, now: Timestamp) -> bool {
        self.spares.iter().chain([&self.until, &self.ca_until]).all(|at| *at + SPARES_PERIOD < now)
    }

    fn pause(&self, backoff: Span) -> Span {
        let factor = 2_u64.saturating_pow(self.tries.saturating_sub(1));
        Span(backoff.0.saturating_mul(factor)).min(LONGEST_PAUSE.max(backoff))
    }
}

#[test]
fn a_host_that_never_stops_asking_stays_within_five_failures_an_hour() {
    let (mut pace, mut orders) = (Pace::default(), Vec::new());
    for now in (0..7 * 86_400).step_by(60).map(Timestamp) {
        if pace.objection(None, now).is_none() {
            pace.begin(Span::minutes(5), now);
            orders.push(now.0 / 60);
        }
    }
    assert_eq!(orders[..5], [0, 5, 15, 35, 75]);
    assert_eq!(orders[orders.len() - 1] - orders[orders.len() - 2], 24 * 60);
}
