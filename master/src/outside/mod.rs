//! Systems outside the fleet: CAs, and the DNS services that prove names to them.

mod acme;
pub mod anchors;
pub mod azure;
pub mod ca;
pub mod dns;
pub mod http;
pub mod secret;

use certmine_common::Invalid;
use certmine_common::time::Span;

/// Why a call to an outside system did not work. The message is fit to show: it holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub message: String,
    /// How long the system asked to be left alone.
    pub retry_after: Option<Span>,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), retry_after: None }
    }
}

impl From<Invalid> for Failure {
    fn from(invalid: Invalid) -> Self {
        Self::new(invalid.0)
    }
}

impl From<crate::error::Error> for Failure {
    fn from(error: crate::error::Error) -> Self {
        tracing::error!("{error}");
        Self::new("the master failed; see its log")
    }
}
