//! Public certificates from a real Pebble, committed to real HAProxies.

use std::fs;

use certmine_tests::{
    Balancer, Host, Master, Pebble, Port, Traffic, certificates, wait_until, workspace,
};

/// Passes challenges to the master. Balancers share the port, as they would a virtual address.
fn route_challenges(balancer: &Balancer<'_>, pebble: &Pebble, master: &Port) {
    balancer.add(&format!(
        "frontend plain
             bind {}
             use_backend certmine if {{ path_beg /.well-known/acme-challenge/ }}
         backend certmine
             server master {master}",
        pebble.http
    ));
}

#[test]
fn a_renewal_under_load_reaches_three_haproxies_and_outlasts_their_restart() {
    const FILE: &str = "ssl/web.pem";
    let (pebble, http) = (Pebble::start(), Port::reserve());
    let master = Master::start_with(&format!("http_listen = '{http}'\n{}", pebble.ca("")));
    let hosts = [1, 2, 3].map(|number| {
        let host = Host::new(&format!("lb{number}.example.com"));
        host.join(&master, &format!("--pin {}", master.pin())).exits(3);
        host
    });
    let mut balancers = hosts.each_ref().map(|host| {
        let mut balancer = Balancer::new(host, "$DIR/ssl/web.pem");
        route_challenges(&balancer, &pebble, &http);
        let keys = "policy = 'public'\nnames = ['www.example.com']\nplaceholder = true";
        host.configure(&balancer.declaration(keys));
        host.start();
        host.wait_for_file(FILE);
        balancer.run();
        balancer
    });
    let workers = balancers.each_ref().map(Balancer::worker);
    master.run("agent accept --all --yes").succeeds();
    wait_until("all serve a public certificate", || {
        master.column("cert list --ca public", "state") == ["served"; 3]
    });
    let old = balancers.each_ref().map(Balancer::served);

    let traffic = Traffic::public(&pebble.root(), "www.example.com", &balancers).flows();
    master.run("cert renew --ca public --yes --wait").succeeds();
    drop(traffic.flows());
    assert_eq!(balancers.each_ref().map(Balancer::worker), workers);
    let new = balancers.each_ref().map(Balancer::served);
    assert!(new.iter().all(|serial| !old.contains(serial)));
    assert_eq!(hosts.each_ref().map(|host| host.serial(FILE)), new);
    assert_eq!(pebble.orders(), 6);
    master.run("events").never_says("deployment.failed");

    hosts.iter().for_each(|host| host.stop());
    balancers.iter_mut().for_each(Balancer::run);
    assert_eq!(balancers.each_ref().map(Balancer::served), new);
    Traffic::public(&pebble.root(), "www.example.com", &balancers).flows();
}

/// A file of the example, with its paths beneath the machine's directory.
fn kolla(file: &str) -> String {
    let text = fs::read_to_string(workspace().join("packaging/examples/kolla").join(file)).unwrap();
    text.replace("/var/lib/docker/volumes/haproxy_socket/_data/haproxy.sock", "$DIR/admin.sock")
        .replace("/etc/", "$DIR/etc/")
}

#[test]
fn the_kolla_example_runs() {
    const COPIES: &str = "$DIR/etc/haproxy/certificates";
    let (pebble, http) = (Pebble::start(), Port::reserve());
    let shipped = Master::blank();
    shipped.run(&shipped.init_command()).succeeds();
    shipped.configure(&kolla("master.toml"));
    shipped.run("check").succeeds();
    // Only a master whose CA is Pebble may run.
    let example = kolla("master.toml");
    let policies = &example[example.find("[policy.").unwrap()..];
    let master =
        Master::start_with(&format!("http_listen = '{http}'\n{}{policies}", pebble.ca("")));

    let deploy = master.enrol("deploy.example.com");
    deploy.apply(&kolla("deploy-host.toml")).succeeds();
    assert!(deploy.stores("etc/kolla/certificates/ca", master.mine("ca/main").as_bytes()));

    let host = &master.enrol("lb1.example.com");
    master.run("agent label lb1.example.com role=kolla-lb").succeeds();
    host.apply(&(kolla("internal.toml") + &kolla("external.toml"))).fails().says("placeholder");
    let (mut container, internal) =
        (Balancer::new(host, &format!("{COPIES}/haproxy.pem")), Port::reserve());
    container.serve(&internal, &format!("{COPIES}/haproxy-internal.pem"));
    route_challenges(&container, &pebble, &http);
    host.sh(&format!("install -D -t {COPIES} etc/kolla/haproxy/*.pem")).succeeds();
    container.run();
    assert_eq!(pebble.orders(), 0);

    master.run("agent label lb1.example.com public=yes").succeeds();
    master.run("cert renew --ca main --yes").succeeds();
    host.run("apply").succeeds();
    let served = |port: &Port, name: &str, root: &str| {
        host.write("root.crt", root);
        host.sh(&format!(
            "openssl s_client -connect {port} -showcerts -no-CApath -no-CAstore -CAfile root.crt \
             -verify_hostname {name} -verify_return_error"
        ))
        .text()
    };
    for (port, name, root, file) in [
        (&container.port, "cloud.example.com", pebble.root(), "haproxy.pem"),
        (&internal, "internal.cloud.example.com", master.mine("ca/main"), "haproxy-internal.pem"),
    ] {
        let file = host.read(&format!("etc/kolla/haproxy/{file}"));
        assert!(served(port, name, &root).contains(certificates(&file)[0]));
    }

    host.make_root("cloud");
    host.sh("install -D -t etc/ssl/cloud cloud.key cloud.crt").succeeds();
    host.apply(&(kolla("internal.toml") + &kolla("external-from-files.toml"))).succeeds();
    assert_eq!(container.served(), host.serial("cloud.crt"));
}
