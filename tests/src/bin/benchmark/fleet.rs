//! A master with a simulated fleet, at the moments when all of it moves at once.

use std::collections::HashSet;
use std::time::Duration;
use std::{fs, process};

use certmine_common::certificate::Certificate;
use certmine_tests::Master;
use serde_json::Value;

use crate::answers::certificate;
use crate::figures::{Figures, median};
use crate::simulator::{BUNDLE, CERTIFICATE, Simulator};
use crate::timing::{self, certmine, until};
use crate::usage::{cpu, memory, wait_until_quiet};
use crate::{Options, commands};

const PAUSE: Duration = Duration::from_millis(50);

struct Fleet {
    simulator: Simulator,
    master: Master,
    size: usize,
}

/// The time until it was done, then the master's and the simulator's CPU time until all was quiet.
struct Step([Duration; 3]);

pub fn run(options: &Options, figures: &mut Figures) {
    for &size in &options.agents {
        let master = Master::start_with(commands::CONFIGURATION);
        let fleet = Fleet { simulator: Simulator::new(&master, size), master, size };
        figures.begin(&format!("fleet_{size}_"));
        fleet.run(options.rounds, figures);
        commands::run(&fleet.master, options.rounds, figures);
    }
}

impl Fleet {
    fn run(&self, rounds: usize, figures: &mut Figures) {
        let Self { master, simulator, .. } = self;
        Step::add(figures, "ask_to_join", [self.step(|| simulator.ask_to_join(master))]);
        Step::add(figures, "accept_all", [self.command("agent accept --all")]);
        let first = self.step(|| {
            simulator.start();
            until("all have certificates", PAUSE, || {
                simulator.read(CERTIFICATE).all(|pem| !pem.is_empty())
            });
            self.wait_for_status("/certificates_in_place");
        });
        Step::add(figures, "first_certificates", [first]);
        let leaves = self.check_leaves();
        figures.add("master_rss", memory(master.pid(), "VmRSS"), "MiB");

        Step::add(figures, "mine_change", (0..rounds).map(|_| self.change_mine()));
        Step::add(figures, "restart", [self.restart()]);
        figures.add("master_rss_after_restart", memory(master.pid(), "VmRSS"), "MiB");

        Step::add(figures, "renew_all", [self.command("cert renew --all --wait")]);
        assert!(self.check_leaves().is_disjoint(&leaves), "a host kept its certificate");

        let old = master.mine("ca/main");
        let rotation = self.command("ca rotate main --auto-continue --rate 0 --wait");
        assert!(simulator.read(BUNDLE).all(|pem| !pem.contains(&old)), "the old root is trusted");
        self.check_leaves();
        Step::add(figures, "rotation", [rotation]);
        figures.add("master_rss_peak", memory(master.pid(), "VmHWM"), "MiB");
    }

    fn change_mine(&self) -> Step {
        let root = self.master.make_root("partner");
        let step = self.command("mine put partners/one partner.crt --wait");
        assert!(self.simulator.read(BUNDLE).all(|pem| pem.contains(&root)), "a host lacks it");
        step
    }

    /// From SIGTERM until every agent has its stream again.
    fn restart(&self) -> Step {
        let before = cpu(process::id());
        let time = timing::of(|| {
            self.master.stop();
            self.master.serve();
            // The kernel's count costs the master nothing. It has both ends of each connection.
            until("all have connected", PAUSE, || connections() >= 2 * self.size);
            self.wait_for_status("/agents/connected");
        });
        wait_until_quiet(self.master.pid());
        Step([time, cpu(self.master.pid()), cpu(process::id()) - before])
    }

    fn wait_for_status(&self, count: &str) {
        until(&format!("status has all in {count}"), PAUSE, || {
            let status = certmine(&self.master, "status --json").1;
            let status: Value = serde_json::from_str(&status).expect("JSON");
            status.pointer(count).is_some_and(|count| count == self.size)
        });
    }

    /// Each host must hold a certificate for its own name from the current root.
    fn check_leaves(&self) -> HashSet<Certificate> {
        let root = certificate(&self.master.mine("ca/main"));
        let check = |(index, pem): (usize, String)| {
            let (leaf, id) = (certificate(&pem), Simulator::id(index));
            assert!(leaf.is_signed_by(&root), "{id} has a certificate from another root");
            assert_eq!(leaf.names, [id.parse().expect("a name")]);
            leaf
        };
        self.simulator.read(CERTIFICATE).enumerate().map(check).collect()
    }

    fn command(&self, arguments: &str) -> Step {
        self.step(|| drop(certmine(&self.master, arguments)))
    }

    fn step(&self, work: impl FnOnce()) -> Step {
        let (master, own) = (self.master.pid(), process::id());
        let before = (cpu(master), cpu(own));
        let time = timing::of(work);
        wait_until_quiet(master);
        Step([time, cpu(master) - before.0, cpu(own) - before.1])
    }
}

impl Step {
    fn add(figures: &mut Figures, key: &str, steps: impl IntoIterator<Item = Self>) {
        let steps: Vec<_> = steps.into_iter().collect();
        for (index, suffix) in ["", "_master_cpu", "_simulator_cpu"].iter().enumerate() {
            let time = median(steps.iter().map(|step| step.0[index]));
            figures.add_time(&format!("{key}{suffix}"), time);
        }
    }
}

/// The established TCP sockets in this namespace.
fn connections() -> usize {
    let table = fs::read_to_string("/proc/self/net/snmp").expect("the kernel's counters");
    let mut rows = table.lines().filter(|row| row.starts_with("Tcp:")).map(str::split_whitespace);
    let mut columns = rows.next().into_iter().flatten().zip(rows.next().into_iter().flatten());
    let (_, count) = columns.find(|(name, _)| *name == "CurrEstab").expect("a count of sockets");
    count.parse().expect("a number")
}
