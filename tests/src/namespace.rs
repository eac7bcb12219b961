//! Mount namespaces, in which a host can have its own `/etc` or a tiny disk.

use nix::unistd::geteuid;

use crate::{Machine, Process, wait_until};

#[track_caller]
pub fn require_root() {
    assert!(
        geteuid().is_root(),
        "this scenario needs root; tests/run provides that in a user namespace"
    );
}

/// Mounts that only one machine's commands see. They go when this is dropped.
pub struct Namespace(Process);

impl Namespace {
    /// Runs a script that mounts things. Whatever the machine starts afterwards sees the result.
    #[track_caller]
    pub fn enter(machine: &Machine, mounts: &str) -> Self {
        require_root();
        machine.write("mounts", machine.expand(&format!("{mounts}\necho mounted; exec sleep 600")));
        let mut holder = machine.service("unshare --mount --propagation private sh -e mounts");
        wait_until("the namespace is ready", || {
            assert!(holder.is_running(), "cannot set up a mount namespace");
            holder.stdout().contains("mounted")
        });
        machine.wrap(&format!("nsenter --target {} --mount --wd", holder.id()));
        Self(holder)
    }

    /// An absolute path in the namespace, as it is reached from outside.
    pub fn path(&self, inside: &str) -> String {
        format!("/proc/{}/root{inside}", self.0.id())
    }
}
