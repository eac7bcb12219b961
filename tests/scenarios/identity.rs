//! The certificates of the link renew themselves, and their end locks no accepted host out.

use certmine_tests::{Fleet, Master, wait_until};

use crate::declarations::{CLIENTS, WEB};

#[test]
fn both_ends_renew_their_certificates_without_a_restart() {
    let master = Master::start_with("identity_lifetime = '8s'");
    let Fleet { master, hosts: [host] } = &Fleet::around(master, CLIENTS);
    let identity = || host.snapshot("state");
    let own = || {
        master.sh(&format!("openssl s_client -connect {} > own || :", master.port)).succeeds();
        master.serial("own")
    };
    let (first_identity, first_own) = (identity(), own());
    wait_until("both have been renewed", || identity() != first_identity && own() != first_own);
    wait_until("the master's next has ended too", {
        master.sh("cp own second").succeeds();
        || !master.sh("openssl x509 -checkend 0 -in second").succeeded()
    });
    host.wait_until_holds("ssl/clients.pem", &master.publish_root("partners/acme"));
}

#[test]
fn a_renewal_whose_reply_was_lost_locks_nobody_out() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    host.sh("cp -a state before").succeeds();
    master.restart_at("+5d");
    host.set_clock("+5d");
    host.run("apply").succeeds();

    // The master has answered, and the host is as it would be had it never heard.
    host.sh("! diff -r state before; rm -r state; mv before state").succeeds().says("identity");
    master.run("cert renew --all --yes").succeeds();
    host.run("apply").succeeds();
    assert_eq!(host.lines("reloads"), 2);
}

#[test]
fn a_host_that_was_off_past_its_expiry_comes_back_unless_it_was_revoked() {
    let master = Master::start();
    let [kept, revoked] = ["web1.example.com", "web2.example.com"].map(|id| master.enrol(id));
    for host in [&kept, &revoked] {
        host.apply(WEB).succeeds();
        host.set_clock("+60d");
        assert!(!host.verify("ssl/web.crt", "ssl/ca.crt", "").succeeded());
    }
    master.run("agent revoke web2.example.com").succeeds();
    master.restart_at("+60d");

    kept.start();
    wait_until("it has a valid certificate", || {
        kept.verify("ssl/web.crt", "ssl/ca.crt", "").succeeded()
    });
    revoked.run("apply").fails().says("revoked");
    assert_eq!(master.list("cert list --agent web2.example.com").len(), 1);
    assert_eq!(master.agent(&revoked.name)["state"], "revoked");
}
