//! Why the master did not do something.

use certmine_common::Invalid;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    NotFound(String),
    /// The input is well formed, but the state of things does not allow it.
    #[error("{0}")]
    Refused(String),
    /// The caller is known and may not do this.
    #[error("{0}")]
    Denied(String),
    /// The caller is not, or is no longer, someone whom the master knows.
    #[error("{0}")]
    Unauthenticated(String),
    /// The master's own fault. Its detail goes to the log and not to the caller.
    #[error("{0:#}")]
    Internal(#[from] anyhow::Error),
}

/// Builds an [`Error::Refused`] from a format string.
macro_rules! refused {
    ($($message:tt)*) => { $crate::error::Error::Refused(format!($($message)*)) };
}
pub(crate) use refused;
