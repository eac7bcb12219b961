//! `certmine group`.

use anyhow::Result;
use certmine_common::name::Handle;
use certmine_common::program::Exit;
use certmine_proto::Empty;

use super::console::{Console, named};
use super::table::or_dash;

pub(super) const EXAMPLES: &str = "Examples:\n  certmine group list\n  certmine group resume lb";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show whose turn it is in each group, and why one has halted
    List,
    /// Let the other members go on, in spite of the host that failed
    Resume { name: Handle },
}

impl Command {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        match self {
            Self::List => {
                let groups = console.master.list_groups(Empty {}).await?.into_inner().groups;
                console.list(
                    &groups,
                    "groups",
                    ["NAME", "STATE", "TURN", "HALTED BY", "ERROR"],
                    |group| {
                        [
                            group.name.clone(),
                            group.state.clone(),
                            or_dash(&group.turn),
                            or_dash(&group.halted_by),
                            or_dash(&group.error),
                        ]
                    },
                )
            }
            Self::Resume { name } => {
                let changes = console.master.resume_group(named(name)).await?;
                console.changes(changes.into_inner())
            }
        }
    }
}
