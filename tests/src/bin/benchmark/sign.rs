//! Certificates a second, beside Vault and cfssl.

use std::iter;
use std::thread;
use std::time::{Duration, Instant};

use certmine_common::certificate::Certificate;
use certmine_common::key::{KeyType, PrivateKey};
use certmine_proto::sign_reply::Outcome;
use certmine_tests::{Client, Master};
use rcgen::SigningKey;

use crate::Options;
use crate::answers::{Answers, certificate};
use crate::figures::{Figures, median, percentile};
use crate::load::{Run, Signers};
use crate::servers::Server;
use crate::usage::{cores, cpu};

/// With 64 agents, about a thousand in all.
pub const CSRS_EACH: usize = 16;

/// One checked run.
pub struct Sample {
    rate: f64,
    p99: Duration,
    /// CPU seconds for a thousand certificates.
    server_cpu: f64,
}

impl Sample {
    pub fn ours(master: &Master, signers: &Signers, run: Run) -> Self {
        let ca = certificate(&master.mine("ca/main"));
        Self::take(master.pid(), &ca, signers, || signers.sign("host", run))
    }

    fn take(pid: u32, ca: &Certificate, signers: &Signers, run: impl FnOnce() -> Answers) -> Self {
        let before = cpu(pid);
        let answers = run();
        let used = cpu(pid) - before;
        answers.check(ca, &signers.keys);
        let server_cpu = used.as_secs_f64() * 1e3 / answers.certificates.len() as f64;
        Self { rate: answers.rate(), p99: answers.p99, server_cpu }
    }

    pub fn add_medians(samples: &[Self], key: &str, figures: &mut Figures) {
        figures.add(key, median(samples.iter().map(|sample| sample.rate)), "certificates/s");
        figures.add_time(&format!("{key}_p99"), median(samples.iter().map(|sample| sample.p99)));
        let cpu = median(samples.iter().map(|sample| sample.server_cpu));
        figures.add(&format!("{key}_cpu"), cpu, "CPU s per 1,000");
    }
}

pub fn run(options: &Options, figures: &mut Figures) {
    let master = Master::start();
    let signers = Signers::enrol(&master, "host", options.connections, CSRS_EACH);
    let peers = options.has_peers().then(|| [Server::vault(&signers), Server::cfssl(&signers)]);
    let peers = peers.as_slice().as_flattened();

    let together = Run::lasting(options.seconds, options.connections);
    let alone = Run::lasting(options.seconds.div_ceil(2), 1);
    for (suffix, run) in [("", together), ("_alone", alone)] {
        // The servers take turns, so that a busy moment does not fall on one of them.
        let mut ours = Vec::new();
        let mut theirs: Vec<_> = peers.iter().map(|peer| (peer, Vec::new())).collect();
        for _ in 0..options.rounds {
            ours.push(Sample::ours(&master, &signers, run));
            for (peer, samples) in &mut theirs {
                samples
                    .push(Sample::take(peer.process.id(), &peer.ca, &signers, || peer.sign(run)));
            }
        }
        Sample::add_medians(&ours, &format!("certmine{suffix}"), figures);
        for (peer, samples) in theirs {
            Sample::add_medians(&samples, &format!("{}{suffix}", peer.name), figures);
        }
    }
    rsa(&master, &signers, Run { time: together.time * 2, ..together }, figures);
}

/// Loads an RSA-4096 CA, while another agent now and then asks the P-256 CA.
fn rsa(master: &Master, signers: &Signers, run: Run, figures: &mut Figures) {
    master.run("ca create rsa --key-type rsa-4096").succeeds();
    master.stop();
    master.configure("[policy.rsa]\nca = 'rsa'\nnames = ['{id}']");
    master.serve();
    let id = "other.example.com";
    let other = Client::agent(master, id);
    let csr = master.make_csr("other", &format!("-subj /CN={id} -addext subjectAltName=DNS:{id}"));
    let ask = || {
        thread::sleep(Duration::from_millis(20));
        let start = Instant::now();
        let outcome = other.sign(&Client::sign_request("host", csr.clone()));
        assert!(matches!(outcome, Ok(Outcome::Issued(_))), "not signed: {outcome:?}");
        start.elapsed()
    };

    figures.add("rsa_raw", raw_rsa_rate(run.time / 2), "signatures/s");
    let ca = certificate(&master.mine("ca/rsa"));
    let (sample, waits) = thread::scope(|scope| {
        let load =
            scope.spawn(|| Sample::take(master.pid(), &ca, signers, || signers.sign("rsa", run)));
        let start = Instant::now();
        let waits: Vec<_> = iter::from_fn(|| (start.elapsed() < run.time).then(ask)).collect();
        (load.join().expect("the load ends well"), waits)
    });
    Sample::add_medians(&[sample], "rsa", figures);
    figures.add_time("rsa_other_calls_p99", percentile(waits, 99));
}

/// What all cores reach with the same library and nothing else to do.
fn raw_rsa_rate(time: Duration) -> f64 {
    let key = PrivateKey::generate(KeyType::Rsa4096).and_then(|key| key.pair()).expect("a key");
    let start = Instant::now();
    let sign = || {
        let signatures = iter::repeat_with(|| key.sign(&[0; 400]).expect("a signature"));
        signatures.take_while(|_| start.elapsed() < time).count()
    };
    let count: usize = thread::scope(|scope| {
        let threads: Vec<_> = (0..cores()).map(|_| scope.spawn(sign)).collect();
        threads.into_iter().map(|thread| thread.join().expect("it signs")).sum()
    });
    count as f64 / time.as_secs_f64()
}
