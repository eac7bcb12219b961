//! HAProxy's runtime API as a declaration's reload step.

use std::array;

use certmine_tests::{Balancer, Host, Master, Port, Traffic, wait_until};

const FILE: &str = "ssl/web.pem";
const RENEW: &str = "cert renew --all --yes";

/// Serving a certificate that the agent has settled on, with `more` keys.
fn balancer<'a>(host: &'a Host, more: &str) -> Balancer<'a> {
    let mut balancer = Balancer::new(host, "$DIR/ssl/web.pem");
    host.apply(&format!("[cert.web]\nall_file = '$DIR/{FILE}'\n{more}")).succeeds();
    balancer.run();
    host.apply(&balancer.declaration(more)).succeeds().says("served");
    balancer
}

/// A bundle of `other.crt` and `other.key`, which HAProxy knows as `path`.
fn assembled(path: &str) -> String {
    format!(
        "[bundle.other]
         file = '$DIR/ssl/other.pem'
         from = ['file:$DIR/other.crt', 'file:$DIR/other.key']
         haproxy_socket = '$DIR/admin.sock'
         haproxy_path = '{path}'"
    )
}

#[test]
fn a_group_renews_under_load_with_no_failed_request_and_no_new_process() {
    let master = Master::start_with(
        "policy.shop = { ca = 'main', names = ['shop.example.com'] }
         group.lb.agents = ['lb*.example.com']",
    );
    let hosts: [_; 2] = array::from_fn(|index| master.enrol(&format!("lb{index}.example.com")));
    let more = "policy = 'shop'\nnames = ['shop.example.com']\nreload_group = 'lb'";
    let mut balancers = hosts.each_ref().map(|host| balancer(host, more));
    hosts.iter().for_each(Host::start);
    let before = balancers.each_ref().map(|balancer| (balancer.served(), balancer.worker()));

    let traffic = Traffic::public(&master.mine("ca/main"), "shop.example.com", &balancers).flows();
    master.run(&format!("{RENEW} --wait")).succeeds();
    drop(traffic.flows());
    for (balancer, (old, worker)) in balancers.iter_mut().zip(before) {
        let new = balancer.host.serial(FILE);
        assert_ne!(new, old);
        assert_eq!((balancer.served(), balancer.worker()), (new.clone(), worker));
        master.wait_for_state(&new, "served");
        balancer.run();
        assert_eq!(balancer.served(), new);
    }
}

#[test]
fn a_wrong_socket_or_path_names_its_fix_and_leaves_the_old_certificate() {
    let master = Master::start();
    let host = &master.enrol("lb.example.com");
    let balancer = balancer(host, "");
    let (old, right) = (host.read(FILE), balancer.declaration(""));
    master.run(RENEW).succeeds();
    for (wrong, fix) in [
        (right.replace("admin.sock", "stats.sock"), "add `level admin`"),
        (right.replace("admin.sock", "master.sock"), "not its master socket"),
        (right.replace("admin.sock", "no.sock"), "names its `stats socket`"),
        (balancer.declaration("haproxy_path = '/web.pem'"), "set `haproxy_path`"),
    ] {
        host.apply(&wrong).fails().says(fix).says("rolled back");
        assert_eq!(host.read(FILE), old);
    }
    host.apply(&right).succeeds().says("reloaded");
    assert!(host.read(FILE) != old && balancer.served() == host.serial(FILE));
    host.run("apply").succeeds().says("unchanged");
}

#[test]
fn a_failed_check_commits_nothing_and_a_failed_verify_commits_the_old_file() {
    let master = Master::start();
    let host = &master.enrol("lb.example.com");
    let mut balancer = balancer(host, "");
    // A frontend with a copy, which no commit reaches.
    let stale = Port::reserve();
    host.sh("cp ssl/web.pem copy.pem").succeeds();
    balancer.serve(&stale, "$DIR/copy.pem");
    balancer.run();
    let old = balancer.served();
    master.run(RENEW).succeeds();

    let elsewhere = balancer.declaration("verify_timeout = '3s'");
    for (declaration, cause) in [
        (balancer.declaration("check = ['false']"), "the check"),
        (elsewhere.replace(&balancer.port.to_string(), &stale.to_string()), "another certificate"),
    ] {
        host.apply(&declaration).fails().says(cause).says("rolled back");
        assert_eq!([balancer.served(), host.serial(FILE)], [old.as_str(); 2]);
    }
}

#[test]
fn a_commit_that_a_crash_cut_short_is_finished() {
    let master = Master::start();
    let host = &master.enrol("lb.example.com");
    let balancer = balancer(host, "");
    let old = balancer.served();
    master.run(RENEW).succeeds();
    let crash = balancer.declaration("check = ['sh', '-c', 'kill -KILL $PPID']");
    assert_eq!(host.apply(&crash).code, None);
    let staged = balancer.ask(&format!("set ssl cert $DIR/{FILE} <<\n{}", host.read(FILE)));
    assert!(staged.contains("Transaction created") && balancer.served() == old);

    host.apply(&balancer.declaration("")).succeeds().says("reloaded");
    assert!(host.serial(FILE) != old && balancer.served() == host.serial(FILE));
}

#[test]
fn somebody_elses_transaction_is_left_alone() {
    let master = Master::start();
    let host = &master.enrol("lb.example.com");
    let mut balancer = balancer(host, "");
    let port = Port::reserve();
    host.make_root("other");
    host.sh("cat other.crt other.key > other.pem").succeeds();
    balancer.serve(&port, "$DIR/other.pem");
    balancer.run();
    balancer.ask(&format!("set ssl cert $DIR/other.pem <<\n{}", host.read("other.pem")));
    let staged = balancer.ask("show ssl cert *$DIR/other.pem");
    assert!(staged.contains("CN=other"));

    master.run(RENEW).succeeds();
    let fix = host.expand("abort ssl cert $DIR/other.pem");
    host.run("apply").fails().says(&fix).says("rolled back");
    assert_eq!(balancer.ask("show ssl cert *$DIR/other.pem"), staged);
    balancer.ask(&fix);
    host.run("apply").succeeds().says("reloaded");
}

#[test]
fn a_pair_from_files_is_loaded_as_saved_and_what_haproxy_cannot_take_is_rolled_back() {
    let master = Master::start();
    let host = &master.enrol("lb.example.com");
    let path = "$DIR/a b;disable frontend x.pem";
    let mut balancer = Balancer::new(host, path);
    host.make_root("other");
    host.sh(&format!("cat other.crt other.key > '{path}'")).succeeds();
    balancer.run();

    host.make_root("other");
    host.sh(r"sed -i 's/$/\r/; s/^-----END.*/&\n\n/' other.crt other.key").succeeds();
    host.apply(&assembled(path)).succeeds().says("reloaded");
    let (good, key) = (host.read("ssl/other.pem"), host.read("other.key"));
    let refused = |cause: &str| {
        let outcome = host.run("apply");
        outcome.fails().says(cause).says("rolled back");
        key.lines().filter(|line| line.len() > 40).for_each(|line| _ = outcome.never_says(line));
        assert_eq!(host.read("ssl/other.pem"), good);
        assert_eq!(balancer.served(), host.serial("ssl/other.pem"));
        assert!(!balancer.ask("show ssl cert").contains('*'));
    };
    assert_eq!(balancer.served(), host.serial("other.crt"));

    let leaf = host.read("other.crt");
    host.write("other.crt", host.make_root("stranger"));
    refused("private key");
    host.write("other.crt", leaf.clone() + &master.mine("crl/main"));
    refused("no CRL");
    host.sh("openssl req -x509 -key stranger.key -subj /CN=long -out long.crt \
         -addext nsComment=$(printf %020000d 0)")
        .succeeds();
    host.write("other.crt", leaf + &host.read("long.crt"));
    refused("tune.bufsize");
}

#[test]
fn a_stopped_haproxy_keeps_the_new_file_and_the_daemon_settles_once_it_runs() {
    let master = Master::start();
    let host = &master.enrol("lb.example.com");
    let mut balancer = balancer(host, "");
    let old = balancer.served();
    balancer.stop();
    master.run(RENEW).succeeds();
    host.run("apply").fails().says("installed, but").says("cannot connect");
    let new = host.serial(FILE);
    assert!(new != old && master.certificate(&new)["state"] != "served");

    balancer.run();
    host.start();
    wait_until("it has settled", || {
        host.run("status --json").json()["declarations"][0]["error"].is_null()
    });
    master.wait_for_state(&new, "served");
}

#[test]
fn a_removal_is_not_done_while_haproxy_holds_the_certificate() {
    let master = Master::start();
    let host = &master.enrol("lb.example.com");
    let mut balancer = balancer(host, "");
    host.apply(&balancer.declaration("absent = true")).fails().says("still holds");
    balancer.stop();
    host.run("apply").succeeds();
    assert!(!host.has(FILE));
}
