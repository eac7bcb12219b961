//! Joining the fleet, by pin and approval or by token.

use std::sync::Barrier;
use std::thread;

use certmine_proto::enrol_reply::State;
use certmine_tests::{Client, Host, Master, Outcome, wait_until};
use serde_json::json;
use tonic::Code;

use crate::declarations::WEB;

const WEB1: &str = "web1.example.com";

fn ask(host: &Host, master: &Master) -> Outcome {
    host.join(master, &format!("--pin {}", master.pin()))
}

fn join(id: &str, master: &Master, token: &str) -> Outcome {
    Host::new(id).join(master, &format!("--token {token}"))
}

fn fingerprint(master: &Master, id: &str) -> String {
    master.agent(id)["fingerprint"].as_str().unwrap().into()
}

#[test]
fn a_host_with_the_pin_gets_nothing_until_an_operator_accepts_it() {
    let (master, host) = (Master::start(), Host::new(WEB1));
    ask(&host, &master).exits(3).says(&fingerprint(&master, WEB1));
    assert_eq!(master.agent(WEB1)["state"], "pending");
    host.apply(WEB).exits(3);
    assert!(!host.has("ssl/web.key"));

    master.run("agent accept web1.example.com").succeeds();
    host.run("apply").succeeds();
    assert_eq!(host.names("ssl/web.crt"), ["DNS:web1.example.com"]);
}

#[test]
fn a_waiting_join_and_a_waiting_daemon_both_hear_of_the_approval() {
    let master = Master::start();
    let (web1, web2) = (Host::new(WEB1), Host::new("web2.example.com"));
    let joining = web1.begin_join(&master, &format!("--pin {} --wait", master.pin()));
    ask(&web2, &master).exits(3);
    web2.configure(WEB);
    web2.start();
    wait_until("both have asked", || master.column("agent list", "state") == ["pending"; 2]);

    master.run("agent accept --all --yes").succeeds();
    joining.finish().succeeds();
    web2.wait_for_file("ssl/web.crt");
}

#[test]
fn a_wrong_pin_is_refused_and_the_right_one_works_afterwards() {
    let (master, stranger, host) = (Master::start(), Master::start(), Host::new(WEB1));
    host.join(&master, &format!("--pin {}", stranger.pin())).fails().says("pin");
    host.join(&master, &format!("--token {}", stranger.token("--id web1.example.com"))).fails();
    assert!(master.list("agent list").is_empty());

    ask(&host, &master).exits(3);
}

#[test]
fn there_is_no_trust_on_first_use() {
    let master = Master::start();
    Host::new(WEB1).join(&master, "").exits(2).says("--pin");
    assert!(master.list("agent list").is_empty());
}

#[test]
fn a_token_admits_and_labels_a_host_and_joining_again_is_harmless() {
    let (master, host) = (Master::start(), Host::new(WEB1));
    let token = master.token("--id web*.example.com --label role=web");
    host.write("token", format!("\u{feff}{token}\r\n"));
    host.join(&master, "--token-file token").succeeds();
    let agent = master.agent(WEB1);
    assert_eq!((&agent["state"], &agent["labels"]), (&json!("accepted"), &json!({"role": "web"})));

    let etc = host.snapshot("etc");
    host.join(&master, "--token-file token").succeeds();
    assert_eq!(host.snapshot("etc"), etc);
    assert_eq!(master.agent(WEB1)["fingerprint"], agent["fingerprint"]);
}

#[test]
fn a_token_that_is_used_up_expired_or_revoked_is_refused() {
    let master = Master::start();
    let revoked = master.token("--id *.example.com");
    master.run(&format!("token revoke {}", master.column("token list", "id")[0])).succeeds();
    join("a.example.com", &master, &revoked).fails().says("token");

    let twice = master.token("--id *.example.com --uses 2");
    join("b.example.com", &master, &twice).succeeds();
    join("c.example.com", &master, &twice).succeeds();
    join("d.example.com", &master, &twice).fails().says("token");
    assert_eq!(master.column("agent list", "id"), ["b.example.com", "c.example.com"]);

    let brief = master.token("--id *.example.com --uses 100000 --ttl 1s");
    let (client, mut ids) =
        (Client::anonymous(&master), (0..).map(|n| format!("n{n}.example.com")));
    wait_until("the token expires", || {
        client.enrol(&Client::new_key(), &ids.next().unwrap(), &brief).is_err()
    });
    join("e.example.com", &master, &brief).fails().says("token");
}

#[test]
fn a_token_admits_only_its_pattern_and_a_refusal_does_not_spend_it() {
    let master = Master::start();
    let token = master.token("--id web*.example.com");
    for id in ["db1.example.com", "web1.evil.example.com", "web1.example.com.evil.org"] {
        join(id, &master, &token).fails().says(id);
    }
    join(WEB1, &master, &token).succeeds();
    join("a.b.example.com", &master, &master.token("--id **.example.com")).succeeds();
}

#[test]
fn one_of_fifty_racing_hosts_gets_a_one_use_token() {
    let master = Master::start();
    let (token, start) = (master.token("--id *.example.com"), Barrier::new(50));
    let clients: Vec<_> = (0..50).map(|_| Client::anonymous(&master)).collect();
    let answers: Vec<_> = thread::scope(|scope| {
        let racers = clients.iter().enumerate().map(|(number, client)| {
            let (token, start, key) = (&token, &start, Client::new_key());
            scope.spawn(move || {
                start.wait();
                client.enrol(&key, &format!("web{number}.example.com"), token)
            })
        });
        racers.collect::<Vec<_>>().into_iter().map(|racer| racer.join().unwrap()).collect()
    });

    let admitted = answers.iter().flatten().filter(|reply| reply.state() == State::Accepted);
    let errors = answers.iter().filter_map(|answer| answer.as_ref().err());
    let refused = errors.filter(|status| status.code() == Code::PermissionDenied);
    assert_eq!((admitted.count(), refused.count()), (1, 49));
    assert_eq!(master.column("agent list", "state"), ["accepted"]);
}

#[test]
fn a_second_key_for_a_known_id_is_a_conflict_and_takes_nothing_over() {
    let master = Master::start();
    let host = master.enrol(WEB1);
    let original = fingerprint(&master, WEB1);

    // Another spelling is the same ID.
    let clone = Host::new("WEB1.Example.COM.");
    assert!(!ask(&clone, &master).succeeded());
    assert_eq!(master.column("agent list", "id"), [WEB1]);
    assert_eq!(master.agent(WEB1)["conflicts"].as_array().unwrap().len(), 1);

    master.run("agent accept --all --yes").succeeds();
    let token = master.token("--id web1.example.com");
    assert!(!clone.join(&master, &format!("--token {token}")).succeeded());
    assert!(!clone.apply(WEB).succeeded());
    assert!(!clone.has("ssl/web.crt"));
    assert_eq!(fingerprint(&master, WEB1), original);
    host.apply(WEB).succeeds();
}

#[test]
fn an_id_that_two_keys_claim_is_accepted_only_by_fingerprint() {
    let master = Master::start();
    let (squatter, host) = (Host::new(WEB1), Host::new(WEB1));
    ask(&squatter, &master).exits(3);
    let asked = ask(&host, &master).to_string();
    let mut shown = asked.split_whitespace().map(|word| word.trim_end_matches(['.', ',', ';']));
    let pin = master.pin();
    let genuine = shown.find(|word| word.starts_with("sha256:") && *word != pin).unwrap();
    ask(&Host::new("web2.example.com"), &master).exits(3);

    let _ = master.run("agent accept --all --yes");
    assert_eq!(master.agent("web2.example.com")["state"], "accepted");
    master.run("agent accept web1.example.com").fails().says("--fingerprint");
    master.run(&format!("agent accept {WEB1} --fingerprint {pin}")).fails();
    assert_eq!(master.agent(WEB1)["state"], "pending");

    master.run(&format!("agent accept {WEB1} --fingerprint {genuine}")).succeeds();
    host.apply(WEB).succeeds();
    assert!(!squatter.apply(WEB).succeeded());
}

#[test]
fn a_token_displaces_a_pending_claim() {
    let (master, squatter) = (Master::start(), Host::new(WEB1));
    ask(&squatter, &master).exits(3);
    master.enrol(WEB1).apply(WEB).succeeds();
    assert!(!squatter.apply(WEB).succeeded());
}

#[test]
fn a_rejected_host_stays_out_until_it_is_forgotten() {
    let (master, host) = (Master::start(), Host::new(WEB1));
    ask(&host, &master).exits(3);
    master.run("agent label web1.example.com role=web").succeeds();
    master.run("agent reject web1.example.com").succeeds();
    ask(&host, &master).fails().says("rejected");
    host.join(&master, &format!("--token {}", master.token("--id web1.example.com"))).fails();

    master.run("agent forget web1.example.com").succeeds();
    ask(&host, &master).exits(3);
    assert_eq!(master.agent(WEB1)["labels"], json!({}));
}

#[test]
fn an_id_is_never_an_address_a_wildcard_or_the_masters_name() {
    let master = Master::start();
    let client = Client::anonymous(&master);
    for id in ["127.0.0.1", "*.example.com", "PKI.example.com"] {
        ask(&Host::new(id), &master).exits(if id.starts_with("PKI") { 1 } else { 2 });
        assert!(client.enrol(&Client::new_key(), id, "").is_err(), "{id}");
    }
    assert!(master.list("agent list").is_empty());
}

#[test]
fn a_script_must_confirm_a_pattern_and_a_terminal_is_asked() {
    let master = Master::start();
    for id in ["db1.example.com", WEB1] {
        ask(&Host::new(id), &master).exits(3);
    }
    assert!(!master.run("agent accept web*").says("--yes").succeeded());
    let answering = |answer: &str| {
        master
            .sh(&format!("echo {answer} | script -qec \"certmine agent accept 'web*'\" /dev/null"))
    };
    answering("n").says(WEB1).never_says("db1");
    assert_eq!(master.column("agent list", "state"), ["pending"; 2]);

    answering("y").succeeds();
    assert_eq!(master.agent(WEB1)["state"], "accepted");
    assert_eq!(master.agent("db1.example.com")["state"], "pending");
}
