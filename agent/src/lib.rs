//! The host agent: it makes keys, builds files, reloads services and reports what is in place.
//!
//! [`cli`] calls [`daemon`], which decides when to run a pass of `reconcile`. That works through
//! `link` (the master), `state` (what survives a restart), `service`, `trust` and [`disk`].

pub mod cli;
pub mod config;
pub mod daemon;
pub mod disk;
pub mod join;
mod keystore;
mod link;
mod reconcile;
mod schedule;
mod service;
mod state;
mod trust;
