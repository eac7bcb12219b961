//! Waits for a zone's own servers. A CA may ask any of them, and it asks once.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use certmine_common::name::DnsName;
use certmine_common::text::list;
use certmine_common::time::Span;
use futures_util::future::join_all;
use hickory_proto::rr::{RData, RecordType};
use tokio::time::Instant;

use super::Values;
use super::lookup::{Place, Resolver};
use super::wire::{self, Recursion};
use crate::outside::Failure;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

type Sets = BTreeMap<Place, Values>;

struct Server<'a> {
    zone: &'a DnsName,
    name: DnsName,
    addresses: Vec<SocketAddr>,
}

pub(super) async fn wait(
    resolver: &Resolver,
    sets: &Sets,
    port: u16,
    limit: Span,
) -> Result<(), Failure> {
    let mut servers = Vec::new();
    for zone in sets.keys().map(|place| &place.zone).collect::<BTreeSet<_>>() {
        for name in resolver.names(zone.as_str(), RecordType::NS).await? {
            let addresses = resolver.addresses(&name).await?;
            let addresses = addresses.into_iter().map(|address| (address, port).into()).collect();
            servers.push(Server { zone, name, addresses });
        }
    }
    let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
    loop {
        let states = join_all(servers.iter().map(|server| server.check(sets))).await;
        let behind: Vec<_> = states.into_iter().filter_map(Result::err).collect();
        if behind.is_empty() {
            return Ok(());
        }
        if start.elapsed() >= limit.duration() {
            return Err(Failure::new(format!(
                "after {limit}, {}; check the zone's name servers, or raise `propagation_timeout`",
                list(behind)
            )));
        }
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

impl Server<'_> {
    /// One address must answer, and each that does must have everything. The others may be of a
    /// family that this machine cannot reach.
    async fn check(&self, sets: &Sets) -> Result<(), String> {
        let answers = self.addresses.iter().map(|&address| self.first_missing(address, sets));
        let (mut has_answered, mut cause) = (false, "it has no address".to_owned());
        for (address, answer) in self.addresses.iter().zip(join_all(answers).await) {
            match answer {
                Ok(None) => has_answered = true,
                Ok(Some(name)) => {
                    return Err(format!("{} ({address}) lacks our value at {name}", self.name));
                }
                Err(error) => cause = format!("{address}: {error}"),
            }
        }
        has_answered.then_some(()).ok_or_else(|| format!("{} cannot be asked ({cause})", self.name))
    }

    async fn first_missing<'a>(
        &self,
        address: SocketAddr,
        sets: &'a Sets,
    ) -> io::Result<Option<&'a DnsName>> {
        for (Place { zone, name }, values) in sets {
            if zone != self.zone {
                continue;
            }
            let served = wire::ask(address, name.as_str(), RecordType::TXT, Recursion::Off).await?;
            if !values.iter().all(|value| served.iter().any(|data| is_text(data, value))) {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }
}

fn is_text(data: &RData, value: &str) -> bool {
    matches!(data, RData::TXT(text) if text.txt_data.concat() == value.as_bytes())
}
