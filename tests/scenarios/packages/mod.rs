//! The debs and the rpms, made from the programs under test, on a booted Debian.

mod container;
mod guide;
mod recipes;
mod units;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use certmine_tests::{Host, binary, require_root, wait_until, workspace};

use self::container::Container;
use self::guide::Guide;

/// The directory with the four packages of revision 1 or 2.
fn packages(revision: usize) -> PathBuf {
    static PACKED: [LazyLock<PathBuf>; 2] =
        [LazyLock::new(|| pack("1")), LazyLock::new(|| pack("2"))];
    PACKED[revision - 1].clone()
}

fn pack(revision: &str) -> PathBuf {
    let dir = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("packages-{revision}"));
    certmine_common::files::if_found(fs::remove_dir_all(&dir)).unwrap();
    complete(
        Command::new(workspace().join("packaging/pack")).arg(binary("")).arg(&dir).arg(revision),
    );
    dir
}

/// Runs a command that must succeed, with no deadline: these take long on a busy machine.
#[track_caller]
fn complete(command: &mut Command) {
    let output = command.output().unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&said));
}

/// Puts the packages in a machine's directory, in place of any others.
fn deliver(dir: &Host, revision: usize) {
    dir.sh(&format!("rm -f *.deb *.rpm; cp '{}'/* .", packages(revision).display())).succeeds();
}

#[test]
fn getting_started_works_word_for_word() {
    let host = Container::boot("web1.example.com");
    let master = host.neighbour("pki.example.com");
    let services = [(&master, "certmine"), (&host, "certmine-agent")];
    let deliver = |revision| services.iter().for_each(|(it, _)| deliver(&it.dir, revision));
    let fetch = || host.sh("curl -sS https://web1.example.com/");
    let mut guide = Guide::open(&master, &host);

    deliver(1);
    guide.follow("Start the master");
    assert_eq!(master.sh("find /var/lib/certmine ! -user certmine").text(), "");
    guide.follow("Admit a host");
    assert!(guide.follow("Get a certificate").contains("served"));
    fetch().exits(60);
    assert!(guide.follow("Trust the CA").contains("hello"));
    guide.follow("Ask for more names");
    wait_until("the service fetches the certificate", || host.has("/etc/ssl/private/shop.pem"));
    master
        .sh("openssl req -x509 -newkey ed25519 -nodes -subj /CN=Acme -out acme-root.pem")
        .succeeds();
    guide.follow("Send a partner's CA to the fleet");
    let partner = master.dir.read("acme-root.pem");
    host.sh("cat /etc/nginx/client-cas.pem").says(&partner);

    let processes = || services.map(|(machine, unit)| machine.show(unit, "MainPID"));
    let served = || host.sh("cat /etc/ssl/certs/web.crt /etc/ssl/private/web.key | cksum").text();
    let keys = || master.sh("cksum /var/lib/certmine/master.key /var/lib/certmine/pin").text();
    let (old, files, ca) = (processes(), served(), keys());
    deliver(2);
    guide.follow("Upgrade");
    for ((machine, unit), old) in services.iter().zip(old) {
        assert_eq!(machine.show(unit, "SubState"), "running");
        assert_ne!(machine.show(unit, "MainPID"), old);
    }
    master.sh("certmine mine delete partners/acme --wait --yes").succeeds();
    host.sh("cat /etc/nginx/client-cas.pem").succeeds().never_says(&partner);

    guide.follow("Remove");
    assert_eq!(processes(), ["0", "0"]);
    assert!(master.has("/etc/certmine/master.toml") && host.has("/var/lib/certmine-agent"));
    assert!(guide.follow("Purge").contains("keys are kept in /var/lib/certmine"));
    assert!(guide.is_finished());
    assert!(!master.has("/etc/certmine") && !host.has("/var/lib/certmine-agent"));
    assert!(!host.has("/etc/systemd/system/multi-user.target.wants/certmine-agent.service"));
    host.sh("systemctl restart nginx").succeeds();
    fetch().succeeds();
    assert_eq!((served(), keys()), (files, ca));

    // What the purge kept is the whole master.
    let mut guide = Guide::open(&master, &host);
    guide.follow("Start the master");
    master.sh("certmine cert list").succeeds().says("shop.example.com");
}

#[test]
fn lintian_and_rpmlint_find_no_errors() {
    let machine = Host::new("lint");
    deliver(&machine, 1);
    let settings = workspace().join("packaging/rpm/rpmlint.toml");
    machine
        .sh(&format!("rpmlint --config '{}' *.rpm", settings.display()))
        .succeeds()
        .says(" 0 errors");
    complete(
        Command::new("sh").args(["-c", "lintian --fail-on error *.deb"]).current_dir(packages(1)),
    );
}

#[test]
fn the_rpms_install_into_a_scratch_root() {
    require_root();
    let machine = Host::new("scratch");
    deliver(&machine, 1);
    machine.sh("rpm --root $DIR/root --install --nodeps --noscripts *.rpm").succeeds();
    for (path, mode) in [
        ("etc/certmine/agent.d", 0o755),
        ("etc/certmine/master.d", 0o755),
        ("usr/bin/certmine", 0o755),
        ("usr/bin/certmine-agent", 0o755),
        ("usr/lib/systemd/system/certmine.service", 0o644),
        ("usr/lib/systemd/system/certmine-agent.service", 0o644),
        ("usr/share/man/man1/certmine-agent-accept.1.gz", 0o644),
        ("usr/share/man/man8/certmine-agent-join.8.gz", 0o644),
        ("usr/share/doc/certmine-agent/examples/kolla/external.toml", 0o644),
        ("usr/share/fish/vendor_completions.d/certmine.fish", 0o644),
        ("usr/share/zsh/site-functions/_certmine-agent", 0o644),
    ] {
        assert_eq!(machine.mode(&format!("root/{path}")), mode, "{path}");
    }
    machine.sh("zcat root/usr/share/man/man1/certmine-token-create.1.gz").says(r"\-\-ttl");
    machine.write(
        "complete",
        ". root/usr/share/bash-completion/completions/certmine
         COMP_WORDS=(certmine ca ro) COMP_CWORD=2; _certmine certmine ro ca; echo $COMPREPLY",
    );
    assert_eq!(machine.sh("bash complete").text(), "rotate");
    for (program, role) in [("certmine", "master"), ("certmine-agent", "agent")] {
        let example = format!("root/usr/share/doc/certmine-{role}/examples/{role}.toml");
        machine.sh(&format!("root/usr/bin/{program} check --config {example}")).succeeds();
    }
}

#[test]
fn the_rpms_scripts_install_upgrade_and_remove() {
    let machine = Container::boot("web1.example.com");
    let units = ["certmine", "certmine-agent"];
    let processes = || units.map(|unit| machine.show(unit, "MainPID"));
    deliver(&machine.dir, 1);
    // Debian's libraries are not in rpm's database.
    machine.sh("rpm --install --nodeps *.rpm").succeeds().never_says("warning");
    assert_eq!(machine.sh("stat -c %U:%a /var/lib/certmine").text(), "certmine:700");
    units::start_both(&machine);

    let old = processes();
    deliver(&machine.dir, 2);
    machine.sh("rpm --upgrade --nodeps *.rpm").succeeds().never_says("kept");
    assert!(processes().iter().zip(old).all(|(new, old)| *new != old && new != "0"));
    machine.sh("systemctl is-enabled certmine && certmine-agent apply").succeeds();

    machine.sh("rpm --erase certmine-master certmine-agent").succeeds().says("/var/lib/certmine");
    assert_eq!(processes(), ["0", "0"]);
    assert!(machine.has("/var/lib/certmine/master.key") && !machine.has("/usr/bin/certmine"));
    assert!(!machine.has("/etc/systemd/system/multi-user.target.wants/certmine.service"));
}
