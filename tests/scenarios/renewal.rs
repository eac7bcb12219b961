//! Certificates are renewed on the agent's own timer, whatever the clocks do.

use certmine_common::material::Material;
use certmine_common::time::Timestamp;
use certmine_tests::{Fleet, Host, Master, wait_until};
use nix::sys::signal::Signal;

use crate::declarations::{WEB, web};

/// A master whose policy `timed` gives certificates of this lifetime.
pub(crate) fn timed(lifetime: &str) -> Master {
    Master::start_with(&format!(
        "[policy.timed]\nca = 'main'\nnames = ['{{id}}']\nlifetime = '{lifetime}'"
    ))
}

fn not_after(host: &Host) -> Timestamp {
    Material::read(host.read("ssl/web.crt").as_bytes()).unwrap().certificates[0].not_after
}

#[test]
fn a_certificate_of_seconds_is_renewed_again_and_again_with_a_new_key_unless_it_is_reused() {
    let master = timed("6s");
    let hosts = [("web1", false), ("web2", true)].map(|(name, reuse_key)| {
        let host = master.enrol(&format!("{name}.example.com"));
        host.apply(&web(&format!("policy = 'timed'\nreuse_key = {reuse_key}"))).succeeds();
        let first = (host.serial("ssl/web.crt"), host.read("ssl/web.key"));
        host.start();
        (host, first, reuse_key)
    });
    for (host, (serial, key), reuse_key) in hosts {
        wait_until("it has renewed twice", || host.lines("reloads") >= 3);
        host.stop();
        assert_ne!(host.serial("ssl/web.crt"), serial);
        assert_eq!(host.read("ssl/web.key") == key, reuse_key);
        assert!(host.is_pair("ssl/web.key", "ssl/web.crt"));
    }
}

#[test]
fn a_certificate_of_years_is_renewed_at_about_two_thirds_of_its_life() {
    let master = timed("900d");
    let host = master.enrol("web1.example.com");
    host.apply(&web("policy = 'timed'")).succeeds();
    let first = host.serial("ssl/web.crt");
    for (day, is_renewed) in [("+550d", false), ("+601d", true)] {
        master.restart_at(day);
        host.set_clock(day);
        host.run("apply").succeeds();
        assert_eq!(host.serial("ssl/web.crt") != first, is_renewed, "on day {day}");
    }
    host.verify("ssl/web.crt", "ssl/ca.crt", "").succeeds();
}

#[test]
fn renewal_times_are_spread_out_and_backdating_does_not_hasten_them() {
    let host_with = |master: &Master, count| {
        let host = master.enrol("web1.example.com");
        let one = |n| format!("[cert.c{n}]\npolicy = 'timed'\ncert_file = '$DIR/ssl/{n}.crt'\n");
        host.apply(&(0..count).map(one).collect::<String>()).succeeds();
        host
    };
    let status = host_with(&timed("10m"), 12).run("status --json").json();
    let seconds = |time: &serde_json::Value| {
        let format = time::format_description::well_known::Rfc3339;
        time::OffsetDateTime::parse(time.as_str().unwrap(), &format).unwrap().unix_timestamp()
    };
    let left = |one: &serde_json::Value| seconds(&one["not_after"]) - seconds(&one["renews_at"]);
    let left: Vec<_> = status["declarations"].as_array().unwrap().iter().map(left).collect();
    assert!(left.iter().all(|left| (200..=240).contains(left)), "{left:?}");
    assert!(left.iter().any(|other| *other != left[0]), "{left:?}");
}

#[test]
fn a_host_that_was_suspended_past_the_end_renews_when_it_wakes() {
    let Fleet { hosts: [host], .. } = &Fleet::around(timed("6s"), &web("policy = 'timed'"));
    host.signal(Signal::SIGSTOP);
    let end = not_after(host);
    wait_until("the certificate has expired", || Timestamp::now() > end);
    host.signal(Signal::SIGCONT);
    wait_until("it has a valid one", || not_after(host) > Timestamp::now());
}

#[test]
fn a_step_of_the_hosts_clock_is_named_and_causes_no_renewal() {
    let master = timed("1h");
    let host = master.enrol("web1.example.com");
    host.set_clock("+0");
    host.apply(&web("policy = 'timed'")).succeeds();
    let files = host.snapshot("ssl");

    host.set_clock("+2h");
    host.run("apply").says("clock skew").says("ahead of");
    host.start();
    master.wait_for_attention("deployment_failed", &host.name, "clock skew");
    assert_eq!((host.snapshot("ssl"), master.list("cert list").len()), (files, 1));
    master.run("cert renew --all --yes --wait").succeeds();
}

#[test]
fn a_clock_too_wrong_for_a_connection_is_named() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    let files = host.snapshot("ssl");
    for offset in ["-1d", "+400d"] {
        host.set_clock(offset);
        host.run("apply").fails().says("clock");
    }
    assert_eq!(host.snapshot("ssl"), files);
}

#[test]
fn a_renewal_that_would_gain_no_time_is_put_off_until_the_ca_is_rotated() {
    let master =
        Master::start_with("reload_grace = '1s'\n[policy.old]\nca = 'old'\nnames = ['{id}']");
    master.run("ca create old --lifetime 10d").succeeds();
    let host = master.enrol("web1.example.com");
    host.apply(&web("policy = 'old'")).succeeds();
    master.restart_at("+8d");
    host.set_clock("+8d");
    host.start();

    master.wait_for_attention("deployment_failed", &host.name, "gain no time");
    master.wait_for_attention("certificate_expiring", &host.name, "not been renewed");
    master.wait_for_attention("ca_expiring", "old", "certmine ca rotate old");
    assert_eq!((master.list("cert list").len(), host.lines("reloads")), (1, 1));

    let end = not_after(&host);
    master.run("ca rotate old --lifetime 3650d --auto-continue --wait").succeeds();
    assert!(not_after(&host) > end);
    wait_until("nothing needs attention", || {
        master.run("status --json").json()["attention"] == serde_json::json!([])
    });
}

#[test]
fn cert_renew_reaches_the_chosen_hosts_and_its_wait_names_those_that_are_off() {
    let Fleet { master, hosts: [web1, web2] } = &Fleet::start(WEB);
    let serials = || [web1, web2].map(|host| host.serial("ssl/web.crt"));
    let first = serials();
    master.run("cert renew --agent 'web1*' --yes --wait").succeeds();
    assert!(serials()[0] != first[0] && serials()[1] == first[1]);
    assert_eq!(master.certificate(&first[0])["state"], "superseded");

    web2.stop();
    master.run("cert renew --ca main --yes --wait --timeout 1s").exits(3).says(&web2.name);
    web2.start();
    master.wait_for_state(&first[1], "superseded");
}

#[test]
fn status_leads_with_what_expires_has_failed_is_silent_or_waits() {
    let master = Master::start_with("silent_after = '1d'");
    let [web1, web2] = ["web1.example.com", "web2.example.com"].map(|id| master.enrol(id));
    web1.apply(WEB).succeeds();
    assert_eq!(master.run("status --json").json()["attention"], serde_json::json!([]));
    master.restart_at("+25d");
    web2.set_clock("+25d");
    let broken = "[bundle.broken]\nfile = '$DIR/ssl/b.pem'\nfrom = ['file:$DIR/missing']";
    web2.apply(&(crate::declarations::reviewed("shop.example.com") + broken)).fails();

    let status = master.run("status --json").json();
    let items = status["attention"].as_array().unwrap().iter();
    let found: Vec<_> = items.map(|item| [&item["kind"], &item["subject"]]).collect();
    let expected = [
        ["certificate_expiring", &web1.name],
        ["deployment_failed", &web2.name],
        ["agent_silent", &web1.name],
        ["request_pending", &web2.name],
    ];
    assert_eq!(found, expected);
    let text = master.run("status").text();
    assert!(text.lines().take(3).any(|line| line.contains("not been renewed")), "{text}");
}
