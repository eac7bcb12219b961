//! Who gets which names. A host's own word grants nothing.

use std::time::Duration;

use certmine_proto::sign_reply::Outcome;
use certmine_tests::{Client, Master};

use crate::declarations::{WEB, web};

const SHOP: &str = r#"
[policy.shop]
ca = "main"
agents = ["web*.example.com"]
names = ["{id}", "{short_id}.internal", "*.svc.example.com"]
wildcards = ["*.apps.example.com"]
ips = ["{peer_ip}", "10.0.0.0/24"]
uris = ["spiffe://example.com/{id}"]
subject = { CN = ["system:node:{id}"], O = ["system:nodes", "shop"] }
"#;

fn shop(more: &str) -> String {
    web(&format!("policy = 'shop'\n{more}"))
}

/// Why the master refuses a CSR that OpenSSL made with these options.
#[track_caller]
fn refusal(master: &Master, client: &Client, policy: &str, options: &str) -> String {
    match client.sign(&Client::sign_request(policy, master.make_csr("odd", options))) {
        Ok(Outcome::Refused(reason)) => reason,
        Err(status) => status.message().into(),
        Ok(other) => panic!("`{options}` was not refused: {other:?}"),
    }
}

#[test]
fn by_default_a_host_gets_its_own_name_and_no_other() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    for foreign in ["web2.example.com", "*.example.com", "127.0.0.1", "spiffe://example.com/x"] {
        let outcome = host.apply(&web(&format!("names = ['{{id}}', '{foreign}']")));
        outcome.fails().says("policy host").says(foreign);
    }
    assert!(master.list("cert list").is_empty());
    assert!(!host.has("ssl/web.key"));

    host.apply(&web("names = ['WEB1.Example.com.']")).succeeds();
    assert_eq!(host.names("ssl/web.crt"), ["DNS:web1.example.com"]);
}

#[test]
fn a_policy_grants_every_kind_of_name_and_a_subject() {
    let master = Master::start_with(SHOP);
    let host = master.enrol("web1.example.com");
    host.apply(&shop(
        r#"names = ["{id}", "web1.internal", "cart.svc.example.com", "*.apps.example.com",
                    "127.0.0.1", "10.0.0.7", "spiffe://example.com/{id}"]
           subject = "CN=system:node:{id},O=system:nodes,O=shop""#,
    ))
    .succeeds();

    let expected = [
        "DNS:*.apps.example.com",
        "DNS:cart.svc.example.com",
        "DNS:web1.example.com",
        "DNS:web1.internal",
        "IP Address:10.0.0.7",
        "IP Address:127.0.0.1",
        "URI:spiffe://example.com/web1.example.com",
    ];
    assert_eq!(host.names("ssl/web.crt"), expected);
    let subject = host.x509("ssl/web.crt", "-subject");
    for attribute in ["CN=system:node:web1.example.com", "O=system:nodes", "O=shop"] {
        assert!(subject.contains(attribute), "{subject}");
    }
}

#[test]
fn a_near_miss_is_refused_with_the_policy_and_the_value() {
    let master = Master::start_with(SHOP);
    let host = master.enrol("web1.example.com");
    for name in [
        "web2.internal",
        "svc.example.com",
        "a.b.svc.example.com",
        "*.svc.example.com",
        "one.apps.example.com",
        "10.0.1.7",
        "127.0.0.2",
        "spiffe://example.com/web2.example.com",
    ] {
        host.apply(&shop(&format!("names = ['{{id}}', '{name}']"))).fails().says("shop").says(name);
    }
    for (subject, value) in [
        ("CN={id},O=system:masters", "system:masters"),
        ("CN={id},OU=finance", "finance"),
        ("CN=system:node:web2.example.com", "system:node:web2.example.com"),
    ] {
        host.apply(&shop(&format!("subject = '{subject}'"))).fails().says("shop").says(value);
    }
    assert!(master.list("cert list").is_empty());
}

#[test]
fn a_policy_applies_only_to_its_agents_and_to_labels_that_an_operator_set() {
    let master = Master::start_with(
        "[policy.shop]
         ca = 'main'
         agents = ['web*.example.com']
         labels = { role = 'web' }
         names = ['{label.site}.example.com']",
    );
    let (web1, db1) = (master.enrol("web1.example.com"), master.enrol("db1.example.com"));
    let paris = shop("names = ['paris.example.com']");
    master.run("agent label db1.example.com role=web site=paris").succeeds();
    db1.apply(&paris).fails().says("shop");
    web1.apply(&paris).fails().says("shop");

    // The daemon is told when a refused request is worth another try.
    web1.start();
    master.wait_until_connected("web1.example.com");
    master.run("agent label web1.example.com role=web site=paris").succeeds();
    web1.wait_for_file("ssl/web.crt");
    web1.stop();

    // A label's value is never a pattern.
    master.run("agent label web1.example.com site=*").succeeds();
    web1.apply(&shop("names = ['rome.example.com']")).fails().says("rome.example.com");
    master.run("agent label web1.example.com site=rome role-").succeeds();
    web1.run("apply").fails().says("shop");
}

#[test]
fn the_id_comes_from_the_connection_and_not_from_the_request() {
    let master = Master::start();
    master.enrol("db1.example.com");
    let client = Client::agent(&master, "web1.example.com");
    let reason = refusal(&master, &client, "host", "-subj /CN=db1.example.com");
    assert!(reason.contains("db1.example.com") && reason.contains("host"), "{reason}");
}

#[test]
fn a_foreign_attribute_or_type_of_name_is_refused_and_never_dropped() {
    let master = Master::start_with(SHOP);
    let client = Client::agent(&master, "web1.example.com");
    for (subject, extra, named) in [
        ("/CN=web1.example.com/emailAddress=ceo@example.com", "", "ceo@example.com"),
        ("/CN=web1.example.com/UID=root", "", "UID"),
        ("/CN=web1.example.com/CN=admin", "", "admin"),
        ("/CN=web1.example.com+OU=finance", "", "finance"),
        ("/CN=web1.example.com/jurisdictionL=Paris", "", "1.3.6.1.4.1.311.60.2.1.1"),
        ("/CN=web1.example.com", ",email:ceo@example.com", "ceo@example.com"),
        (
            "/CN=web1.example.com",
            ",otherName:msUPN;UTF8:admin@example.com",
            "1.3.6.1.4.1.311.20.2.3",
        ),
        ("/CN=web1.example.com", ",RID:1.2.3.4", "1.2.3.4"),
    ] {
        let options =
            format!("-subj '{subject}' -addext 'subjectAltName=DNS:web1.example.com{extra}'");
        let reason = refusal(&master, &client, "shop", &options);
        assert!(reason.contains(named), "{options}: {reason}");
    }
    assert!(master.list("cert list").is_empty());
}

#[test]
fn a_request_with_a_forged_signature_is_refused() {
    let master = Master::start();
    let client = Client::agent(&master, "web1.example.com");
    let mut csr = master.make_csr("own", "-subj /CN=web1.example.com");
    *csr.last_mut().unwrap() ^= 1;
    let answer = client.sign(&Client::sign_request("host", csr));
    assert!(format!("{answer:?}").contains("signature"), "{answer:?}");
    assert!(master.list("cert list").is_empty());
}

#[test]
fn usages_and_lifetime_come_from_the_policy() {
    let master = Master::start_with(
        "[policy.shop]\nca = 'main'\nnames = ['{id}']\nusages = ['client']\nlifetime = '2h'",
    );
    let host = master.enrol("web1.example.com");
    let outlives = |time: Duration| {
        host.sh(&format!("openssl x509 -in ssl/web.crt -checkend {}", time.as_secs())).succeeded()
    };
    host.apply(WEB).succeeds();
    assert!(
        outlives(Duration::from_hours(30 * 24 - 1)) && !outlives(Duration::from_hours(30 * 24 + 1))
    );

    host.apply(&shop("")).succeeds();
    assert!(outlives(Duration::from_mins(110)) && !outlives(Duration::from_mins(121)));
    host.verify("ssl/web.crt", "ssl/ca.crt", "-purpose sslclient").succeeds();
    assert!(!host.verify("ssl/web.crt", "ssl/ca.crt", "-purpose sslserver").succeeded());
}

#[test]
fn any_name_needs_manual_approval() {
    let master = Master::start();
    master.configure("[policy.open]\nca = 'main'\nany_name = true");
    master.run("check").fails().says("any_name").says("manual");
}

#[test]
fn a_host_that_waits_for_its_policys_ca_is_served_once_that_is_made() {
    let master = Master::start_with("[policy.shop]\nca = 'retail'\nnames = ['{id}']");
    let host = master.enrol("web1.example.com");
    host.apply(&shop("")).fails().says("retail");
    host.start();
    master.wait_until_connected("web1.example.com");

    master.run("ca create retail").succeeds();
    host.wait_until_holds("ssl/ca.crt", &master.mine("ca/retail"));
}
