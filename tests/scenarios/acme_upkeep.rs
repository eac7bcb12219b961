//! Renewal, revocation and a CA's bad days, with a mock in front of Pebble.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use certmine_common::time::Span;
use certmine_tests::{Host, Master, Pebble, PebbleFront, wait_until};

use crate::acme::{WEB, wait_for_request};

struct Stage {
    host: Host,
    master: Master,
    front: PebbleFront,
    pebble: Pebble,
}

/// The host has its first certificate.
fn stage(more: &str) -> Stage {
    let pebble = Pebble::start();
    let front = PebbleFront::start(&pebble);
    let ca = pebble.ca_at(&front.port, more).replace("https.crt", "mock.crt");
    let master = Master::start_with(&format!("http_listen = '{}'\n{ca}", pebble.http));
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    Stage { host, master, front, pebble }
}

impl Stage {
    fn serial(&self) -> String {
        self.host.serial("ssl/web.crt")
    }

    fn renew(&self) {
        self.master.run(&format!("cert renew {}", self.serial())).succeeds();
    }

    /// As RFC 9773 builds it, from what OpenSSL reads.
    fn renewal_id(&self) -> String {
        let extension = self.host.x509("ssl/web.crt", "-ext authorityKeyIdentifier");
        let key = extension.split_whitespace().last().unwrap().replace(':', "");
        let mut serial = hex::decode(self.serial()).unwrap();
        if serial[0] >= 0x80 {
            serial.insert(0, 0);
        }
        [hex::decode(key).unwrap(), serial].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it)).join(".")
    }
}

#[test]
fn the_cas_window_brings_a_renewal_that_names_what_it_replaces() {
    let stage = stage("profile = 'shortlived'\nbackoff = '1s'");
    let (Stage { host, front, pebble, .. }, first) = (&stage, stage.renewal_id());
    wait_until("the master has asked twice", || front.script().asked.len() >= 2);
    host.run("apply").succeeds().says("unchanged");
    assert_eq!(front.script().asked[0], first);

    host.start();
    front.script().due.push(first.clone());
    wait_until("the host has renewed", || stage.renewal_id() != first);
    let second = stage.renewal_id();
    front.script().errors.insert("/order-plz", (409, "alreadyReplaced", None));
    stage.renew();
    wait_until("the host has renewed again", || stage.renewal_id() != second);

    let orders = front.script().orders.clone();
    let replaced: Vec<_> = orders.iter().map(|(_, order)| order["replaces"].as_str()).collect();
    assert_eq!(replaced, [None, Some(&*first), Some(&*second), None]);
    assert!(orders.iter().all(|(_, order)| order["profile"] == "shortlived"));
    assert_eq!(pebble.orders(), 3);
}

#[test]
fn a_rate_limit_keeps_the_old_files_and_is_waited_out() {
    let stage = stage("backoff = '1s'");
    let Stage { host, master, front, pebble } = &stage;
    let first = stage.serial();
    front.script().errors.insert("/order-plz", (429, "rateLimited", Some(3)));
    front.script().errors.insert("/finalize-order/", (503, "serverInternal", Some(1)));
    host.start();
    stage.renew();
    wait_until("the host has renewed", || stage.serial() != first);
    let times: Vec<_> = front.script().orders.iter().map(|order| order.0).collect();
    assert!(times.len() == 3 && times[2] >= times[1] + Span(3), "{times:?}");
    assert!(front.script().errors.is_empty() && pebble.orders() == 2);

    host.stop();
    host.run("apply").succeeds();
    let old = host.snapshot("ssl");
    front.script().errors.insert("/order-plz", (429, "rateLimited", Some(3600)));
    stage.renew();
    host.run("apply").fails().says("rateLimited: the mock says no");
    master.run("status").says("rateLimited: the mock says no; no new order before");
    // Not even an operator cuts the CA's own wait short.
    master.run(&format!("request withdraw {}", wait_for_request(master, "rateLimited"))).succeeds();
    host.apply(&format!("{WEB}key_type = 'ecdsa-p384'")).fails().says("no new order before");
    assert_eq!(front.script().orders.len(), 4);
    assert!(host.snapshot("ssl") == old);
}

#[test]
fn a_master_killed_during_a_call_takes_up_its_order_at_once() {
    let stage = stage("");
    let (Stage { host, master, front, pebble }, first) = (&stage, stage.serial());
    front.script().hang = Some("/finalize-order/");
    host.start();
    stage.renew();
    wait_until("the CA hangs", || front.script().hang.is_none());
    master.enrol("web2.example.com").apply(&WEB.replace("public", "host")).succeeds();
    master.kill();
    master.serve();
    wait_until("the host has renewed", || stage.serial() != first);
    assert_eq!(pebble.orders(), 2);
}

#[test]
fn a_revocation_counts_only_once_the_ca_has_made_it() {
    let stage = stage("");
    let (Stage { host, master, front, pebble }, first) = (&stage, stage.serial());
    let revoke = || master.run(&format!("cert revoke {first} --reason key-compromise"));
    front.script().errors.insert("/revoke-cert", (500, "serverInternal", None));
    revoke().fails().says("not revoked at the CA public");
    assert_eq!(master.certificate(&first)["state"], "installed");
    assert!(!pebble.has_revoked(&first));
    revoke().succeeds();
    assert!(pebble.has_revoked(&first));
    host.run("apply").succeeds().says("got a new certificate");

    let revoke = || master.run("agent revoke web1.example.com --yes");
    front.script().errors.insert("/revoke-cert", (500, "serverInternal", None));
    revoke().fails().says("not revoked at the CA public");
    assert_eq!(master.agent(&host.name)["state"], "revoked");
    revoke().succeeds();
    assert!(pebble.has_revoked(&stage.serial()));
    assert_eq!(master.column("cert list", "state"), ["revoked"; 2]);
}

#[test]
fn a_certificate_for_another_key_or_name_is_not_recorded() {
    let Stage { host, master, front, .. } = &stage("");
    let old = host.snapshot("ssl");
    front.script().certificate = Some(host.read("ssl/web.crt"));
    host.apply(&format!("{WEB}names = ['a.example.com']")).fails().says("is for another key");
    host.apply(&format!("{WEB}names = ['b.example.com']\nreuse_key = true"))
        .fails()
        .says("is for web1.example.com, not for b.example.com");
    assert_eq!(master.list("cert list").len(), 1);
    assert!(host.snapshot("ssl") == old);
}

#[test]
fn a_lost_record_costs_no_order_and_a_lost_account_is_replaced() {
    let stage = stage("");
    let (Stage { host, front, pebble, .. }, first) = (&stage, stage.serial());
    host.sh("find state -name cert.web.json -delete").succeeds();
    host.run("apply").succeeds().says("adopted");
    assert_eq!((stage.serial(), pebble.orders()), (first.clone(), 1));

    front.script().errors.insert("/my-order/", (400, "accountDoesNotExist", None));
    host.start();
    stage.renew();
    wait_until("the host has renewed", || stage.serial() != first);
    assert_eq!(pebble.accounts(), 2);
}
