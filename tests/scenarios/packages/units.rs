//! The two services under a real systemd.

use certmine_tests::wait_until;

use super::container::Container;
use super::deliver;

const UNITS: [&str; 2] = ["certmine", "certmine-agent"];

fn installed() -> Container {
    let machine = Container::boot("web1.example.com");
    deliver(&machine.dir, 1);
    machine.sh("dpkg --install *.deb").succeeds();
    machine
}

pub(super) fn start_both(machine: &Container) {
    let script = "certmine init --name pki.example.com
        systemctl enable --now certmine
        certmine token create --id web1.example.com > token
        certmine-agent join pki.example.com --token-file token
        systemctl enable --now certmine-agent";
    machine.sh(script).succeeds();
}

fn journal(machine: &Container, unit: &str, priority: &str) -> String {
    machine.sh(&format!("journalctl -t {unit} -p {priority}..{priority} -o cat")).text()
}

#[test]
fn a_service_waits_for_its_configuration_and_refuses_to_reload_a_broken_one() {
    let machine = installed();
    for unit in UNITS {
        machine.sh(&format!("systemctl start {unit}")).fails();
        assert_eq!(machine.show(unit, "SubState"), "dead");
    }
    start_both(&machine);
    machine.sh("systemctl reload certmine certmine-agent").succeeds();
    wait_until("the master logs its reload, with no time or level in the text", || {
        journal(&machine, "certmine", "info")
            .lines()
            .any(|line| line == "reloaded the configuration")
    });

    for (unit, role) in UNITS.into_iter().zip(["master", "agent"]) {
        let process = machine.show(unit, "MainPID");
        machine.sh(&format!("sed -i '1i nmaes = 1' /etc/certmine/{role}.toml")).succeeds();
        machine.sh(&format!("systemctl reload {unit}")).fails();
        wait_until("the journal has the error", || {
            journal(&machine, unit, "err").contains("nmaes")
        });
        assert_eq!(machine.show(unit, "MainPID"), process);
    }
}

#[test]
fn the_watchdog_restarts_a_frozen_service_and_the_agent_needs_no_master() {
    let machine = installed();
    for unit in UNITS {
        let path = format!("/etc/systemd/system/{unit}.service.d/quick.conf");
        machine.dir.write("quick", "[Service]\nWatchdogSec=4s\nRestartSec=0\n");
        machine.sh(&format!("install -Dm644 quick {path}; systemctl daemon-reload")).succeeds();
    }
    start_both(&machine);
    for unit in UNITS {
        let state = || ["MainPID", "WatchdogTimestampMonotonic"].map(|it| machine.show(unit, it));
        let [process, fed] = state();
        wait_until("the watchdog is fed", || state()[1] != fed);
        assert_eq!(state()[0], process);
        machine.sh(&format!("kill -STOP {process}")).succeeds();
        wait_until("it runs again", || {
            machine.show(unit, "NRestarts") == "1" && machine.show(unit, "SubState") == "running"
        });
    }

    machine.sh("systemctl stop certmine; systemctl restart certmine-agent").succeeds();
    wait_until("the agent warns", || {
        journal(&machine, "certmine-agent", "warning").contains("working from the cache")
    });
}

#[test]
fn the_master_is_confined_and_the_agent_is_not() {
    let machine = installed();
    start_both(&machine);
    let master = machine.show("certmine", "MainPID");
    assert_eq!(machine.sh(&format!("stat -c %U /proc/{master}")).text(), "certmine");
    machine.sh(&format!("nsenter -t {master} -m touch /etc/certmine/x")).fails().says("Read-only");
    machine.sh("systemd-analyze security --threshold=20 certmine").succeeds();

    let declaration = "[cert.web]\nall_file = '/home/app/web.pem'\n\
        reload = ['sh', '-c', 'sleep 600 & echo $! > /tmp/server; env > /tmp/env.new; mv /tmp/env.new /tmp/env']";
    machine.dir.write("web.toml", declaration);
    machine.sh("cp web.toml /etc/certmine/agent.d/").succeeds();
    wait_until("the reload has run", || machine.has("/tmp/env"));
    assert!(machine.has("/home/app/web.pem"));
    machine.sh("cat /tmp/env").says("PATH=").never_says("NOTIFY_SOCKET");
    machine.sh("systemctl stop certmine-agent; kill -0 $(cat /tmp/server)").succeeds();

    // A master that root runs by hand leaves nothing that the service cannot open.
    let by_hand = "systemctl stop certmine
        certmine serve & until certmine status; do sleep 0.1; done; kill $!; wait $!
        find /var/lib/certmine ! -user certmine > foreign";
    machine.sh(by_hand).succeeds();
    assert_eq!(machine.dir.read("foreign"), "");
}

#[test]
fn the_state_can_be_elsewhere_and_a_purge_names_that_place() {
    let machine = installed();
    let script = r"install -d -o certmine -g certmine -m 700 /srv/certmine
        certmine init --name pki.example.com --state-dir /srv/certmine
        printf '[Service]\nReadWritePaths=/srv/certmine\n' > place
        install -Dm644 place /etc/systemd/system/certmine.service.d/place.conf
        systemctl daemon-reload; systemctl start certmine; certmine ca create lab";
    machine.sh(script).succeeds();
    machine.sh("dpkg --purge certmine-master").succeeds().says("kept in /srv/certmine");
    assert!(machine.has("/srv/certmine/master.key"));
}
