//! Where to connect.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;
use crate::name::Name;
use crate::text::quoted;

pub const MASTER_PORT: u16 = 7443;

/// A name or an address, and a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
}

serde_as_text!(Endpoint);

impl Endpoint {
    /// Reads `HOST`, `HOST:PORT` or `[ADDRESS]:PORT`.
    pub fn parse(text: &str, default_port: u16) -> Result<Self, Invalid> {
        let text = text.trim();
        let refuse = || {
            invalid!("{} is not a HOST or HOST:PORT, such as pki.example.com:7443", quoted(text))
        };
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if Name::ip(text).is_err() => {
                (host, port.parse().map_err(|_| refuse())?)
            }
            _ => (text, default_port),
        };
        match Name::host(host) {
            Ok(host @ (Name::Dns(_) | Name::Ip(_))) if port != 0 => {
                Ok(Self { host: host.to_string(), port })
            }
            _ => Err(refuse()),
        }
    }
}

impl FromStr for Endpoint {
    type Err = Invalid;

    /// A master's endpoint.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(text, MASTER_PORT)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}
