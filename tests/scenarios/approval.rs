//! Requests that wait for an operator.

use certmine_tests::{Master, wait_for};
use serde_json::json;

use crate::declarations::reviewed;

/// The ID of the one request that waits.
pub(crate) fn pending(master: &Master) -> String {
    wait_for("a request waits", || {
        master.find("request list", "state", "pending")["id"].as_str().map(String::from)
    })
}

#[test]
fn an_approval_reaches_the_waiting_agent() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.configure(&reviewed("*.example.com"));
    host.start();
    let id = pending(&master);
    let request = master.find("request list", "id", &id);
    assert_eq!(
        json!([request["agent"], request["policy"], request["names"]]),
        json!(["web1.example.com", "reviewed", ["*.example.com"]])
    );
    master.run(&format!("request show {id}")).succeeds().says("*.example.com");
    assert!(!host.has("ssl/web.key"));

    master.run(&format!("request approve {id}")).succeeds();
    host.wait_for_file("reloads");
    assert_eq!(host.names("ssl/web.crt"), ["DNS:*.example.com"]);
    assert_eq!(master.column("request list", "state"), ["issued"]);
}

#[test]
fn approving_all_of_an_empty_queue_succeeds() {
    let master = Master::start();
    master.run("request approve --all").succeeds();
    master.run("request approve --all --yes").succeeds();
    master.run("agent accept --all --yes").succeeds();
    master.run("request approve 0123456789ab").fails().says("0123456789ab");
}

#[test]
fn asking_again_adds_nothing_to_the_queue() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(&reviewed("shop.example.com")).exits(3).says(&pending(&master));
    host.run("apply").exits(3);
    assert_eq!(master.column("request list", "state"), ["pending"]);

    master.run("request approve --all --yes").succeeds();
    host.run("apply").succeeds();
    assert_eq!(master.list("cert list").len(), 1);
}

#[test]
fn a_denial_reaches_the_host_and_stands() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(&reviewed("bank.example.org")).exits(3);
    master.run(&format!("request deny {}", pending(&master))).succeeds();

    host.run("apply").fails().says("denied");
    host.run("apply").fails();
    assert_eq!(master.column("request list", "state"), ["denied"]);
    assert!(master.list("cert list").is_empty());
}

#[test]
fn an_approval_covers_the_same_request_again_until_it_is_withdrawn() {
    let master = Master::start();
    let (host, other) = (master.enrol("web1.example.com"), master.enrol("web2.example.com"));
    let with_key = |key: &str| format!("{}key_type = '{key}'", reviewed("shop.example.com"));
    host.apply(&with_key("ecdsa-p256")).exits(3);
    let id = pending(&master);
    master.run(&format!("request approve {id}")).succeeds();
    host.run("apply").succeeds();

    host.apply(&with_key("ecdsa-p384")).succeeds();
    other.apply(&with_key("ecdsa-p256")).exits(3);
    host.apply(&reviewed("pay.example.com")).exits(3);
    host.apply(&format!("{}subject = 'CN=root'", reviewed("shop.example.com"))).exits(3);

    master.run(&format!("request withdraw {id}")).succeeds();
    host.apply(&with_key("ed25519")).exits(3);
}

#[test]
fn a_request_is_not_issued_once_its_agent_is_revoked() {
    let master = Master::start();
    master.enrol("web1.example.com").apply(&reviewed("shop.example.com")).exits(3);
    let id = pending(&master);
    master.run("agent revoke web1.example.com").succeeds();

    master.run(&format!("request approve {id}")).fails();
    assert!(master.list("cert list").is_empty());
}

#[test]
fn an_approval_is_checked_against_the_policy_of_the_day() {
    let policy = |names: &str| format!("[policy.shop]\nca = 'main'\napproval = 'manual'\n{names}");
    let master = Master::start_with(&policy("names = ['*.shop.example.com']"));
    let host = master.enrol("web1.example.com");
    let asking = |name: &str| reviewed(name).replace("reviewed", "shop");
    host.apply(&asking("bank.example.org")).fails().says("bank.example.org");
    host.apply(&asking("pay.shop.example.com")).exits(3);

    master.stop();
    master.configure(&policy("names = ['www.shop.example.com']"));
    master.serve();
    let approval = master.run(&format!("request approve {}", pending(&master)));
    approval.fails().says("pay.shop.example.com");
    assert!(master.list("cert list").is_empty());
}
