//! A master with running hosts.

use crate::{Host, Master};

pub struct Fleet<const N: usize> {
    pub hosts: [Host; N],
    pub master: Master,
}

impl<const N: usize> Fleet<N> {
    /// `web1.example.com`, `web2.example.com` and so on, all with the same declarations, which
    /// are in place. Their daemons are connected.
    #[track_caller]
    pub fn start(declarations: &str) -> Self {
        Self::around(Master::start(), declarations)
    }

    /// The same, with a master that the scenario has prepared.
    #[track_caller]
    pub fn around(master: Master, declarations: &str) -> Self {
        let hosts: [Host; N] =
            std::array::from_fn(|index| master.enrol(&format!("web{}.example.com", index + 1)));
        for host in &hosts {
            host.apply(declarations).succeeds();
            host.start();
        }
        for host in &hosts {
            master.wait_until_connected(&host.name);
        }
        Self { hosts, master }
    }
}
