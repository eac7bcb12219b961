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
mod jobs;
mod revocation;
mod rotation;

mod groups;
mod issuance;
mod operators;

mod agents;

mod context;

mod authority;

mod audit;
mod config;

mod outside;

mod mine;

mod actor;
mod events;
mod outcome;
mod policy;
mod seal;
mod selection;
mod state_dir;
mod watch;

mod store;

mod error;
