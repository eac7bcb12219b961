//! CAs that users bring or keep offline, name constraints, and subordinate CAs on hosts.

use certmine_tests::{Fleet, Master, certificates};

use crate::certificates::pkilint;
use crate::declarations::{WEB, web};

const CORP: &str = "[policy.corp]\nca = 'corp'\nnames = ['{id}']\n";

/// Has the OpenSSL root `root` sign `NAME.csr` as a CA, with what the request asks for.
fn sign_offline(master: &Master, name: &str) {
    let options = "-CA root.crt -CAkey root.key -days 20 -copy_extensions copy";
    master.sh(&format!("openssl x509 -req {options} -in {name}.csr -out {name}.crt")).succeeds();
}

#[test]
fn an_offline_root_signs_a_ca_and_later_its_successor() {
    let master = Master::start_with(CORP);
    let root = master.make_root("root");
    master.write(
        "first.csr",
        &master.run("ca create corp --csr --permit example.com").succeeds().stdout,
    );
    master.run("ca create corp --csr").succeeds();
    sign_offline(&master, "first");
    master.run("ca import corp --cert first.csr").fails().says("holds a request");
    master.run("ca import corp --cert root.crt").fails().says("does not match");
    master.run("ca import corp --cert first.crt").fails().says("up to the root");
    master.run("ca import corp --cert root.crt --cert first.crt").succeeds().says("example.com");

    let Fleet { master, hosts: [host] } = &Fleet::around(master, &web("policy = 'corp'"));
    let issuer = || certificates(&host.read("ssl/web.crt"))[1].to_owned();
    assert_eq!((host.read("ssl/ca.crt"), issuer()), (root.clone(), master.read("first.crt")));

    master.run("ca rotate corp").fails().says("--csr");
    master.write("second.csr", &master.run("ca rotate corp --csr").succeeds().stdout);
    sign_offline(master, "second");
    master
        .run("ca rotate corp --cert second.crt --cert root.crt --auto-continue --wait")
        .succeeds();
    assert_eq!((host.read("ssl/ca.crt"), issuer()), (root, master.read("second.crt")));
    host.sh("openssl verify -trusted ssl/ca.crt -untrusted ssl/web.crt ssl/web.crt").succeeds();
    assert_eq!(master.run("ca show corp --json").json()["permitted"][0], "example.com");
}

#[test]
fn a_rotation_moves_the_fleet_to_an_imported_root() {
    let Fleet { master, hosts: [host] } = &Fleet::start(WEB);
    let root = master.make_root("root");
    master.run("ca rotate fleet --cert root.crt --key root.key").fails().says("fleet CA");
    master.run("ca rotate main --cert root.crt --key root.key --auto-continue --wait").succeeds();
    assert_eq!(host.read("ssl/ca.crt"), root);
    host.sh("openssl verify -trusted ssl/ca.crt ssl/web.crt").succeeds();
    master
        .run("ca import again --cert root.crt --key root.key")
        .fails()
        .says("main already has this key");
}

#[test]
fn an_import_keeps_what_the_ca_has_revoked_and_finds_its_parent() {
    let master = Master::start();
    master.make_root("root");
    master.make_csr("old", "-subj /CN=old.example.com");
    master.make_csr("sub", "-subj /CN=Sub -addext basicConstraints=critical,CA:TRUE,pathlen:0");
    sign_offline(&master, "sub");
    master.write(
        "ca.cnf",
        "[ca]\ndefault_ca=c\n[c]\ndatabase=index\ndefault_md=sha256\ndefault_crl_days=1\n",
    );
    master
        .sh("openssl x509 -req -CA root.crt -CAkey root.key -set_serial 2 -in old.csr -out old.crt
             touch index
             openssl ca -config ca.cnf -cert root.crt -keyfile root.key -revoke old.crt -crl_reason keyCompromise
             openssl ca -config ca.cnf -cert root.crt -keyfile root.key -gencrl -out root.crl")
        .succeeds();
    master.write("main.crl", master.mine("crl/main"));
    master
        .run("ca import root --cert root.crt --key root.key --crl main.crl")
        .fails()
        .says("did not sign");
    master.run("ca import root --cert root.crt --key root.key --crl root.crl").succeeds();
    master.write("ours.crl", master.mine("crl/root"));
    master
        .sh("openssl verify -trusted root.crt -crl_check -CRLfile ours.crl old.crt")
        .exits(2)
        .says("revoked");

    assert_eq!(
        master.run("ca import sub --cert sub.crt --key sub.key --json").succeeds().json()["parent"],
        "root"
    );
    master.run("ca create deeper --parent sub").fails().says("path length");
}

#[test]
fn name_constraints_bind_every_ca_beneath_and_every_successor() {
    let master = Master::start();
    master
        .run("ca create corp --permit example.com --permit 10.0.0.0/8 --exclude hr.example.com")
        .succeeds();
    master.run("ca create sub --parent corp").succeeds();
    master.run("ca rotate corp --auto-continue --wait").succeeds();
    master.write("corp.pem", master.mine("ca/corp"));
    pkilint(&master, "lint_pkix_cert lint -s WARNING corp.pem");
    let constraints = master.x509("corp.pem", "-ext nameConstraints");
    for part in [
        "critical",
        "DNS:example.com",
        "IP:10.0.0.0/255.0.0.0",
        "Excluded:\n      DNS:hr.example.com",
    ] {
        assert!(constraints.contains(part), "{constraints}");
    }

    master.make_csr("leaf", "-subj /CN=web.example.com");
    master.write(
        "leaf.pem",
        &master.run("cert sign leaf.csr --ca sub --name 10.1.1.1").succeeds().stdout,
    );
    master.verify("leaf.pem", "corp.pem", "").succeeds();
    for name in ["web.example.org", "pay.hr.example.com", "*.example.com", "192.0.2.1"] {
        master
            .run(&format!("cert sign leaf.csr --ca sub --name '{name}'"))
            .fails()
            .says("name constraints")
            .says(name);
    }
}

#[test]
fn a_host_gets_a_subordinate_ca_only_from_a_policy_that_says_so() {
    let master =
        Master::start_with("[policy.mesh]\nca = 'main'\nnames = ['{id}']\nsubordinate_ca = true\n");
    let host = master.enrol("web1.example.com");
    for policy in ["host", "reviewed"] {
        host.apply(&web(&format!("subordinate_ca = true\npolicy = '{policy}'")))
            .fails()
            .says("subordinate_ca");
    }
    host.apply(&web("policy = 'mesh'")).succeeds();
    assert!(host.x509("ssl/web.crt", "-ext basicConstraints").contains("CA:FALSE"));

    host.apply(&web("subordinate_ca = true\npolicy = 'mesh'")).succeeds();
    assert!(host.x509("ssl/web.crt", "-ext basicConstraints").contains("CA:TRUE, pathlen:0"));
    pkilint(&host, "lint_pkix_cert lint -s WARNING ssl/web.crt");
    host.make_csr("pod", "-subj /CN=pod");
    host.sh("openssl x509 -req -CA ssl/web.crt -CAkey ssl/web.key -in pod.csr -out pod.crt -days 1
             openssl verify -trusted ssl/ca.crt -untrusted ssl/web.crt pod.crt")
        .succeeds();
    assert_eq!(certificates(&host.read("ssl/web.pem"))[0], host.read("ssl/web.crt"));
}

#[test]
fn approving_a_leaf_does_not_approve_a_ca() {
    let policy = "[policy.mesh]\nca = 'main'\nnames = ['{id}']\nsubordinate_ca = true\napproval = 'manual'\n";
    let master = Master::start_with(policy);
    let host = master.enrol("web1.example.com");
    host.apply(&web("policy = 'mesh'")).exits(3);
    master.run("request approve --all --yes").succeeds();
    host.run("apply").succeeds();
    host.apply(&web("policy = 'mesh'\nsubordinate_ca = true")).exits(3);
    master.run("request list").says("A CA CERTIFICATE");
}

#[test]
fn a_root_imported_after_its_intermediate_takes_it_along_in_a_rotation() {
    let master = Master::start_with("reload_grace = '1s'");
    master.make_root("root");
    for name in ["sub", "next"] {
        master
            .make_csr(name, &format!("-subj /CN={name} -addext basicConstraints=critical,CA:TRUE"));
        sign_offline(&master, name);
    }
    master.run("ca import sub --cert sub.crt --cert root.crt --key sub.key").succeeds();
    master.run("ca import root --cert root.crt --key root.key").succeeds();
    for ca in ["root", "main"] {
        master
            .run(&format!("ca rotate {ca} --cert next.crt --key next.key"))
            .fails()
            .says("own root has signed");
    }
    master.run("ca rotate root --auto-continue --wait").succeeds();
    assert_eq!(master.mine("ca/sub"), master.mine("ca/root"));
}

#[test]
fn a_withdrawn_intermediate_loses_every_certificate_that_its_key_has_had() {
    let master = Master::start_with("reload_grace = '1s'");
    master.run("ca create a --parent main").succeeds();
    let first = master.run("ca create b --parent a --json").succeeds().json();
    master.write("first.pem", first["pem"].as_str().unwrap());
    master.run("ca rotate main --auto-continue --wait").succeeds();
    master.run("ca rotate b --compromised --yes --wait").succeeds();
    master.write("crl.pem", master.mine("crl/a"));
    let crl = master.sh("openssl crl -noout -text -in crl.pem").text().to_lowercase();
    assert!(crl.contains(&master.serial("first.pem")), "{crl}");
}

#[test]
fn a_key_can_be_called_compromised_after_its_certificate_was_revoked() {
    let master = Master::start();
    master.make_csr("leaf", "-subj '/C=??/CN=web.example.com'");
    master.write("leaf.pem", &master.run("cert sign leaf.csr").succeeds().stdout);
    let serial = master.serial("leaf.pem");
    master.run(&format!("cert revoke {serial}")).succeeds();
    master.run(&format!("cert revoke {serial} --reason key-compromise")).succeeds();
    master.run("cert sign leaf.csr").fails().says("compromised");
}
