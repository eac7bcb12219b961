//! Backups, and a master that is destroyed and restored.

use std::fs;

use certmine_tests::{Fleet, Master, wait_until};

use crate::declarations::{CLIENTS, WEB};

const CRL: &str = r#"
[bundle.crl]
file = "$DIR/ssl/crl.pem"
from = ["mine:crl/main"]
"#;

pub(crate) fn back_up(master: &Master) {
    master.write("secret", "correct horse battery\r\n");
    master.run("backup pki.backup --passphrase-file secret").succeeds();
}

/// Leaves nothing of the master but the backup and its secret, and restores it.
pub(crate) fn destroy_and_restore(master: &Master) {
    master.kill();
    master.sh("rm -r state etc").succeeds();
    master.write("secret", "correct horse battery");
    master.run("restore pki.backup --passphrase-file secret").succeeds();
    master.serve();
}

fn differences(master: &Master) -> Vec<String> {
    let status = master.run("status --json").json();
    let differing = status["attention"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|item| item["kind"] == "mine_differs");
    differing.map(|item| item["subject"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_master_restored_elsewhere_has_its_fleet_back() {
    let Fleet { master: old, hosts } = &Fleet::<2>::start(WEB);
    let (pin, certificates) = (old.pin(), old.list("cert list"));
    back_up(old);
    assert_eq!(old.mode("pki.backup"), 0o600);
    assert!(!old.stores("pki.backup", b"example.com"));
    old.kill();

    let new = Master::blank();
    fs::copy(old.path("pki.backup"), new.path("pki.backup")).unwrap();
    new.write("secret", old.read("secret"));
    new.write(
        "etc/master.toml",
        old.read("etc/master.toml").replace(&old.expand("$DIR"), &new.expand("$DIR")),
    );
    old.sh("rm -r state etc").succeeds();
    new.run("restore pki.backup --passphrase-file secret").succeeds();
    let _server = new.spawn("serve");
    old.port.wait_until_open();
    wait_until("the master answers", || new.run("status").succeeded());

    assert_eq!((new.pin(), new.list("cert list")), (pin, certificates));
    let before = hosts[0].serial("ssl/web.crt");
    new.run("cert renew --all --yes --wait").succeeds();
    assert_ne!(hosts[0].serial("ssl/web.crt"), before);
    assert!(new.column("events", "kind").contains(&"backup.restored".into()));
}

#[test]
fn an_old_backup_does_not_roll_trust_back() {
    let master = Master::start();
    let withdrawn = master.publish_root("partners/old");
    let Fleet { master, hosts: [host] } = &Fleet::around(master, CLIENTS);
    let token = master.token("--id web9.example.com");
    back_up(master);
    master.run("mine delete partners/old --wait").succeeds();
    let added = master.publish_root("partners/new");
    host.wait_until_holds("ssl/clients.pem", &added);
    let bundle = host.read("ssl/clients.pem");

    destroy_and_restore(master);
    wait_until("status shows both", || differences(master) == ["partners/new", "partners/old"]);
    host.run("apply").succeeds();
    assert_eq!(host.read("ssl/clients.pem"), bundle);
    certmine_tests::Host::new("web9.example.com").join(master, &format!("--token {token}")).fails();

    master.run("mine put partners/new partners-new.crt --wait").succeeds();
    assert_eq!(
        (differences(master), host.read("ssl/clients.pem")),
        (vec!["partners/old".into()], bundle)
    );
    master.run("mine settle --all --yes").succeeds();
    host.wait_until_holds("ssl/clients.pem", &withdrawn);
    wait_until("nothing differs", || differences(master).is_empty());
}

#[test]
fn hosts_hand_back_their_certificates_and_the_revocations() {
    let Fleet { master, hosts: [host] } = &Fleet::start(&format!("{WEB}{CRL}"));
    let first = host.serial("ssl/web.crt");
    back_up(master);
    master.run(&format!("cert revoke {first} --reason key-compromise")).succeeds();
    wait_until("it has a new certificate", || host.serial("ssl/web.crt") != first);
    host.run("apply").succeeds();
    let (second, reloads) = (host.serial("ssl/web.crt"), host.lines("reloads"));
    let crl = || host.sh("openssl crl -in ssl/crl.pem -noout -text").text().to_lowercase();
    let number = || {
        u64::from_str_radix(
            host.sh("openssl crl -in ssl/crl.pem -noout -crlnumber")
                .text()
                .trim_start_matches("crlNumber=0x"),
            16,
        )
        .unwrap()
    };
    let before = number();

    destroy_and_restore(master);
    wait_until("both are on record", || master.certificate(&second)["state"] == "installed");
    wait_until("the host has the restored master's CRL", || number() > before);
    let revoked = master.certificate(&first);
    assert_eq!(
        (&revoked["state"], &revoked["revocation_reason"]),
        (&"revoked".into(), &"key-compromise".into())
    );
    assert!(crl().contains(&first));
    assert_eq!((host.serial("ssl/web.crt"), host.lines("reloads")), (second.clone(), reloads));
    wait_until("nothing differs", || differences(master).is_empty());

    master.run(&format!("cert revoke {second}")).succeeds();
    wait_until("the CRL has both", || crl().contains(&second) && crl().contains(&first));
}

#[test]
fn a_restore_overwrites_nothing_and_leaves_nothing_of_a_bad_backup() {
    let master = Master::start();
    master.sh("head -c 32 /dev/urandom > key; head -c 32 /dev/urandom > other").succeeds();
    master.run("backup pki.backup").exits(2).says("--passphrase-file");
    master.run("backup state/master.key --key-file key").fails().says("not a backup");
    master.run("backup pki.backup --key-file key").succeeds();
    master.run("ca create later").succeeds();
    master.run("status").says("backup outdated").says("later");
    master.run("restore pki.backup --key-file key").fails().says("never overwrites");

    master.stop();
    master.sh("rm -r state").succeeds();
    let whole = fs::read(master.path("pki.backup")).unwrap();
    let mut altered = whole.clone();
    altered[whole.len() - 1] ^= 1;
    master.write("altered", altered);
    // The last frame is its length, a tag, and the two bytes that say that it is the last.
    master.write("cut", &whole[..whole.len() - 22]);
    for (file, key, cause) in [
        ("pki.backup", "other", "wrong"),
        ("altered", "key", "damaged"),
        ("cut", "key", "cut short"),
        ("etc/master.toml", "key", "not a certmine backup"),
    ] {
        master.run(&format!("restore {file} --key-file {key}")).fails().says(cause);
        assert!(!master.has("state/store") && !master.has("state/master.key"), "{file}");
    }
    master.run("restore pki.backup --key-file key").succeeds();
    master.serve();
    assert_eq!(master.column("ca list", "name"), ["fleet", "main"]);
}
