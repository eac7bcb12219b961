//! A deployment is a transaction: check, reload, verify, and roll back where that helps.

use certmine_tests::{Host, Master, Service, Software, wait_until};

use crate::declarations::{CLIENTS, bundle};
use crate::renewal::timed;

/// For a `verify` that is meant to fail.
pub(crate) const IMPATIENT: &str = "verify_timeout = '3s'";

fn master_and_host() -> (Master, Host) {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    (master, host)
}

/// A service that is a shell script, which takes its pair by copying it to `loaded`. Its `check`
/// and `reload` first run the script of that name, if the host has one.
fn scripted(more: &str) -> String {
    format!(
        "[cert.web]
         key_file = '$DIR/ssl/web.key'
         cert_file = '$DIR/ssl/web.crt'
         check = ['sh', '-ec', 'cd $DIR; [ ! -e check ] || . ./check']
         reload = ['sh', '-ec', 'cd $DIR; [ ! -e reload ] || . ./reload; cat ssl/web.* > loaded']
         {more}"
    )
}

fn pair(host: &Host) -> String {
    host.read("ssl/web.crt") + &host.read("ssl/web.key")
}

/// Makes `check` or `reload` fail with any certificate but the present one.
fn accept_only_the_present(host: &Host, step: &str) {
    host.write("good.crt", host.read("ssl/web.crt"));
    host.write(step, "cmp -s good.crt ssl/web.crt || { echo it dislikes this one >&2; exit 1; }");
}

#[test]
fn a_service_that_ignores_its_reload_is_rolled_back_and_later_gets_the_same_certificate() {
    let (master, host) = master_and_host();
    let nginx = Service::start(Software::Nginx, &host, IMPATIENT);
    let (old, files) = (host.serial("ssl/web.crt"), host.read("ssl/web.pem"));
    host.write("ignore-reloads", "");
    master.run("cert renew --all --yes").succeeds();

    let reloads = host.lines("reloads");
    host.run("apply").fails().says("serves another certificate");
    assert_eq!((host.read("ssl/web.pem"), host.lines("reloads")), (files, reloads + 2));
    master.wait_for_attention("deployment_failed", &host.name, "serves another certificate");
    assert_eq!(master.column("cert list", "state"), ["issued", "served"]);

    host.remove("ignore-reloads");
    nginx.declare("");
    host.run("apply").succeeds();
    assert_ne!(host.serial("ssl/web.crt"), old);
    assert_eq!(master.column("cert list", "state"), ["served", "superseded"]);
    assert_eq!(master.attention("deployment_failed", &host.name), None);
}

#[test]
fn a_failed_check_or_reload_brings_the_old_files_back() {
    for step in ["check", "reload"] {
        let (master, host) = master_and_host();
        host.apply(&scripted("")).succeeds();
        let old = pair(&host);
        host.remove("loaded");
        accept_only_the_present(&host, step);
        master.run("cert renew --all --yes").succeeds();

        host.run("apply").fails().says(step).says("it dislikes this one");
        assert_eq!(pair(&host), old);
        assert_eq!(host.holds("loaded", &old), step == "reload");
        master.wait_for_attention("deployment_failed", &host.name, "it dislikes this one");
    }
}

#[test]
fn the_daemon_retries_by_itself_after_a_pause_that_other_news_does_not_cut_short() {
    let (master, host) = master_and_host();
    host.apply(&scripted(CLIENTS)).succeeds();
    let old = pair(&host);
    host.write("good.crt", host.read("ssl/web.crt"));
    host.write("reload", "cmp -s good.crt ssl/web.crt || { date +%s >> attempts; exit 1; }");
    host.start();
    master.run("cert renew --all --yes").succeeds();
    master.wait_for_attention("deployment_failed", &host.name, "reload");
    host.wait_until_holds("ssl/clients.pem", &master.publish_root("partners/acme"));

    host.write("reload", "date +%s >> attempts");
    wait_until("the new pair is loaded", || {
        host.lines("attempts") > 1 && !host.holds("loaded", &old)
    });
    let times: Vec<u64> = host.read("attempts").lines().map(|line| line.parse().unwrap()).collect();
    assert!(times.windows(2).all(|two| two[1] >= two[0] + 4), "{times:?}");
    assert_eq!(master.list("cert list").len(), 2);
}

#[test]
fn a_first_install_stays_when_its_reload_fails() {
    let (master, host) = master_and_host();
    host.write("reload", "exit 1");
    host.apply(&scripted("")).fails();
    assert!(host.is_pair("ssl/web.key", "ssl/web.crt"));
    assert_eq!(master.column("cert list", "state"), ["installed"]);

    host.remove("reload");
    host.run("apply").succeeds();
    assert_eq!(host.read("loaded"), pair(&host));
}

#[test]
fn a_stopped_service_keeps_the_new_files_and_starts_with_them() {
    let (master, host) = master_and_host();
    let mut nginx = Service::start(Software::Nginx, &host, "");
    let old = nginx.served();
    nginx.stop();
    master.run("cert renew --all --yes").succeeds();
    host.run("apply").fails();
    let new = host.serial("ssl/web.crt");
    assert_ne!(new, old);
    assert_eq!(master.certificate(&new)["state"], "installed");

    nginx.run();
    host.run("apply").succeeds();
    assert_eq!(master.certificate(&new)["state"], "served");
}

#[test]
fn without_verify_a_reload_that_fails_with_the_old_files_too_keeps_the_new_ones() {
    let (master, host) = master_and_host();
    host.apply(&scripted("")).succeeds();
    let old = pair(&host);
    host.write("reload", "exit 1");
    master.run("cert renew --all --yes").succeeds();
    host.run("apply").fails();
    assert!(pair(&host) != old && host.is_pair("ssl/web.key", "ssl/web.crt"));
}

#[test]
fn there_is_no_going_back_to_a_revoked_or_an_expired_certificate() {
    let master = timed("1d");
    let [revoked, expired] = ["web1.example.com", "web2.example.com"].map(|id| master.enrol(id));
    revoked.apply(&scripted("")).succeeds();
    expired.apply(&scripted("policy = 'timed'")).succeeds();
    master.run(&format!("cert revoke {}", revoked.serial("ssl/web.crt"))).succeeds();
    master.restart_at("+2d");
    for host in [revoked, expired] {
        accept_only_the_present(&host, "reload");
        host.set_clock("+2d");
        host.run("apply").fails().says("it dislikes this one");
        assert_ne!(host.read("ssl/web.crt"), host.read("good.crt"));
        assert_eq!(master.certificate(&host.serial("ssl/web.crt"))["state"], "installed");
    }
}

#[test]
fn verify_looks_again_at_intervals_and_tells_installed_from_served() {
    let (master, host) = master_and_host();
    let mut haproxy = Service::start(Software::Haproxy, &host, "verify_interval = '1s'");
    let serial = haproxy.served();
    host.start();
    master.wait_until_connected(&host.name);
    master.wait_for_state(&serial, "served");
    haproxy.stop();
    master.wait_for_state(&serial, "installed");
    master.wait_for_attention("deployment_failed", &host.name, "verify failed");
    haproxy.run();
    master.wait_for_state(&serial, "served");
}

#[test]
fn an_agent_killed_in_a_command_runs_the_reload_that_it_owed() {
    let (master, host) = master_and_host();
    host.apply(&scripted("")).succeeds();
    for step in ["check", "reload"] {
        let old = pair(&host);
        host.write(step, format!("rm {step}; kill -KILL $PPID; exit 1"));
        master.run("cert renew --all --yes").succeeds();
        assert_eq!((host.run("apply").code, host.read("loaded")), (None, old.clone()));

        host.run("apply").succeeds();
        assert!(pair(&host) != old && host.is_pair("ssl/web.key", "ssl/web.crt"));
        assert_eq!(host.read("loaded"), pair(&host));
    }
}

#[test]
fn a_pair_that_is_split_over_two_declarations_stays_a_pair() {
    let (master, host) = master_and_host();
    let extra = host.make_root("extra");
    let chain = bundle("chain", &["cert:web", "file:$DIR/extra.crt"]);
    let check = "check = ['sh', '-ec', 'cd $DIR; [ ! -e good.pem ] || cmp good.pem ssl/chain.pem']";
    host.apply(&format!("[cert.web]\nkey_file = '$DIR/ssl/web.key'\n{chain}{check}")).succeeds();
    let files = host.snapshot("ssl");

    host.remove("extra.crt");
    master.run("cert renew --all --yes").succeeds();
    host.run("apply").fails().says("[bundle.chain] holds the other half");
    assert_eq!(host.snapshot("ssl"), files);

    host.write("extra.crt", extra);
    host.write("good.pem", host.read("ssl/chain.pem"));
    host.run("apply").fails().says("installed, but");
    assert!(host.is_pair("ssl/web.key", "ssl/chain.pem"));
}

#[test]
fn a_failed_check_does_not_undo_a_deletion_from_the_mine() {
    let (master, host) = master_and_host();
    let acme = master.publish_root("partners/acme");
    host.apply(&format!("{CLIENTS}check = ['sh', '-ec', 'cd $DIR; [ ! -e good.pem ] || cmp good.pem ssl/clients.pem']")).succeeds();
    host.write("good.pem", host.read("ssl/clients.pem"));
    master.run("mine delete partners/acme").succeeds();
    host.run("apply").fails().says("installed, but");
    assert!(!host.read("ssl/clients.pem").contains(&acme));

    // A deletion that the service has taken is no obstacle to a later rollback.
    host.write("good.pem", host.read("ssl/clients.pem"));
    host.run("apply").succeeds();
    master.publish_root("partners/other");
    host.run("apply").fails().says("rolled back");
}

#[test]
fn a_reload_that_changes_its_own_files_does_not_cause_a_storm_of_reloads() {
    let (master, host) = master_and_host();
    host.write("reload", "echo >> reloads; chmod 640 ssl/web.key");
    host.apply(&scripted("")).succeeds();
    host.run("apply").succeeds();
    assert_eq!((host.mode("ssl/web.key"), host.lines("reloads")), (0o600, 1));

    let good = pair(&host);
    host.write("reload", "echo >> reloads; echo more >> ssl/web.crt");
    host.start();
    master.wait_until_connected(&host.name);
    host.write("ssl/web.crt", "damaged");
    wait_until("a reload that was put off has run", || host.lines("reloads") > 2);
    wait_until("the files are repaired while the next reload waits", || {
        host.run("status").has("keeps changing its files") && pair(&host) == good
    });
}

/// Kills `apply` at the first such call, then at the second and so on, until it makes no more.
/// `prepare` comes before each, and `examine` after the pass that follows it.
fn kill_at_each(call: &str, host: &Host, prepare: impl Fn(), examine: impl Fn(bool)) {
    for number in 1.. {
        prepare();
        let inject = format!("-e trace=/^{call} -e inject=/^{call}:signal=KILL:when={number}");
        host.wrap(&format!("strace -D -o /dev/null {inject}"));
        let was_killed = host.run("apply").code.is_none();
        host.wrap("");
        examine(host.run("apply").succeeded());
        assert!(host.is_pair("ssl/web.key", "ssl/web.crt"), "after {call} {number}");
        assert_eq!(host.read("loaded"), pair(host), "after {call} {number}");
        assert_eq!(host.files("ssl").len(), 2, "after {call} {number}");
        if !was_killed {
            return assert!(number > 4, "only {number} calls of {call} were seen");
        }
    }
}

#[test]
fn an_agent_killed_at_any_rename_or_sync_ends_with_a_matching_pair_that_is_loaded() {
    let (master, host) = master_and_host();
    host.apply(&scripted("")).succeeds();
    let renewals = std::cell::Cell::new(0);
    let order = || {
        master.run("cert renew --all --yes").succeeds();
        renewals.update(|count| count + 1);
    };
    for call in ["rename", "fsync"] {
        kill_at_each(call, &host, order, |succeeded| {
            assert!(succeeded);
            assert_eq!(master.list("cert list --state superseded").len(), renewals.get());
        });
    }
    assert_eq!(master.list("cert list").len(), renewals.get() + 1);
}

#[test]
fn an_agent_killed_at_any_rename_of_a_rollback_ends_with_the_pair_that_worked() {
    let (master, host) = master_and_host();
    host.apply(&scripted("")).succeeds();
    let old = pair(&host);
    accept_only_the_present(&host, "reload");
    master.run("cert renew --all --yes").succeeds();
    host.run("apply").fails();
    kill_at_each("rename", &host, || (), |succeeded| assert!(!succeeded && pair(&host) == old));
}
