//! `certmine events`.

use anyhow::Result;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::program::{Exit, print};
use certmine_common::time::{Span, Timestamp};
use certmine_proto::{Chain, ChainQuery, Event, EventFilter};

use super::console::Console;
use super::table::{Table, pairs};

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine events --since 2h
  certmine events verify
  certmine events --follow --json | jq -c 'select(.kind == \"cert.revoked\")'";

#[derive(clap::Args)]
pub(super) struct Events {
    #[command(subcommand)]
    command: Option<Command>,
    /// Keep printing events as they happen; with --json, one object on each line
    #[arg(long, short)]
    follow: bool,
    /// Start at a time such as 2030-01-31T12:00:00Z, or a while ago such as 2h
    #[arg(long, value_name = "T", value_parser = time)]
    since: Option<Timestamp>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check that no event was changed or removed, and print the hash of the last
    Verify {
        /// A hash from an earlier check, which the log must still have
        #[arg(long, value_name = "HASH")]
        includes: Option<Fingerprint>,
    },
}

fn time(text: &str) -> Result<Timestamp> {
    Ok(text.parse().map(|ago: Span| Timestamp::now() - ago).or_else(|_| text.parse())?)
}

impl Events {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        if let Some(Command::Verify { includes }) = self.command {
            let query = ChainQuery { includes: super::console::text(includes) };
            let chain = console.master.verify_events(query).await?.into_inner();
            return console.show(&chain, |Chain { first, last, head }| {
                format!("events {first} to {last} are intact; the head is {head}")
            });
        }
        let filter = EventFilter { since: super::console::text(self.since), follow: self.follow };
        let mut pages = console.master.list_events(filter).await?.into_inner();
        let mut table = Table::new(
            console.json,
            "events",
            ["SEQ", "TIME", "ACTOR", "KIND", "SUBJECT", "DETAILS"],
            row,
        );
        while let Some(page) = pages.message().await? {
            match self.follow && console.json {
                true => {
                    page.events.iter().try_for_each(|event| print(serde_json::to_string(event)?))?
                }
                false => table.add(&page.events)?,
            }
        }
        table.finish()
    }
}

fn row(event: &Event) -> [String; 6] {
    let Event { seq, time, actor, kind, subject, details, .. } = event.clone();
    [seq.to_string(), time, actor, kind, subject, pairs(&details)]
}
