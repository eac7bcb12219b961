//! The mine and the event log.

use certmine_tests::{Client, Fleet, Master, certificates, wait_for, wait_until};
use serde_json::Value;

use crate::declarations::{CLIENTS, WEB, bundle};

#[test]
fn an_entry_is_versioned_and_the_same_content_is_no_change() {
    let master = Master::start();
    let entry = || master.find("mine list", "name", "partners/acme");
    let first = master.publish_root("partners/acme");
    assert_eq!((master.mine("partners/acme"), &entry()["version"]), (first.clone(), &1.into()));

    let events = master.list("events");
    master.write("windows.crt", format!("\u{feff}Acme's root\r\n{}", first.replace('\n', "\r\n")));
    master.sh("openssl x509 -in partners-acme.crt -outform DER -out binary.cer").succeeds();
    master.run("mine put partners/acme windows.crt").succeeds();
    master.run("mine put partners/acme binary.cer").succeeds();
    assert_eq!((master.list("events"), &entry()["version"]), (events, &1.into()));

    let second = master.publish_root("partners/acme");
    assert_eq!((master.mine("partners/acme"), &entry()["version"]), (second, &2.into()));

    master.run("mine delete partners/acme").succeeds();
    assert_eq!(entry()["deleted"], true);
    master.run("mine get partners/acme").fails().says("partners/acme");
}

#[test]
fn the_mine_refuses_keys_rubbish_and_names_that_are_not_the_operators() {
    let master = Master::start();
    let root = master.make_root("acme");
    let before = master.list("mine list");
    master.write("both.pem", root.clone() + &master.read("acme.key"));
    master.run("mine put partners/acme both.pem").fails().says("private key");

    for (file, content) in [("empty", ""), ("page", "<html>404</html>"), ("cut", &root[..200])] {
        master.write(file, content);
        master.run(&format!("mine put partners/acme {file}")).fails();
    }
    for name in ["ca/main", "ca/new", "crl/main", "agent/web1.example.com/x"] {
        master.run(&format!("mine put {name} acme.crt")).fails().says(name);
    }
    master.run("mine delete ca/main").fails();
    assert_eq!(master.list("mine list"), before);
}

#[test]
fn put_with_wait_returns_once_every_host_concerned_has_reloaded() {
    let Fleet { master, hosts } = &Fleet::<3>::start(CLIENTS);
    master.enrol("unconcerned.example.com").apply(WEB).succeeds();
    let root = master.make_root("acme");

    master.run("mine put partners/acme acme.crt --wait").succeeds();
    for host in hosts {
        assert!(host.holds("ssl/clients.pem", &root), "{}", host.name);
        assert_eq!(host.lines("bundle-reloads"), 2, "{}", host.name);
    }
}

#[test]
fn put_with_wait_names_a_host_that_is_off_and_ends_when_it_returns() {
    let Fleet { master, hosts: [web1, web2] } = &Fleet::start(CLIENTS);
    web2.stop();
    let root = master.make_root("acme");
    let waiting = master.spawn("mine put partners/acme acme.crt --wait");
    web1.wait_until_holds("ssl/clients.pem", &root);
    web1.run("apply").succeeds();

    let impatient = master.run("mine put partners/acme acme.crt --wait --timeout 1s");
    impatient.exits(3).says("web2.example.com").never_says("web1.example.com");

    web2.start();
    waiting.finish().succeeds();
    assert!(web2.holds("ssl/clients.pem", &root));
}

#[test]
fn put_with_wait_does_not_count_a_host_whose_reload_failed() {
    let fragile = bundle("clients", &["mine:ca/main", "mine:partners/*"])
        + "reload = ['test', '!', '-e', '$DIR/broken']";
    let Fleet { master, hosts: [host] } = &Fleet::start(&fragile);
    host.write("broken", "");
    master.publish_root("partners/acme");
    host.run("apply").fails();

    let outcome = master.run("mine put partners/acme partners-acme.crt --wait --timeout 1s");
    outcome.exits(3).says("web1.example.com");
}

#[test]
fn a_deletion_reaches_every_output_even_if_that_empties_one() {
    let master = Master::start();
    let root = master.publish_root("partners/acme");
    let declarations = bundle("acme", &["mine:partners/acme"]) + CLIENTS;
    let Fleet { master, hosts: [host] } = &Fleet::around(master, &declarations);
    assert_eq!(host.read("ssl/acme.pem"), root);

    master.run("mine delete partners/acme").succeeds();
    wait_until("both bundles have dropped it", || {
        host.read("ssl/acme.pem").is_empty()
            && host.read("ssl/clients.pem") == master.mine("ca/main")
    });
}

#[test]
fn an_agent_hears_only_of_what_concerns_it() {
    let master = Master::start();
    let mut stream = Client::agent(&master, "web1.example.com").sync(&["partners/*"]).unwrap();
    while stream.receive().unwrap().answers == 0 {}

    master.publish_root("vendors/other");
    master.publish_root("partners/acme/old");
    master.run("ca create lab").succeeds();
    master.enrol("web2.example.com").apply(WEB).succeeds();
    master.publish_root("partners/acme");

    let update = stream.receive().unwrap();
    let names: Vec<_> = update.entries.iter().map(|entry| &entry.name).collect();
    assert_eq!(names, ["partners/acme"], "{update:?}");
}

#[test]
fn an_agent_that_stops_reading_holds_up_nobody_and_grows_no_queue() {
    const CHANGES: usize = 24;
    let Fleet { master, hosts: [host] } = &Fleet::start(CLIENTS);
    let mut stalled = Client::agent(master, "slow.example.com").sync(&["bulk/*"]).unwrap();

    // Large enough that a few changes fill the connection's window.
    let padding = format!("[x]\nnsComment = {}\n", "x".repeat(60_000));
    master.write("padded.cnf", padding);
    master.make_csr("bulk", "-subj /CN=bulk");
    let padded = "openssl x509 -req -in bulk.csr -key bulk.key -extfile padded.cnf";
    let padded = master.sh(&format!("for _ in 1 2 3 4 5 6; do {padded} -extensions x; done"));
    assert_eq!(certificates(&padded.succeeds().stdout).len(), 6);
    for change in 0..CHANGES {
        master.write("bulk.pem", padded.stdout.clone() + &master.make_root(&format!("n{change}")));
        master.run("mine put bulk/all bulk.pem").succeeds();
    }
    host.wait_until_holds("ssl/clients.pem", &master.publish_root("partners/acme"));

    // Reading again, it gets what was on its way and then the latest, not every version.
    let mut versions = Vec::new();
    while versions.last() != Some(&(CHANGES as u64)) {
        let entries = stalled.receive().unwrap().entries;
        versions.extend(entries.iter().filter(|it| it.name == "bulk/all").map(|it| it.version));
    }
    versions.dedup();
    assert!(versions.len() <= CHANGES / 2, "{versions:?}");
}

#[test]
fn the_event_log_tells_in_order_who_did_what() {
    let master = Master::start();
    let following = master.spawn("events --follow --json");
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    master.publish_root("partners/acme");
    master.run("agent label web1.example.com role=web").succeeds();

    let events = master.list("events");
    let numbers: Vec<_> = events.iter().map(|event| event["seq"].as_u64().unwrap()).collect();
    assert!(numbers.windows(2).all(|pair| pair[1] == pair[0] + 1), "{numbers:?}");
    for field in ["time", "actor", "kind", "subject"] {
        assert!(events.iter().all(|event| event[field].is_string()), "{field}");
    }
    let about =
        |text: &str| events.iter().position(|it| it.to_string().contains(text)).expect(text);
    let story = ["web1.example.com", &host.serial("ssl/web.crt"), "partners/acme", "role"];
    assert!(story.map(about).is_sorted(), "{events:#?}");

    wait_for("the follower has seen the last event", || {
        let line = following.stdout().lines().last().map(serde_json::from_str::<Value>)?;
        line.ok().filter(|event| Some(event) == events.last())
    });
    assert_eq!(master.list("events --since 1h"), events);
    assert!(master.list("events --since 2999-01-01T00:00:00Z").is_empty());
}
