//! What every outside CA is to the master: something that takes an order one step at a time.
//!
//! A kind of CA implements [`Authority`] and gets a variant of [`Config`]. Storing, resuming,
//! pacing and checking the result are the same for all, and are in `jobs`.

use std::path::Path;

use certmine_common::Invalid;
use certmine_common::certificate::Certificate;
use certmine_common::challenge::Challenge;
use certmine_common::csr::VerifiedCsr;
use certmine_common::name::Handle;
use certmine_common::time::{Span, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Failure, acme, dns};
use crate::seal::SealingKey;
use crate::store::Db;

/// A `[ca.NAME]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Config {
    Acme(acme::Config),
}

/// Where a CA keeps what outlasts an order, such as its account.
#[derive(Clone, Copy)]
pub struct Home<'a> {
    pub name: &'a Handle,
    pub db: &'a Db,
    pub seal: &'a SealingKey,
}

/// How the master treats a CA, whatever its kind.
pub struct Terms<'a> {
    pub kind: &'static str,
    pub url: &'a str,
    /// The roots that its chains may lead to, in place of the system's.
    pub roots_file: Option<&'a Path>,
    /// The pause after a first failed order.
    pub backoff: Span,
    /// It may hand two callers the same open order, so orders for the same names take turns.
    pub shares_orders: bool,
}

impl Config {
    /// It makes no call yet.
    pub fn connect<'a>(&'a self, home: Home<'a>) -> Box<dyn Authority + 'a> {
        match self {
            Self::Acme(config) => Box::new(acme::Acme::new(config, home)),
        }
    }

    pub fn terms(&self) -> Terms<'_> {
        match self {
            Self::Acme(config) => config.terms(),
        }
    }

    /// Refuses what this CA could only turn down, before that costs an order.
    pub fn admits(&self, csr: &VerifiedCsr, can_answer_http: bool) -> Result<(), Invalid> {
        match self {
            Self::Acme(config) => config.admits(csr, can_answer_http),
        }
    }
}

/// An `Err` is a setback, such as an outage: an order stays open, and the same step is tried again.
#[tonic::async_trait]
pub trait Authority: Send {
    /// Takes one step. `progress` is committed before the next, so a step notes there what a later
    /// one will act on. A crash may repeat any step.
    async fn advance(&mut self, order: &Order, progress: &mut Progress) -> Result<Step, Failure>;

    /// Undoes what an order has left behind, however it ended.
    async fn tidy(&mut self, progress: &Progress) -> Result<(), Failure>;

    /// `Ok` only if the certificate is now revoked at the CA. `reason` is a code of RFC 5280.
    async fn revoke(&mut self, certificate: &Certificate, reason: u8) -> Result<(), Failure>;

    /// When the CA would have a certificate renewed, if it ever says.
    async fn advise(&mut self, certificate: &Certificate) -> Result<Option<Advice>, Failure>;
}

/// A request that policy has granted.
pub struct Order {
    pub csr: VerifiedCsr,
    pub der: bytes::Bytes,
    pub replaces: Option<Certificate>,
    /// How many steps in a row have met a setback.
    pub setbacks: u32,
}

/// All that is needed to resume an order, or to clean up after it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The CA's name for the order, such as its URL.
    pub handle: Option<String>,
    /// These are served by the time of the next step.
    pub http: Vec<Challenge>,
    pub dns: Vec<dns::Txt>,
    /// The CA has been told to look at them.
    pub is_announced: bool,
    /// The CA has the CSR, so a certificate may come even if nobody wants it any more.
    pub is_submitted: bool,
}

pub enum Step {
    /// The leaf, then whichever issuers the CA sent.
    Issued(Vec<Certificate>),
    /// What it waits for, and the least pause before the next step.
    Pending(String, Span),
    Refused(Failure),
}

pub struct Advice {
    pub window: std::ops::Range<Timestamp>,
    pub ask_again: Span,
}
