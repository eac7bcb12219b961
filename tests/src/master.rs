//! A master and its operator.

use std::ops::Deref;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::machine::Program;
use crate::{Host, Machine, Port, wait_until};

/// Its configuration is in `etc`, and its state in `state`.
pub struct Master {
    machine: Machine,
    pub port: Port,
}

impl Master {
    /// Before `certmine init`.
    pub fn blank() -> Self {
        let program = Program {
            name: "certmine",
            config_variable: "CERTMINE_CONFIG",
            config: "etc/master.toml",
            daemon: "serve",
        };
        Self { machine: Machine::new("master", program), port: Port::reserve() }
    }

    /// Serving, with what `certmine init` gives.
    #[track_caller]
    pub fn start() -> Self {
        Self::start_with("")
    }

    /// Serving, with more configuration.
    #[track_caller]
    pub fn start_with(toml: &str) -> Self {
        let master = Self::blank();
        master.run(&master.init_command()).succeeds();
        master.configure(toml);
        master.serve();
        master
    }

    pub fn init_command(&self) -> String {
        format!("init --name pki.example.com --listen {} --state-dir $DIR/state", self.port)
    }

    /// Starts the server, or starts it again, and waits until it answers.
    #[track_caller]
    pub fn serve(&self) {
        self.start_daemon();
        wait_until("the master answers", || {
            assert!(self.is_running(), "the master has ended");
            self.port.is_open() && self.run("status").succeeded()
        });
    }

    /// Changes the configuration and sends SIGHUP. The master takes it up a moment later.
    pub fn reconfigure(&self, toml: &str) {
        self.configure(toml);
        self.signal(Signal::SIGHUP);
    }

    #[track_caller]
    pub fn pin(&self) -> String {
        self.run("pin").text()
    }

    /// A token from `token create` with these options.
    #[track_caller]
    pub fn token(&self, options: &str) -> String {
        self.run(&format!("token create {options}")).text()
    }

    /// A new host that has joined with a token. Its daemon is not running.
    #[track_caller]
    pub fn enrol(&self, id: &str) -> Host {
        let host = Host::new(id);
        host.join(self, &format!("--token {}", self.token(&format!("--id {id}")))).succeeds();
        host
    }

    /// The array that a command such as `cert list` prints with `--json`.
    #[track_caller]
    pub fn list(&self, command: &str) -> Vec<Value> {
        match self.run(&format!("{command} --json")).succeeds().json() {
            Value::Array(items) => items,
            other => panic!("`{command} --json` printed no array: {other}"),
        }
    }

    /// One text field of every item of a list, sorted.
    #[track_caller]
    pub fn column(&self, command: &str, field: &str) -> Vec<String> {
        let text = |item: &Value| item[field].as_str().expect("the field is text").to_owned();
        let mut column: Vec<_> = self.list(command).iter().map(text).collect();
        column.sort();
        column
    }

    /// The item of a list whose `field` is `value`, or null.
    #[track_caller]
    pub fn find(&self, command: &str, field: &str, value: &str) -> Value {
        self.list(command).into_iter().find(|item| item[field] == value).unwrap_or_default()
    }

    #[track_caller]
    pub fn agent(&self, id: &str) -> Value {
        self.find("agent list", "id", id)
    }

    #[track_caller]
    pub fn certificate(&self, serial: &str) -> Value {
        self.find("cert list", "serial", serial)
    }

    /// An entry of the mine, as PEM.
    #[track_caller]
    pub fn mine(&self, name: &str) -> String {
        self.run(&format!("mine get {name}")).succeeds().stdout.clone()
    }

    /// Makes a root with OpenSSL, puts it in the mine and returns its PEM.
    #[track_caller]
    pub fn publish_root(&self, name: &str) -> String {
        let file = name.replace('/', "-");
        let root = self.make_root(&file);
        self.run(&format!("mine put {name} {file}.crt")).succeeds();
        root
    }

    #[track_caller]
    pub fn wait_until_connected(&self, id: &str) {
        wait_until(&format!("{id} is connected"), || self.agent(id)["connected"] == true);
    }
}

impl Deref for Master {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}
