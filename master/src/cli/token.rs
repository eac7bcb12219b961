//! `certmine token`.

use anyhow::Result;
use certmine_common::program::{Exit, note};
use certmine_common::text::count;
use certmine_common::time::Span;
use certmine_proto::{Empty, Names, NewToken, Token};

use super::console::{Console, label};
use super::table::{pairs, relative};
use crate::agents::tokens;
use crate::policy::pattern::IdPattern;

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine token create --id web1.example.com
  certmine token create --id 'web*.example.com' --uses 20 --ttl 2h --label role=web > token
  certmine-agent join pki.example.com --token-file token    (on each host)";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Make a token and print it; the master keeps only its hash
    #[command(after_help = EXAMPLES)]
    Create {
        /// The IDs that it admits; * stays inside one DNS label, ** spans one or more
        #[arg(long, value_name = "PATTERN")]
        id: IdPattern,
        /// How many hosts may join with it
        #[arg(long, default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
        uses: u32,
        /// How long it lasts
        #[arg(long, default_value = "1h")]
        ttl: Span,
        /// A label for the hosts that join with it
        #[arg(long = "label", value_name = "KEY=VALUE", value_parser = label)]
        labels: Vec<(String, String)>,
    },
    /// List the tokens by their IDs
    List,
    /// Revoke tokens; hosts that have joined stay
    Revoke {
        /// IDs from `token list`, or the tokens themselves
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

impl Command {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        match self {
            Self::Create { id, uses, ttl, labels } => {
                let new = NewToken {
                    pattern: id.to_string(),
                    uses,
                    ttl: ttl.to_string(),
                    labels: labels.into_iter().collect(),
                };
                let created = console.master.create_token(new).await?.into_inner();
                if let Some(token) = created.details.as_ref().filter(|_| !console.json) {
                    note(format_args!(
                        "token {} admits {} matching {id} until {}",
                        token.id,
                        count(uses as usize, "host"),
                        token.expires
                    ));
                }
                console.show(&created, |created| created.token.clone())
            }
            Self::List => {
                let tokens = console.master.list_tokens(Empty {}).await?.into_inner().tokens;
                console.list(
                    &tokens,
                    "tokens",
                    ["ID", "PATTERN", "STATE", "USES LEFT", "EXPIRES", "LABELS"],
                    row,
                )
            }
            Self::Revoke { ids } => {
                let names = ids.iter().map(|typed| tokens::id(typed)).collect::<Result<_, _>>()?;
                let changes = console.master.revoke_tokens(Names { names }).await?;
                console.changes(changes.into_inner())
            }
        }
    }
}

fn row(token: &Token) -> [String; 6] {
    [
        token.id.clone(),
        token.pattern.clone(),
        token.state.clone(),
        token.uses_left.to_string(),
        relative(&token.expires),
        pairs(&token.labels),
    ]
}
