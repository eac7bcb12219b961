//! What the master and the agent share.

pub mod files;
