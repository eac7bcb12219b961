//! A real BIND, as both the name server and the resolver of a scenario.

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;

use tempfile::NamedTempFile;

use crate::{Host, Machine, Port, Process, wait_until};

/// It is its own root, with no delegations, so no query can leave it. Recursion is on only so
/// that it follows a CNAME from one of its zones to another.
const CONFIG: &str = r#"
options {
    directory "$DIR";
    pid-file none;
    session-keyfile none;
    listen-on port $PORT { 127.0.0.1; };
    listen-on-v6 { none; };
    recursion yes;
    dnssec-validation no;
    empty-zones-enable no;
    notify no;
};
controls {};
include "$DIR/admin.key";
include "$DIR/certmine.key";
zone "." { type primary; file "root"; };
zone "example.com" {
    type primary;
    file "example.com";
    update-policy { grant admin zonesub ANY; grant certmine name _acme-challenge.example.com. TXT; };
};
zone "acme.example.net" {
    type primary;
    file "acme.example.net";
    update-policy { grant admin zonesub ANY; grant certmine zonesub TXT; };
};
"#;

const ZONE: &str =
    "$TTL 60\n@ SOA ns.example.com. ops.example.com. 1 60 60 60 1\n@ NS ns.example.com.\n";

/// Serves [`Zones::NAMES`]. The key in its `certmine.key` has the rights that the
/// manual gives it: `_acme-challenge.example.com`, and all of `acme.example.net`.
pub struct Bind {
    pub zones: Zones,
    pub port: Port,
    process: Process,
    machine: Host,
}

impl Bind {
    #[track_caller]
    pub fn start() -> Self {
        let (machine, port) = (Host::new("bind"), Port::reserve());
        let config = machine.expand(CONFIG).replace("$PORT", &port.number().to_string());
        machine.write("named.conf", config);
        machine.write("acme.example.net", ZONE);
        for zone in ["root", "example.com"] {
            machine.write(zone, format!("{ZONE}ns.example.com. A 127.0.0.1\n"));
        }
        machine.sh("for key in admin certmine; do tsig-keygen $key > $key.key; done").succeeds();
        let mut process = machine.service("named -g -4 -n 1 -c $DIR/named.conf");
        wait_until("BIND has loaded its zones", || {
            assert!(process.is_running(), "BIND has ended");
            process.output().contains(" running\n")
        });
        let zones = Zones { port: port.number(), key: machine.path("admin.key") };
        Self { zones, port, process, machine }
    }

    pub fn log(&self) -> String {
        self.process.output()
    }

    /// The keys of a `dns` table that keep the master's lookups on this server.
    pub fn settings(&self) -> String {
        format!("resolvers = ['{}']\nauthoritative_port = {}", self.port, self.port.number())
    }
}

impl Deref for Bind {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

/// The administrator's access to the zones, through BIND's own tools.
#[derive(Clone)]
pub struct Zones {
    port: u16,
    key: PathBuf,
}

impl Zones {
    pub const NAMES: [&str; 2] = ["example.com", "acme.example.net"];

    /// The start of a script for `nsupdate -k admin.key`.
    pub fn preamble(&self, name: &str) -> String {
        let zone = Self::NAMES.into_iter().find(|zone| name.ends_with(zone));
        format!("server 127.0.0.1 {}\nzone {}\n", self.port, zone.expect("one of our zones"))
    }

    /// Replaces the records of one type at a name.
    #[track_caller]
    pub fn set(&self, name: &str, kind: &str, records: &[String]) {
        let additions = records.iter().map(|data| format!("add {name}. 60 {kind} {data}\n"));
        let additions: String = additions.collect();
        let script = NamedTempFile::new().expect("a temporary file");
        let text = format!("{}delete {name}. {kind}\n{additions}send\n", self.preamble(name));
        std::fs::write(&script, text).expect("the file is writable");
        run(Command::new("nsupdate").args(["-v", "-k"]).arg(&self.key).arg(script.path()));
    }

    /// The TXT values that the name has or leads to, sorted.
    #[track_caller]
    pub fn texts(&self, name: &str) -> Vec<String> {
        let port = self.port.to_string();
        let shown = run(Command::new("dig").args([
            "-r",
            "@127.0.0.1",
            "-p",
            &port,
            "+tcp",
            "+short",
            name,
            "TXT",
        ]));
        let texts = shown.lines().filter(|line| line.starts_with('"'));
        let mut texts: Vec<_> =
            texts.map(|line| line.replace("\" \"", "").replace('"', "")).collect();
        texts.sort();
        texts
    }
}

#[track_caller]
fn run(command: &mut Command) -> String {
    Process::spawn(format!("{command:?}"), command).finish().text()
}
