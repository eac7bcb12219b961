//! Hosts that had their keys and certificates before they had an agent.

use certmine_tests::{Host, Master};

use crate::declarations::{WEB, web};

const NAME: &str = "-subj /CN=web1.example.com -addext subjectAltName=DNS:web1.example.com";

/// A host whose four files are as an operator would have made them with `cert sign`.
fn settled_host(master: &Master, key: &str) -> Host {
    let host = master.enrol("web1.example.com");
    host.sh(&format!(
        "{key} -out ssl/web.key; openssl req -new -key ssl/web.key {NAME} -out web.csr"
    ))
    .succeeds();
    master.write("web.csr", host.read("web.csr"));
    host.write("ssl/web.crt", &master.run("cert sign web.csr").succeeds().stdout);
    host.write("ssl/ca.crt", master.mine("ca/main"));
    host.sh("cd ssl; cat web.crt web.key > web.pem; chmod 600 web.*; chmod 644 *.crt").succeeds();
    host
}

const EC: &str = "openssl ecparam -name prime256v1 -genkey";
const RSA: &str = "openssl genpkey -algorithm RSA";

#[test]
fn a_pair_in_place_is_adopted_untouched_and_then_renewed() {
    let master = Master::start();
    let host = settled_host(&master, RSA);
    host.sh("cd ssl; openssl x509 -text -in web.crt | sed 's/$/\\r/' > x; cat x > web.crt
             openssl rsa -traditional -outform DER -in web.key -out x; cat x > web.key; rm x")
        .succeeds();
    let (serial, files) = (host.serial("ssl/web.crt"), host.snapshot("ssl"));

    host.configure(WEB);
    host.run("apply --dry-run").succeeds().says("adopt").never_says("request");
    host.run("apply").succeeds().says("adopted");
    host.run("apply").succeeds().says("unchanged");
    assert_eq!((host.snapshot("ssl"), host.lines("reloads")), (files, 0));
    let listed = master.list("cert list");
    assert_eq!((listed.len(), &listed[0]["serial"]), (1, &serial.clone().into()));
    assert_eq!(
        (&listed[0]["agent"], &listed[0]["state"]),
        (&"web1.example.com".into(), &"installed".into())
    );

    master.run("cert renew --all --yes").succeeds();
    host.run("apply").succeeds();
    assert!(
        host.is_pair("ssl/web.key", "ssl/web.crt") && host.is_pair("ssl/web.pem", "ssl/web.crt")
    );
    assert_eq!(master.certificate(&serial)["state"], "superseded");
    assert_eq!(host.lines("reloads"), 1);
}

#[test]
fn a_combined_file_is_enough_and_missing_files_and_modes_need_no_reload() {
    let master = Master::start();
    let host = settled_host(&master, EC);
    host.sh("cd ssl; rm web.key web.crt ca.crt; chmod 644 web.pem").succeeds();
    let combined = host.read("ssl/web.pem");
    host.apply(WEB).succeeds().says("adopted");
    assert!(host.read("ssl/web.pem") == combined && host.is_pair("ssl/web.key", "ssl/web.pem"));
    assert_eq!((host.mode("ssl/web.pem"), host.lines("reloads")), (0o600, 0));
    assert!(!host.has("state/backups"));
}

#[test]
fn nothing_is_replaced_while_the_master_cannot_be_asked() {
    let master = Master::start();
    let host = settled_host(&master, EC);
    let files = host.snapshot("ssl");
    master.stop();
    host.apply(WEB).fails();
    assert_eq!(host.snapshot("ssl"), files);
    master.serve();
    host.run("apply").succeeds().says("adopted");
    assert_eq!((host.snapshot("ssl"), master.list("cert list").len()), (files, 1));
}

/// Applies `declaration`, and expects a new certificate and a backup of the old key.
#[track_caller]
fn is_replaced(host: &Host, declaration: &str, why: &str) {
    host.sh("chmod 440 ssl/web.key").succeeds();
    let (key, serial) = (host.read("ssl/web.key"), host.serial("ssl/web.crt"));
    host.configure(declaration);
    let outcome = host.run("apply --json").succeeds().json()["declarations"][0].clone();
    assert!(outcome["not_adopted"].as_str().unwrap().contains(why), "{outcome}");
    assert_ne!(host.serial("ssl/web.crt"), serial);
    let mut backups = outcome["backups"].as_array().unwrap().iter();
    let backup = backups.find(|one| one["file"] == host.expand("$DIR/ssl/web.key")).unwrap();
    let backup = backup["backup"].as_str().unwrap();
    assert!(host.read(backup) == key);
    assert_eq!((host.mode(backup), host.files("ssl").len(), host.lines("reloads")), (0o400, 4, 1));
}

#[test]
fn a_revoked_certificate_is_not_adopted() {
    let master = Master::start();
    let host = settled_host(&master, EC);
    master.run(&format!("cert revoke {} --yes", host.serial("ssl/web.crt"))).succeeds();
    is_replaced(&host, WEB, "revoked");
}

#[test]
fn a_certificate_that_is_not_what_is_declared_is_replaced() {
    let policy = "[policy.more]\nca = 'main'\nnames = ['*.example.com']\nsubject.O = ['x']";
    for (more, why) in [
        ("names = ['{id}', 'www.example.com']", "it is for web1.example.com"),
        ("key_type = 'ed25519'", "its key is ecdsa-p256"),
        ("subject = 'CN={id},O=x'", "its subject"),
    ] {
        let master = Master::start_with(policy);
        is_replaced(&settled_host(&master, EC), &web(&format!("policy = 'more'\n{more}")), why);
    }
}

#[test]
fn a_pair_from_another_ca_or_with_the_wrong_key_is_replaced() {
    for (script, why) in [
        (
            format!(
                "openssl req -x509 -key web.key {NAME} -addext basicConstraints=CA:FALSE -out web.crt"
            ),
            "did not sign",
        ),
        (format!("{EC} -out web.key"), "no usable key"),
    ] {
        let master = Master::start();
        let host = settled_host(&master, EC);
        host.sh(&format!("cd ssl; rm web.pem; {script}")).succeeds();
        is_replaced(&host, WEB, why);
    }
}

#[test]
fn a_certificate_that_the_policy_refuses_stays_in_place_and_unadopted() {
    let master = Master::start_with("[policy.other]\nca = 'main'\nnames = ['db.example.com']");
    let host = settled_host(&master, EC);
    let files = host.snapshot("ssl");
    host.apply(&web("policy = 'other'")).fails().says("cannot adopt").says("does not grant");
    assert_eq!(host.snapshot("ssl"), files);
    assert_ne!(master.list("cert list")[0]["agent"], "web1.example.com");
}

#[test]
fn only_files_that_the_agent_never_wrote_are_backed_up() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.write("ssl/web.pem", "notes that someone kept here");
    host.configure(WEB);
    host.run("apply --dry-run").succeeds().says("would request");
    assert!(!host.has("state/backups"));
    host.run("apply").succeeds().says("backed up the old");
    master.run("cert renew --all --yes").succeeds();
    host.run("apply").succeeds().never_says("backed up");
    assert_eq!(host.files("state/backups").len(), 1);
    assert!(host.stores("state/backups", b"notes that someone kept here"));
}

#[test]
fn a_ca_and_a_leaf_from_openssl_move_in() {
    let master = Master::start_with("[policy.old]\nca = 'old'\nnames = ['{id}']");
    let host = master.enrol("web1.example.com");
    host.make_root("old");
    host.make_csr("ssl/web", NAME);
    host.sh("openssl x509 -req -in ssl/web.csr -copy_extensions copy -CA old.crt -CAkey old.key \
               -set_serial 4097 -days 20 -out ssl/web.crt
             cp old.crt ssl/ca.crt; cd ssl; cat web.key web.crt ca.crt > web.pem; chmod 600 web.pem")
        .succeeds();
    master.run(&host.expand("ca import old --cert $DIR/old.crt --key $DIR/old.key")).succeeds();
    let files = host.snapshot("ssl");

    host.apply(&web("policy = 'old'")).succeeds().says("adopted");
    assert_eq!((host.snapshot("ssl"), host.lines("reloads")), (files, 0));
    assert_eq!(master.certificate("1001")["state"], "installed");
    assert_eq!(master.column("cert list --expiring 21d", "serial"), ["1001"]);

    master.run("cert revoke 1001 --yes").succeeds();
    host.run("apply").succeeds().says("got a new certificate");
    host.sh("openssl verify -trusted old.crt ssl/web.crt").succeeds();
    assert_ne!(host.serial("ssl/web.crt"), "1001");
}
