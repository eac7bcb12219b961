//! Real services under a steady stream of new mTLS connections, none of which may fail.

use std::thread;
use std::time::Duration;

use certmine_tests::{Master, Service, Software, Traffic, certificates, wait_until};
use nix::sys::signal::Signal;

#[test]
fn renewals_and_a_root_rotation_fail_no_handshake() {
    let master = Master::start();
    let hosts = ["lb", "web", "db", "app"].map(|name| master.enrol(&format!("{name}.example.com")));
    let [lb, web, db, app] = &hosts;
    let services = [(Software::Haproxy, lb), (Software::Nginx, web), (Software::Postgres, db)]
        .map(|(software, host)| Service::start(software, host, ""));
    app.apply(Traffic::DECLARATION).succeeds();
    hosts.iter().for_each(|host| host.start());
    let old_root = master.mine("ca/main");

    let mut traffic = Traffic::start(app, &services).flows();
    for command in [
        "cert renew --all --yes --wait",
        "cert renew --all --yes --wait",
        "ca rotate main --auto-continue --wait",
    ] {
        let before = services.each_ref().map(|service| service.host.serial("ssl/web.crt"));
        master.run(command).succeeds();
        traffic = traffic.flows();
        for (service, old) in services.iter().zip(before) {
            let new = service.host.serial("ssl/web.crt");
            assert_ne!(new, old);
            master.wait_for_state(&new, "served");
            wait_until("OpenSSL sees it too", || service.served() == new);
        }
    }
    traffic.flows();
    let new_root = master.mine("ca/main");
    assert!(certificates(&new_root).len() == 1 && new_root != old_root);
    assert!(hosts.iter().all(|host| host.read("ssl/ca.crt") == new_root));
    master.run("events").never_says("deployment.failed");
}

#[test]
fn a_service_that_is_slow_to_act_on_its_reload_fails_no_handshake_in_a_rotation() {
    let master = Master::start();
    let [web, app] = &["web.example.com", "app.example.com"].map(|id| master.enrol(id));
    let mut services = [Service::start(Software::Nginx, web, "")];
    app.apply(Traffic::DECLARATION).succeeds();
    app.start();
    let traffic = Traffic::start(app, &services).flows();
    master.run("ca rotate main --auto-continue").exits(3);
    master.wait_for_rotation("main", "publish", &[&web.name]);

    // The reload succeeds, and nginx takes up the new root a second later.
    services[0].signal(Signal::SIGSTOP);
    web.run("apply").succeeds();
    thread::sleep(Duration::from_secs(1));
    services[0].signal(Signal::SIGCONT);
    master.wait_for_rotation("main", "reissue", &[&web.name]);
    traffic.flows();
}
