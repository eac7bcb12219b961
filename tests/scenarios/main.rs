//! Operators' stories, played on the real binaries and checked with independent programs.
//!
//! | Promise | Module |
//! |---|---|
//! | A host's private keys never leave it | `boundaries` |
//! | The master cannot run anything on a host or choose a path there | `boundaries` |
//! | A host's own word grants nothing | `policy`, `link` |
//! | Trust is explicit | `trust` |
//! | Acknowledged means on disk | `durability` |
//! | A failure leaves the working files in place | `failures` |
//! | No change, no write, no reload | `outputs` |
//! | Events only wake the agent | `daemon` |
#![cfg(test)]

mod access;
mod acme;
mod acme_dns;
mod acme_haproxy;
mod acme_upkeep;
mod approval;
mod audit;
mod backup;
mod benchmark;
mod boundaries;
mod cases;
mod certificates;
mod daemon;
mod declarations;
mod demo;
mod deployment;
mod durability;
mod enrolment;
mod failures;
mod fleet_rotation;
mod formats;
mod groups;
mod haproxy;
mod identity;
mod link;
mod manual;
mod mine;
mod monitoring;
mod moving_in;
mod operators;
mod outputs;
mod own_cas;
mod packages;
mod permissions;
mod placeholder;
mod policy;
mod publishing;
mod renewal;
mod revocation;
mod rotation;
mod salt;
mod services;
mod setup;
mod sizes;
mod stores;
mod trust;
