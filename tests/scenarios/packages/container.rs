//! A booted Debian system that has no network but its loopback.

use std::fs;

use certmine_tests::{Host, Outcome, Process, wait_for, wait_until, workspace};

pub(super) struct Container {
    _boot: Process,
    /// Its systemd, by the number that it has outside.
    init: u32,
    /// Its `/mnt`, in which commands run.
    pub(super) dir: Host,
}

impl Container {
    pub(super) fn boot(name: &str) -> Self {
        Self::start(name, "--private-network")
    }

    /// Another on the same loopback, which leaves nginx's ports to this one.
    pub(super) fn neighbour(&self, name: &str) -> Self {
        let network = format!("--network-namespace-path=/proc/{}/ns/net", self.init);
        Self::start(name, &format!("{network} systemd.mask=nginx.service"))
    }

    fn start(name: &str, options: &str) -> Self {
        let dir = Host::new(name);
        let script = workspace().join("tests/boot");
        let mut boot = dir.service(&format!("'{}' $DIR {name} {options}", script.display()));
        let init = wait_for("systemd starts", || {
            assert!(boot.is_running(), "cannot boot; this needs real root, and tests/run");
            let is_init = |id: &u32| about(*id, "comm").trim() == "systemd";
            children(boot.id()).into_iter().flat_map(children).find(is_init)
        });
        let container = Self { _boot: boot, init, dir };
        wait_until("the system is up", || {
            let state = container.sh("systemctl is-system-running");
            state.has("running") || state.has("degraded")
        });
        container
    }

    /// Runs a script as root, with the strictest umask that an operator may have.
    #[track_caller]
    pub(super) fn sh(&self, script: &str) -> Outcome {
        let script = format!("cd /mnt; umask 077\n{script}");
        let enter = format!("nsenter --target {} --all", self.init);
        let environment = "env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root";
        let script = shlex::try_quote(&script).unwrap();
        self.dir.service(&format!("{enter} {environment} sh -ec {script}")).finish()
    }

    /// What `systemctl show` has for one property.
    #[track_caller]
    pub(super) fn show(&self, unit: &str, property: &str) -> String {
        self.sh(&format!("systemctl show --value --property {property} {unit}")).text()
    }

    pub(super) fn has(&self, path: &str) -> bool {
        fs::symlink_metadata(format!("/proc/{}/root{path}", self.init)).is_ok()
    }
}

fn about(process: u32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{process}/{file}")).unwrap_or_default()
}

fn children(parent: u32) -> Vec<u32> {
    let all = fs::read_dir("/proc").unwrap().flatten();
    let line = format!("\nPPid:\t{parent}\n");
    all.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|id| about(*id, "status").contains(&line))
        .collect()
}
