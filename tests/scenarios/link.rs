//! Who the master takes for an agent, tried with clients that the real agent would never be.

use certmine_common::material::Material;
use certmine_proto::sign_reply::Outcome;
use certmine_tests::{Client, Host, Master, wait_for};
use tonic::Code;

use crate::declarations::{WEB, web};

fn own_name(master: &Master, id: &str) -> certmine_proto::SignRequest {
    Client::sign_request("host", master.make_csr("own", &format!("-subj /CN={id}")))
}

#[test]
fn only_enrolment_answers_without_a_client_certificate() {
    let master = Master::start();
    master.enrol("web1.example.com");
    let client = Client::anonymous(&master);
    let signed = client.sign(&own_name(&master, "web1.example.com"));
    assert_eq!(signed.unwrap_err().code(), Code::Unauthenticated);
    let update = client.sync(&["ca/main"]).and_then(|mut stream| stream.receive());
    assert_eq!(update.unwrap_err().code(), Code::Unauthenticated);
}

#[test]
fn a_service_certificate_does_not_pass_as_an_agents() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    let pair = Material::read(host.read("ssl/web.pem").as_bytes()).unwrap();

    let signed = Client::connect(&master, Some((&pair.keys[0], &pair.certificates[0])))
        .and_then(|client| client.sign(&own_name(&master, "web1.example.com")));
    assert!(signed.is_err());
    assert_eq!(master.list("cert list").len(), 1);
}

#[test]
fn a_service_certificate_does_not_pass_as_the_masters() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    let port = certmine_tests::Port::reserve();
    host.write("fleet.crt", master.mine("ca/fleet"));
    let _server = host.service(&format!(
        "openssl s_server -accept {port} -www -alpn h2 -cert ssl/web.pem -cert_chain fleet.crt"
    ));
    port.wait_until_open();

    let options = format!("--pin {} --id web2.example.com --state-dir $DIR/state", master.pin());
    Host::new("web2.example.com")
        .run(&format!("join {port} {options}"))
        .fails()
        .says("certificate");
}

#[test]
fn the_fleet_ca_signs_nothing_for_services() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    host.write("fleet.crt", master.mine("ca/fleet"));
    assert!(!host.verify("ssl/web.crt", "fleet.crt", "").succeeded());

    master.make_csr("any", "-subj /CN=any.example.com");
    master.run("cert sign any.csr --ca fleet").fails().says("fleet");
    master.configure("[policy.link]\nca = 'fleet'\nnames = ['{id}']");
    master.run("check").fails().says("fleet");
    host.apply(&web("policy = 'link'")).fails();
}

#[test]
fn revoking_an_agent_ends_its_open_connection() {
    let master = Master::start();
    let client = Client::agent(&master, "web1.example.com");
    let request = own_name(&master, "web1.example.com");
    assert!(matches!(client.sign(&request), Ok(Outcome::Issued(_))));
    let mut stream = client.sync(&["partners/*"]).unwrap();
    stream.receive().unwrap();

    master.run("agent revoke web1.example.com").succeeds();
    assert_eq!(client.sign(&request).unwrap_err().code(), Code::Unauthenticated);
    master.publish_root("partners/acme");
    wait_for("the stream ends", || match stream.receive() {
        Ok(update) => {
            assert!(update.entries.iter().all(|entry| entry.name != "partners/acme"));
            None
        }
        Err(status) => Some(status),
    });
    assert_eq!(master.column("cert list", "state"), ["revoked"]);
}

#[test]
fn a_forgotten_key_cannot_speak_for_the_host_that_took_its_id() {
    let master = Master::start();
    let old = Client::agent(&master, "web1.example.com");
    master.run("agent forget web1.example.com").succeeds();
    master.enrol("web1.example.com").apply(WEB).succeeds();

    let signed = old.sign(&own_name(&master, "web1.example.com"));
    assert_eq!(signed.unwrap_err().code(), Code::Unauthenticated);
}

#[test]
fn a_revoked_host_is_told_so_and_cannot_join_again() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    master.run("agent revoke web1.example.com").succeeds();
    host.apply(WEB).fails().says("revoked");
    host.join(&master, &format!("--token {}", master.token("--id web1.example.com"))).fails();
    assert!(master.list("cert list").is_empty());
}
