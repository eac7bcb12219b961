//! The master of a certmine fleet: the server and the operator's commands.
//!
//! Each module imports only from those listed after it.

#[cfg(test)]
mod simulation;

pub mod cli;

mod server;

mod api;

mod metrics;

mod progress;
mod publishing;
mod retention;
mod session;
mod status;

mod backup;
mod hub;
mod revocation;
mod rotation;

mod groups;
mod issuance;
mod operators;

mod agents;

mod context;

mod authority;

#[allow(dead_code)] // Until the ACME CA calls it.
mod outside;

mod audit;
mod config;
mod mine;

mod actor;
mod events;
mod outcome;
mod policy;
mod selection;
mod state_dir;
mod watch;

mod store;

mod error;
