//! A host's work on real agents, beside Salt.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use certmine_tests::{Host, Machine, Master};

use crate::Options;
use crate::figures::{Figures, median};
use crate::salt::Salt;
use crate::timing::{self, agent, certmine, until};
use crate::usage::{memory, wait_until_quiet, wakes};

const CERTIFICATE: &str = r#"
[cert.web]
key_file = "$DIR/ssl/web.key"
cert_file = "$DIR/ssl/web.crt"
all_file = "$DIR/ssl/web.pem"
"#;
const BUNDLE: &str = r#"
[bundle.partners]
file = "$DIR/ssl/partners.pem"
from = ["mine:partners/one"]
"#;
/// As many as Salt gets.
const FEW: usize = 10;
/// Our runs are short enough for one stray interruption to matter, so there are more of them.
const MORE_ROUNDS: usize = 5;

pub fn run(options: &Options, figures: &mut Figures) {
    let few = options.hosts.min(FEW);
    figures.begin("host_certmine_");
    ours(options, few, figures);
    if options.has_peers() {
        figures.begin("host_salt_");
        theirs(options.rounds, few, figures);
    }
}

fn ours(options: &Options, few: usize, figures: &mut Figures) {
    let (master, rounds) = (Master::start(), options.rounds * MORE_ROUNDS);
    master.write("ca.crt", master.mine("ca/main"));
    let apply = |round| {
        let host = master.enrol(&format!("new-{round}.example.com"));
        host.configure(CERTIFICATE);
        apply_twice(&host, master.path("ca.crt"), || agent(&host, "apply"))
    };
    add_applies((0..rounds).map(apply), figures);

    master.publish_root("partners/one");
    let start = |index| {
        let host = master.enrol(&format!("host-{index}.example.com"));
        host.configure(&format!("{CERTIFICATE}{BUNDLE}"));
        host.start();
        host.wait_for_file("ssl/web.pem");
        host
    };
    let mut hosts: Vec<_> = (0..few).map(start).collect();
    let put = "mine put partners/one partner.crt";
    let change = |_| {
        let root = master.make_root("partner");
        wait_until_quiet(master.pid());
        spread(&hosts, &root, || drop(certmine(&master, put)))
    };
    figures.add_time("mine_to_disks", median((0..rounds).map(change)));

    wait_until_quiet(hosts[0].pid());
    let (pid, before) = (hosts[0].pid(), wakes(hosts[0].pid()));
    thread::sleep(Duration::from_secs(options.seconds as u64));
    figures.add("idle_wakes", (wakes(pid) - before) as f64, &format!("in {} s", options.seconds));
    figures.add("idle_rss", memory(pid, "VmRSS"), "MiB");
    figures.add("idle_rss_private", memory(pid, "RssAnon"), "MiB");

    hosts.extend((few..options.hosts).map(start));
    let confirm = |_| {
        let root = master.make_root("partner");
        wait_until_quiet(master.pid());
        let time = certmine(&master, &format!("{put} --wait")).0;
        assert!(hosts.iter().all(|host| host.holds("ssl/partners.pem", &root)), "a host lacks it");
        time
    };
    figures.add_time("mine_confirmed", median((0..rounds).map(confirm)));
}

fn theirs(rounds: usize, few: usize, figures: &mut Figures) {
    let mut salt = Salt::start();
    salt.add_minions(1);
    let host = &salt.minions[0];
    let apply = |_| {
        host.sh("rm -f ssl/*").succeeds();
        apply_twice(host, salt.ca.path("ca.crt"), || Salt::call(host, "state.apply certificate"))
    };
    // The first fills Salt's caches.
    add_applies((0..=rounds).map(apply).skip(1), figures);

    salt.add_minions(few - 1);
    let change = |_| {
        let root = salt.master.make_root("partner");
        salt.wait_until_idle();
        spread(&salt.minions, &root, || {
            Salt::call(&salt.ca, "event.send partners/changed");
        })
    };
    figures.add_time("mine_to_disks", median((0..=rounds).map(change).skip(1)));
}

/// The first must make a key, a certificate and a file with both. The second must change nothing.
fn apply_twice(host: &Machine, ca: PathBuf, apply: impl Fn() -> Duration) -> (Duration, Duration) {
    let new = apply();
    host.verify("ssl/web.crt", &ca.to_string_lossy(), "").succeeds();
    assert!(
        host.is_pair("ssl/web.key", "ssl/web.crt") && host.is_pair("ssl/web.pem", "ssl/web.pem")
    );
    let before = host.snapshot("ssl");
    let unchanged = apply();
    assert_eq!(host.snapshot("ssl"), before, "the second run changed a file");
    (new, unchanged)
}

fn add_applies(times: impl Iterator<Item = (Duration, Duration)>, figures: &mut Figures) {
    let (new, unchanged): (Vec<_>, Vec<_>) = times.unzip();
    figures.add_time("apply_new", median(new));
    figures.add_time("apply_unchanged", median(unchanged));
}

/// From the start of the operator's command until the last host has `root` in its file.
fn spread(hosts: &[Host], root: &str, announce: impl FnOnce() + Send) -> Duration {
    thread::scope(|scope| {
        timing::of(|| {
            scope.spawn(announce);
            for file in hosts.iter().map(|host| host.path("ssl/partners.pem")) {
                until("every host has the new root", Duration::from_micros(500), || {
                    fs::read_to_string(&file).is_ok_and(|text| text == root)
                });
            }
        })
    })
}
