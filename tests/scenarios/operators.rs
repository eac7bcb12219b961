//! The `certmine` command from other machines, and `policy test`.

use certmine_tests::{Host, Master, Workstation, wait_until};

use crate::approval::pending;
use crate::declarations::{WEB, reviewed, web};

#[test]
fn an_approver_logs_in_and_decides_under_their_own_name() {
    let (master, alice) = (Master::start(), Workstation::new("alice"));
    let key = alice.claim(&master);
    assert_eq!((alice.mode(Workstation::LOGIN), alice.mode(".config/certmine")), (0o600, 0o700));
    alice.run("status").fails().says("pending").says(&key);
    let other = Workstation::new("alice").claim(&master);
    assert_eq!(master.column("operator list", "state"), ["pending", "pending"]);

    let accept = |name: &str, key: &str| {
        master.run(&format!("operator accept {name} --role approver --fingerprint {key}"))
    };
    accept("alcie", &key).fails().says("has not claimed");
    accept("alice", &key).succeeds();
    accept("alice", &other).fails().says("another key");
    assert_eq!(master.column("operator list", "fingerprint"), [key]);
    alice.login(&master, "").succeeds().says("approver");

    let host = Host::new("web1.example.com");
    host.join(&master, &format!("--pin {}", master.pin())).exits(3);
    alice.run("agent accept web1.example.com").succeeds();
    host.apply(&reviewed("shop.example.com")).exits(3);
    alice.run(&format!("request approve {}", pending(&master))).succeeds();
    host.run("apply").succeeds();
    for kind in ["agent.accepted", "request.approved", "cert.issued"] {
        assert_eq!(master.find("events", "kind", kind)["actor"], "operator:alice", "{kind}");
    }

    alice.run("agent label web1.example.com role=web").fails().says("needs the role admin");
    alice.run("operator role alice admin").fails().says("needs the role admin");
    master.run("operator role alice admin").succeeds();
    alice.run("agent label web1.example.com role=web").succeeds();
}

#[test]
fn an_approver_cannot_move_an_admins_labels_to_another_key() {
    let master = Master::start();
    for host in [Host::new("db.test"), Host::new("db.test")] {
        host.join(&master, &format!("--pin {}", master.pin())).exits(3);
    }
    master.run("agent label db.test role=db").succeeds();
    let rival = &master.agent("db.test")["conflicts"][0]["fingerprint"];
    let alice = Workstation::accepted(&master, "alice", "approver");
    alice.run(&format!("agent accept --fingerprint {rival}")).succeeds().says("without the labels");
    assert_eq!(master.agent("db.test")["labels"], serde_json::json!({}));
}

#[test]
fn a_wrong_pin_or_a_damaged_login_loses_nothing() {
    let master = Master::start();
    let alice = Workstation::accepted(&master, "alice", "viewer");
    let (saved, wrong) = (alice.read(Workstation::LOGIN), "0".repeat(64));
    alice.run(&format!("login {} --pin {wrong} --name alice", master.port)).fails().says("pin");
    assert_eq!(alice.read(Workstation::LOGIN), saved);
    // A configuration that is named outranks the login.
    alice.run("status --config none.toml").fails().says("none.toml");

    alice.write(Workstation::LOGIN, &saved[..saved.len() / 2]);
    alice.run("status").fails().says("damaged");
    alice.login(&master, "").fails().says("damaged");
    alice.write("copy.json", saved);
    alice.run("status --login copy.json").succeeds();
}

#[test]
fn a_revocation_ends_streams_and_the_key_never_returns() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    let alice = Workstation::accepted(&master, "alice", "admin");
    let follow = alice.spawn("events --follow --json");
    let wait = alice.spawn("cert renew --all --yes --wait --timeout 1h");
    wait_until("both run", || {
        follow.stdout().contains("cert.renewal_ordered") && wait.stdout().contains("is to renew")
    });
    master.run("operator revoke alice").succeeds();
    follow.finish().fails().says("alice is revoked");
    wait.finish().fails().says("alice is revoked");
    alice.login(&master, "").fails().says("revoked");

    let old = master.column("operator list", "fingerprint").remove(0);
    Workstation::accepted(&master, "alice", "admin").run("operator revoke alice").succeeds();
    master.run(&format!("operator accept alice --role admin --fingerprint {old}")).fails();
    alice.run("status").fails().says("revoked");
}

#[test]
fn rotations_of_the_fleet_ca_lock_no_operator_out() {
    let master = Master::start();
    let [away, new] = ["away", "new"].map(|name| Workstation::accepted(&master, name, "viewer"));
    away.run("status").succeeds();
    for _ in 0..2 {
        master.run("ca rotate fleet --auto-continue --wait").succeeds();
    }
    // One knows the first root, and the other only its pin.
    for operator in [away, new] {
        wait_until("the operator is back", || operator.run("status").has(&master.pin()));
    }
}

#[test]
fn a_trial_answers_as_a_real_request_is_answered_and_leaves_no_trace() {
    let master = Master::start_with(
        "[policy.web]\nca = 'main'\nlabels = { role = 'web' }\nnames = ['*.svc.test']\nips = ['{peer_ip}']",
    );
    let host = master.enrol("web1.example.com");
    let test = |rest: &str| master.run(&format!("policy test --agent web1.example.com {rest}"));
    test("--policy web a.svc.test").fails().says("role=web");
    master.run("agent label web1.example.com role=web").succeeds();
    let before = master.list("events");
    test("").succeeds().says("web1.example.com from the CA main, for 30d");
    test("--policy web A.svc.test. 127.0.0.1").succeeds();
    test("--policy web a.svc.test 127.0.0.1 --from 10.0.0.1").fails().says("`ips`");
    test("--policy web a.svc.test --subject O=Other").fails().says("`subject`");
    test("--policy wbe").fails().says("no policy wbe");
    test("--policy reviewed shop.test").exits(3);
    let refusal = test("--policy web a.b.svc.test --json").fails().json();
    assert_eq!(master.list("events"), before);
    assert!(master.list("cert list").is_empty() && master.list("request list").is_empty());

    let declared = web("policy = 'web'\nnames = ['a.b.svc.test']");
    host.apply(&declared).fails().says(refusal["message"].as_str().unwrap());
    host.apply(&reviewed("shop.test")).exits(3);
    master.run("request approve --all --yes").succeeds();
    test("--policy reviewed shop.test").succeeds();
    master.run("agent revoke web1.example.com").succeeds();
    test("").fails().says("revoked");
}
