//! The service behind a declaration: how to check it, reload it and see what it serves.

mod verify;

use std::time::Duration;

use certmine_common::name::Handle;
pub(crate) use certmine_common::command::{Command, Once};
pub(crate) use verify::{Expected, Protocol, Verify};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Service {
    pub(crate) check: Option<Command>,
    pub(crate) reload: Option<Command>,
    /// For each command.
    pub(crate) timeout: Duration,
    pub(crate) verify: Option<Verify>,
    pub(crate) group: Option<Handle>,
}
