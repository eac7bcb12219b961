//! `certmine ca rotate`.

use anyhow::Result;
use certmine_common::key::KeyType;
use certmine_common::name::Handle;
use certmine_common::program::Exit;
use certmine_common::subject::Subject;
use certmine_common::text::{list, texts};
use certmine_common::time::Span;
use certmine_proto::goal::What;
use certmine_proto::rotation_order::Action;
use certmine_proto::{CaOptions, NewCa, Rotation, RotationOrder};

use super::console::{Console, named, text};
use super::import::{Files, print_request};
use super::wait::{self, Wait};
use crate::authority::limits::Subtree;

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine ca rotate main --dry-run           list the hosts, files and reloads
  certmine ca rotate main --wait              publish the new root, and wait for the hosts
  certmine ca rotate main --continue --wait   reissue, then retire the old root
  certmine ca rotate main --status --skip db7.example.com

It exits with 3 while the rotation is under way.";

/// What a new key and its certificate are to be. A rotation keeps what is not given.
#[derive(clap::Args)]
pub(super) struct KeyOptions {
    /// The CA's name, as CN=Example CA,O=Example or /O=Example/CN=Example CA
    #[arg(long, value_name = "DN")]
    subject: Option<Subject>,
    /// ecdsa-p256 (the default for a new CA), ecdsa-p384, ed25519, rsa-2048, rsa-3072 or rsa-4096
    #[arg(long, value_name = "T")]
    key_type: Option<KeyType>,
    /// How long its certificate lasts; by default 3650d for a new root and 1825d for an intermediate
    #[arg(long, value_name = "D")]
    lifetime: Option<Span>,
    /// A name constraint: a domain with its subdomains, or a network, that it may certify
    #[arg(long, value_name = "DOMAIN|NETWORK")]
    permit: Vec<Subtree>,
    /// A name constraint: one that it may not
    #[arg(long, value_name = "DOMAIN|NETWORK")]
    exclude: Vec<Subtree>,
}

impl From<KeyOptions> for CaOptions {
    fn from(options: KeyOptions) -> Self {
        Self {
            subject: text(options.subject),
            key_type: text(options.key_type),
            lifetime: text(options.lifetime),
            permit: texts(options.permit),
            exclude: texts(options.exclude),
        }
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("action").conflicts_with_all(["subject", "key_type", "lifetime", "permit", "exclude", "certs", "csr", "compromised", "auto_continue"]))]
#[command(mut_arg("certs", |certs| certs.conflicts_with_all(["subject", "key_type", "lifetime", "permit", "exclude", "csr"])))]
pub(super) struct Rotate {
    name: Handle,
    /// List the hosts, files and reloads that a rotation would touch, and change nothing
    #[arg(long, conflicts_with_all = ["action", "wait"])]
    dry_run: bool,
    /// Show where the rotation stands, and never start one
    #[arg(long, group = "action")]
    status: bool,
    /// Confirm that clients outside the fleet have the new root; never starts a rotation
    #[arg(long = "continue", group = "action")]
    proceed: bool,
    /// Go back to the old key, which is possible until it is retired
    #[arg(long, group = "action")]
    abort: bool,
    /// Confirm up front
    #[arg(long)]
    auto_continue: bool,
    /// Withdraw the old key at once, skipping every gate; handshakes fail until hosts have renewed
    #[arg(long)]
    compromised: bool,
    /// Do not wait for this agent or this serial; the waiver goes on record
    #[arg(long, value_name = "ID")]
    skip: Vec<String>,
    /// Renewals a second, or 0 for no limit [default: 50]
    #[arg(long, value_name = "N")]
    rate: Option<u32>,
    /// Print a request for the successor, for a CA elsewhere to sign; --cert then starts the rotation
    #[arg(long, conflicts_with_all = ["dry_run", "lifetime", "compromised", "auto_continue", "skip", "rate", "wait"])]
    csr: bool,
    #[command(flatten)]
    options: KeyOptions,
    #[command(flatten)]
    successor: Files,
    #[command(flatten)]
    wait: Wait,
}

impl Rotate {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        let ca = self.name.to_string();
        if self.dry_run {
            let changes = console.master.plan_rotation(named(ca)).await?.into_inner().changes;
            return console.list(
                &changes,
                "host uses this CA",
                ["HOST", "DECLARATION", "GETS NEW", "FILES", "RELOAD"],
                |change| {
                    [
                        change.id.clone(),
                        change.declaration.clone(),
                        list(&change.gets),
                        list(&change.files),
                        change.reload.clone(),
                    ]
                },
            );
        }
        if self.csr {
            let new = NewCa {
                name: ca,
                parent: None,
                options: Some(self.options.into()),
                successor: true,
            };
            return print_request(console, new, "rotate").await;
        }
        if self.compromised {
            console.confirm(
                "stop trusting, at once, every certificate of",
                "CA",
                [ca.clone()].into_iter(),
            )?;
        }
        let action = match self {
            Self { status: true, .. } => Action::Observe,
            Self { proceed: true, .. } => Action::Continue,
            Self { abort: true, .. } => Action::Abort,
            _ => Action::Start,
        };
        let order = RotationOrder {
            ca: ca.clone(),
            action: action.into(),
            auto_continue: self.auto_continue,
            compromised: self.compromised,
            skip: self.skip,
            rate: self.rate,
            options: Some(self.options.into()),
            successor: self.successor.read()?,
        };
        let mut rotation = console.master.rotate_ca(order).await?.into_inner();
        if self.wait.until(console, What::Rotation(ca.clone())).await?.is_some() {
            rotation = console
                .master
                .rotate_ca(RotationOrder { ca, ..RotationOrder::default() })
                .await?
                .into_inner();
        }
        console.show(&rotation, describe)?;
        Ok(if rotation.phase == "done" { Exit::Done } else { Exit::Waiting })
    }
}

fn describe(
    Rotation { ca, phase, needs_continue, aborted, waiting, skipped, total }: &Rotation,
) -> String {
    if phase == "done" {
        return format!("{ca}: done; no rotation is under way");
    }
    let back = if *aborted { ", going back to the old key" } else { "" };
    let mut text =
        format!("{ca}: in {phase}{back}; {} of {total} ready\n", total - waiting.len() as u64);
    if !skipped.is_empty() {
        text += &format!("Waived: {}\n", list(skipped));
    }
    if *needs_continue {
        text += &format!(
            "Every host has the new key's certificate and CRL. Clients outside the fleet need them too, from `certmine mine get ca/{ca}`.\n\
             Then run `certmine ca rotate {ca} --continue`."
        );
    } else if !waiting.is_empty() {
        text += &format!(
            "Waiting for:\n{}\nIt goes on by itself. `--status` looks again, and `--skip ID` waives one.",
            wait::waiters(waiting)
        );
    } else {
        text += "It goes on by itself in a moment. `--status` looks again.";
    }
    text
}
