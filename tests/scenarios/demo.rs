//! The README's demo.

use std::fs;
use std::process::Command;

use certmine_tests::{Host, Process, binary, cargo, require_root};

/// Runs the demo with a temporary directory of its own, and checks what it leaves behind.
fn assert_plays(command: &mut Command) {
    let temporary = tempfile::tempdir().unwrap();
    fs::set_permissions(&temporary, std::os::unix::fs::PermissionsExt::from_mode(0o1777)).unwrap();
    Process::spawn("the demo".into(), command.env("TMPDIR", temporary.path()))
        .finish()
        .succeeds()
        .says("pending")
        .says("installed")
        .says(
            "web1.example.com calls CN=db1.example.com, which answers: hello, CN=web1.example.com",
        )
        .says("CAs in peers.pem on web2.example.com: 2");

    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0, "files are left");
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let mut directories = processes.flat_map(|process| fs::read_link(process.path().join("cwd")));
    assert!(!directories.any(|dir| dir.starts_with(&temporary)), "a process is left");
}

#[test]
fn cargo_demo_tells_its_story_and_cleans_up() {
    assert_plays(cargo().arg("demo"));
}

#[test]
fn the_demo_needs_no_privileges_and_no_other_program() {
    require_root();
    // The workspace may be out of another user's reach.
    let copies = Host::new("copies");
    for name in ["demo", "certmine", "certmine-agent"] {
        copies.sh(&format!("install '{}' .", binary(name).display())).succeeds();
    }
    assert_plays(
        Command::new("setpriv")
            .args(["--reuid=daemon", "--regid=daemon", "--clear-groups", "env", "PATH=", "./demo"])
            .current_dir(copies.path(""))
            .env("CERTMINE_BINARIES", copies.path("")),
    );
}
