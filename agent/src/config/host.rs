//! What a host knows about itself, for the placeholders in names and subjects.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Context, Result};

pub(crate) fn hostname() -> Result<String> {
    let name = nix::unistd::gethostname().context("cannot read this host's name")?;
    Ok(name.to_string_lossy().into_owned())
}

/// The host's name with its domain, which only the resolver knows when the kernel does not.
pub(crate) fn fqdn() -> Result<String> {
    let name = hostname()?;
    if name.contains('.') {
        return Ok(name);
    }
    let output = std::process::Command::new("hostname").arg("--fqdn").output();
    let output = output.ok().filter(|output| output.status.success());
    let output = output.with_context(|| format!("`hostname --fqdn` finds no domain for {name}"))?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The first IPv4 address of the interface with the default route, or else of any but loopback.
pub(crate) fn ipv4() -> Option<IpAddr> {
    let addresses = nix::ifaddrs::getifaddrs().ok()?.filter_map(|entry| {
        let address = entry.address?.as_sockaddr_in()?.ip();
        let is_usable = !address.is_loopback() && !address.is_link_local();
        is_usable.then(|| (entry.interface_name, address.into()))
    });
    primary(addresses, default_ipv4_interface(&fs::read_to_string("/proc/net/route").ok()?))
}

/// Likewise for IPv6, among the addresses that are global and meant to last.
pub(crate) fn ipv6() -> Option<IpAddr> {
    let addresses = fs::read_to_string("/proc/net/if_inet6").ok()?;
    let routes = fs::read_to_string("/proc/net/ipv6_route").ok()?;
    primary(stable_ipv6(&addresses), default_ipv6_interface(&routes))
}

fn primary(all: impl Iterator<Item = (String, IpAddr)>, default: Option<&str>) -> Option<IpAddr> {
    all.min_by_key(|(interface, _)| Some(interface.as_str()) != default).map(|(_, ip)| ip)
}

fn rows<const N: usize>(table: &str) -> impl Iterator<Item = [&str; N]> {
    table.lines().filter_map(|line| line.split_whitespace().collect::<Vec<_>>().try_into().ok())
}

fn default_ipv4_interface(routes: &str) -> Option<&str> {
    let defaults = rows::<11>(routes).filter(|[.., mask, _, _, _]| *mask == "00000000");
    defaults
        .min_by_key(|[.., metric, _, _, _, _]| metric.parse::<u32>().ok())
        .map(|[name, ..]| name)
}

fn default_ipv6_interface(routes: &str) -> Option<&str> {
    let defaults =
        rows::<10>(routes).filter(|[_, prefix, .., name]| *prefix == "00" && *name != "lo");
    defaults.min_by_key(|[.., metric, _, _, _, _]| *metric).map(|[.., name]| name)
}

fn stable_ipv6(table: &str) -> impl Iterator<Item = (String, IpAddr)> {
    const TEMPORARY: u32 = 0x01;
    const DUPLICATE: u32 = 0x08;
    const DEPRECATED: u32 = 0x20;
    rows(table).filter_map(|[address, _, _, scope, flags, interface]| {
        let flags = u32::from_str_radix(flags, 16).ok()?;
        let address = Ipv6Addr::from(u128::from_str_radix(address, 16).ok()?);
        let is_stable = scope == "00" && flags & (TEMPORARY | DUPLICATE | DEPRECATED) == 0;
        is_stable.then(|| (interface.to_owned(), address.into()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cheapest_default_route_names_the_interface() {
        let routes = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT
            docker0 000011AC 00000000 0001 0 0 0 0000FFFF 0 0 0
            wlan0 00000000 010200C0 0003 0 0 600 00000000 0 0 0
            eth0 00000000 016433C6 0003 0 0 90 00000000 0 0 0";
        assert_eq!(default_ipv4_interface(routes), Some("eth0"));
    }

    #[test]
    fn privacy_and_link_local_addresses_are_passed_over() {
        let table = "20010db8000000000000000000000009 03 40 00 80 br0
            fe800000000000000000000000000001 02 40 20 80 eth0
            20010db8000000000000000000000002 02 40 00 01 eth0
            20010db8000000000000000000000003 02 40 00 00 eth0";
        assert_eq!(primary(stable_ipv6(table), Some("eth0")), "2001:db8::3".parse().ok());
    }
}
