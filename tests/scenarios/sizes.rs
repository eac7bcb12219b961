//! Inputs as large as the largest that users bring.

use std::collections::BTreeSet;

use certmine_tests::{Master, certificates};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, KeyPair};

use crate::declarations::bundle;

fn root(number: usize) -> String {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("Root {number}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let root = params.self_signed(&KeyPair::generate().unwrap()).unwrap();
    certmine_common::pem::encode("CERTIFICATE", root.der())
}

#[test]
fn two_thousand_certificates_reach_every_format() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let roots: Vec<_> = (0..2000).map(root).collect();
    master.write("roots.pem", roots.concat());
    master.run("mine put roots roots.pem").succeeds();
    let store = |format| {
        bundle(format, &["mine:roots"]) + &format!("format = '{format}'\npassword = 'changeit'\n")
    };
    host.apply(&(bundle("all", &["mine:roots"]) + &store("pkcs12") + &store("jks"))).succeeds();

    let written = host.read("ssl/all.pem");
    assert_eq!(
        BTreeSet::from_iter(certificates(&written)),
        roots.iter().map(|pem| &**pem).collect()
    );
    for file in ["ssl/pkcs12.pem", "ssl/jks.pem"] {
        assert_eq!(host.java_entries(file, "changeit").len(), roots.len());
    }
    assert_eq!(host.run("apply --json").succeeds().json()["changed"], false);
}

#[test]
fn five_hundred_declarations_each_get_a_certificate_and_share_one_reload() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let declare = |number| {
        format!(
            "[cert.c{number}]
             cert_file = '$DIR/ssl/{number}.crt'
             ca_file = '$DIR/ca.crt'
             reload = ['sh', '-c', 'echo >> $DIR/reloads']
            "
        )
    };
    host.apply(&(0..500).map(declare).collect::<String>()).succeeds();
    let leaves: BTreeSet<_> = (0..500).map(|n| host.read(&format!("ssl/{n}.crt"))).collect();
    assert_eq!((leaves.len(), host.lines("reloads")), (500, 1));
    host.sh("openssl verify -trusted ca.crt ssl/*.crt").succeeds();
    assert_eq!(host.run("apply --json").succeeds().json()["changed"], false);
}
