//! Acknowledged means on disk.

use std::sync::Mutex;
use std::thread;

use certmine_common::certificate::Certificate;
use certmine_proto::sign_reply::Outcome;
use certmine_tests::{Client, Host, Master, Process, require_root, wait_until};

use crate::approval::pending;
use crate::declarations::{WEB, reviewed};

/// Attaches strace to the running master.
fn trace(master: &Master, options: &str) -> Process {
    require_root();
    let strace = master.service(&format!("strace -f -o trace {options} -p {}", master.pid()));
    wait_until("strace has attached", || strace.output().contains("attached"));
    strace
}

#[test]
fn everything_that_the_master_answered_survives_kill_9() {
    let master = Master::start();
    let (web1, web2) = (Host::new("web1.example.com"), Host::new("web2.example.com"));
    let token = format!("--token {}", master.token("--id *.example.com"));
    let lists =
        ["agent list", "token list", "request list", "cert list", "ca list", "mine list", "events"];
    let crash = || {
        let before = lists.map(|list| master.list(list));
        master.kill();
        master.serve();
        assert_eq!(lists.map(|list| master.list(list)), before);
    };

    web1.join(&master, &token).succeeds();
    web2.join(&master, &format!("--pin {}", master.pin())).exits(3);
    master.run("agent label web1.example.com role=web").succeeds();
    master.run("ca create lab").succeeds();
    let root = master.publish_root("partners/acme");
    web1.apply(&reviewed("shop.example.com")).exits(3);
    wait_until("it has hung up", || master.agent(&web1.name)["connected"] == false);
    crash();
    Host::new("web3.example.com").join(&master, &token).fails();
    assert_eq!(master.mine("partners/acme"), root);

    master.run("agent accept web2.example.com").succeeds();
    master.run(&format!("request approve {}", pending(&master))).succeeds();
    crash();
    web1.run("apply").succeeds();
    web2.apply(WEB).succeeds();
}

#[test]
fn a_master_killed_while_signing_knows_every_certificate_that_it_gave_out() {
    let master = Master::start();
    let client = Client::agent(&master, "web1.example.com");
    let csr = master.make_csr("own", "-subj /CN=web1.example.com");
    let given = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for number in 0..8 {
            let (client, csr, given) = (&client, &csr, &given);
            scope.spawn(move || {
                let request = || certmine_proto::SignRequest {
                    declaration: format!("web{number}"),
                    ..Client::sign_request("host", csr.clone())
                };
                while let Ok(Outcome::Issued(issued)) = client.sign(&request()) {
                    let leaf = Certificate::from_der(issued.chain[0].to_vec()).unwrap();
                    given.lock().unwrap().push(leaf.serial.to_string());
                }
            });
        }
        wait_until("signing is under way", || given.lock().unwrap().len() >= 40);
        master.kill();
    });

    master.serve();
    let (known, events) =
        (master.column("cert list", "serial"), master.run("events --json").text());
    for serial in given.into_inner().unwrap() {
        assert!(known.contains(&serial) && events.contains(&serial), "{serial} is lost");
    }
}

#[test]
fn a_retry_after_a_lost_answer_gets_the_same_certificate() {
    let master = Master::start();
    let client = Client::agent(&master, "web1.example.com");
    let request =
        Client::sign_request("host", master.make_csr("own", "-subj /CN=web1.example.com"));
    let first = client.sign(&request).unwrap();
    assert!(matches!(first, Outcome::Issued(_)));
    assert_eq!(client.sign(&request).unwrap(), first);
    assert_eq!(master.list("cert list").len(), 1);
}

/// `kill -9` leaves the kernel's cache intact, so only this shows what a power cut would leave.
#[test]
fn a_change_is_synced_before_the_answer() {
    let master = Master::start();
    let calls = "pwrite64,fsync,fdatasync,write,writev,sendto,sendmsg";
    let strace = trace(&master, &format!("-y -s 100000 -e trace={calls} -e status=successful"));
    master.token("--id traced.example.com");
    drop(strace);

    let (trace, store) = (master.read("trace"), master.expand("$DIR/state/"));
    let calls: Vec<_> = trace.lines().collect();
    let written = calls.iter().position(|call| call.contains(&store) && call.contains("traced"));
    let answered =
        calls.iter().position(|call| call.contains("socket:") && call.contains("certmine1."));
    let (written, answered) = (written.expect(&trace), answered.expect(&trace));
    let file = calls[written].split(['<', '>']).nth(1).unwrap();
    let is_sync = |call: &&str| call.contains("sync(") && call.contains(&format!("<{file}>"));
    assert!(written < answered && calls[written..answered].iter().any(is_sync), "{trace}");
}

#[test]
fn a_change_that_cannot_be_synced_is_not_acknowledged() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let strace = trace(&master, "-e trace=fsync,fdatasync -e inject=fsync,fdatasync:error=EIO");
    master.run("token create --id web2.example.com").fails().never_says("certmine1.");
    host.apply(WEB).fails();
    assert!(!host.has("ssl/web.crt"));
    drop(strace);
}

#[test]
fn the_agent_syncs_each_file_before_its_rename_and_the_directory_before_the_reload() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.configure(WEB);
    let calls = "/^(fsync|fdatasync|rename.*|execve)$";
    host.sh(&format!(
        "strace -fy -e 'trace={calls}' -e status=successful -o trace certmine-agent apply"
    ))
    .succeeds();

    let (trace, ssl) = (host.read("trace"), host.expand("<$DIR/ssl"));
    let step = |call: &str| match call {
        _ if call.contains("sync(") && call.contains(&format!("{ssl}/")) => Some("sync a file"),
        _ if call.contains("sync(") && call.contains(&ssl) => Some("sync the directory"),
        _ if call.contains("rename") && call.contains(&ssl) => Some("rename"),
        _ if call.contains("execve") && call.contains("echo") => Some("reload"),
        _ => None,
    };
    let steps: Vec<_> = trace.lines().filter_map(step).collect();
    assert!(steps.starts_with(&["sync a file"; 4]), "{steps:?}");
    assert!(steps.ends_with(&["rename", "sync the directory", "reload"]), "{steps:?}");
}

#[test]
fn an_agent_killed_while_it_waits_keeps_its_key_and_its_place_in_the_queue() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.configure(&reviewed("shop.example.com"));
    host.start();
    let id = pending(&master);
    host.kill();

    master.run(&format!("request approve {id}")).succeeds();
    host.start();
    host.wait_for_file("reloads");
    assert!(host.is_pair("ssl/web.key", "ssl/web.crt"));
    assert_eq!(master.column("cert list", "serial"), [host.serial("ssl/web.crt")]);
    assert_eq!(master.column("request list", "id"), [id]);
}

#[test]
fn an_agent_killed_before_its_reload_ended_still_owes_it() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let killing_once = "mkdir $DIR/killed && kill -9 $PPID || echo >>";
    assert_eq!(host.apply(&WEB.replace("echo >>", killing_once)).code, None);
    let files = host.snapshot("ssl");

    host.run("apply").succeeds();
    assert_eq!((host.snapshot("ssl"), host.lines("reloads")), (files, 1));
    assert_eq!(master.column("cert list", "state"), ["installed"]);
}
