//! The benchmark, at a size at which its figures mean nothing. It checks every answer itself.

use std::process::Command;

use certmine_tests::{Process, binary, workspace};

fn assert_measures(arguments: &str, keys: &[&str]) {
    let mut bench = Command::new(workspace().join("tests/bench"));
    bench.args(arguments.split(' ')).env("CERTMINE_BINARIES", binary(""));
    bench.args("--json --only certmine --rounds 1 --seconds 2 --connections 2".split(' '));
    let figures = Process::spawn("tests/bench".into(), &mut bench).finish().succeeds().json();
    for key in keys {
        assert!(figures[key].as_f64().is_some_and(|value| value > 0.0), "no {key} in {figures}");
    }
}

#[test]
fn signing_is_measured() {
    assert_measures("sign", &["certmine", "certmine_alone", "rsa"]);
}

#[test]
fn a_fleet_is_simulated() {
    assert_measures("fleet --agents 3", &["fleet_3_rotation_ms", "fleet_3_agent_forget_all_ms"]);
}

#[test]
fn a_store_and_real_hosts_are_measured() {
    let keys = ["store_crl_apply_ms", "host_certmine_mine_confirmed_ms"];
    assert_measures("store host --certificates 50 --hosts 2", &keys);
}
