//! The connection to the running master, and how commands talk to the person or script at hand.

use std::io::{self, ErrorKind, IsTerminal};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use certmine_common::channel::Channel;
use certmine_common::config::read_file;
use certmine_common::material;
use certmine_common::program::{Exit, WrongUsage, note, print, print_json};
use certmine_common::text::count;
use certmine_proto::operators_client::OperatorsClient;
use certmine_proto::{Change, Changes, Named};
use serde::Serialize;
use zeroize::Zeroizing;

use super::table::Table;
use crate::config;
use crate::state_dir::StateDir;

pub(super) const MAX_SECRET: u64 = 64 * 1024;
const MAX_TARGETS_SHOWN: usize = 200;

pub(super) struct Console {
    pub(super) master: OperatorsClient<Channel>,
    pub(super) json: bool,
    yes: bool,
}

impl Console {
    pub(super) fn new(channel: Channel, json: bool, yes: bool) -> Self {
        let master = OperatorsClient::new(channel).max_decoding_message_size(usize::MAX);
        Self { master, json, yes }
    }

    /// Connects to the master on this machine.
    pub(super) async fn socket(config: &Path) -> Result<Channel> {
        let dir = config::state_dir(config)?;
        let socket = StateDir(&dir).socket(|path| UnixStream::connect(path)).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                anyhow!("the master of {} is not running; start it with `certmine serve`", dir.display())
            }
            _ => anyhow!("cannot reach the master in {}: {error}; run this as root or as the master's user", dir.display()),
        })?;
        socket.set_nonblocking(true)?;
        Ok(Channel::over(tokio::net::UnixStream::from_std(socket)?).await?)
    }

    /// Prints `value` as JSON, or the text for people.
    pub(super) fn show<T: Serialize>(
        &self,
        value: &T,
        text: impl FnOnce(&T) -> String,
    ) -> Result<Exit> {
        if self.json { print_json(value) } else { print(text(value).trim_end()) }
            .map(|()| Exit::Done)
    }

    pub(super) fn list<T: Serialize, const N: usize>(
        &self,
        items: &[T],
        noun: &'static str,
        header: [&'static str; N],
        row: fn(&T) -> [String; N],
    ) -> Result<Exit> {
        let mut table = Table::new(self.json, noun, header, row);
        table.add(items)?;
        table.finish()
    }

    /// Prints what became of each target, and fails if any did.
    pub(super) fn changes(&self, Changes { changes }: Changes) -> Result<Exit> {
        if self.json {
            print_json(&changes)?;
        } else if changes.is_empty() {
            print("nothing to do")?;
        }
        for Change { id, failed, message, .. } in &changes {
            match failed {
                true => note(format_args!("error: {id}: {message}")),
                false if !self.json => print(format_args!("{id}: {message}"))?,
                false => {}
            }
        }
        Ok(if changes.iter().any(|change| change.failed) { Exit::Failed } else { Exit::Done })
    }

    /// Shows the targets that a pattern has selected, and fails unless the operator agrees.
    pub(super) fn confirm(
        &self,
        verb: &str,
        noun: &str,
        targets: impl ExactSizeIterator<Item = String>,
    ) -> Result<()> {
        let number = targets.len();
        if self.yes || number == 0 {
            return Ok(());
        }
        note(format_args!("This would {verb} {}:", count(number, noun)));
        targets.take(MAX_TARGETS_SHOWN).for_each(|target| note(format_args!("  {target}")));
        if number > MAX_TARGETS_SHOWN {
            note(format_args!("  and {} more", number - MAX_TARGETS_SHOWN));
        }
        if !io::stdin().is_terminal() {
            bail!(WrongUsage("there is no terminal to ask on; pass --yes to go ahead"));
        }
        eprint!("Go ahead? [y/N] ");
        let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => bail!("nothing was changed"),
        }
    }
}

pub(super) fn named(name: impl ToString) -> Named {
    Named { name: name.to_string() }
}

pub(super) fn text(item: Option<impl ToString>) -> Option<String> {
    item.map(|item| item.to_string())
}

/// A file of certificates or a request. `-` is standard input.
pub(super) fn read_input(path: &Path) -> Result<Vec<u8>> {
    Ok(read_file(
        if path == "-" { Path::new("/dev/stdin") } else { path },
        material::MAX_SIZE as u64,
    )?)
}

/// The first line of a file.
pub(super) fn read_password(path: &Path) -> Result<Zeroizing<String>> {
    let bytes = Zeroizing::new(read_file(path, MAX_SECRET)?);
    Ok(certmine_common::text::decode(&bytes).lines().next().unwrap_or_default().to_owned().into())
}

/// `KEY=VALUE`.
pub(super) fn label(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').ok_or_else(|| anyhow!("a label is KEY=VALUE"))?;
    let label = (key.to_owned(), value.to_owned());
    crate::agents::labels([label.clone()])?;
    Ok(label)
}
