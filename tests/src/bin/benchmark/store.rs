//! A master with a long history, and a long CRL.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use certmine_common::certificate::Certificate;
use certmine_tests::{Master, binary};

use crate::Options;
use crate::figures::{Figures, median};
use crate::load::{Run, Signers};
use crate::sign::{CSRS_EACH, Sample};
use crate::timing::{self, certmine};
use crate::usage::{memory, wait_until_quiet};

/// A million certificates are then those of 10,000 agents.
const CERTIFICATES_EACH: usize = 100;
/// As many serials as fit a command line with room to spare.
const SERIALS_AT_ONCE: usize = 25_000;

pub fn run(options: &Options, figures: &mut Figures) {
    figures.begin("store_");
    let master = Master::start();
    let start = Instant::now();
    let serials = fill(&master, options.certificates, options.connections);
    figures.add_time("fill", start.elapsed());
    figures.add("master_rss", memory(master.pid(), "VmRSS"), "MiB");
    let disk = master.sh("du -sk state | cut -f 1").text().parse::<f64>().expect("a size");
    figures.add("disk", disk / 1024.0, "MiB");

    master.stop();
    figures.add_time("start", timing::of(|| master.serve()));
    wait_until_quiet(master.pid());
    let reads = [
        ("status", "status", "accepted"),
        ("cert_show", &format!("cert show {}", serials[0]), &serials[0]),
        ("cert_list_agent", "cert list --agent old-0-0.example.com", "old-0-0.example.com"),
        ("cert_list_expiring", "cert list --expiring 14d --json", "[]"),
        ("cert_list_revoked", "cert list --state revoked --json", "[]"),
    ];
    for (key, arguments, expected) in reads {
        figures.add_time(key, timing::reading(&master, arguments, expected, options.rounds));
    }
    list_all(&master, serials.len(), figures);
    sign_beside_an_empty_store(&master, options, figures);
    revoke(&master, &serials[..=serials.len() / 10], figures);
}

/// Through the agents' own API. Returns the serials.
fn fill(master: &Master, certificates: usize, connections: usize) -> Vec<String> {
    let serial = |der| Certificate::from_der(der).expect("a certificate").serial.to_string();
    let mut serials = Vec::new();
    for batch in 0..certificates.div_ceil(connections * CERTIFICATES_EACH) {
        let certificates = (connections * CERTIFICATES_EACH).min(certificates - serials.len());
        let run = Run { connections, certificates, time: Duration::from_secs(600) };
        let signers = Signers::enrol(master, &format!("old-{batch}"), connections, 1);
        serials.extend(signers.sign("host", run).certificates.into_iter().map(serial));
    }
    serials
}

fn list_all(master: &Master, certificates: usize, figures: &mut Figures) {
    let (start, before) = (Instant::now(), memory(master.pid(), "VmRSS"));
    let list = master.command(binary("certmine"), "cert list").stdout(Stdio::piped()).spawn();
    let mut list = list.expect("the command starts");
    let (mut rows, mut peak, mut master_peak) = (0, 0f64, before);
    let mut sample = |pid| {
        peak = peak.max(memory(pid, "VmHWM"));
        master_peak = master_peak.max(memory(master.pid(), "VmRSS"));
    };
    for line in BufReader::new(list.stdout.take().expect("a pipe")).lines() {
        // While this much is unread, the pipe is full and the command has not ended.
        if rows % 10_000 == 0 && certificates - rows > 2_000 {
            sample(list.id());
        }
        rows += usize::from(line.expect("text").contains("example.com"));
    }
    assert!(list.wait().expect("our child").success());
    assert_eq!(rows, certificates, "the list is not whole");
    figures.add_time("cert_list_all", start.elapsed());
    if peak > 0.0 {
        figures.add("cert_list_all_rss", peak, "MiB");
        figures.add("cert_list_all_master_growth", master_peak - before, "MiB");
    }
}

fn sign_beside_an_empty_store(full: &Master, options: &Options, figures: &mut Figures) {
    let enrol = |master: &Master| Signers::enrol(master, "host", options.connections, CSRS_EACH);
    let (signers, run) = (enrol(full), Run::lasting(options.seconds, options.connections));
    let pair = |_| {
        let empty = Master::start();
        (Sample::ours(&empty, &enrol(&empty), run), Sample::ours(full, &signers, run))
    };
    let (empty, full): (Vec<_>, Vec<_>) = (0..options.rounds).map(pair).unzip();
    Sample::add_medians(&empty, "sign_empty", figures);
    Sample::add_medians(&full, "sign_full", figures);
}

/// All but the last in bulk, then that one onto the long CRL and from there to a host.
fn revoke(master: &Master, serials: &[String], figures: &mut Figures) {
    let (last, bulk) = serials.split_last().expect("a certificate");
    let revoke =
        |serials: &[String]| certmine(master, &format!("cert revoke {}", serials.join(" "))).0;
    figures.add("revoked", bulk.len() as f64, "certificates");
    figures.add_time("revoke_in_bulk", bulk.chunks(SERIALS_AT_ONCE).map(revoke).sum());
    figures.add_time("revoke_one_more", revoke(std::slice::from_ref(last)));
    figures.add_time("crl_get", timing::reading(master, "mine get crl/main", "X509 CRL", 1));

    let host = master.enrol("crl.example.com");
    host.configure("[bundle.crl]\nfile = '$DIR/ssl/crl.pem'\nfrom = ['mine:crl/main']");
    figures.add_time("crl_apply", timing::agent(&host, "apply"));
    let unchanged = (0..3).map(|_| timing::agent(&host, "apply"));
    figures.add_time("crl_apply_unchanged", median(unchanged));
    let count = host.sh("openssl crl -noout -text -in ssl/crl.pem | grep -c 'Serial Number'");
    assert_eq!(count.text(), serials.len().to_string(), "the host's CRL is not whole");
}
