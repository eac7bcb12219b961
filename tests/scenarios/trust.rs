//! The system's trust store. Trust is explicit.
//!
//! Each host has an `/etc` and a `/usr/local` of its own, in a mount namespace, so this machine's
//! trust never changes. They are `system/etc` and `system/local` in the host's directory.

use certmine_tests::{Host, Master, Namespace, certificates, workspace};

use crate::declarations::{WEB, bundle, web};

const DEBIAN_BUNDLE: &str = "system/etc/ssl/certs/ca-certificates.crt";
const RHEL_BUNDLE: &str = "system/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem";

fn with_own_system(host: &Host, layout: &str) -> Namespace {
    Namespace::enter(
        host,
        &format!(
            "mkdir -p system/etc system/local/sbin
             cp -RP /etc/passwd /etc/group /etc/alternatives /etc/ld.so.cache /etc/java* system/etc
             mount --bind system/etc /etc
             mount --bind system/local /usr/local
             {layout}"
        ),
    )
}

/// With the real `update-ca-certificates`, and one public root. Each run adds a line to `updates`.
fn debian(host: &Host) -> Namespace {
    with_own_system(
        host,
        r"mkdir -p /etc/ssl/certs /etc/ca-certificates/update.d /usr/local/share/ca-certificates
          touch /etc/ssl/openssl.cnf
          echo mozilla/ISRG_Root_X1.crt > /etc/ca-certificates.conf
          update-ca-certificates
          printf '#!/bin/sh\necho >> $DIR/updates\n' > /etc/ca-certificates/update.d/count
          chmod +x /etc/ca-certificates/update.d/count",
    )
}

/// With the real p11-kit, behind a stand-in for `update-ca-trust`.
fn rhel(host: &Host) -> Namespace {
    host.write(
        "update-ca-trust",
        std::fs::read(workspace().join("tests/fixtures/update-ca-trust")).unwrap(),
    );
    with_own_system(
        host,
        "mkdir -p /etc/pki/ca-trust/source/anchors /etc/pki/ca-trust/extracted/pem /etc/pkcs11/modules
         echo 'x-init-reserved: paths=/etc/pki/ca-trust/source' > /etc/pkcs11/modules/p11-kit-trust.module
         install update-ca-trust /usr/local/sbin
         update-ca-trust extract",
    )
}

fn trusting(sources: &[&str]) -> String {
    web(&format!("[trust.system]\nfrom = {sources:?}"))
}

/// Whether OpenSSL trusts a certificate by Debian's bundle, which its hashed links must agree with.
#[track_caller]
fn debian_trusts(host: &Host, file: &str) -> bool {
    let [by_bundle, by_links] = ["-no-CApath", "-no-CAfile"]
        .map(|only| host.sh(&format!("openssl verify -no-CAstore {only} {file}")).succeeded());
    assert_eq!(by_bundle, by_links, "the bundle and the links disagree on {file}");
    by_bundle
}

#[test]
fn getting_a_certificate_does_not_make_its_ca_trusted() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = debian(&host);
    let system = host.snapshot("system");

    host.apply(&web(&bundle("clients", &["mine:ca/main"]))).succeeds();
    assert!(!debian_trusts(&host, "ssl/web.crt"));
    assert_eq!(host.snapshot("system"), system);
}

#[test]
fn debian_gains_and_loses_a_ca_and_keeps_what_it_had() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = debian(&host);
    host.make_root("admins");
    host.sh("cp admins.crt /usr/local/share/ca-certificates; update-ca-certificates").succeeds();
    let original = host.read(DEBIAN_BUNDLE);

    host.apply(&trusting(&["mine:ca/main"])).succeeds();
    assert!(debian_trusts(&host, "ssl/web.crt"));

    let (system, updates) = (host.snapshot("system"), host.lines("updates"));
    host.run("apply").succeeds();
    assert_eq!((host.snapshot("system"), host.lines("updates")), (system, updates));

    host.apply(&(trusting(&["mine:ca/main"]) + "absent = true")).succeeds();
    assert!(!debian_trusts(&host, "ssl/web.crt") && debian_trusts(&host, "admins.crt"));
    assert_eq!(host.read(DEBIAN_BUNDLE), original);
    assert_eq!(host.sh("find /etc/ssl/certs -xtype l").text(), "", "links are left dangling");
}

#[test]
fn debian_follows_an_entry_that_holds_two_roots_then_another_then_none() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = debian(&host);
    let [one, two, three] = ["one", "two", "three"].map(|name| host.make_root(name));
    let trusted = || ["one.crt", "two.crt", "three.crt"].map(|file| debian_trusts(&host, file));
    master.write("acme.pem", one + &two);
    master.run("mine put partners/acme acme.pem").succeeds();
    host.apply(&trusting(&["mine:partners/acme"])).succeeds();
    assert_eq!(trusted(), [true, true, false]);

    host.start();
    master.write("acme.pem", three);
    master.run("mine put partners/acme acme.pem --wait").succeeds();
    assert_eq!(trusted(), [false, false, true]);

    master.run("mine delete partners/acme").succeeds();
    host.run("apply").succeeds();
    assert_eq!(trusted(), [false; 3]);
}

#[test]
fn a_source_that_fails_takes_no_trust_away() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = debian(&host);
    host.apply(&trusting(&["mine:ca/main"])).succeeds();

    assert!(!host.apply(&trusting(&["mine:ca/mian"])).says("ca/mian").succeeded());
    assert!(debian_trusts(&host, "ssl/web.crt"));
}

#[test]
fn a_private_key_never_lands_in_the_trust_store() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = debian(&host);
    host.write("both.pem", host.make_root("local") + &host.read("local.key"));
    let _ = host.apply(&trusting(&["file:$DIR/both.pem"]));
    assert!(host.has("ssl/web.key") && !host.stores("system", b"PRIVATE KEY-----\n"));
}

#[test]
fn the_system_source_is_the_distributions_roots_without_ours() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = debian(&host);
    let public = host.read(DEBIAN_BUNDLE);
    host.apply(&trusting(&["mine:ca/main"])).succeeds();
    host.apply(&(trusting(&["mine:ca/main"]) + &bundle("public", &["system"]))).succeeds();
    assert_eq!(host.read("ssl/public.pem"), public);

    host.write("shipped.crt", &public);
    let both = trusting(&["mine:ca/main", "file:$DIR/shipped.crt"]);
    host.apply(&(both + &bundle("public", &["system"]))).succeeds();
    host.run("apply").succeeds();
    assert_eq!(host.read("ssl/public.pem"), public);
}

#[test]
fn an_empty_system_bundle_empties_no_output() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = debian(&host);
    host.apply(&bundle("public", &["system"])).succeeds();
    let files = host.snapshot("ssl");
    host.write(DEBIAN_BUNDLE, "");
    host.run("apply").fails().says("none of the system's roots");
    assert_eq!(host.snapshot("ssl"), files);
}

#[test]
fn rhel_gains_and_loses_a_ca_and_keeps_what_it_had() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = rhel(&host);
    let admins = host.make_root("admins");
    host.sh("cp admins.crt /etc/pki/ca-trust/source/anchors").succeeds();

    host.apply(&trusting(&["mine:ca/main"])).succeeds();
    host.verify("ssl/web.crt", RHEL_BUNDLE, "").succeeds();
    let system = host.snapshot("system");
    host.run("apply").succeeds();
    assert_eq!(host.snapshot("system"), system);

    host.apply(&(trusting(&["mine:ca/main"]) + "absent = true")).succeeds();
    assert_eq!(certificates(&host.read(RHEL_BUNDLE)), [admins]);
}

/// With the real p11-kit, behind a stand-in for the distribution's command.
fn p11_kit_gains_and_loses_a_ca(sources: &str, bundle: &str, command: &str) {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let admins = host.make_root("admins");
    let _system = with_own_system(
        &host,
        &format!(
            "mkdir system/lib; mount --bind system/lib /var/lib
             mkdir -p {sources}/anchors $(dirname {bundle}) /etc/pkcs11/modules
             cp admins.crt {sources}/anchors
             echo 'x-init-reserved: paths={sources}' > /etc/pkcs11/modules/p11-kit-trust.module
             echo '#!/bin/sh' > update; chmod +x update
             echo trust extract --format=pem-bundle --filter=ca-anchors --overwrite {bundle} >> update
             test -e {command} || touch {command}
             mount --bind update {command}"
        ),
    );
    host.apply(&trusting(&["mine:ca/main"])).succeeds();
    host.verify("ssl/web.crt", bundle, "").succeeds();

    host.apply(&(trusting(&["mine:ca/main"]) + "absent = true")).succeeds();
    assert_eq!(certificates(&host.sh(&format!("cat {bundle}")).stdout), [admins]);
}

#[test]
fn suse_gains_and_loses_a_ca_and_keeps_what_it_had() {
    p11_kit_gains_and_loses_a_ca(
        "/etc/pki/trust",
        "/var/lib/ca-certificates/ca-bundle.pem",
        "/usr/sbin/update-ca-certificates",
    );
}

#[test]
fn arch_gains_and_loses_a_ca_and_keeps_what_it_had() {
    p11_kit_gains_and_loses_a_ca(
        "/etc/ca-certificates/trust-source",
        "/etc/ca-certificates/extracted/tls-ca-bundle.pem",
        "/usr/local/sbin/update-ca-trust",
    );
}

#[test]
fn a_ca_that_leaves_debian_leaves_its_java_too() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = debian(&host);
    // Debian's own importer, which hears only what `update-ca-certificates` tells its hooks.
    let import = "java -jar /usr/share/ca-certificates-java/ca-certificates-java.jar";
    host.sh(&format!(
        r"mkdir /etc/ssl/certs/java; cd /etc/ca-certificates/update.d
          printf '#!/bin/sh\n{import} -storepass changeit\n' > java; chmod +x java
          keytool -importcert -noprompt -storetype jks -storepass changeit -alias admins \
              -file /etc/ssl/certs/ISRG_Root_X1.pem -keystore /etc/ssl/certs/java/cacerts"
    ))
    .succeeds();
    let has = |alias: &str| {
        let entries = host.java_entries("/etc/ssl/certs/java/cacerts", "changeit");
        entries.iter().any(|entry| entry.starts_with(alias))
    };
    host.apply(&trusting(&["mine:ca/main"])).succeeds();
    assert!(has("debian:certmine-"));

    host.apply(&(trusting(&["mine:ca/main"]) + "absent = true")).succeeds();
    assert!(!has("debian:certmine-") && has("admins,"));
}

#[test]
fn a_java_store_that_the_system_generates_is_refused() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = rhel(&host);
    let generated = "/etc/pki/ca-trust/extracted/java/cacerts";
    host.sh(&format!("install -D /dev/null {generated}; ln -s {generated} cacerts")).succeeds();
    let toml = "[trust.java]\nkeystore = '$DIR/cacerts'\nfrom = ['mine:ca/main']";
    host.apply(toml).fails().says("use [trust.system]");
}

#[test]
fn an_update_that_failed_is_reported_and_tried_again() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = rhel(&host);
    host.sh("install /bin/false /usr/local/sbin/update-ca-trust").succeeds();
    host.apply(&trusting(&["mine:ca/main"])).fails().says("update-ca-trust");

    host.sh("install update-ca-trust /usr/local/sbin").succeeds();
    host.run("apply").succeeds();
    host.verify("ssl/web.crt", RHEL_BUNDLE, "").succeeds();
}

#[test]
fn a_system_without_a_trust_store_gets_a_clear_error() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let _system = with_own_system(&host, "");
    host.apply(WEB).succeeds();
    host.apply(&trusting(&["mine:ca/main"])).fails().says("ca-certificates");
}
