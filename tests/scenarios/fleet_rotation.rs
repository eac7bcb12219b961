//! The CA of the link rotates like any other, and no host is left outside.

use certmine_tests::{Fleet, Host, Master, certificates, wait_until};

use crate::declarations::WEB;

#[test]
fn the_fleet_ca_waits_for_every_host_and_touches_no_service() {
    let Fleet { master, hosts: [on, off] } = &Fleet::start(WEB);
    let (pin, files) = (master.pin(), on.snapshot("ssl"));
    let token = master.token("--id web3.example.com");
    off.stop();
    master.run("ca rotate fleet --auto-continue").exits(3);
    master.wait_for_rotation("fleet", "publish", &[&off.name]);
    master.kill();
    master.serve();

    off.start();
    master.run("ca rotate fleet --continue --wait").succeeds();
    assert_eq!(certificates(&master.mine("ca/fleet")).len(), 1);
    assert_ne!(master.pin(), pin);
    assert_eq!(on.snapshot("ssl"), files);
    master.run("cert renew --all --yes --wait").succeeds();
    // The token has the old pin in it.
    Host::new("web3.example.com").join(master, &format!("--token {token}")).succeeds();
}

#[test]
fn an_aborted_rotation_of_the_fleet_ca_loses_no_host() {
    let Fleet { master, hosts: [on, off] } = &Fleet::start(WEB);
    let pin = master.pin();
    master.run("ca rotate fleet --wait").exits(3);
    off.stop();
    master.run("ca rotate fleet --continue").exits(3);
    master.wait_for_rotation("fleet", "reissue", &[&off.name]);
    master.run("ca rotate fleet --abort").exits(3);
    off.start();
    master.wait_for_rotation("fleet", "done", &[]);
    assert_eq!(master.pin(), pin);
    on.run("apply").succeeds();
    master.run("cert renew --all --yes --wait").succeeds();
}

#[test]
fn a_host_that_was_off_through_its_expiry_and_two_waived_rotations_recovers_alone() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    for day in ["+30d", "+60d"] {
        master.restart_at(day);
        master.run("ca rotate fleet --auto-continue --skip web1.example.com --wait").succeeds();
    }

    host.set_clock("+60d");
    host.start();
    wait_until("it has a valid certificate", || {
        host.verify("ssl/web.crt", "ssl/ca.crt", "").succeeded()
    });
    master.run("ca rotate fleet --auto-continue --wait").succeeds();
}

#[test]
fn hosts_follow_a_fleet_ca_whose_key_was_compromised() {
    let Fleet { master, hosts: [_, off] } = &Fleet::start(WEB);
    let old = master.mine("ca/fleet");
    off.stop();
    master.run("ca rotate fleet --compromised --yes").exits(3);
    assert!(!master.mine("ca/fleet").contains(&old));
    off.start();
    master.wait_for_rotation("fleet", "done", &[]);
    master.run("cert renew --all --yes --wait").succeeds();
}
