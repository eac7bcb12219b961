//! `certmine mine`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use certmine_common::mine::MineName;
use certmine_common::program::{Exit, note, print, print_json};
use certmine_common::text::{count, list, texts};
use certmine_common::time::Timestamp;
use certmine_proto::goal::What;
use certmine_proto::{Empty, Entry, EntryChange, Names, NewEntry, Progress};
use serde::Serialize;

use super::console::{Console, named, read_input};
use super::table::relative;
use super::wait::{self, Wait};

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine mine get ca/main > ca.pem
  certmine mine put partners/acme acme-roots.pem --wait
  certmine mine delete partners/acme --wait --timeout 1m";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the entries
    List,
    /// Print an entry as PEM
    Get { name: MineName },
    /// Publish CA certificates, CRLs or public keys under a name
    #[command(after_help = EXAMPLES)]
    Put {
        name: MineName,
        /// PEM, DER or PKCS#7; - is standard input
        file: PathBuf,
        #[command(flatten)]
        wait: Wait,
    },
    /// Take an entry out of every bundle and trust store that has it
    Delete {
        name: MineName,
        #[command(flatten)]
        wait: Wait,
    },
    /// After a restore, have hosts give up their newer entries for the master's, or for none
    #[group(required = true, multiple = false)]
    Settle {
        #[arg(value_name = "NAME")]
        names: Vec<MineName>,
        /// Every entry that `status` lists
        #[arg(long)]
        all: bool,
    },
}

impl Command {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        match self {
            Self::List => {
                let entries = console.master.list_mine(Empty {}).await?.into_inner().entries;
                console.list(
                    &entries,
                    "entries",
                    ["NAME", "VERSION", "UPDATED", "HOLDS"],
                    |entry| {
                        [
                            entry.name.clone(),
                            entry.version.to_string(),
                            relative(&entry.updated),
                            holds(entry),
                        ]
                    },
                )
            }
            Self::Get { name } => {
                let content = console.master.get_entry(named(name)).await?.into_inner();
                console.show(&content, |content| content.pem.clone())
            }
            Self::Put { name, file, wait } => {
                // Checked here too, so that a private key in the file is never sent anywhere.
                let checked = crate::mine::publishable(&read_input(&file)?, Timestamp::now());
                let content = checked
                    .with_context(|| format!("cannot publish {}", file.display()))?
                    .0
                    .public_pem()
                    .into();
                let change =
                    console.master.put_entry(NewEntry { name: name.to_string(), content }).await?;
                follow(console, change.into_inner(), &wait).await
            }
            Self::Settle { names, all } => {
                let mut names = texts(names);
                if all {
                    let attention =
                        console.master.get_status(Empty {}).await?.into_inner().attention;
                    names.extend(
                        attention
                            .into_iter()
                            .filter(|item| item.kind == "mine_differs")
                            .map(|item| item.subject),
                    );
                    console.confirm(
                        "take the hosts back to the backup's version of",
                        "name",
                        names.iter().cloned(),
                    )?;
                }
                let changes = console.master.settle_entries(Names { names }).await?;
                console.changes(changes.into_inner())
            }
            Self::Delete { name, wait } => {
                let change = console.master.delete_entry(named(name)).await?;
                follow(console, change.into_inner(), &wait).await
            }
        }
    }
}

async fn follow(console: &mut Console, change: EntryChange, wait: &Wait) -> Result<Exit> {
    #[derive(Serialize)]
    struct Followed {
        #[serde(flatten)]
        change: EntryChange,
        progress: Option<Progress>,
    }

    let entry = change.entry.clone().unwrap_or_default();
    if !console.json {
        change.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
        let unchanged = if change.changed { "" } else { "unchanged, " };
        print(format_args!(
            "{}: {unchanged}version {}, {}",
            entry.name,
            entry.version,
            holds(&entry)
        ))?;
    }
    let progress = wait.until(console, What::Entry(entry)).await?;
    let exit = wait::conclude(progress.as_ref(), "agent");
    if console.json {
        print_json(&Followed { change, progress })?;
    }
    Ok(exit)
}

fn holds(entry: &Entry) -> String {
    let kinds = [
        (entry.certificates, "certificate"),
        (entry.crls, "CRL"),
        (entry.public_keys, "public key"),
    ];
    match entry.deleted {
        true => "deleted".into(),
        false => list(
            kinds
                .into_iter()
                .filter(|kind| kind.0 > 0)
                .map(|(number, noun)| count(number as usize, noun)),
        ),
    }
}
