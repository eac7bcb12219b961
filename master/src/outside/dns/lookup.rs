//! Where a challenge belongs: at the end of its CNAMEs, in the zone that holds that name.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::str::FromStr;

use certmine_common::config::read_file;
use certmine_common::name::DnsName;
use certmine_common::text::{list, quoted};
use certmine_common::{Invalid, invalid};
use hickory_proto::rr::{RData, RecordType};
use serde::Deserialize;

use super::wire::{self, Recursion};
use crate::outside::Failure;

const MAX_CNAMES: usize = 8;
const RESOLV_CONF: &str = "/etc/resolv.conf";

/// A resolver's address, with or without a port.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Address(SocketAddr);

impl TryFrom<String> for Address {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let bare = IpAddr::from_str(text.trim()).map(|address| (address, wire::PORT).into());
        bare.or_else(|_| text.trim().parse()).map(Self).map_err(|_| {
            invalid!("{} is not an address such as 192.0.2.1 or 192.0.2.1:53", quoted(&text))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub(super) zone: DnsName,
    pub(super) name: DnsName,
}

pub(super) struct Resolver(Vec<SocketAddr>);

impl Resolver {
    pub(super) fn new(configured: &[Address]) -> Result<Self, Invalid> {
        if !configured.is_empty() {
            return Ok(Self(configured.iter().map(|address| address.0).collect()));
        }
        let text = read_file(Path::new(RESOLV_CONF), 1 << 20)?;
        let (system, _unknown_lines) = resolv_conf::Config::parse_with_errors(&text);
        let servers = system.get_nameservers_or_local().into_iter();
        Ok(Self(servers.map(|server| (IpAddr::from(server), wire::PORT).into()).collect()))
    }

    pub(super) async fn locate(&self, challenge: &DnsName) -> Result<Place, Failure> {
        let name = self.follow(challenge).await?;
        for zone in std::iter::successors(Some(name.as_str()), |name| parent(name)) {
            if !self.names(zone, RecordType::NS).await?.is_empty() {
                return Ok(Place { zone: zone.parse()?, name });
            }
        }
        Err(Failure::new(format!("{} know no zone for {name}", self.describe())))
    }

    async fn follow(&self, challenge: &DnsName) -> Result<DnsName, Failure> {
        let mut name = challenge.clone();
        for _ in 0..=MAX_CNAMES {
            let Some(target) = self.alias(name.as_str()).await? else { return Ok(name) };
            // `*.example.com CNAME lb.example.net` answers for every absent name. That delegates
            // nothing, and a record of ours takes its place.
            let wildcard = format!("*.{}", parent(name.as_str()).unwrap_or(name.as_str()));
            if self.alias(&wildcard).await?.as_ref() == Some(&target) {
                return Ok(name);
            }
            name = target;
        }
        Err(Failure::new(format!(
            "the CNAMEs from {challenge} form a loop, or a chain of more than {MAX_CNAMES}"
        )))
    }

    async fn alias(&self, name: &str) -> Result<Option<DnsName>, Failure> {
        Ok(self.names(name, RecordType::CNAME).await?.pop())
    }

    /// What the CNAME or NS records at a name point to.
    pub(super) async fn names(&self, at: &str, kind: RecordType) -> Result<Vec<DnsName>, Failure> {
        let names = self.ask(at, kind).await?.into_iter().filter_map(|data| match data {
            RData::CNAME(name) => Some(name.to_ascii().parse()),
            RData::NS(name) => Some(name.to_ascii().parse()),
            _ => None,
        });
        Ok(names.collect::<Result<_, Invalid>>()?)
    }

    pub(super) async fn addresses(&self, host: &DnsName) -> Result<Vec<IpAddr>, Failure> {
        let mut records = self.ask(host.as_str(), RecordType::A).await?;
        records.extend(self.ask(host.as_str(), RecordType::AAAA).await?);
        Ok(records.iter().filter_map(RData::ip_addr).collect())
    }

    async fn ask(&self, name: &str, kind: RecordType) -> Result<Vec<RData>, Failure> {
        let mut causes = Vec::new();
        for &server in &self.0 {
            match wire::ask(server, name, kind, Recursion::Desired).await {
                Ok(records) => return Ok(records),
                Err(cause) => causes.push(format!("resolver {server}: {cause}")),
            }
        }
        Err(Failure::new(format!("cannot look up the {kind} of {name}: {}", list(causes))))
    }

    fn describe(&self) -> String {
        format!("the resolvers ({})", list(&self.0))
    }
}

fn parent(name: &str) -> Option<&str> {
    Some(name.split_once('.')?.1)
}
