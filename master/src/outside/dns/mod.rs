//! DNS-01: puts a CA's challenges into the DNS, and takes them out again.

mod azure;
mod cloudflare;
mod exec;
mod lookup;
mod propagation;
mod rfc2136;
mod wire;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;

use certmine_common::name::DnsName;
use certmine_common::time::Span;
use serde::{Deserialize, Serialize};

use self::lookup::{Address, Place, Resolver};
use super::Failure;

/// The least that every provider takes.
const TTL: u32 = 60;
const PROPAGATION_TIMEOUT: Span = Span::minutes(5);

/// The `dns` table of an ACME CA. Each provider refuses the keys that it does not know.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Config {
    #[serde(flatten)]
    provider: Provider,
    /// The system's, if empty.
    #[serde(default)]
    resolvers: Vec<Address>,
    authoritative_port: Option<NonZeroU16>,
    propagation_timeout: Option<Span>,
    /// For a master that may not reach the authoritative servers.
    fixed_wait: Option<Span>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(tag = "provider", rename_all = "lowercase")]
enum Provider {
    Azure(azure::Config),
    Cloudflare(cloudflare::Config),
    Exec(exec::Config),
    Rfc2136(rfc2136::Config),
}

/// One value at `_acme-challenge.DOMAIN`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Txt {
    pub name: DnsName,
    pub value: String,
}

type Values = BTreeSet<String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Change {
    Add,
    Remove,
}

/// Adds the values, and returns once every authoritative server has them all. Safe to repeat.
pub async fn present(config: &Config, records: &[Txt]) -> Result<(), Failure> {
    let resolver = Resolver::new(&config.resolvers)?;
    // A wildcard and its apex share a name, and CNAMEs can lead any two names to one.
    let mut sets = BTreeMap::<Place, Values>::new();
    for Txt { name, value } in records {
        sets.entry(resolver.locate(name).await?).or_default().insert(value.clone());
    }
    let writer = config.provider.open().await?;
    for (place, values) in &sets {
        writer.write(Change::Add, place, values).await?;
    }
    if let Some(wait) = config.fixed_wait {
        tokio::time::sleep(wait.duration()).await;
        return Ok(());
    }
    let port = config.authoritative_port.map_or(wire::PORT, NonZeroU16::get);
    let limit = config.propagation_timeout.unwrap_or(PROPAGATION_TIMEOUT);
    propagation::wait(&resolver, &sets, port, limit).await
}

/// Removes these values and no others. Safe to repeat.
pub async fn clean(config: &Config, records: &[Txt]) -> Result<(), Failure> {
    let resolver = Resolver::new(&config.resolvers)?;
    let writer = config.provider.open().await?;
    // The name that made an order fail may fail here too, and must not keep the others in place.
    let mut outcome = Ok(());
    for Txt { name, value } in records {
        let removal = async {
            let place = resolver.locate(name).await?;
            writer.write(Change::Remove, &place, &[value.clone()].into()).await
        };
        match removal.await {
            Err(throttled) if throttled.retry_after.is_some() => return Err(throttled),
            removed => outcome = outcome.and(removed),
        }
    }
    outcome
}

/// A provider with its credentials at hand.
enum Writer<'a> {
    Azure(azure::Writer<'a>),
    Cloudflare(cloudflare::Writer<'a>),
    Exec(&'a exec::Config),
    Rfc2136(rfc2136::Writer<'a>),
}

impl Provider {
    async fn open(&self) -> Result<Writer<'_>, Failure> {
        Ok(match self {
            Self::Azure(config) => Writer::Azure(config.open().await?),
            Self::Cloudflare(config) => Writer::Cloudflare(config.open()?),
            Self::Exec(config) => Writer::Exec(config),
            Self::Rfc2136(config) => Writer::Rfc2136(config.open()?),
        })
    }
}

impl Writer<'_> {
    async fn write(&self, change: Change, place: &Place, values: &Values) -> Result<(), Failure> {
        let written = match self {
            Self::Azure(writer) => writer.write(change, place, values).await,
            Self::Cloudflare(writer) => writer.write(change, place, values).await,
            Self::Exec(writer) => writer.write(change, place, values).await,
            Self::Rfc2136(writer) => writer.write(change, place, values).await,
        };
        let verb = if change == Change::Add { "add" } else { "remove" };
        written.map_err(|Failure { message, retry_after }| Failure {
            message: format!("cannot {verb} the TXT record at {}: {message}", place.name),
            retry_after,
        })
    }
}
