//! What is issued, as OpenSSL, curl and pkilint see it.

use std::collections::BTreeSet;

use certmine_common::material::Material;
use certmine_common::pem;
use certmine_tests::{Client, Machine, Master, Port, certificates, workspace};
use serde_json::json;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::declarations::{WEB, web};

/// Each with what `openssl x509 -text` says of such a key.
const KEY_TYPES: [(&str, &str); 6] = [
    ("ecdsa-p256", "NIST CURVE: P-256"),
    ("ecdsa-p384", "NIST CURVE: P-384"),
    ("ed25519", "Public Key Algorithm: ED25519"),
    ("rsa-2048", "Public-Key: (2048 bit)"),
    ("rsa-3072", "Public-Key: (3072 bit)"),
    ("rsa-4096", "Public-Key: (4096 bit)"),
];

/// Runs one of pkilint's programs, which must find nothing.
#[track_caller]
pub(crate) fn pkilint(machine: &Machine, command: &str) {
    let programs = workspace().join("target/pkilint/bin");
    assert!(programs.exists(), "pkilint is missing; tests/run installs it");
    assert_eq!(machine.sh(&format!("'{}'/{command}", programs.display())).text(), "");
}

#[track_caller]
fn lint(machine: &Machine, file: &str) {
    pkilint(machine, &format!("lint_pkix_cert lint -s WARNING {file}"));
}

#[track_caller]
fn lint_with_issuer(machine: &Machine, leaf: &str, ca: &str) {
    lint(machine, leaf);
    pkilint(machine, &format!("lint_pkix_signer_signee_cert_chain lint -s NOTICE {ca} {leaf}"));
}

/// `which` is `startdate` or `enddate`.
fn date(machine: &Machine, file: &str, which: &str) -> OffsetDateTime {
    let text = machine.x509(file, &format!("-dateopt iso_8601 -{which}"));
    OffsetDateTime::parse(&text.split_once('=').unwrap().1.replace(' ', "T"), &Rfc3339).unwrap()
}

/// Signs `NAME.csr` into `NAME.crt`.
#[track_caller]
fn sign(master: &Master, name: &str, options: &str) {
    master.sh(&format!("certmine cert sign {name}.csr {options} > {name}.crt")).succeeds();
}

#[test]
fn curl_and_openssl_shake_hands_with_the_issued_files() {
    let master = Master::start();
    let (server, client) = (master.enrol("web1.example.com"), master.enrol("db1.example.com"));
    server.apply(WEB).succeeds();
    client.apply(WEB).succeeds();
    let port = Port::reserve();
    let _server = server.service(&format!(
        "openssl s_server -accept {port} -www -cert ssl/web.pem \
         -Verify 2 -verify_return_error -verifyCAfile ssl/ca.crt"
    ));
    port.wait_until_open();

    let curl = |name: &str, options: &str| {
        let to = format!("--noproxy '*' --connect-to {name}:443:{port} https://{name}/");
        client.sh(&format!("curl -q -sS --cacert ssl/ca.crt {options} {to}"))
    };
    let identity = "--cert ssl/web.crt --key ssl/web.key";
    curl("web1.example.com", identity).succeeds().says("CN=db1.example.com");
    curl("web2.example.com", identity).exits(60);
    assert!(!curl("web1.example.com", "").succeeded());
}

#[test]
fn every_key_type_gives_a_matching_pair_with_fitting_usages_that_pkilint_passes() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    for (key_type, shown) in KEY_TYPES {
        host.apply(&web(&format!("key_type = '{key_type}'"))).succeeds();
        assert!(host.x509("ssl/web.crt", "-text").contains(shown), "{key_type}");
        assert!(host.is_pair("ssl/web.key", "ssl/web.crt"), "{key_type}");
        let usages = host.x509("ssl/web.crt", "-ext keyUsage");
        assert!(usages.contains("Digital Signature"), "{key_type}: {usages}");
        assert_eq!(usages.contains("Key Encipherment"), key_type.starts_with("rsa"), "{key_type}");
        for purpose in ["sslserver", "sslclient"] {
            host.verify("ssl/web.crt", "ssl/ca.crt", &format!("-purpose {purpose}")).succeeds();
        }
        lint(&host, "ssl/web.crt");
    }
}

#[test]
fn pkilint_passes_the_cas_from_init_and_the_certificates_of_the_link() {
    let master = Master::start();
    for ca in ["main", "fleet"] {
        master.write(ca, master.mine(&format!("ca/{ca}")));
        lint(&master, ca);
    }
    let options = "-alpn h2 -CAfile fleet -verify_return_error -verify_hostname pki.example.com";
    let shown = master.sh(&format!("openssl s_client -connect {} {options}", master.port));
    master.write("served.crt", certificates(&shown.succeeds().stdout)[0]);
    lint_with_issuer(&master, "served.crt", "fleet");

    let token = master.token("--id web1.example.com");
    let reply = Client::anonymous(&master).enrol(&Client::new_key(), "web1.example.com", &token);
    master.write("identity.crt", pem::encode("CERTIFICATE", &reply.unwrap().certificate));
    lint_with_issuer(&master, "identity.crt", "fleet");
}

#[test]
fn a_ca_of_any_kind_signs_with_its_own_bytes_as_the_issuer() {
    let master = Master::start();
    master.make_csr("leaf", "-subj /CN=printer.example.com");
    for key_type in ["ecdsa-p384", "ed25519", "rsa-2048"] {
        let subject = "CN=Société Root,O=One,O=Two,DC=example,DC=com";
        let options = format!("--key-type {key_type} --subject '{subject}'");
        master.run(&format!("ca create {key_type} {options}")).succeeds();
        master.write("ca.crt", master.mine(&format!("ca/{key_type}")));
        assert_eq!(
            master.x509("ca.crt", "-subject -nameopt -esc_msb"),
            format!("subject={subject}")
        );
        sign(&master, "leaf", &format!("--ca {key_type}"));

        master.verify("leaf.crt", "ca.crt", "").succeeds();
        // OpenSSL overlooks a name that was encoded anew.
        let read = |file| Material::read(master.read(file).as_bytes()).unwrap().certificates;
        let (leaf, ca) = (read("leaf.crt").remove(0), read("ca.crt").remove(0));
        assert_eq!(leaf.issuer_der, ca.subject_der);
        assert!(ca.subject_key_id.is_some() && leaf.authority_key_id == ca.subject_key_id);
        lint(&master, "ca.crt");
        lint_with_issuer(&master, "leaf.crt", "ca.crt");
    }
}

#[test]
fn creating_a_ca_again_never_replaces_it() {
    let master = Master::start();
    let before = master.mine("ca/main");
    master.run("ca create main --key-type rsa-2048").fails().says("main");
    assert_eq!(master.mine("ca/main"), before);
}

#[test]
fn serials_are_random_even_for_one_key() {
    let master = Master::start();
    master.make_csr("leaf", "-subj /CN=printer.example.com");
    let serials = [(); 4].map(|()| {
        sign(&master, "leaf", "");
        master.serial("leaf.crt")
    });
    assert!(serials.iter().all(|serial| (24..=40).contains(&serial.len())), "{serials:?}");
    // Twelve bytes that are neither a counter nor a clock: every part of them differs.
    for back in [8, 16, 24] {
        let parts = serials.iter().map(|serial| &serial[serial.len() - back..][..8]);
        assert_eq!(parts.collect::<BTreeSet<_>>().len(), 4, "{serials:?}");
    }
}

#[test]
fn validity_starts_a_little_early_and_ends_with_the_cas_at_the_latest() {
    let master = Master::start();
    master.write("ca.crt", master.mine("ca/main"));
    master.make_csr("leaf", "-subj /CN=printer.example.com");
    let asked = OffsetDateTime::now_utc();
    sign(&master, "leaf", "--lifetime 36500d");

    let early = asked - date(&master, "leaf.crt", "startdate");
    assert!((10..=3600).contains(&early.whole_seconds()), "backdated by {early}");
    assert_eq!(date(&master, "leaf.crt", "enddate"), date(&master, "ca.crt", "enddate"));
}

#[test]
fn a_name_too_long_for_a_common_name_still_works() {
    let id = format!("{}.{}.example.com", "a".repeat(40), "b".repeat(40));
    let master = Master::start();
    let host = master.enrol(&id);
    host.apply(WEB).succeeds();
    host.verify("ssl/web.crt", "ssl/ca.crt", &format!("-verify_hostname {id}")).succeeds();
    lint_with_issuer(&host, "ssl/web.crt", "ssl/ca.crt");
}

#[test]
fn cert_sign_takes_requests_as_openssl_makes_them() {
    let master = Master::start();
    master.write("ca.crt", master.mine("ca/main"));
    for options in [
        "-newkey rsa:2048",
        "-newkey rsa:2048 -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest",
        "-newkey ec -pkeyopt ec_paramgen_curve:P-384",
        "-newkey ed25519 -outform DER",
        "-newkey ed25519 -text",
    ] {
        let files = "-nodes -keyout leaf.key -out leaf.csr";
        master
            .sh(&format!("openssl req {options} -subj /CN=Printer.example.com {files}"))
            .succeeds();
        sign(&master, "leaf", "");
        assert!(master.is_pair("leaf.key", "leaf.crt"), "{options}");
        assert_eq!(master.names("leaf.crt"), ["DNS:printer.example.com"]);
        master.verify("leaf.crt", "ca.crt", "-purpose sslserver").succeeds();
    }
}

#[test]
fn cert_sign_takes_no_extension_from_a_request() {
    let master = Master::start();
    let extensions = "-addext extendedKeyUsage=codeSigning -addext keyUsage=keyCertSign \
                      -addext nsComment=smuggled";
    master.make_csr("leaf", &format!("-subj /CN=printer.example.com {extensions}"));
    sign(&master, "leaf", "");
    let text = master.x509("leaf.crt", "-text");
    for unwanted in ["Code Signing", "Certificate Sign", "smuggled", "CA:TRUE"] {
        assert!(!text.contains(unwanted), "{text}");
    }
}

#[test]
fn cert_sign_refuses_a_ca_a_weak_key_an_odd_signature_and_what_its_policy_lacks() {
    let master = Master::start_with("[policy.shop]\nca = 'main'\nnames = ['*.shop.example.com']");
    let names = "-subj /CN=a.example.com -addext subjectAltName=DNS:a.example.com";
    master.make_csr("ca", &format!("{names} -addext basicConstraints=CA:TRUE"));
    master.run("cert sign ca.csr").fails().says("CA");

    master
        .sh(&format!("openssl req -newkey rsa:1024 -nodes -keyout weak.key -out weak.csr {names}"))
        .succeeds();
    master.run("cert sign weak.csr").fails().says("1024");
    master.run("cert sign weak.key").fails().says("weak.key");

    let long_salt = "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:max";
    let files = "-nodes -keyout pss.key -out pss.csr";
    master.sh(&format!("openssl req -newkey rsa:2048 {long_salt} {files} {names}")).succeeds();
    master.run("cert sign pss.csr").fails().says("rsa_pss_saltlen:digest");

    master.make_csr("foreign", names);
    master.run("cert sign foreign.csr --policy shop").fails().says("shop").says("a.example.com");
    assert!(master.list("cert list").is_empty());
}

#[test]
fn cert_list_shows_what_each_host_has_in_place() {
    let master = Master::start();
    let (web1, db1) = (master.enrol("web1.example.com"), master.enrol("db1.example.com"));
    web1.apply(WEB).succeeds();
    db1.apply(WEB).succeeds();

    let first = web1.serial("ssl/web.crt");
    let listed = master.certificate(&first);
    assert_eq!(
        json!([listed["agent"], listed["ca"], listed["names"], listed["state"]]),
        json!(["web1.example.com", "main", ["web1.example.com"], "installed"])
    );
    let end = OffsetDateTime::parse(listed["not_after"].as_str().unwrap(), &Rfc3339).unwrap();
    assert_eq!(end, date(&web1, "ssl/web.crt", "enddate"));
    assert_eq!(master.column("cert list --agent db*", "agent"), ["db1.example.com"]);
    assert_eq!(master.list("cert list --expiring 14d").len(), 0);
    assert_eq!(master.list("cert list --expiring 31d").len(), 2);

    web1.apply(&web("key_type = 'ed25519'")).succeeds();
    assert_eq!(master.run(&format!("cert show {first} --json")).json()["state"], "superseded");
}
