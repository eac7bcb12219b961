//! A CA's key is replaced on the evidence of the hosts' reports.

use std::collections::BTreeSet;

use certmine_tests::{Fleet, Host, Master, certificates, wait_until};
use serde_json::json;

use crate::declarations::{CLIENTS, WEB, web};
use crate::revocation::check_crls;

/// These hosts' reloads take no time.
fn prompt_master() -> Master {
    Master::start_with("reload_grace = '1s'\n[policy.sub]\nca = 'sub'\nnames = ['{id}']")
}

/// Whether the host's certificate chains to this root.
fn is_under(host: &Host, root: &str) -> bool {
    host.write("root.crt", root);
    host.verify("ssl/web.crt", "root.crt", "").succeeded()
}

/// Asserts that the mine has one root, which is not `old`, and that the hosts have only that.
#[track_caller]
fn assert_rotated(master: &Master, hosts: &[Host], old: &str) {
    let new = master.mine("ca/main");
    assert!(certificates(&new).len() == 1 && new != old);
    for host in hosts {
        assert!(host.read("ssl/ca.crt") == new && is_under(host, &new), "{}", host.name);
    }
}

fn fleet_under_an_intermediate() -> Fleet<1> {
    let master = prompt_master();
    master.run("ca create sub --parent main").succeeds();
    Fleet::around(master, &web("policy = 'sub'"))
}

#[test]
fn a_host_that_is_off_blocks_the_rotation_by_name_until_it_returns() {
    let Fleet { master, hosts } = &Fleet::around(prompt_master(), WEB);
    let ([on, off], old) = (hosts, master.mine("ca/main"));
    off.stop();
    master.run("ca rotate main --auto-continue").exits(3).says(&off.name);
    master.wait_for_rotation("main", "publish", &[&off.name]);
    master.wait_for_attention("rotation", "main", "waits for 1 host");
    assert_eq!(certificates(&on.read("ssl/ca.crt")).len(), 2);
    master.run("cert renew --agent web1.example.com --yes --wait").succeeds();
    assert!(is_under(on, &old));

    off.start();
    master.wait_for_rotation("main", "done", &[]);
    assert_rotated(master, hosts, &old);
}

#[test]
fn it_resumes_after_a_crash_in_each_phase_and_waits_for_the_operator() {
    let master = prompt_master();
    let (host, old) = (master.enrol("web1.example.com"), master.mine("ca/main"));
    host.apply(WEB).succeeds();
    let crash_in = |phase| {
        master.wait_for_rotation("main", phase, &[&host.name]);
        master.kill();
        master.serve();
        master.wait_for_rotation("main", phase, &[&host.name]);
        wait_until("the host has done its part", || {
            host.run("apply --json").succeeds().json()["changed"] == true
        });
        check_crls(&master, "main", &host).succeeds();
    };
    master.run("ca rotate main --continue").succeeds();
    assert_eq!(master.mine("ca/main"), old);

    master.run("ca rotate main --yes").exits(3);
    crash_in("publish");
    assert_eq!(master.mine("crl/main").matches("BEGIN X509 CRL").count(), 2);
    master.run("ca rotate main --yes --wait").exits(3).says("--continue");
    master.run("ca rotate main --continue").exits(3);
    crash_in("reissue");
    crash_in("retire");
    master.run("ca rotate main --continue --wait").succeeds();
    assert_eq!(master.mine("crl/main").matches("BEGIN X509 CRL").count(), 1);
    assert_rotated(&master, &[host], &old);
}

#[test]
fn a_host_whose_reload_fails_blocks_the_rotation_with_its_error() {
    let master = prompt_master();
    let host = master.enrol("web1.example.com");
    let reload = "reload = ['test', '!', '-e', '$DIR/broken']";
    host.apply(&(crate::declarations::bundle("roots", &["mine:ca/*"]) + reload)).succeeds();
    host.write("broken", "");
    master.run("ca rotate main --auto-continue").exits(3);
    host.run("apply").fails();
    master
        .run("ca rotate main --status")
        .exits(3)
        .says("publish")
        .says("bundle.roots")
        .says("reload `test");
}

#[test]
fn a_dry_run_lists_hosts_files_and_reloads_and_changes_nothing() {
    let master = prompt_master();
    let hosts = [("web1", WEB), ("web2", CLIENTS), ("web3", "")].map(|(name, declarations)| {
        let host = master.enrol(&format!("{name}.example.com"));
        host.apply(declarations).succeeds();
        host
    });
    let root = master.mine("ca/main");
    let plan = master.list("ca rotate main --dry-run");
    let rows: Vec<_> = plan.iter().map(|row| json!([row["id"], row["gets"]])).collect();
    assert_eq!(
        rows,
        [json!([hosts[0].name, ["trust", "certificate"]]), json!([hosts[1].name, ["trust"]])]
    );
    master.run("ca rotate main --dry-run").says("ssl/web.key").says("bundle-reloads");
    assert_eq!(master.mine("ca/main"), root);
    master.run("ca rotate main --status").succeeds();
}

#[test]
fn certificates_from_cert_sign_hold_up_retirement_until_revoked_or_waived_on_the_record() {
    let master = prompt_master();
    master.make_csr("printer", "-subj /CN=printer.example.com");
    let [first, second] = [(); 2].map(|()| {
        master.write("printer.crt", master.run("cert sign printer.csr").text());
        master.serial("printer.crt")
    });
    master.run("ca rotate main --auto-continue").exits(3);
    let mut both = [&*first, &*second];
    both.sort();
    master.wait_for_rotation("main", "reissue", &both);
    master.run(&format!("cert revoke {first}")).succeeds();
    master.wait_for_rotation("main", "reissue", &[&second]);
    master.run("ca rotate main --status --skip nobody.example.com").fails().says("nobody");
    master.run(&format!("ca rotate main --continue --skip {second} --wait")).succeeds();
    let events = master.run("events").text();
    assert!(events.lines().any(|line| line.contains("rotation.skipped") && line.contains(&second)));
}

#[test]
fn a_waived_host_catches_up_when_it_returns() {
    let master = prompt_master();
    let (host, old) = (master.enrol("web1.example.com"), master.mine("ca/main"));
    host.apply(WEB).succeeds();
    master.run("ca rotate main --auto-continue --skip web1.example.com --wait").succeeds();
    host.run("apply").succeeds();
    assert_rotated(&master, &[host], &old);
}

#[test]
fn an_abort_goes_back_to_the_old_root_from_publish_and_from_reissue() {
    let Fleet { master, hosts: [host] } = &Fleet::around(prompt_master(), WEB);
    let old = master.mine("ca/main");
    master.run("ca rotate main --wait").exits(3);
    master.run("ca rotate main --abort --wait").succeeds();
    assert_eq!(host.read("ssl/ca.crt"), old);

    master.make_csr("printer", "-subj /CN=printer.example.com");
    master.write("printer.crt", master.run("cert sign printer.csr").text());
    master.run("ca rotate main --auto-continue").exits(3);
    master.wait_for_rotation("main", "reissue", &[&master.serial("printer.crt")]);
    assert!(!is_under(host, &old));
    master.run("ca rotate main --abort --wait").succeeds();
    assert!(host.read("ssl/ca.crt") == old && is_under(host, &old));
    check_crls(master, "main", host).succeeds();
}

#[test]
fn a_compromised_key_is_withdrawn_without_waiting_for_anyone() {
    let Fleet { master, hosts } = &Fleet::around(prompt_master(), WEB);
    let ([on, off], old) = (hosts, master.mine("ca/main"));
    off.stop();
    assert!(!master.run("ca rotate main --compromised").says("--yes").succeeded());
    master.run("ca rotate main --compromised --yes").exits(3);
    let new = master.mine("ca/main");
    assert!(!new.contains(&old));
    wait_until("the running host has moved", || on.read("ssl/ca.crt") == new && is_under(on, &new));
    master.run("ca rotate main --abort").fails().says("no way back");

    off.start();
    master.wait_for_rotation("main", "done", &[]);
    assert_rotated(master, hosts, &old);
}

#[test]
fn rotating_an_intermediate_keeps_the_root_and_revokes_the_old_one() {
    let Fleet { master, hosts: [host] } = &fleet_under_an_intermediate();
    let (root, old) = (master.mine("ca/main"), host.read("ssl/web.crt"));
    assert_eq!(certificates(&old).len(), 2);
    master.run("ca rotate sub --auto-continue --wait").succeeds();
    assert_eq!(host.read("ssl/ca.crt"), root);
    assert_ne!(certificates(&host.read("ssl/web.crt"))[1], certificates(&old)[1]);
    check_crls(master, "sub", host).succeeds();

    host.write("old.crt", certificates(&old)[1]);
    host.verify("old.crt", "ssl/ca.crt", "-crl_check -CRLfile crl.pem").says("certificate revoked");
}

#[test]
fn rotating_a_root_takes_the_cas_beneath_it_along() {
    let Fleet { master, hosts } = &fleet_under_an_intermediate();
    let ([host], old) = (hosts, master.mine("ca/main"));
    host.stop();
    master.run("ca rotate main --auto-continue").exits(3).says(&host.name);
    master.run("ca rotate sub").fails().says("main is rotating");
    host.start();
    master.run("ca rotate main --continue --wait").succeeds();
    assert_rotated(master, hosts, &old);
    check_crls(master, "sub", host).succeeds();
}

#[test]
fn the_rate_spreads_the_renewals_out() {
    let one = |number| format!("[cert.c{number}]\ncert_file = '$DIR/ssl/{number}.crt'\n");
    let declarations: String = (0..3).map(one).collect();
    let Fleet::<1> { master, .. } = &Fleet::around(prompt_master(), &declarations);
    master.run("ca rotate main --auto-continue --rate 1 --wait").succeeds();
    let events = master.list("events");
    let orders = events.iter().filter(|event| event["kind"] == "cert.renewal_ordered");
    let seconds: BTreeSet<_> = orders.map(|event| event["time"].as_str().unwrap()).collect();
    assert!(seconds.len() > 1, "{seconds:?}");
}
