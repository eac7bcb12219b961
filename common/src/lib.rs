//! What the master and the agent share: names, time, X.509, the link's TLS, configuration and files.

#[macro_use]
mod macros;

pub mod certificate;
pub mod challenge;
pub mod channel;
pub mod command;
pub mod config;
pub mod crl;
pub mod csr;
pub mod der;
pub mod endpoint;
pub mod files;
pub mod fingerprint;
pub mod key;
pub mod material;
pub mod mine;
pub mod name;
pub mod pem;
pub mod program;
pub mod random;
pub mod salt;
pub mod serial;
pub mod subject;
pub mod systemd;
pub mod template;
pub mod text;
pub mod time;
pub mod tls;
pub mod token;

/// Input that cannot be used. The message names the value, the cause and, where there is one, the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);
