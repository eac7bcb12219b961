//! What one pass puts in a host's files. No change, no write, no reload.

use certmine_tests::{Master, certificates};

use crate::declarations::{CLIENTS, WEB, bundle, reviewed, web};

#[test]
fn the_four_files_hold_the_key_the_leaf_and_the_anchors() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds().says("web");

    assert_eq!(host.read("ssl/ca.crt"), master.mine("ca/main"));
    assert_eq!(certificates(&host.read("ssl/web.crt")).len(), 1);
    assert_eq!(host.x509("ssl/web.crt", "-subject"), "subject=CN=web1.example.com");
    let parts = ["ssl/web.key", "ssl/web.crt", "ssl/ca.crt"].map(|file| host.read(file));
    assert!(host.read("ssl/web.pem") == parts.concat());
    assert_eq!(host.files("ssl").len(), 4, "a temporary file is left");
}

#[test]
fn a_second_pass_writes_and_reloads_nothing() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    master.publish_root("partners/acme");
    host.apply(&web(CLIENTS)).succeeds();
    let (files, events) = (host.snapshot(""), master.list("events"));

    host.run("apply").succeeds().says("unchanged");
    master.stop();
    master.serve();
    master.run("mine put partners/acme partners-acme.crt").succeeds();
    host.run("apply").succeeds();

    assert_eq!(host.snapshot(""), files);
    assert_eq!((host.lines("reloads"), host.lines("bundle-reloads")), (1, 1));
    assert_eq!(master.list("events"), events);
}

#[test]
fn the_same_inputs_give_the_same_bytes_whatever_their_history() {
    let master = Master::start();
    let (early, late) = (master.enrol("web1.example.com"), master.enrol("web2.example.com"));
    early.configure(CLIENTS);
    for name in ["partners/zeta", "partners/gone", "partners/alpha"] {
        master.publish_root(name);
        early.run("apply").succeeds();
    }
    master.run("mine delete partners/gone").succeeds();
    master.run("mine put partners/zeta-again partners-zeta.crt").succeeds();

    early.run("apply").succeeds();
    late.apply(CLIENTS).succeeds();
    assert_eq!(early.read("ssl/clients.pem"), late.read("ssl/clients.pem"));
    assert_eq!(certificates(&late.read("ssl/clients.pem")).len(), 3);
}

#[test]
fn a_dry_run_says_what_would_change_and_changes_nothing() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.configure(&web(CLIENTS));
    let files = host.snapshot("");

    host.run("apply --dry-run").succeeds().says("web").says("clients");
    assert_eq!(host.snapshot(""), files);
    assert!(master.list("cert list").is_empty());
}

#[test]
fn other_names_another_subject_or_another_key_type_get_a_new_certificate() {
    let master = Master::start_with(
        "[policy.shop]\nca = 'main'\nnames = ['*.example.com']\nsubject = { O = ['Shop'] }",
    );
    let host = master.enrol("web1.example.com");
    let mut declaration = web("policy = 'shop'\nmode = '0600'");
    host.apply(&declaration).succeeds();
    for (change, shown) in [
        ("names = ['{id}', 'www.example.com']", "DNS:www.example.com"),
        ("subject = 'CN={id},O=Shop'", "O=Shop"),
        ("key_type = 'ecdsa-p384'", "P-384"),
    ] {
        declaration += &format!("{change}\n");
        host.apply(&declaration).succeeds();
        assert!(host.x509("ssl/web.pem", "-text").contains(shown), "{change}");
        assert!(host.is_pair("ssl/web.key", "ssl/web.crt"), "{change}");
        assert!(host.is_pair("ssl/web.pem", "ssl/web.pem"), "{change}");
    }

    host.apply(&declaration.replace("0600", "0640")).succeeds();
    assert_eq!(host.mode("ssl/web.key"), 0o640);
    assert_eq!(master.list("events").iter().filter(|it| it["kind"] == "cert.issued").count(), 4);
}

#[test]
fn a_live_key_is_replaced_only_once_its_certificate_has_arrived() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    let (files, old_key) = (host.snapshot("ssl"), host.read("ssl/web.key"));

    host.apply(&reviewed("shop.example.com")).exits(3);
    assert_eq!(host.snapshot("ssl"), files);

    master.run("request approve --all --yes").succeeds();
    host.run("apply").succeeds();
    assert!(host.read("ssl/web.key") != old_key);
    assert!(host.is_pair("ssl/web.key", "ssl/web.crt"));
}

#[test]
fn a_bundle_combines_the_mine_local_files_and_the_hosts_own_pair() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let (acme, local) = (master.publish_root("partners/acme"), host.make_root("local"));
    master.publish_root("partners/acme/old");
    let declarations = [
        WEB,
        &bundle("public", &["mine:partners/*", "file:$DIR/local.crt", "mine:partners/acme"]),
        &bundle("own", &["key:web", "cert:web"]),
        &bundle("bought", &["file:$DIR/local.key", "file:$DIR/local.crt"]),
    ];
    host.apply(&declarations.concat()).succeeds();

    let public = host.read("ssl/public.pem");
    assert!(public.contains(&acme) && public.contains(&local) && certificates(&public).len() == 2);
    assert_eq!(host.mode("ssl/public.pem"), 0o644);
    for file in ["ssl/own.pem", "ssl/bought.pem"] {
        assert!(host.is_pair(file, file), "{file}");
        assert_eq!(host.mode(file), 0o600, "{file}");
    }

    let rekeyed = declarations.concat().replace("[cert.web]", "[cert.web]\nkey_type = 'ed25519'");
    host.apply(&rekeyed).succeeds();
    assert!(
        host.is_pair("ssl/own.pem", "ssl/web.crt") && host.is_pair("ssl/web.key", "ssl/own.pem")
    );
}

#[test]
fn a_command_that_two_declarations_share_runs_once_in_a_pass() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(&web(&CLIENTS.replace("bundle-reloads", "reloads"))).succeeds();
    assert_eq!(host.lines("reloads"), 1);
}

#[test]
fn two_declarations_may_share_a_file_only_with_the_same_content() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    master.publish_root("partners/acme");
    let sharing =
        |source| bundle("a", &["mine:ca/main"]) + &bundle("b", &[source]).replace("b.pem", "a.pem");
    host.apply(&sharing("mine:ca/main")).succeeds();
    host.apply(&sharing("mine:partners/acme")).fails().says("a.pem");
    assert_eq!(host.read("ssl/a.pem"), master.mine("ca/main"));
}

#[test]
fn absent_removes_a_declarations_files_and_dropping_it_does_not() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.write("ssl/other.crt", "not ours");
    host.apply(&web(CLIENTS)).succeeds();
    let files = host.snapshot("ssl");
    host.apply("").succeeds();
    assert_eq!(host.snapshot("ssl"), files);

    host.apply(&web(&format!("absent = true\n{CLIENTS}absent = true"))).succeeds();
    assert_eq!(host.files("ssl"), [host.path("ssl/other.crt")]);
    let reloads = host.lines("reloads");
    host.run("apply").succeeds();
    assert_eq!(host.lines("reloads"), reloads);
}
