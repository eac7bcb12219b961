//! Bare key pairs, and what hosts put in the mine.

use certmine_tests::{Host, Master, wait_until};

use crate::backup::{back_up, destroy_and_restore};
use crate::declarations::bundle;

const RULE: &str = "[publish.sa]\nagents = ['cp*.example.com']\n";
const PAIR: &str = r#"
[keypair.sa]
key_file = "$DIR/ssl/sa.key"
public_key_file = "$DIR/ssl/sa.pub"
reload = ["sh", "-c", "echo >> $DIR/reloads"]
"#;
const PUBLISH: &str = "[publish.sa]\nfrom = ['public_key:sa']\n";
const ENTRY: &str = "agent/cp1.example.com/sa";

fn publisher(master: &Master, id: &str) -> Host {
    let host = master.enrol(id);
    host.apply(&format!("{PAIR}{PUBLISH}")).succeeds().says(&format!("published agent/{id}/sa"));
    host
}

#[test]
fn a_key_pair_is_made_once_and_serves_as_a_source() {
    let master = Master::start();
    let host = master.enrol("cp1.example.com");
    let both = bundle("both", &["key:sa", "public_key:sa"]);
    host.apply(&format!("{both}{PAIR}")).succeeds().says("made a key");
    let public = host.sh("openssl pkey -pubout -in ssl/sa.key").text();
    assert_eq!(host.read("ssl/sa.pub").trim(), public);
    assert!(host.read("ssl/both.pem") == host.read("ssl/sa.key") + &host.read("ssl/sa.pub"));
    assert_eq!(
        ["sa.key", "both.pem", "sa.pub"].map(|file| host.mode(&format!("ssl/{file}"))),
        [0o600, 0o600, 0o644]
    );

    host.remove("ssl/sa.key");
    host.run("apply").succeeds();
    assert_eq!(host.sh("openssl pkey -pubout -in ssl/sa.key").text(), public);
    host.apply(&format!("{PAIR}key_type = 'ed25519'")).succeeds().says("made a key");
    host.sh("openssl pkey -pubin -text -in ssl/sa.pub").says("ED25519");
    host.apply("keypair.sa.absent = true").succeeds();
    assert!(!host.has("ssl/sa.key") && !host.has("state/declarations/keypair.sa.json"));
}

#[test]
fn a_key_in_place_becomes_the_pair() {
    let master = Master::start_with(RULE);
    let host = master.enrol("cp1.example.com");
    host.sh("openssl genrsa -traditional -out ssl/sa.key 2048").succeeds();
    let before = host.snapshot("ssl/sa.key");
    host.apply(&format!("{PAIR}{PUBLISH}")).succeeds().says("adopted");
    assert_eq!((host.snapshot("ssl/sa.key"), host.lines("reloads")), (before, 0));
    assert_eq!(master.mine(ENTRY).trim(), host.sh("openssl pkey -pubout -in ssl/sa.key").text());
}

#[test]
fn other_hosts_follow_what_is_published_until_it_goes() {
    let master = Master::start_with(RULE);
    let [first, second, third] =
        [1, 2, 3].map(|n| publisher(&master, &format!("cp{n}.example.com")));
    let reader = master.enrol("web1.example.com");
    reader.apply(&bundle("keys", &["mine:agent/*/sa"])).succeeds();
    reader.start();
    let has = |key: &str| reader.holds("ssl/keys.pem", key);
    let old = first.read("ssl/sa.pub");
    assert!(has(&old));

    first.apply(&format!("{PUBLISH}{PAIR}key_type = 'ecdsa-p384'")).succeeds();
    let keys = [&first, &second, &third].map(|host| host.read("ssl/sa.pub"));
    wait_until("the new key has replaced the old", || {
        keys.iter().all(|key| has(key)) && !has(&old)
    });

    first.apply("publish.sa.absent = true").succeeds().says("withdrew");
    master.run("agent revoke cp2.example.com --yes").succeeds();
    wait_until("two keys are gone", || reader.read("ssl/keys.pem") == keys[2]);
    master.run("agent forget cp3.example.com --yes").succeeds();
    wait_until("the last key is gone", || reader.read("ssl/keys.pem").is_empty());
}

#[test]
fn nothing_is_sent_again_unless_the_master_lacks_it() {
    let master = Master::start_with(RULE);
    let host = master.enrol("cp1.example.com");
    back_up(&master);
    host.apply(&format!("{PAIR}{PUBLISH}")).succeeds();

    // Without the rule, any call would be refused.
    master.stop();
    master.configure("");
    master.serve();
    assert_eq!(host.run("apply --json").succeeds().json()["changed"], false);

    destroy_and_restore(&master);
    host.run("apply").succeeds().says("published");
    assert_eq!(master.mine(ENTRY), host.read("ssl/sa.pub"));
}

#[test]
fn only_an_admitted_host_publishes() {
    let master = Master::start_with("[publish.sa]\nlabels = { role = 'cp' }");
    let host = master.enrol("cp1.example.com");
    host.apply(&format!("{PAIR}[publish.other]\nfrom = ['public_key:sa']"))
        .fails()
        .says("no [publish.other]");
    host.apply(&format!("{PAIR}{PUBLISH}")).fails().says("role=cp");
    master.run(&format!("mine get {ENTRY}")).fails();

    host.start();
    master.wait_until_connected(&host.name);
    master.run("agent label cp1.example.com role=cp --yes").succeeds();
    wait_until("it is published", || master.run(&format!("mine get {ENTRY}")).succeeded());
}

#[test]
fn a_local_ca_is_published_but_never_a_key_a_leaf_or_too_much() {
    let master = Master::start_with(RULE);
    let host = master.enrol("cp1.example.com");
    let root = host.make_root("local");
    let from = |source: &str| format!("cert.web = {{}}\npublish.sa.from = ['{source}']");
    host.apply(&from("file:$DIR/local.crt")).succeeds();

    host.sh("cat local.crt local.key > both.pem").succeeds();
    host.apply(&from("file:$DIR/both.pem")).fails().says("never leaves this host");
    host.apply(&from("key:web")).fails().says("use public_key:web");
    host.apply(&from("cert:web")).fails().says("not a CA certificate");
    host.sh("openssl req -x509 -key local.key -subj /CN=big -out big.crt -addext nsComment=$(printf %060000d 0)")
        .succeeds();
    host.apply(&from("file:$DIR/big.crt")).fails().says("64 KiB");
    assert_eq!(master.mine(ENTRY), root);
}
