//! `certmine operator`.

use anyhow::Result;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::Handle;
use certmine_common::program::Exit;
use certmine_common::text::texts;
use certmine_proto::{Appointment, Empty, Names, Operator};

use super::console::{Console, text};
use super::table::{or_dash, relative};
use crate::operators::Role;

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine operator accept alice --role approver --fingerprint sha256:…
  certmine operator role alice admin
  certmine operator revoke alice";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the operators, and the keys that wait to become one
    List,
    /// Admit someone who has run `certmine login`
    #[command(after_help = EXAMPLES)]
    Accept {
        name: Handle,
        /// What they may do
        #[arg(long)]
        role: Role,
        /// Their key, as they themselves have told you; anyone can claim a name
        #[arg(long, value_name = "F")]
        fingerprint: Fingerprint,
    },
    /// Change what an operator may do
    Role { name: Handle, role: Role },
    /// Cut operators off at once, or drop the claims to names that are only pending
    Revoke {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Handle>,
    },
}

impl Command {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        let appoint = |name: Handle, role: Role, key: Option<Fingerprint>| Appointment {
            name: name.to_string(),
            role: role.to_string(),
            fingerprint: text(key),
        };
        let changes = match self {
            Self::List => {
                let list = console.master.list_operators(Empty {}).await?.into_inner();
                let header = ["NAME", "STATE", "ROLE", "SINCE", "FROM", "FINGERPRINT"];
                return console.list(&list.operators, "operators", header, row);
            }
            Self::Accept { name, role, fingerprint } => {
                console.master.appoint_operator(appoint(name, role, Some(fingerprint))).await?
            }
            Self::Role { name, role } => {
                console.master.appoint_operator(appoint(name, role, None)).await?
            }
            Self::Revoke { names } => {
                console.master.revoke_operators(Names { names: texts(names) }).await?
            }
        };
        console.changes(changes.into_inner())
    }
}

fn row(operator: &Operator) -> [String; 6] {
    let Operator { name, state, role, since, address, fingerprint } = operator.clone();
    [name, state, or_dash(&role), relative(&since), or_dash(&address), fingerprint]
}
