//! The members of a reload group take turns, and one's failure spares the others.

use certmine_tests::{Fleet, Host, Master, Service, Software, wait_until};
use serde_json::Value;

use crate::declarations::bundle;
use crate::deployment::IMPATIENT;

const GROUP: &str = "[group.lb]\nagents = ['web*.example.com']";

/// Its reload runs the host's script `reload`, if there is one.
const MEMBER: &str = "
[cert.web]
all_file = '$DIR/ssl/web.pem'
reload = ['sh', '-ec', 'cd $DIR; [ ! -e reload ] || . ./reload; echo >> reloads']
reload_group = 'lb'
";

fn group(master: &Master) -> Value {
    master.find("group list", "name", "lb")
}

/// Two hosts without daemons, the first of which has halted the group.
fn halted() -> (Master, [Host; 2]) {
    let master = Master::start_with(GROUP);
    let hosts = ["web1.example.com", "web2.example.com"].map(|id| master.enrol(id));
    for host in &hosts {
        host.apply(MEMBER).succeeds();
    }
    hosts[0].write("reload", "exit 1");
    master.run("cert renew --agent web1.example.com --yes").succeeds();
    hosts[0].run("apply").fails();
    assert_eq!(group(&master)["halted_by"], "web1.example.com");
    (master, hosts)
}

#[test]
fn members_reload_one_at_a_time() {
    let Fleet::<4> { master, hosts } = &Fleet::around(Master::start_with(GROUP), MEMBER);
    for host in hosts {
        host.write(
            "reload",
            master.expand("echo down >> $DIR/log; sleep 0.2; echo up >> $DIR/log"),
        );
    }
    master.run("cert renew --all --yes --wait").succeeds();
    assert_eq!(master.read("log"), "down\nup\n".repeat(4));
}

#[test]
fn a_service_that_ignores_its_reload_halts_its_group_until_it_recovers() {
    let master = Master::start_with(GROUP);
    let [deaf, other] = &["web1.example.com", "web2.example.com"].map(|id| master.enrol(id));
    let nginx = Service::start(Software::Nginx, deaf, &format!("reload_group = 'lb'\n{IMPATIENT}"));
    other.apply(MEMBER).succeeds();
    let old = nginx.served();
    deaf.write("ignore-reloads", "");
    master.run("cert renew --all --yes").succeeds();
    deaf.run("apply").fails();
    assert_eq!(deaf.serial("ssl/web.crt"), old);
    master.wait_for_attention("group_halted", "lb", "serves another certificate");
    master.run("group list").says("halted").says(&deaf.name);

    let files = other.snapshot("ssl");
    other.run("apply").exits(3).says(&deaf.name);
    other.start();
    master.wait_until_connected(&other.name);
    assert_eq!(other.snapshot("ssl"), files);

    deaf.remove("ignore-reloads");
    nginx.declare("reload_group = 'lb'");
    deaf.run("apply").succeeds();
    wait_until("the other has its turn", || other.lines("reloads") == 2);
    assert_eq!(master.attention("group_halted", "lb"), None);
}

#[test]
fn group_resume_lets_the_others_go_on() {
    let (master, [broken, other]) = halted();
    master.run("cert renew --agent web2.example.com --yes").succeeds();
    other.run("apply").exits(3);
    other.start();
    master.wait_until_connected(&other.name);
    master.run("group resume lb").succeeds();
    wait_until("the other has had its turn", || {
        other.lines("reloads") == 2 && group(&master)["state"] == "idle"
    });

    broken.run("apply").fails();
    assert_eq!(group(&master)["state"], "idle");
}

#[test]
fn a_certificate_about_to_expire_goes_ahead_in_a_halted_group() {
    let (master, [_, other]) = halted();
    for (day, code, reloads) in [("+21d", 3, 1), ("+26d", 0, 2)] {
        master.restart_at(day);
        other.set_clock(day);
        other.run("apply").exits(code);
        assert_eq!(other.lines("reloads"), reloads);
    }
    assert_eq!(group(&master)["state"], "halted");
}

#[test]
fn the_turn_of_a_host_that_died_expires() {
    let master = Master::blank();
    master.set_clock("+0");
    master.run(&master.init_command()).succeeds();
    master.configure(GROUP);
    master.serve();
    let [dead, other] = &["web1.example.com", "web2.example.com"].map(|id| master.enrol(id));
    for host in [dead, other] {
        host.apply(MEMBER).succeeds();
    }
    dead.write("reload", "kill -KILL $PPID");
    master.run("cert renew --all --yes").succeeds();
    assert_eq!(dead.run("apply").code, None);
    master.kill();
    master.serve();
    other.run("apply").exits(3).says(&dead.name);

    master.set_clock("+10m");
    other.set_clock("+10m");
    other.run("apply").succeeds();
    assert_eq!(other.lines("reloads"), 2);
}

#[test]
fn a_host_that_the_group_does_not_admit_gets_no_turn_and_cannot_halt_it() {
    let master = Master::start_with(GROUP);
    let host = master.enrol("db1.example.com");
    host.write("reload", "exit 1");
    host.apply(MEMBER).fails().says("does not admit db1.example.com");
    assert_eq!(group(&master)["state"], "idle");
}

#[test]
fn a_crl_about_to_expire_goes_ahead_in_a_halted_group() {
    let (master, [_, other]) = halted();
    other.apply(&bundle("crl", &["mine:crl/main"])).succeeds();
    other.configure(&(bundle("crl", &["mine:crl/main"]) + "reload_group = 'lb'"));
    for (day, code) in [("+3d", 3), ("+6d", 0)] {
        master.restart_at(day);
        other.set_clock(day);
        other.run("apply").exits(code);
    }
    assert_eq!(other.read("ssl/crl.pem"), master.mine("crl/main"));
}
