//! Setting up a master and a host, and how both programs treat their users.

use certmine_tests::{Host, Master, wait_until};

use crate::declarations::{WEB, web};

#[test]
fn init_prints_the_pin_and_a_second_run_changes_nothing() {
    let master = Master::blank();
    master.run(&master.init_command()).succeeds().says(&master.pin());
    master.run("check").succeeds();

    let (pin, etc, key) =
        (master.pin(), master.snapshot("etc"), master.snapshot("state/master.key"));
    master.run(&master.init_command()).succeeds().says(&pin);
    assert_eq!((master.snapshot("etc"), master.snapshot("state/master.key")), (etc, key));

    master.serve();
    master.run(&master.init_command()).succeeds().says(&pin);
    assert_eq!(master.column("ca list", "name"), ["fleet", "main"]);
}

#[test]
fn the_pin_is_the_fingerprint_of_the_fleet_ca() {
    let master = Master::start();
    master.write("fleet.crt", master.mine("ca/fleet"));
    let digest = master.sh("openssl x509 -in fleet.crt -outform DER | sha256sum").text();
    assert_eq!(master.pin(), format!("sha256:{}", &digest[..64]));
}

#[test]
fn ca_keys_are_encrypted_under_a_private_key_file() {
    let master = Master::start();
    master.run("ca create lab").succeeds();
    master.run("ca create legacy --key-type rsa-2048").succeeds();
    master.stop();

    assert_eq!((master.mode("state"), master.mode("state/master.key")), (0o700, 0o600));
    // How keys start in the clear: P-256, P-384 and RSA.
    let starts: [&[u8]; 3] = [&[2, 1, 1, 4, 32], &[2, 1, 1, 4, 48], &[2, 1, 0, 2, 0x82, 1, 1, 0]];
    assert!(master.stores("state", b"legacy"), "the store cannot be searched like this");
    assert!(!master.stores("state", b"PRIVATE KEY"));
    assert!(!starts.iter().any(|start| master.stores("state", start)));

    master.sh("mv state/master.key elsewhere").succeeds();
    master.run("serve").fails().says("master.key");
    assert!(!master.has("state/master.key"), "a new key would never open the old CAs");

    master.sh("mv elsewhere state/master.key").succeeds();
    master.serve();
    master.enrol("web1.example.com").apply(WEB).succeeds();
}

#[test]
fn a_command_without_a_running_master_says_how_to_start_one() {
    let master = Master::start();
    master.stop();
    master.run("agent list").fails().says("certmine serve");
    master.run("status").fails();
}

#[test]
fn a_second_master_on_the_same_state_leaves_the_first_working() {
    let master = Master::start();
    master.run("serve").fails();
    master.enrol("web1.example.com");
}

#[test]
fn check_names_the_file_and_the_key_of_a_typo() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    master.stop();

    master.configure("[policy.web]\nca = 'main'\nnmaes = ['{id}']");
    master.run("check").fails().says("scenario.toml").says("nmaes");
    master.run("serve").fails().says("nmaes");

    host.configure(WEB);
    host.run("check").succeeds();
    host.configure(&web("key_typ = 'ed25519'"));
    host.run("check").fails().says("scenario.toml").says("key_typ");
}

#[test]
fn sighup_takes_up_a_new_policy_and_keeps_the_old_one_over_a_typo() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let asking = |name: &str| web(&format!("policy = 'shop'\nnames = ['{name}.shop.example.com']"));
    host.apply(&asking("www")).fails().says("shop");

    master.reconfigure("[policy.shop]\nca = 'main'\nnames = ['*.shop.example.com']");
    wait_until("the policy applies", || host.run("apply").succeeded());

    master.reconfigure("[policy.shop]\nca = 'main'\nnmaes = []");
    wait_until("the master complains", || master.log().contains("nmaes"));
    host.apply(&asking("pay")).succeeds();
}

#[test]
fn wrong_usage_exits_with_2_and_help_has_examples() {
    let (master, host) = (Master::blank(), Host::new("web1.example.com"));
    master.run("frobnicate").exits(2);
    master.run("token create").exits(2).says("--id");
    host.run("apply --frobnicate").exits(2);

    master.run("--help").succeeds().says("certmine init");
    master.run("token create --help").succeeds().says("certmine token create --id");
    host.run("--help").succeeds().says("certmine-agent join");
}

#[test]
fn a_missing_configuration_points_to_the_command_that_makes_one() {
    Master::blank().run("serve").fails().says("certmine init");
    Host::new("web1.example.com").run("apply").fails().says("certmine-agent join");
}

#[test]
fn lists_are_tables_for_people_and_arrays_for_scripts() {
    let master = Master::start();
    for command in ["agent list", "token list", "request list", "cert list"] {
        master.run(command).succeeds();
        assert!(master.list(command).is_empty(), "{command}");
    }

    let host = master.enrol("web1.example.com");
    host.apply(WEB).succeeds();
    let serial = host.serial("ssl/web.crt");
    for (command, shown) in [
        ("agent list", "web1.example.com"),
        ("agent show web1.example.com", "accepted"),
        ("cert list", "web1.example.com"),
        (&format!("cert show {serial}"), &serial),
        ("ca list", "main"),
        ("ca show main", "main"),
        ("mine list", "ca/main"),
        ("events", "web1.example.com"),
    ] {
        master.run(command).succeeds().says(shown);
        assert!(master.run(&format!("{command} --json")).json().to_string().contains(shown));
    }
    assert!(master.run("status --json").succeeds().json().is_object());
    assert!(host.run("status --json").succeeds().json().is_object());
}

#[test]
fn status_names_what_needs_an_operator() {
    let master = Master::start();
    Host::new("new.example.com").join(&master, &format!("--pin {}", master.pin())).exits(3);
    master.enrol("broken.example.com").apply(&web("names = ['bank.example.org']")).fails();
    master.run("status").succeeds().says("new.example.com").says("broken.example.com");
}
