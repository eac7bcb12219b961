//! The audit log, and how long the store keeps things.

use certmine_tests::{Host, Master, Workstation, require_root, wait_for, wait_until};

use crate::declarations::{WEB, reviewed, web};

/// Changes the store of a stopped master, as someone with its disk could.
fn with_store<T>(master: &Master, change: impl FnOnce(&sled::Db) -> T) -> T {
    let store = wait_for("the store is free", || sled::open(master.path("state/store")).ok());
    let result = change(&store);
    store.flush().unwrap();
    result
}

fn event(seq: u64) -> String {
    format!("event/{seq:016x}")
}

fn edit(store: &sled::Db, seq: u64) {
    let mut stored = store.get(event(seq)).unwrap().unwrap().to_vec();
    let actor = stored.windows(5).position(|text| text == b"user:").unwrap();
    stored[actor] = b'U';
    store.insert(event(seq), stored).unwrap();
}

#[test]
fn an_event_names_the_user_behind_sudo() {
    require_root();
    let master = Master::start();
    master.sh("printf 65534 > /proc/self/loginuid; certmine token create --id a.test").succeeds();
    let event = master.find("events", "kind", "token.created");
    assert_eq!(event["actor"], "user:root (login nobody)");
    assert!(master.column("events", "actor").iter().all(|actor| actor.starts_with("user:")));
}

#[test]
fn verify_finds_an_edit_a_gap_and_a_cut_tail() {
    let master = Master::start();
    master.token("--id a.test");
    let chain = master.run("events verify --json").succeeds().json();
    let (last, head) = (chain["last"].as_u64().unwrap(), chain["head"].as_str().unwrap());
    assert_eq!(master.list("events").last().unwrap()["hash"], head);

    let after = |damage: &dyn Fn(&sled::Db), options: &str| {
        master.stop();
        master.sh("[ -d good ] || cp -a state good; rm -r state; cp -a good state").succeeds();
        with_store(&master, damage);
        master.serve();
        master.run(&format!("events verify {options}"))
    };
    let remove = |store: &sled::Db, seq| drop(store.remove(event(seq)).unwrap());
    let rewind = |store: &sled::Db| {
        // A head is the start of an event: a byte of the store's, the number and the hash.
        let previous = store.get(event(last - 1)).unwrap().unwrap();
        store.insert("meta/head", &previous[..41]).unwrap();
    };
    after(&|store| edit(store, 2), "").fails().says("event 2 has been changed");
    after(&|store| remove(store, 2), "").fails().says("event 2 is missing");
    after(&|store| remove(store, 1), "").fails().says("event 1 is missing");
    after(&|store| remove(store, last), "").fails().says(&format!("though {last} were written"));
    after(&rewind, "").fails().says("not its last event");
    let covered_up = |store: &sled::Db| {
        rewind(store);
        remove(store, last);
    };
    after(&covered_up, &format!("--includes {head}")).fails().says("rewritten");
    after(&|_| {}, &format!("--includes {head}")).succeeds().says(head);
}

#[test]
fn a_pruned_log_still_verifies_and_a_deletion_stays_on_record() {
    let master = Master::start_with("[retention]\nevents = '1s'");
    master.publish_root("partners/old");
    master.run("mine delete partners/old").succeeds();
    wait_until("the events are gone", || {
        !master.column("events", "subject").contains(&"partners/old".into())
    });
    master.kill();
    master.serve();
    assert!(master.run("events verify --json").succeeds().json()["first"].as_u64().unwrap() > 2);
    master.run("mine get partners/old").fails().says("was deleted");
}

#[test]
fn pruning_stops_at_a_changed_event() {
    let master = Master::start();
    master.stop();
    with_store(&master, |store| edit(store, 2));
    master.configure("[retention]\nevents = '1s'");
    master.serve();
    wait_until("pruning has failed", || master.log().contains("cannot prune"));
    master.run("events verify").fails().says("event 2 has been changed");
}

const BRIEF: &str = "
[retention]
certificates = '1s'
requests = '1s'
tokens = '1s'
pending = '1s'
[policy.brief]
ca = 'main'
names = ['{id}']
lifetime = '6s'
";

#[test]
fn pruning_keeps_the_way_to_an_older_certificate_that_is_still_valid() {
    let master = Master::start_with(BRIEF);
    let (host, other) = (master.enrol("web1.example.com"), master.enrol("web2.example.com"));
    host.apply(WEB).succeeds();
    let first = master.column("cert list", "serial").remove(0);
    for host in [&host, &other] {
        host.apply(&web("policy = 'brief'")).succeeds();
        host.apply(&web("key_type = 'ed25519'")).succeeds();
    }
    // Both brief ones have expired, and the second host's leads to nothing.
    wait_until("one is pruned", || master.list("cert list --agent web2.example.com").len() == 1);
    assert_eq!(master.list("cert list --agent web1.example.com").len(), 3);
    master.run("agent revoke web1.example.com").succeeds();
    assert_eq!(master.certificate(&first)["state"], "revoked");
}

#[test]
fn what_is_over_goes_and_what_still_has_an_effect_stays() {
    let master = Master::start_with(BRIEF);
    let [stuck, approved, denied, gone] =
        ["stuck", "approved", "denied", "gone"].map(|id| master.enrol(&format!("{id}.test")));
    stuck.apply(&web("policy = 'brief'")).succeeds();
    for (host, decision) in [(&approved, "approve"), (&denied, "deny")] {
        wait_until("the request is decided", || {
            host.apply(&reviewed("shop.test")).code != Some(3) || {
                let _ = master.run(&format!("request {decision} --all --yes"));
                false
            }
        });
    }
    gone.apply(&web("policy = 'brief'")).succeeds();
    gone.apply(&reviewed("shop.test")).exits(3);
    master.run("agent forget gone.test").succeeds();
    master.token("--id dead.test --ttl 1s");
    Host::new("stale.test").join(&master, &format!("--pin {}", master.pin())).exits(3);
    Workstation::new("stale").claim(&master);

    wait_until("all that is over has gone", || {
        let events = master.list("events");
        let pruned = |what: &&str| {
            events.iter().any(|event| event["kind"] == "store.pruned" && event["subject"] == *what)
        };
        ["certificates", "declarations", "tokens", "claims", "logins"].iter().all(pruned)
    });
    assert_eq!(master.column("cert list", "agent"), ["approved.test", "stuck.test"]);
    assert_eq!(master.column("request list", "state"), ["denied", "issued"]);
    assert_eq!(master.column("token list", "state"), ["used"; 4]);
    assert_eq!(master.column("agent list", "state"), ["accepted"; 3]);
    assert!(master.list("operator list").is_empty());
    master.run("status").says("has not been renewed");

    let approval = master.find("request list", "state", "issued");
    master.run(&format!("request withdraw {}", approval["id"])).succeeds();
    master.run("agent forget denied.test").succeeds();
    wait_until("the requests have gone", || master.list("request list").is_empty());
}
