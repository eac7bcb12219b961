//! Revocation and CRLs, as nginx, OpenSSL and pkilint see them.

use certmine_tests::{Fleet, Host, Machine, Master, Port, Service, Software, wait_until};

use crate::certificates::pkilint;
use crate::declarations::{WEB, bundle, web};

const CHECK_CRLS: &str = "-crl_check_all -CRLfile crl.pem";

/// Verifies `ssl/web.crt` with the CRLs that the mine has now.
pub(crate) fn check_crls(master: &Master, ca: &str, host: &Host) -> certmine_tests::Outcome {
    host.write("crl.pem", master.mine(&format!("crl/{ca}")));
    host.verify("ssl/web.crt", "ssl/ca.crt", CHECK_CRLS)
}

fn crl_number(machine: &Machine, file: &str) -> u128 {
    let text = machine.sh(&format!("openssl crl -noout -crlnumber -in {file}")).text();
    u128::from_str_radix(text.trim_start_matches("crlNumber=0x"), 16).unwrap()
}

#[test]
fn nginx_and_openssl_refuse_a_revoked_certificate_and_take_its_replacement() {
    let master = Master::start();
    let [server, client] = &["web1.example.com", "app.example.com"].map(|id| master.enrol(id));
    let nginx = Service::start(Software::Nginx, server, "");
    server.start();
    client.apply(&web("reuse_key = true")).succeeds();
    let (name, port) = (&server.name, nginx.port.number());
    let visit = || {
        let route =
            format!("--noproxy '*' --resolve {name}:{port}:127.0.0.1 https://{name}:{port}");
        let files = "--cacert ssl/ca.crt --cert ssl/web.pem";
        client.sh(&format!("curl -sS -o /dev/null -w '%{{http_code}}' {files} {route}")).text()
    };
    assert_eq!(visit(), "200");
    check_crls(&master, "main", client).succeeds();

    let (serial, key) = (client.serial("ssl/web.crt"), client.read("ssl/web.key"));
    master.run(&format!("cert revoke {serial} --reason superseded")).succeeds();
    check_crls(&master, "main", client).exits(2).says("certificate revoked");
    wait_until("nginx refuses it", || visit() == "400");
    master.wait_for_attention("certificate_revoked", &client.name, "cert.web");

    client.run("apply").succeeds();
    assert_ne!(client.read("ssl/web.key"), key);
    assert_eq!(visit(), "200");
}

#[test]
fn a_running_owner_replaces_a_revoked_certificate_and_a_revoked_agent_is_cut_off() {
    let Fleet { master, hosts: [host] } = &Fleet::start(WEB);
    let first = host.serial("ssl/web.crt");
    master.run(&format!("cert revoke {first} --reason key-compromise")).succeeds();
    wait_until("it has another", || host.lines("reloads") == 2);
    master.run("cert renew --all --yes --wait").succeeds();

    master.run("agent revoke web1.example.com").succeeds();
    wait_until("it is told", || {
        host.log().contains("revoked") && master.agent(&host.name)["connected"] == false
    });
    assert_eq!(master.column("cert list", "state"), ["revoked"; 3]);
    check_crls(master, "main", host).exits(2).says("certificate revoked");
    let text = host.sh("openssl crl -noout -text -in crl.pem").text().to_lowercase();
    assert!(master.column("cert list", "serial").iter().all(|serial| text.contains(serial)));
}

#[test]
fn pkilint_passes_the_crls_empty_and_with_every_reason() {
    let master = Master::start();
    let lint = || {
        master.write("crl.pem", master.mine("crl/main"));
        pkilint(&master, "lint_crl lint -t CRL -p PKIX -s WARNING crl.pem");
        crl_number(&master, "crl.pem")
    };
    let first = lint();
    master.make_csr("any", "-subj /CN=any.example.com");
    for reason in [
        "unspecified",
        "affiliation-changed",
        "superseded",
        "cessation-of-operation",
        "privilege-withdrawn",
        "ca-compromise",
        "key-compromise",
    ] {
        master.write("any.crt", master.run("cert sign any.csr").text());
        master
            .run(&format!("cert revoke {} --reason {reason}", master.serial("any.crt")))
            .succeeds();
    }
    assert!(lint() > first);
    master.run("cert sign any.csr").fails().says("compromise");
}

#[test]
fn certificates_name_urls_that_serve_their_issuer_and_its_crl() {
    let http = Port::reserve();
    let master = Master::start_with(&format!("http_listen = '{http}'\nhttp_url = 'http://{http}'"));
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    let fetch = |url: &str| {
        assert!(url.starts_with(&format!("http://{http}/")), "{url}");
        format!("curl -fsS --noproxy '*' {url}")
    };
    let named = |extension: &str| {
        let text = host.x509("ssl/web.crt", &format!("-ext {extension}"));
        fetch(text.split_once("URI:").unwrap().1.trim())
    };
    let issuer = host.sh(&format!("{} | openssl x509 -inform DER", named("authorityInfoAccess")));
    assert_eq!(issuer.succeeds().stdout, master.mine("ca/main"));
    for entry in ["ca/main", "crl/main"] {
        assert_eq!(host.sh(&fetch(&format!("http://{http}/{entry}"))).stdout, master.mine(entry));
    }

    // The URL is of the key that signed, and holds while that key is published.
    master.run("ca rotate main").exits(3);
    master.run(&format!("cert revoke {}", host.serial("ssl/web.crt"))).succeeds();
    let download = named("crlDistributionPoints");
    host.sh(&format!("{download} | openssl crl -inform DER -out crl.pem")).succeeds();
    host.verify("ssl/web.crt", "ssl/ca.crt", CHECK_CRLS).exits(2).says("certificate revoked");
}

#[test]
fn crls_are_signed_again_in_good_time_and_their_numbers_rise_even_if_the_clock_goes_back() {
    let master = Master::blank();
    master.set_clock("+0");
    master.run(&master.init_command()).succeeds();
    master.serve();
    let Fleet { master, hosts: [host] } =
        &Fleet::around(master, &bundle("crl", &["mine:crl/main"]));
    for offset in ["+3d", "+0"] {
        let number = crl_number(host, "ssl/crl.pem");
        master.set_clock(offset);
        wait_until("the host has a later CRL", || crl_number(host, "ssl/crl.pem") > number);
    }
    master.write("crl.pem", master.mine("crl/main"));
    master.sh("certmine mine get ca/main > ca.crt").succeeds();
    master.verify("ca.crt", "ca.crt", CHECK_CRLS).succeeds();
}
