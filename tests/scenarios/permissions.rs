//! Owners, modes and links.

use std::collections::HashMap;

use certmine_tests::{Master, require_root};

use crate::declarations::{WEB, web};

#[test]
fn keys_are_private_and_certificates_public_whatever_the_umask() {
    let master = Master::start();
    for umask in ["000", "077"] {
        let host = master.enrol(&format!("web{umask}.example.com"));
        host.configure(&WEB.replace("/ssl/", "/ssl/new/"));
        host.sh(&format!("umask {umask}; certmine-agent apply")).succeeds();
        let files = ["web.key", "web.pem", "web.crt", "ca.crt", ""];
        let modes = files.map(|file| host.mode(&format!("ssl/new/{file}")));
        assert_eq!(modes, [0o600, 0o600, 0o644, 0o644, 0o755], "umask {umask}");
        assert_eq!(host.mode("state"), 0o700);
    }
}

#[test]
fn a_key_has_its_final_mode_and_owner_from_its_first_byte() {
    require_root();
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.configure(&web("owner = 'daemon'\ngroup = 'daemon'\nmode = '0640'"));
    let calls = "openat,fchmod,fchown,write";
    host.sh(&format!("umask 0; strace -y -e trace={calls} -o trace certmine-agent apply"))
        .succeeds();

    // For each file in `ssl`, temporary ones too: the modes that it has had, and if it has its owner.
    let mut files = HashMap::<&str, (Vec<u32>, bool)>::new();
    let (trace, ssl, mut keys) = (host.read("trace"), host.expand("<$DIR/ssl/"), 0);
    for line in trace.lines() {
        let Some((_, path)) = line.rsplit_once(&ssl) else { continue };
        let (modes, is_owned) = files.entry(path.split_once('>').unwrap().0).or_default();
        let last_argument = line.rsplit_once(") = ").unwrap().0.rsplit(", ").next().unwrap();
        if line.starts_with("fchmod") || line.contains("O_CREAT") {
            modes.push(u32::from_str_radix(last_argument, 8).unwrap());
        } else if line.starts_with("fchown") {
            *is_owned = true;
        } else if line.starts_with("write") && line.contains("PRIVATE KEY") {
            assert!(*is_owned && modes.last() == Some(&0o640), "{line}");
            assert!(modes.iter().all(|mode| mode & !0o640 == 0), "{modes:?}: {line}");
            keys += 1;
        }
    }
    assert_eq!(keys, 2, "{trace}");
    let status = host.sh("stat -c '%a %U %G' ssl/web.key ssl/web.pem").text();
    assert_eq!(status, "640 daemon daemon\n640 daemon daemon");
}

#[test]
fn an_existing_directory_keeps_its_owner_and_mode() {
    require_root();
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.sh("chown daemon:daemon ssl; chmod 2710 ssl").succeeds();
    host.apply(&web("owner = 'root'\ngroup = 'root'")).succeeds();
    assert_eq!(host.sh("stat -c '%a %U %G' ssl").text(), "2710 daemon daemon");
}

#[test]
fn a_link_planted_in_a_services_directory_does_not_redirect_a_write() {
    require_root();
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.write("precious/file", "precious");
    host.sh("for name in web.key .web.pem.certmine-new; do ln -s ../precious/file ssl/$name; done
             ln -s ../precious/new ssl/web.crt
             ln -s ../precious ssl/sub
             chown -hR daemon ssl")
        .succeeds();
    let precious = host.snapshot("precious");

    host.apply(&web("owner = 'daemon'")).succeeds();
    assert!(!host.path("ssl/web.key").is_symlink() && host.is_pair("ssl/web.key", "ssl/web.crt"));
    host.apply(&WEB.replace("/ssl/", "/ssl/sub/")).fails().says("symbolic link");
    assert_eq!(host.snapshot("precious"), precious);
}

#[test]
fn an_unknown_owner_is_named_and_nothing_is_written() {
    let master = Master::start();
    let host = master.enrol("web1.example.com");
    host.apply(&web("owner = 'no-such-user'")).fails().says("no-such-user");
    assert!(host.path("ssl").read_dir().unwrap().next().is_none());
}
