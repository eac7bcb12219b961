//! `certmine request`.

use anyhow::Result;
use certmine_common::program::Exit;
use certmine_common::text::{list, printable};
use certmine_proto::{Decision, Empty, Request};

use super::console::{Console, named};
use super::table::{both, fields, relative};

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine request list
  certmine request approve 3f9a1c2b77d0
  certmine request approve --all --yes
  certmine request deny 3f9a1c2b77d0 --reason 'that name is not yours'";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the requests that needed an operator or an outside CA, the pending ones first
    List,
    /// Show a request
    Show { id: String },
    /// Issue the certificates, and their renewals for as long as the names stay the same
    #[command(after_help = EXAMPLES)]
    Approve(Targets),
    /// Turn requests down
    Deny {
        #[command(flatten)]
        targets: Targets,
        /// What to tell the host
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// Take back an approval, so that the next renewal waits, or a denial or a failed order
    Withdraw {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(super) struct Targets {
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Every request that waits for an operator
    #[arg(long)]
    all: bool,
}

impl Command {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        let changes = match self {
            Self::List => {
                let requests = console.master.list_requests(Empty {}).await?.into_inner().requests;
                return console.list(
                    &requests,
                    "requests",
                    ["ID", "AGENT", "POLICY", "STATE", "ASKED", "NAMES", "SUBJECT"],
                    row,
                );
            }
            Self::Show { id } => {
                let request = console.master.get_request(named(id)).await?.into_inner();
                return console.show(&request, describe);
            }
            Self::Approve(targets) => {
                let ids = targets.ids(console, "approve").await?;
                console.master.approve_requests(Decision { ids, reason: String::new() }).await?
            }
            Self::Deny { targets, reason } => {
                let ids = targets.ids(console, "deny").await?;
                console.master.deny_requests(Decision { ids, reason }).await?
            }
            Self::Withdraw { ids } => {
                console.master.withdraw_requests(Decision { ids, reason: String::new() }).await?
            }
        };
        console.changes(changes.into_inner())
    }
}

impl Targets {
    /// `--all` means those that were shown, and none that has come since.
    async fn ids(self, console: &mut Console, verb: &str) -> Result<Vec<String>> {
        if !self.all {
            return Ok(self.ids);
        }
        let mut pending = console.master.list_requests(Empty {}).await?.into_inner().requests;
        pending.retain(|request| request.state == "pending" && request.ca.is_none());
        console.confirm(verb, "request", pending.iter().map(|request| row(request).join("  ")))?;
        Ok(pending.into_iter().map(|request| request.id).collect())
    }
}

fn row(request: &Request) -> [String; 7] {
    let Request { id, agent, policy, state, created, subject, .. } = request.clone();
    let state = match (&*state, &request.ca, &request.reason) {
        ("pending", Some(ca), Some(reason)) => format!("at {ca} ({})", printable(reason, 50)),
        _ => state,
    };
    [id, agent, policy, state, relative(&created), names(request), subject]
}

fn names(request: &Request) -> String {
    let warning = request.subordinate_ca.then_some("A CA CERTIFICATE");
    list(warning.into_iter().chain(request.names.iter().map(String::as_str)))
}

fn describe(request: &Request) -> String {
    let (names, request) = (names(request), request.clone());
    fields([
        ("id", request.id),
        ("state", request.state),
        ("CA", request.ca.unwrap_or_default()),
        ("order", request.order.unwrap_or_default()),
        ("reason", request.reason.unwrap_or_default()),
        (
            "agent",
            format!("{} (cert.{}), from {}", request.agent, request.declaration, request.address),
        ),
        ("policy", request.policy),
        ("names", names),
        ("subject", request.subject),
        ("key", request.key_type),
        ("asked", both(&request.created)),
        ("serial", request.serial.unwrap_or_default()),
        ("renewals", if request.covers_renewals { "covered by this approval" } else { "" }.into()),
    ])
}
