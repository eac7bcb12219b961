//! What never crosses the link: a host's keys one way, and commands and paths the other.

use std::fs;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use certmine_tests::{Host, Master};

use crate::declarations::{CLIENTS, WEB, web};

/// Bytes as they could be stored or printed.
fn encodings(bytes: &[u8]) -> Vec<Vec<u8>> {
    // Base64 has three alignments.
    let shifted = (0..3).map(|skip| BASE64_STANDARD.encode(&bytes[skip..skip + 24]).into_bytes());
    shifted.chain([bytes.to_vec(), hex::encode(bytes).into_bytes()]).collect()
}

/// Saves all that the master and the host have said, beside the master's state.
fn collect_output(master: &Master, host: &Host) {
    master.write("log", master.log());
    master.write("said-by-host", host.log() + &host.run("status --json").to_string());
    let commands = "'events' 'status' 'token list' 'agent show web1.example.com'";
    master.sh(&format!("for it in {commands}; do certmine $it --json; done > said")).succeeds();
}

#[test]
fn a_hosts_private_key_reaches_neither_the_master_nor_a_log() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.wrap("env CERTMINE_LOG=debug");
    host.configure(&web("key_type = 'ed25519'"));
    host.start();
    host.wait_for_file("reloads");
    // An error about a file must not quote it.
    host.write("cut.key", &host.read("ssl/web.key")[..92]);
    let failed = host.apply(&web(
        "key_type = 'ed25519'\n[bundle.cut]\nfile = '$DIR/ssl/cut.pem'\nfrom = ['file:$DIR/cut.key']",
    ));
    master.write("error", failed.fails().to_string());
    collect_output(&master, &host);

    let last_32_bytes = |options: &str| {
        host.sh(&format!("openssl pkey -in ssl/web.key {options} -outform DER -out der"))
            .succeeds();
        fs::read(host.path("der")).unwrap().last_chunk::<32>().unwrap().to_vec()
    };
    let on_master = |bytes: &[u8]| encodings(bytes).iter().any(|form| master.stores("", form));
    assert!(on_master(&last_32_bytes("-pubout")), "this search would find no key at all");
    assert!(!on_master(&last_32_bytes("")));
}

#[test]
fn a_token_is_neither_stored_nor_logged() {
    let (master, host) = (Master::start(), Host::new("web1.example.com"));
    let token = master.token("--id web1.example.com");
    let refused = Host::new("db1.example.com").join(&master, &format!("--token {token}"));
    refused.fails().never_says(&token);
    host.join(&master, &format!("--token {token}")).succeeds().never_says(&token);
    host.configure(WEB);
    host.start();
    host.wait_for_file("reloads");
    collect_output(&master, &host);

    let bytes = BASE64_URL_SAFE_NO_PAD.decode(token.split_once('.').unwrap().1).unwrap();
    for form in encodings(&bytes[32..]).into_iter().chain([token.into_bytes()]) {
        assert!(!master.stores("", &form) && !host.stores("", &form));
    }
}

#[test]
fn the_master_cannot_run_anything_on_a_host_or_choose_a_path_there() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    // Whatever an operator can put in the master's words looks like a command or a path.
    let subject = "'/CN=..\\/..\\/escape/O=$(touch ran)'";
    master
        .sh(&format!(
            "openssl req -x509 -newkey ed25519 -nodes -keyout k -out odd.crt -subj {subject}"
        ))
        .succeeds();
    master.run("mine put partners/odd odd.crt").succeeds();
    for name in ["partners/../../escape", "/escape", "'partners/$(touch ran)'"] {
        assert!(!master.run(&format!("mine put {name} odd.crt")).succeeded(), "{name}");
    }

    host.configure(
        &web(CLIENTS)
            .replace("reload = ", "# ")
            .replace("[cert.web]", "[cert.web]\nreload = ['true']"),
    );
    let calls = "/^(execve|openat|mkdir.*|rename.*)$";
    host.sh(&format!(
        "strace -fy -e 'trace={calls}' -e status=successful -o trace certmine-agent apply"
    ))
    .succeeds();
    assert!(host.holds("ssl/clients.pem", &master.read("odd.crt")));

    let trace = host.read("trace");
    let programs = trace.lines().filter(|call| call.contains("execve("));
    let programs: Vec<_> =
        programs.filter_map(|call| call.split('"').nth(1)?.rsplit('/').next()).collect();
    assert_eq!(programs, ["certmine-agent", "true"]);
    let own = ["$DIR/state", "$DIR/ssl"].map(|dir| host.expand(dir));
    let writes = ["O_CREAT", "mkdir", "rename"];
    for call in trace.lines().filter(|call| writes.iter().any(|word| call.contains(word))) {
        assert!(own.iter().any(|dir| call.contains(dir)) && !call.contains("escape"), "{call}");
    }
    assert_eq!(host.files("ssl").len(), 5);
}

#[test]
fn a_reload_runs_without_a_shell() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let literal = "reload = ['touch', '$DIR/a; touch b']\n#";
    host.apply(&WEB.replace("reload = ", literal)).succeeds();
    assert!(host.has("a; touch b") && !host.has("b"));
}

#[test]
fn a_hosts_words_cannot_steer_the_operators_terminal() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    let noisy = r"printf '\\033[2Jwiped' >&2; exit 1; echo >>";
    host.apply(&WEB.replace("echo >>", noisy)).fails();
    master.run("status").says("wiped").never_says("\x1b");
    master.run("agent show web1.example.com").says("wiped").never_says("\x1b");
    master.run("events").never_says("\x1b");
    assert!(!master.log().contains('\x1b'));
}
