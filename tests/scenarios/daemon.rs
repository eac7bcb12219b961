//! The running agent. Events only wake it, so a missed one loses nothing.

use std::fs;

use certmine_tests::{Fleet, Host, Master, Relay, certificates, wait_until};
use nix::sys::signal::Signal;

use crate::declarations::{CLIENTS, WEB, bundle, web};

#[test]
fn a_connection_that_died_in_silence_is_noticed_and_replaced() {
    let (master, host) = (Master::start(), Host::new("web1.example.com"));
    let (relay, token) = (Relay::to(&master.port), master.token("--id web1.example.com"));
    let options = format!("--token {token} --id web1.example.com --state-dir $DIR/state");
    host.run(&format!("join {} {options}", relay.address)).succeeds();
    host.configure(CLIENTS);
    host.start();
    master.wait_until_connected("web1.example.com");
    host.wait_for_file("bundle-reloads");

    relay.forget_connections();
    host.wait_until_holds("ssl/clients.pem", &master.publish_root("partners/acme"));
}

#[test]
fn a_host_that_was_off_catches_up_in_one_step() {
    let master = Master::start();
    master.publish_root("partners/gone");
    let Fleet { master, hosts: [host] } = &Fleet::around(master, CLIENTS);
    host.stop();
    wait_until("the master misses it", || master.agent(&host.name)["connected"] == false);
    master.publish_root("partners/acme");
    master.run("mine delete partners/gone").succeeds();
    let acme = master.publish_root("partners/acme");

    host.start();
    master.run("mine put partners/acme partners-acme.crt --wait").succeeds();
    let clients = host.read("ssl/clients.pem");
    assert!(clients.contains(&acme) && certificates(&clients).len() == 2, "{clients}");
    assert_eq!(host.lines("bundle-reloads"), 2);
}

#[test]
fn an_event_lost_with_a_master_that_crashed_loses_nothing() {
    let Fleet { master, hosts: [host] } = &Fleet::start(&web(CLIENTS));
    host.signal(Signal::SIGSTOP);
    for _ in 0..2 {
        master.kill();
        master.serve();
        master.publish_root("partners/acme");
    }

    host.signal(Signal::SIGCONT);
    host.wait_until_holds("ssl/clients.pem", &master.mine("partners/acme"));
    assert_eq!(host.lines("reloads"), 1, "the certificate had no reason to change");
}

#[test]
fn a_daemon_that_starts_before_its_master_keeps_trying() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    master.stop();
    host.configure(WEB);
    host.start();
    wait_until("it has failed to connect", || host.log().contains(&master.port.to_string()));

    master.serve();
    host.wait_for_file("ssl/web.crt");
}

#[test]
fn a_ca_file_that_is_only_on_the_local_disk_rebuilds_what_uses_it() {
    let master = Master::start();
    let (host, main) = (master.enrol("web1.example.com"), master.mine("ca/main"));
    host.write("corp/roots.crt", &main);
    let local = ["file:$DIR/corp/roots.crt"];
    host.apply(&(web(&format!("ca_from = {local:?}")) + &bundle("corp", &local))).succeeds();
    let serial = host.serial("ssl/web.pem");
    host.start();
    master.wait_until_connected("web1.example.com");

    let (replaced, appended) = (host.make_root("replaced"), host.make_root("appended"));
    host.write("corp/roots.crt", main + &replaced);
    host.wait_until_holds("ssl/web.pem", &replaced);
    host.sh("cat appended.crt >> corp/roots.crt").succeeds();
    for file in ["ssl/web.pem", "ssl/ca.crt", "ssl/corp.pem"] {
        host.wait_until_holds(file, &appended);
    }
    assert_eq!(host.serial("ssl/web.pem"), serial);
}

#[test]
fn a_deleted_edited_or_exposed_output_is_repaired_without_a_new_certificate() {
    let Fleet { master, hosts: [host] } = &Fleet::start(&web(CLIENTS));
    let contents = || {
        let files = ["ssl/web.key", "ssl/web.crt", "ssl/web.pem", "ssl/clients.pem"];
        files.map(|file| fs::read(host.path(file)).ok())
    };
    let good = contents();
    for damage in [
        "rm ssl/web.key",
        "echo oops >> ssl/web.crt",
        ": > ssl/clients.pem",
        "chmod 644 ssl/web.pem",
        "mv ssl moved",
    ] {
        host.sh(damage).succeeds();
        wait_until(&format!("`{damage}` is repaired"), || {
            contents() == good && host.mode("ssl/web.pem") == 0o600
        });
    }
    assert_eq!(master.list("cert list").len(), 1);
}

#[test]
fn a_changed_configuration_is_taken_up_and_a_broken_one_is_reported() {
    let Fleet { master, hosts: [host] } = &Fleet::start(WEB);
    host.configure(&web(CLIENTS));
    host.wait_for_file("bundle-reloads");
    let files = host.snapshot("ssl");

    host.configure("[cert.web]\nkey_flie = 'web.key'");
    host.signal(Signal::SIGHUP);
    wait_until("the master knows of the typo", || master.run("status").has("key_flie"));
    assert_eq!(host.snapshot("ssl"), files);

    // It carries on with the last configuration that worked.
    host.wait_until_holds("ssl/clients.pem", &master.publish_root("partners/acme"));
}

#[test]
fn it_works_from_its_cache_while_the_master_is_away() {
    let master = Master::start();
    let acme = master.publish_root("partners/acme");
    let host = master.enrol("web1.example.com");
    host.make_root("local");
    let mixed = bundle("mixed", &["mine:partners/*", "file:$DIR/local.crt"]);
    host.apply(&web(&mixed)).succeeds();
    let serial = host.serial("ssl/web.crt");
    master.stop();

    host.remove("ssl/web.pem");
    host.start();
    host.wait_for_file("ssl/web.pem");
    host.wait_until_holds("ssl/mixed.pem", &host.make_root("local"));
    assert!(host.holds("ssl/mixed.pem", &acme));
    assert_eq!(host.serial("ssl/web.pem"), serial);
    host.run("status").says("web").says("mixed");
}

#[test]
fn apply_is_safe_beside_a_running_daemon() {
    let Fleet { master, hosts: [host] } = &Fleet::start("");
    host.configure(&web(CLIENTS));
    for pass in [(); 4].map(|()| host.spawn("apply")) {
        pass.finish().succeeds();
    }
    assert!(host.is_pair("ssl/web.key", "ssl/web.crt"));
    assert_eq!((master.list("cert list").len(), host.lines("reloads")), (1, 1));

    host.wait_until_holds("ssl/clients.pem", &master.publish_root("partners/acme"));
    assert_eq!(master.agent(&host.name)["connected"], true);
}

#[test]
fn it_holds_one_outbound_connection_and_listens_on_no_port() {
    let Fleet { master, hosts: [host] } = &Fleet::start(WEB);
    let own = format!("pid={},", host.pid());
    let sockets = host.sh("ss --no-header --all --numeric --processes --tcp --udp").text();
    let sockets: Vec<_> = sockets.lines().filter(|line| line.contains(&own)).collect();
    let to_master = |line: &str| line.split_whitespace().nth(5) == Some(&master.port.to_string());
    assert!(matches!(sockets[..], [one] if one.contains("ESTAB") && to_master(one)), "{sockets:?}");
}
