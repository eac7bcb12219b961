//! The self-signed pair that stands in before a first certificate.

use certmine_tests::{Balancer, Host, Master};

const FILE: &str = "ssl/web.pem";
const KEYS: &str = "policy = 'reviewed'\nplaceholder = true";
const SPLIT: &str = "
    [cert.web]
    policy = 'reviewed'
    placeholder = true
    key_file = '$DIR/ssl/web.key'
    cert_file = '$DIR/ssl/web.crt'
    ca_file = '$DIR/ssl/ca.crt'
";

#[test]
fn haproxy_starts_on_a_placeholder_that_never_counts_as_a_certificate() {
    let master = Master::start();
    let host = &master.enrol("lb.example.com");
    let mut balancer = Balancer::new(host, "$DIR/ssl/web.pem");
    host.configure(&balancer.declaration(KEYS));
    host.run("apply --dry-run").says("placeholder");
    assert!(!host.has(FILE));
    host.run("apply").exits(3).says("placeholder");
    assert_eq!((host.mode(FILE), host.names(FILE)), (0o600, vec!["DNS:lb.example.com".into()]));
    balancer.run();

    let (before, worker) = (host.snapshot("ssl"), balancer.worker());
    let web = &host.run("apply --json").exits(3).json()["declarations"][0];
    assert!(web["placeholder"] == true && web["changed"] == false, "{web}");
    assert!(web["serial"].is_null() && web["served"].is_null() && web["not_adopted"].is_null());
    assert!(host.snapshot("ssl") == before && master.list("cert list").is_empty());

    master.run("request approve --all --yes").succeeds();
    host.apply(&balancer.declaration(&format!("{KEYS}\ncheck = ['false']")))
        .fails()
        .says("installed, but")
        .never_says("backed up");
    host.apply(&balancer.declaration(KEYS)).succeeds().never_says("placeholder");
    assert_eq!(master.certificate(&balancer.served())["state"], "served");
    assert!(balancer.worker() == worker && !host.has("state/backups"));

    // With a certificate in hand, a lost file gets that back.
    let real = host.read(FILE);
    host.remove(FILE);
    host.run("apply").succeeds();
    assert_eq!(host.read(FILE), real);
}

#[test]
fn a_placeholder_needs_no_acceptance_and_is_kept_whole_and_valid() {
    let (master, host) = (Master::start(), Host::new("lb.example.com"));
    host.join(&master, &format!("--pin {}", master.pin())).exits(3);
    host.configure(SPLIT);
    host.start();
    host.wait_for_file("ssl/web.key");
    host.stop();
    assert!(!host.has("ssl/ca.crt"));
    assert_eq!([host.mode("ssl/web.key"), host.mode("ssl/web.crt")], [0o600, 0o644]);

    let (first, first_key) = (host.read("ssl/web.crt"), host.read("ssl/web.key"));
    let renews = || {
        let old = host.read("ssl/web.crt");
        host.run("apply").says("updated");
        assert!(host.read("ssl/web.crt") != old && host.is_pair("ssl/web.key", "ssl/web.crt"));
    };
    host.remove("ssl/web.key");
    renews();
    // As after a crash between the two renames.
    host.write("ssl/web.crt", first);
    renews();
    master.stop();
    host.set_clock("+25h");
    renews();
    assert!(!host.stores("state", first_key.as_bytes()));
}

#[test]
fn a_placeholder_replaces_no_real_file() {
    let master = Master::start();
    let host = master.enrol("lb.example.com");
    host.make_root("own");
    host.sh("cp own.key ssl/web.key").succeeds();
    let before = host.snapshot("ssl");
    host.apply(SPLIT).exits(3).never_says("placeholder");
    assert_eq!(host.snapshot("ssl"), before);

    // One that somebody has added to is theirs.
    host.remove("ssl/web.key");
    host.run("apply").exits(3).says("placeholder");
    host.sh("cat own.crt >> ssl/web.crt; rm ssl/web.key").succeeds();
    let edited = host.read("ssl/web.crt");
    host.run("apply").exits(3).never_says("stands in");
    master.run("request approve --all --yes").succeeds();
    host.run("apply").succeeds().says("backed up");
    assert!(host.stores("state/backups", edited.as_bytes()));
}
