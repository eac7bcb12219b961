//! A host with an agent.

use std::fs;
use std::ops::Deref;

use crate::machine::Program;
use crate::{Machine, Master, Outcome, Process, wait_until};

/// Its name is the agent's ID. Its configuration is in `etc` and its state in `state`, and `ssl`
/// is an empty directory for outputs.
pub struct Host(Machine);

impl Host {
    /// Before `certmine-agent join`.
    pub fn new(id: &str) -> Self {
        let program = Program {
            name: "certmine-agent",
            config_variable: "CERTMINE_AGENT_CONFIG",
            config: "etc/agent.toml",
            daemon: "run",
        };
        let machine = Machine::new(id, program);
        fs::create_dir(machine.path("ssl")).expect("mkdir");
        Self(machine)
    }

    /// `options` has the token or the pin.
    #[track_caller]
    pub fn join(&self, master: &Master, options: &str) -> Outcome {
        self.begin_join(master, options).finish()
    }

    #[track_caller]
    pub fn begin_join(&self, master: &Master, options: &str) -> Process {
        let (address, id) = (&master.port, &self.name);
        self.spawn(&format!("join {address} {options} --id {id} --state-dir $DIR/state"))
    }

    /// Configures the host and runs one pass.
    #[track_caller]
    pub fn apply(&self, toml: &str) -> Outcome {
        self.configure(toml);
        self.run("apply")
    }

    /// Starts the daemon, or starts it again.
    #[track_caller]
    pub fn start(&self) {
        self.start_daemon();
    }

    #[track_caller]
    pub fn wait_for_file(&self, file: &str) {
        wait_until(&format!("{} has {file}", self.name), || self.has(file));
    }

    #[track_caller]
    pub fn wait_until_holds(&self, file: &str, text: &str) {
        let what = format!("{file} on {} holds\n{text}", self.name);
        wait_until(&what, || self.holds(file, text));
    }
}

impl Deref for Host {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.0
    }
}
