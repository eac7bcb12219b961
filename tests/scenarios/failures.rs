//! A failure leaves the working files in place.

use certmine_tests::{Host, Master, Namespace};

use crate::declarations::{CLIENTS, WEB, bundle, web};

/// A host with working files, some from `local.crt`.
fn working() -> (Master, Host) {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.make_root("local");
    host.apply(&web(&mixed("mine:ca/main"))).succeeds();
    (master, host)
}

fn mixed(source: &str) -> String {
    bundle("mixed", &[source, "file:$DIR/local.crt"])
}

/// Runs something that must leave `ssl` as it is, and reload nothing.
#[track_caller]
fn assert_harmless(host: &Host, failure: impl FnOnce()) {
    let before = (host.snapshot("ssl"), host.lines("reloads"));
    failure();
    assert_eq!((host.snapshot("ssl"), host.lines("reloads")), before);
}

#[test]
fn a_refusal() {
    let (_master, host) = working();
    assert_harmless(&host, || {
        host.apply(&web("names = ['bank.example.org']")).fails().says("bank.example.org");
        host.run("status").says("bank.example.org");
        host.apply(WEB).succeeds();
    });
}

#[test]
fn an_absent_master() {
    let (master, host) = working();
    master.kill();
    assert_harmless(&host, || {
        host.apply(&web("key_type = 'ed25519'")).fails().says(&master.port.to_string());
    });
}

#[test]
fn another_master_at_the_same_address() {
    let (master, host) = working();
    master.stop();
    master.sh("rm -r state etc").succeeds();
    master.run(&master.init_command()).succeeds();
    master.serve();
    assert_harmless(&host, || {
        host.run("apply").fails();
    });
    assert!(master.list("agent list").is_empty());
}

#[test]
fn a_source_that_is_missing_empty_or_damaged() {
    let (_master, host) = working();
    let root = host.read("local.crt");
    assert_harmless(&host, || {
        for content in ["", "<html>404</html>", &(root.clone() + &root[..200])] {
            host.write("local.crt", content);
            host.run("apply").fails().says("local.crt");
        }
        for damage in ["rm local.crt", "mkfifo local.crt", "rm local.crt; mkdir local.crt"] {
            host.sh(damage).succeeds();
            host.run("apply").fails().says("local.crt");
        }
    });
}

#[test]
fn a_source_that_was_never_published() {
    let (master, host) = working();
    assert_harmless(&host, || {
        assert!(!host.apply(&web(&mixed("mine:ca/mian"))).says("ca/mian").succeeded());
        let only_a_pattern = bundle("mixed", &["mine:partnres/*"]);
        assert!(!host.apply(&web(&only_a_pattern)).says("partnres/*").succeeded());
    });

    let root = master.publish_root("partnres/acme");
    host.run("apply").succeeds();
    assert_eq!(host.read("ssl/mixed.pem"), root);
}

#[test]
fn a_typo() {
    let (_master, host) = working();
    assert_harmless(&host, || {
        for (typo, named) in [
            (web("absnet = true"), "absnet"),
            (web("key_type = 'rsa'"), "rsa-2048"),
            (web("mode = 640"), "mode"),
            (web("names = ['{idd}']"), "idd"),
            (WEB.replace("$DIR/ssl/web.key", "web.key"), "web.key"),
            (WEB.replace("[cert.web]", "[cert.web"), "scenario.toml"),
            (web(&mixed("mien:ca/main")), "mien"),
            (web(&mixed("cert:wbe")), "wbe"),
        ] {
            host.apply(&typo).fails().says(named);
        }
    });
}

#[test]
fn anchors_that_the_leaf_does_not_chain_to() {
    let (_master, host) = working();
    assert_harmless(&host, || {
        host.apply(&web("ca_from = ['file:$DIR/local.crt']")).fails().says("ca_from");
    });
}

#[test]
fn a_full_disk() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _disk = Namespace::enter(&host, "mount -t tmpfs -o size=256k tmpfs ssl");
    host.apply(WEB).succeeds();
    // There is room for the first new file, but not for the second.
    host.sh("head -c 1M /dev/zero > ssl/filler || truncate -s -4096 ssl/filler").succeeds();
    let listing = || host.sh("ls -Ai ssl; sha256sum ssl/*").text();
    let before = listing();

    host.apply(&web("key_type = 'ed25519'")).fails().says("No space left");
    assert_eq!((listing(), host.lines("reloads")), (before, 1));

    host.sh("rm ssl/filler; certmine-agent apply").succeeds();
    assert!(host.x509("ssl/web.crt", "-text").contains("ED25519"));
    assert!(host.is_pair("ssl/web.key", "ssl/web.crt"));
    assert_eq!(master.list("events").iter().filter(|it| it["kind"] == "cert.issued").count(), 2);
}

#[test]
fn one_declarations_failure_does_not_hold_up_the_others() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let broken = bundle("broken", &["file:$DIR/missing.crt"]);
    host.apply(&[&broken, &web("names = ['bank.example.org']"), CLIENTS].concat()).fails();
    assert_eq!(host.files("ssl"), [host.path("ssl/clients.pem")]);
    assert_eq!(host.lines("bundle-reloads"), 1);
}
