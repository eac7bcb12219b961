//! The formats of outputs, read by OpenSSL and by Java.

use certmine_tests::{Host, Master, certificates, wait_until};

use crate::declarations::web;

const PASSWORD: &str = "correct horse";

/// A host whose certificates can come from an intermediate, under the policy `deep`.
fn deep_host() -> (Master, Host) {
    let master = Master::start();
    master.run("ca create sub --parent main").succeeds();
    master.stop();
    master.configure("[policy.deep]\nca = 'sub'\nnames = ['{id}']");
    master.serve();
    let host = master.enrol("web1.example.com");
    // As Notepad saves it.
    host.write("password", format!("\u{feff}{PASSWORD}\r\n"));
    (master, host)
}

/// `ssl/NAME` in a format. Each reload adds a line to `NAME-reloads`.
fn output(name: &str, format: &str, sources: &[&str]) -> String {
    let password = if format == "der" { "" } else { "password_file = '$DIR/password'" };
    format!(
        "[bundle.{name}]
         file = '$DIR/ssl/{name}'
         format = '{format}'
         from = {sources:?}
         reload = ['sh', '-c', 'echo >> $DIR/{name}-reloads']
         {password}
        "
    )
}

#[test]
fn a_leaf_and_its_chain_come_apart_and_in_der() {
    let (_master, host) = deep_host();
    let toml = web("policy = 'deep'\nleaf_file = '$DIR/ssl/leaf'\nchain_file = '$DIR/ssl/chain'")
        + &output("leaf-der", "der", &["leaf:web"])
        + &output("key-der", "der", &["key:web"]);
    host.apply(&toml).succeeds();
    let [leaf, chain] = ["ssl/leaf", "ssl/chain"].map(|file| host.read(file));
    assert_eq!(certificates(&host.read("ssl/web.crt")), [&leaf, &chain]);
    assert_eq!(host.sh("openssl x509 -inform DER -in ssl/leaf-der").stdout, leaf);
    host.sh("openssl pkey -inform DER -in ssl/key-der | cmp - ssl/web.key").succeeds();
    assert_eq!((host.mode("ssl/leaf-der"), host.mode("ssl/key-der")), (0o644, 0o600));

    host.apply(&(toml + &output("two", "der", &["cert:web"]))).fails().says("leaf:NAME");
    assert!(!host.has("ssl/two"));
}

fn java_serves_and_trusts(format: &str, key_type: &str) {
    let (master, host) = deep_host();
    master.write("root.pem", master.mine("ca/main"));
    master.run("mine put partners/us root.pem").succeeds();
    master.publish_root("partners/other");
    let toml = web(&format!("policy = 'deep'\nkey_type = '{key_type}'"))
        + &output("keys", format, &["key:web", "cert:web"])
        + &output("anchors", format, &["mine:partners/*"]);
    host.apply(&toml).succeeds();
    assert_eq!((host.mode("ssl/keys"), host.mode("ssl/anchors")), (0o600, 0o644));
    let [entry] = &host.java_entries("ssl/keys", PASSWORD)[..] else { panic!("not one entry") };
    assert!(entry.starts_with("keys,") && entry.contains("PrivateKeyEntry"), "{entry}");

    // The client has only the root, so the server must send the intermediate.
    let (port, _server) = host.java_server("ssl/keys", PASSWORD);
    let leaf = host.sh("openssl x509 -in ssl/web.crt -outform DER | base64 -w0").text();
    assert_eq!(host.java_client("ssl/anchors", PASSWORD, &port).text(), leaf);

    master.run("mine delete partners/us --yes").succeeds();
    host.run("apply").succeeds();
    host.java_client("ssl/anchors", PASSWORD, &port).fails().says("PKIX path building failed");
}

#[test]
fn java_serves_from_pkcs12_and_follows_its_anchors() {
    java_serves_and_trusts("pkcs12", "ecdsa-p256");
}

#[test]
fn java_serves_from_jks_and_follows_its_anchors() {
    java_serves_and_trusts("jks", "rsa-2048");
}

#[test]
fn a_salted_store_is_written_only_when_it_must_be() {
    let (master, host) = deep_host();
    let store = output("keys", "pkcs12", &["key:web", "cert:web", "mine:ca/main"]);
    let twin = store.replace("bundle.keys", "bundle.twin").replace("keys-reloads", "twin-reloads");
    let toml =
        |alias: &str| format!("{}{store}alias = '{alias}'\n{twin}alias = '{alias}'", web(""));
    let read = |password: &str| {
        host.sh(&format!("openssl pkcs12 -in ssl/keys -nodes -passin 'pass:{password}'"))
    };
    let reloads_after_two_passes = |alias| {
        host.apply(&toml(alias)).succeeds().never_says(PASSWORD);
        let files = host.snapshot("ssl");
        host.run("apply").succeeds();
        assert_eq!(host.snapshot("ssl"), files);
        assert_eq!(host.lines("twin-reloads"), host.lines("keys-reloads"));
        host.lines("keys-reloads")
    };
    assert_eq!(reloads_after_two_passes("one"), 1);
    assert!(!host.stores("state", PASSWORD.as_bytes()));

    assert_eq!(reloads_after_two_passes("two"), 2);
    read(PASSWORD).says("friendlyName: two").says(&host.read("ssl/web.key"));

    host.write("password", "another");
    assert_eq!(reloads_after_two_passes("two"), 3);
    read(PASSWORD).fails();

    master.run("cert renew --all --yes").succeeds();
    assert_eq!(reloads_after_two_passes("two"), 4);
    read("another").says(&host.read("ssl/web.crt"));

    host.write("ssl/keys", "edited");
    host.run("apply").succeeds();
    read("another").says(&host.read("ssl/web.crt"));
}

#[test]
fn the_daemon_follows_a_password_file() {
    let (_master, host) = deep_host();
    host.apply(&output("anchors", "jks", &["mine:ca/main"])).succeeds();
    host.start();
    host.write("password", "another");
    wait_until("the store is rewritten", || host.lines("anchors-reloads") == 2);
    assert_eq!(host.java_entries("ssl/anchors", "another").len(), 1);
    assert!(!host.log().contains("another"));
}

#[test]
fn a_key_in_an_older_form_reaches_a_key_store() {
    let (_master, host) = deep_host();
    host.make_root("own");
    host.sh("openssl ec -in own.key -out sec1.key").succeeds();
    let sources = ["file:$DIR/sec1.key", "file:$DIR/own.crt"];
    host.apply(&output("keys", "pkcs12", &sources)).succeeds();
    host.sh("openssl pkcs12 -in ssl/keys -nodes -passin 'pass:correct horse' -out both").succeeds();
    assert!(host.is_pair("both", "own.crt"));
}

#[test]
fn mistakes_leave_a_key_store_alone() {
    let (_master, host) = deep_host();
    let good = web("") + &output("store", "jks", &["mine:ca/main"]);
    host.apply(&good).succeeds();
    let files = host.snapshot("ssl");
    for (source, cause) in [
        ("mine:cas/*", "matches nothing"),
        ("mine:crl/main", "cannot hold a CRL"),
        ("key:web", "needs its certificate"),
    ] {
        host.apply(&good.replace("mine:ca/main", source)).fails().says(cause);
    }
    for (password, cause) in [("\n", "empty"), ("pässword", "ASCII")] {
        host.write("password", password);
        host.apply(&good).fails().says(cause).never_says("pässword");
    }
    assert_eq!(host.snapshot("ssl"), files);
}
