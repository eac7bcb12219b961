//! An operator's own machine.

use std::ops::Deref;

use crate::{Machine, Master, Outcome};

/// It has no configuration, and its home is its directory.
pub struct Workstation {
    machine: Master,
    operator: String,
}

impl Workstation {
    pub const LOGIN: &str = ".config/certmine/login.json";

    /// Before `certmine login`.
    pub fn new(operator: &str) -> Self {
        let machine = Master::blank();
        machine.wrap("env -u CERTMINE_CONFIG -u CERTMINE_LOGIN -u XDG_CONFIG_HOME HOME=$DIR");
        Self { machine, operator: operator.into() }
    }

    #[track_caller]
    pub fn accepted(master: &Master, operator: &str, role: &str) -> Self {
        let workstation = Self::new(operator);
        let key = workstation.claim(master);
        master
            .run(&format!("operator accept {operator} --role {role} --fingerprint {key}"))
            .succeeds();
        workstation
    }

    /// Logs in with a key that is not accepted yet, and returns its fingerprint.
    #[track_caller]
    pub fn claim(&self, master: &Master) -> String {
        let answer = self.login(master, "--json").exits(3).json();
        answer["fingerprint"].as_str().expect("a fingerprint").into()
    }

    #[track_caller]
    pub fn login(&self, master: &Master, options: &str) -> Outcome {
        let (address, pin, name) = (&master.port, master.pin(), &self.operator);
        self.run(&format!("login {address} --pin {pin} --name {name} {options}"))
    }
}

impl Deref for Workstation {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}
