//! The service behind a declaration: how to check it, reload it and see what it serves.

mod haproxy;
mod verify;

use std::time::Duration;

pub(crate) use certmine_common::command::{Command, Once};
use certmine_common::name::Handle;
pub(crate) use haproxy::Haproxy;
pub(crate) use verify::{Expected, Protocol, Verify};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Service {
    pub(crate) check: Option<Command>,
    pub(crate) reload: Option<Command>,
    /// Stands in the place of `reload`.
    pub(crate) haproxy: Option<Haproxy>,
    /// For each command.
    pub(crate) timeout: Duration,
    pub(crate) verify: Option<Verify>,
    pub(crate) group: Option<Handle>,
}

impl Service {
    /// Its reload step, for people.
    pub(crate) fn reloader(&self) -> Option<String> {
        let command = self.reload.as_ref().map(Command::to_string);
        command.or_else(|| self.haproxy.as_ref().map(Haproxy::to_string))
    }
}
