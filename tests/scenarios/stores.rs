//! The trust stores of single programs, each in the host's own directory.

use certmine_tests::{Host, Master, certificates, require_root, wait_until};

use crate::declarations::web;

/// The mine's `partners/us` is the CA of the host's certificate.
fn start() -> (Master, Host) {
    let master = Master::start();
    master.write("root.pem", master.mine("ca/main"));
    master.run("mine put partners/us root.pem").succeeds();
    let host = master.enrol("web1.example.com");
    (master, host)
}

/// Ends inside its table. Each reload adds a line to `store-reloads`.
fn trusting(name: &str, keys: &str) -> String {
    web(&format!(
        "[trust.{name}]
         from = ['mine:partners/*']
         reload = ['sh', '-c', 'echo >> $DIR/store-reloads']
         {keys}"
    ))
}

/// A runtime whose `cacerts` is a link to `store/cacerts`, which has one administrator's root.
/// Each run of its `keytool` adds a line to `keytool-runs`.
fn install_java(host: &Host, options: &str) {
    host.make_root("admins");
    host.sh(&format!(
        r#"mkdir -p jdk/bin jdk/lib/security store
           printf '#!/bin/sh\necho "$*" >> $DIR/keytool-runs; exec keytool "$@"' > jdk/bin/keytool
           chmod +x jdk/bin/keytool
           ln -s $DIR/store/cacerts jdk/lib/security/cacerts
           keytool -importcert -noprompt -alias admins -file admins.crt -keystore store/cacerts {options}
           chmod 0640 store/cacerts"#
    ))
    .succeeds();
}

#[test]
fn java_gains_and_loses_a_ca_and_keeps_what_it_had() {
    let (master, host) = start();
    install_java(&host, "-storetype pkcs12 -storepass changeit");
    let server = "[bundle.keys]\nfile = '$DIR/ssl/keys'\nfrom = ['key:web', 'cert:web']
                  format = 'jks'\npassword = 'changeit'";
    host.apply(&(trusting("java", "java_home = '$DIR/jdk'") + server)).succeeds();
    let (port, _server) = host.java_server("ssl/keys", "changeit");
    host.java_client("jdk/lib/security/cacerts", "changeit", &port).succeeds();

    let (store, runs) = (host.snapshot("store"), host.lines("keytool-runs"));
    host.run("apply").succeeds();
    assert_eq!((host.snapshot("store"), host.lines("keytool-runs")), (store, runs));

    master.run("mine delete partners/us --yes").succeeds();
    host.run("apply").succeeds();
    host.java_client("store/cacerts", "changeit", &port).fails().says("PKIX path building failed");
    let entries = host.java_entries("store/cacerts", "changeit");
    assert!(entries.len() == 1 && entries[0].starts_with("admins,"), "{entries:?}");
    assert_eq!((host.mode("store/cacerts"), host.lines("store-reloads")), (0o640, 2));
}

#[test]
fn the_daemon_mends_a_java_store_that_an_upgrade_has_replaced() {
    let (_master, host) = start();
    install_java(&host, "-storetype jks -storepass a-secret");
    host.sh("cp store/cacerts shipped").succeeds();
    let toml = trusting("java", "java_home = '$DIR/jdk'\npassword_file = '$DIR/password'");
    host.write("password", "a-mistake");
    host.apply(&toml).fails().says("password was incorrect").never_says("a-mistake");
    host.sh("cmp store/cacerts shipped").succeeds();

    host.write("password", "a-secret");
    host.run("apply").succeeds();
    host.start();
    host.sh("mv shipped store/cacerts").succeeds();
    wait_until("the store is mended", || host.lines("store-reloads") == 2);
    assert_eq!(host.java_entries("store/cacerts", "a-secret").len(), 2);
    assert!(!host.holds("keytool-runs", "a-secret"), "the password was an argument");
}

/// Whether NSS, with the database in `nss`, takes the host's certificate as a server's.
#[track_caller]
fn nss_trusts(host: &Host) -> bool {
    host.sh("vfychain -d sql:nss -pp -u 1 -a ssl/web.crt").has("Chain is good")
}

#[test]
fn nss_gains_and_loses_a_ca_in_a_users_database() {
    require_root();
    let (master, host) = start();
    host.make_root("admins");
    host.apply(&trusting("nss", "dir = '$DIR/nss'")).fails().says("certutil -N");
    host.sh("mkdir nss; certutil -N --empty-password -d sql:nss
             certutil -A -d sql:nss -n 'The admins' -t C,, -i admins.crt; chown -R nobody nss")
        .succeeds();
    let original = host.sh("certutil -L -d sql:nss").text();
    assert!(!nss_trusts(&host));

    host.run("apply").succeeds();
    assert!(nss_trusts(&host));
    let database = host.snapshot("nss");
    host.run("apply").succeeds();
    assert_eq!(host.snapshot("nss"), database);

    master.run("mine delete partners/us --yes").succeeds();
    host.run("apply").succeeds();
    assert!(!nss_trusts(&host));
    assert_eq!(host.sh("certutil -L -d sql:nss").text(), original);
    assert_eq!(host.sh("find nss ! -user nobody").text(), "");
}

#[test]
fn nss_tells_apart_roots_that_have_one_subject() {
    let (master, host) = start();
    host.sh("mkdir nss; echo a-secret > password; certutil -N -f password -d sql:nss").succeeds();
    let twins = ["a", "b", "c"].map(|name| {
        let root = master.make_root("twin");
        master.run(&format!("mine put partners/{name} twin.crt")).succeeds();
        root
    });
    let toml = trusting("nss", "dir = '$DIR/nss'\npassword_file = '$DIR/password'");
    host.apply(&toml).succeeds();
    master.run("mine delete partners/a --yes").succeeds();
    master.run("mine delete partners/c --yes").succeeds();
    host.run("apply").succeeds();
    let dump = "for name in $(certutil -L -d sql:nss | grep -o '^certmine-[^ ]*'); do
                certutil -L -d sql:nss -a -n $name | tr -d '\\r'; done";
    let held = host.sh(dump);
    assert_eq!(twins.map(|root| held.has(&root)), [false, true, false]);
}

#[test]
fn nss_entries_of_others_are_neither_changed_nor_removed() {
    let (master, host) = start();
    host.write("root.pem", master.mine("ca/main"));
    host.sh("mkdir nss; certutil -N --empty-password -d sql:nss
             certutil -A -d sql:nss -n theirs -t p,p,p -i root.pem")
        .succeeds();
    let toml = trusting("nss", "dir = '$DIR/nss'");
    host.apply(&toml).fails().says("as not trusted");
    assert!(!nss_trusts(&host));

    host.sh("certutil -M -d sql:nss -n theirs -t C,, ").succeeds();
    let original = host.sh("certutil -L -d sql:nss").text();
    host.run("apply").succeeds();
    host.apply(&(toml + "absent = true")).succeeds();
    assert_eq!(host.sh("certutil -L -d sql:nss").text(), original);
}

#[test]
fn directories_gain_and_lose_only_our_files() {
    let (master, host) = start();
    for (name, keys, dir) in [
        ("docker", "registry = 'r.example.com:5000'\ndir = '$DIR/d'", "d/r.example.com:5000"),
        ("containerd", "registry = 'r.example.com'\ndir = '$DIR/c'", "c/r.example.com"),
        ("kolla", "type = 'directory'\ndir = '$DIR/ca'", "ca"),
    ] {
        let theirs = host.make_root("theirs");
        host.write(format!("{dir}/certmine-theirs.crt"), &theirs);
        let all = || host.sh(&format!("cat {dir}/*.crt")).stdout;
        host.apply(&trusting(name, keys)).succeeds();
        assert!(certificates(&all()).len() == 2 && all().contains(&master.mine("ca/main")));

        host.apply(&(trusting(name, keys) + "absent = true")).succeeds();
        assert_eq!(all(), theirs);
    }
}

#[test]
fn a_hosts_toml_that_hides_our_file_from_containerd_is_reported() {
    let (_master, host) = start();
    let hosts = "certs.d/r.example.com_5000_/hosts.toml";
    host.write(hosts, "server = 'https://r.example.com:5000'\n");
    let toml = trusting("containerd", "registry = 'r.example.com:5000'\ndir = '$DIR/certs.d'");
    host.apply(&toml).fails().says(r#"add ca = "certmine.crt""#);

    host.write(hosts, host.read(hosts) + "ca = 'certmine.crt'\n");
    host.run("apply").succeeds();
    host.verify("ssl/web.crt", "certs.d/r.example.com_5000_/certmine.crt", "").succeeds();
}

#[test]
fn a_store_has_one_keeper_and_can_pass_to_another() {
    let (_master, host) = start();
    let keys = "type = 'directory'\ndir = '$DIR/ca'";
    host.apply(&trusting("old", keys)).succeeds();
    let files = host.snapshot("ca");
    let new = format!("[trust.new]\n{keys}\nfrom = ['mine:ca/main']");
    host.apply(&(trusting("old", keys) + &new)).fails().says("[trust.old] keeps");
    host.apply(&(trusting("old", keys) + "absent = true\n" + &new)).succeeds();
    assert_eq!(host.snapshot("ca"), files);
}
