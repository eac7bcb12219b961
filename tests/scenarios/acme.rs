//! Public certificates by HTTP-01, from a real Pebble.

use certmine_tests::{Host, Master, Pebble, Port, Process, certificates, wait_for, wait_until};

pub const WEB: &str = "
[cert.web]
policy = 'public'
key_file = '$DIR/ssl/web.key'
cert_file = '$DIR/ssl/web.crt'
ca_file = '$DIR/ssl/ca.crt'
all_file = '$DIR/ssl/web.pem'
";

/// An HAProxy where Pebble looks, which passes challenges on to `backend`.
fn balancer(pebble: &Pebble, backend: &Port) -> Process {
    let config = format!(
        "defaults
            mode http
            timeout connect 60s
            timeout client 60s
            timeout server 60s
        frontend web
            maxconn 100
            bind {}
            use_backend certmine if {{ path_beg /.well-known/acme-challenge/ }}
        backend certmine
            server master {backend}\n",
        pebble.http
    );
    pebble.write("haproxy.cfg", config);
    let haproxy = pebble.service("haproxy -db -f haproxy.cfg");
    pebble.http.wait_until_open();
    haproxy
}

#[test]
fn three_hosts_get_the_same_name_through_haproxy() {
    let (pebble, http) = (Pebble::start(), Port::reserve());
    let master = Master::start_with(&format!("http_listen = '{http}'\n{}", pebble.ca("")));
    let _haproxy = balancer(&pebble, &http);
    let hosts = [1, 2, 3].map(|n| master.enrol(&format!("lb{n}.example.com")));
    let applies = hosts.each_ref().map(|host| {
        host.configure(&format!("{WEB}names = ['www.example.com']"));
        host.spawn("apply")
    });
    for (host, apply) in hosts.iter().zip(applies) {
        apply.finish().succeeds().says("got a new certificate");
        assert!(host.is_pair("ssl/web.key", "ssl/web.crt"));
        assert_eq!(host.read("ssl/ca.crt"), pebble.root());
        host.verify("ssl/web.crt", "ssl/ca.crt", "-verify_hostname www.example.com").succeeds();
        let (chain, all) = (host.read("ssl/web.crt"), host.read("ssl/web.pem"));
        assert_eq!(certificates(&chain).len(), 2);
        assert_eq!(all, host.read("ssl/web.key") + &chain + &pebble.root());
        master.run(&format!("cert show {}", host.serial("ssl/web.crt"))).says(&chain);
        host.run("apply").succeeds().says("unchanged");
    }
    assert_eq!((pebble.accounts(), pebble.orders()), (1, 3));
    // Let's Encrypt would have answered a second order with one that still lacked its CSR.
    let events = master.list("events");
    let reasons = events.iter().filter_map(|event| event["details"]["reason"].as_str());
    let steps: Vec<_> =
        reasons.filter(|it| it.ends_with("placed") || it.ends_with("CSR")).collect();
    assert_eq!(steps, ["the order is placed", "processing: it has the CSR"].repeat(3));
    assert_eq!(master.column("cert list --ca public", "state"), ["installed"; 3]);
    assert_eq!(master.mine("ca/public"), pebble.root());
    assert_eq!(master.list("request list").len(), 3);
    assert_eq!(master.find("ca list", "name", "public")["type"], "acme");
    master.run("ca show public").succeeds().says("Pebble Intermediate");
    assert_eq!(master.run("status --json").json()["attention"], serde_json::json!([]));
}

#[test]
fn a_host_answers_from_its_web_root_and_leaves_nothing_there() {
    let pebble = Pebble::start();
    let master = Master::start_with(&pebble.ca(""));
    let host = master.enrol("web1.example.com");
    host.apply(WEB).fails().says("`http_listen` on the master, or `web_root` on the host");

    host.write("www/index.html", "");
    let port = pebble.http.number();
    let _server = host.service(&format!("python3 -m http.server -b 127.0.0.1 -d www {port}"));
    pebble.http.wait_until_open();
    let names = "names = ['{id}', 'www.example.com']";
    host.apply(&format!("{WEB}{names}\nweb_root = '$DIR/www'")).succeeds();
    host.verify("ssl/web.crt", "ssl/ca.crt", "-verify_hostname www.example.com").succeeds();
    assert_eq!(host.files("www").len(), 1);
    assert_eq!(pebble.orders(), 1);
}

#[track_caller]
pub fn wait_for_request(master: &Master, reason: &str) -> String {
    wait_for(&format!("a request says {reason:?}"), || {
        let mut requests = master.list("request list").into_iter();
        let found = requests.find(|it| it["reason"].as_str().is_some_and(|it| it.contains(reason)));
        Some(found?["id"].as_str()?.to_owned())
    })
}

#[test]
fn a_killed_master_finishes_the_same_order() {
    let pebble = Pebble::start();
    let master = pebble.master("");
    let host = master.enrol("web1.example.com");
    // The order stands still until the host has filled its web root, which a file is in the way of.
    host.write("www", "");
    host.apply(&format!("{WEB}web_root = '$DIR/www'")).fails().says("cannot write");
    let id = wait_for_request(&master, "web root");
    master.run(&format!("request show {id}")).says(&format!("https://{}/my-order/", pebble.port));
    master.run("request approve --all --yes").succeeds().never_says(&id);

    master.kill();
    master.serve();
    host.remove("www");
    host.run("apply").succeeds();
    assert_eq!(master.find("request list", "id", &id)["serial"], host.serial("ssl/web.crt"));
    assert_eq!((pebble.accounts(), pebble.orders()), (1, 1));
}

#[test]
fn a_failed_validation_keeps_the_old_files_and_backs_off() {
    let (pebble, http) = (Pebble::start(), Port::reserve());
    let master = Master::start_with(&format!("http_listen = '{http}'\n{}", pebble.ca("")));
    let host = master.enrol("web1.example.com");
    host.apply(&WEB.replace("public", "host")).succeeds();
    let old = host.snapshot("ssl");

    host.apply(WEB).fails().says("the validation of \"web1.example.com\" failed: connection");
    master.run("status").says("connection refused");
    // Neither a new key nor a restart gets it another order.
    master.kill();
    master.serve();
    host.apply(&format!("{WEB}key_type = 'ecdsa-p384'")).fails().says("no new order before");
    assert!(host.snapshot("ssl") == old);
    assert_eq!(pebble.orders(), 1);

    let _haproxy = balancer(&pebble, &http);
    master.run(&format!("request withdraw {}", wait_for_request(&master, "failed"))).succeeds();
    host.run("apply").succeeds();
    assert_eq!(host.read("ssl/ca.crt"), pebble.root());
}

#[test]
fn a_host_that_keeps_changing_its_key_is_held_back() {
    let pebble = Pebble::start();
    let master = pebble.master("");
    let host = master.enrol("web1.example.com");
    let with_key = |bits| host.apply(&format!("{WEB}key_type = 'ecdsa-p{bits}'"));
    for bits in [256, 384, 256] {
        with_key(bits).succeeds();
    }
    with_key(384).fails().says("keeps asking for certificates");
    assert_eq!(pebble.orders(), 3);
    master.run(&format!("cert renew {}", host.serial("ssl/web.crt"))).succeeds();
    host.run("apply").succeeds();
}

#[test]
fn policy_and_approval_come_before_any_order() {
    let pebble = Pebble::start();
    let master = Master::start_with(&format!(
        "http_listen = '{}'\n{}approval = 'manual'\nsubject = {{ O = ['Example'] }}",
        pebble.http,
        pebble.ca("")
    ));
    let host = master.enrol("web1.example.com");
    for (keys, cause) in [
        ("names = ['example.org']", "does not grant the name"),
        ("names = ['*.example.com']", "give the CA a `dns`"),
        ("subject = 'CN={id},O=Example'", "out of the subject"),
    ] {
        host.apply(&format!("{WEB}{keys}")).fails().says(cause);
    }
    host.apply(WEB).exits(3).says("pending approval");
    master.make_csr("other", "-subj /CN=a.example.com");
    for command in ["cert sign other.csr --ca public", "ca create public", "ca rotate public"] {
        master.run(&format!("{command} --yes")).fails().says("public is an outside CA");
    }
    assert_eq!(pebble.orders(), 0);

    master.run("request approve --all --yes").succeeds().says("from the CA public");
    host.run("apply").succeeds();
    assert_eq!(master.list("request list")[0]["covers_renewals"], true);

    let clash = pebble.ca("").replace("[ca.public]", "[ca.main]");
    master.reconfigure(&format!("http_listen = '{}'\n{clash}", pebble.http));
    wait_until("the master refuses", || master.log().contains("has the name of a local CA"));
}

#[test]
fn a_root_is_never_guessed_and_stays_while_it_is_needed() {
    let (first, second) = (Pebble::start(), Pebble::start());
    let master = Master::start_with(&first.ca(""));
    let declare = |pebble: &Pebble, id: &str| -> (Host, Process) {
        let (host, port) = (master.enrol(id), pebble.http.number());
        host.configure(&format!("{WEB}web_root = '$DIR/www'"));
        let server = host.service(&format!("python3 -m http.server -b 127.0.0.1 -d www {port}"));
        pebble.http.wait_until_open();
        (host, server)
    };
    let root = first.root();
    first.write("root.crt", second.root());
    let (old, _server) = declare(&first, "web1.example.com");
    old.run("apply").exits(3).says("not among the master's roots");
    master.run("status").says("put that root in the CA's `roots_file`");
    first.write("root.crt", &root);
    old.start();
    old.wait_until_holds("ssl/ca.crt", &root);
    assert_eq!(first.orders(), 1);

    master.reconfigure(&second.ca(""));
    wait_until("the master reloads", || master.log().contains("reloaded the configuration"));
    let (new, _server) = declare(&second, "web2.example.com");
    new.run("apply").succeeds();
    old.wait_until_holds("ssl/ca.crt", &second.root());
    for host in [old, new] {
        host.verify("ssl/web.crt", "ssl/ca.crt", "").succeeds();
    }
}

#[test]
fn an_external_account_is_bound() {
    let key = "c2l4dGVlbi1ieXRlcy1hbmQtc2l4dGVlbi1tb3JlLi4";
    let settings = serde_json::json!({
        "externalAccountBindingRequired": true,
        "externalAccountMACKeys": { "ops": key },
    });
    let pebble = Pebble::start_with(None, settings);
    pebble.write("eab", key.replace('c', "d"));
    let master = pebble.master("eab_key_id = 'ops'\neab_key_file = '$DIR/eab'");
    let host = master.enrol("web1.example.com");
    host.apply(WEB).fails().says("external account binding");

    pebble.write("eab", format!("{key}=\r\n"));
    master.run(&format!("request withdraw {}", wait_for_request(&master, "failed"))).succeeds();
    host.run("apply").succeeds();
    assert!(!master.stores("state", key.as_bytes()) && !master.log().contains(key));
}
