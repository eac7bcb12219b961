//! Runs real masters and agents in temporary directories, for scenarios, demo and benchmark.
//!
//! A [`Master`] and a [`Host`] are each a [`Machine`]: a directory in which commands run. Whatever
//! goes wrong panics. A machine that is dropped stops its daemon and removes its directory, and
//! after a panic it prints the daemon's log first.

mod balancer;
mod binaries;
mod bind;
mod client;
mod clock;
mod fleet;
mod host;
mod https;
mod java;
mod lifecycle;
mod machine;
mod master;
mod mock;
mod namespace;
mod openssl;
mod pebble;
mod pebble_front;
mod port;
mod process;
mod relay;
mod service;
mod traffic;
mod wait;
mod workstation;

pub use balancer::Balancer;
pub use binaries::{binary, cargo, workspace};
pub use bind::{Bind, Zones};
pub use client::{Client, Stream};
pub use fleet::Fleet;
pub use host::Host;
pub use machine::{Machine, Snapshot};
pub use master::Master;
pub use mock::{Api, AzureDns, Cloudflare, Mock};
pub use namespace::{Namespace, require_root};
pub use openssl::certificates;
pub use pebble::Pebble;
pub use pebble_front::PebbleFront;
pub use port::Port;
pub use process::{Outcome, Process};
pub use relay::Relay;
pub use service::{Service, Software};
pub use traffic::Traffic;
pub use wait::{wait_for, wait_until};
pub use workstation::Workstation;
