//! `certmine backup` and `certmine restore`.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use certmine_common::config::{Sources, drop_in_dir, read_file};
use certmine_common::files;
use certmine_common::program::{Exit, WrongUsage, print, print_json};
use certmine_common::time::Timestamp;
use certmine_proto::{BackupHead, Empty, Names};
use serde_json::json;
use zeroize::Zeroizing;

use super::console::{Console, MAX_SECRET, read_password};
use crate::backup::archive::{MAGIC, Writer};
use crate::backup::restore::Opened;
use crate::config::Config;
use crate::state_dir::StateDir;

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine backup pki.backup                              asks for a passphrase
  certmine backup pki.backup --key-file /root/backup.key
  certmine restore pki.backup --key-file /root/backup.key";

const MIN_SECRET: usize = 8;

#[derive(clap::Args)]
pub(super) struct Archive {
    /// The backup
    file: PathBuf,
    /// A file whose first line is the passphrase; without one, a terminal asks
    #[arg(long, alias = "password-file", value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    /// A file of random bytes, all of which are the secret
    #[arg(long, value_name = "FILE", conflicts_with = "passphrase_file")]
    key_file: Option<PathBuf>,
}

impl Archive {
    pub(super) async fn backup(self, console: &mut Console) -> Result<Exit> {
        let secret = self.secret(true)?;
        ensure!(
            secret.len() >= MIN_SECRET,
            "the secret is shorter than {MIN_SECRET} characters, and it guards every CA's key"
        );
        let shown = self.file.display();
        let records = self
            .write(console, &secret)
            .await
            .with_context(|| format!("cannot back up to {shown}"))?;
        console.show(&json!({ "file": self.file, "records": records }), |_| {
            format!("{shown}: {records} records, the key file and the configuration")
        })
    }

    /// An earlier backup of the same name is replaced only by a whole one.
    async fn write(&self, console: &mut Console, secret: &[u8]) -> Result<usize> {
        let mut start = Vec::new();
        files::if_found(
            File::open(&self.file)
                .and_then(|old| old.take(MAGIC.len() as u64).read_to_end(&mut start)),
        )?;
        ensure!(MAGIC.starts_with(&start), "it exists and is not a backup; name another file");

        let dir = self.file.with_file_name(".");
        let staged = tempfile::Builder::new().prefix(".certmine-backup-").tempfile_in(&dir)?;
        let mut writer = Writer::new(staged.as_file(), secret)?;
        let (mut parts, mut records) = (console.master.backup(Empty {}).await?.into_inner(), 0);
        let mut issuers = Names::default();
        loop {
            let part = parts.message().await?.context("the master ended it early")?;
            writer.add(&part)?;
            records += part.records.len();
            issuers.names.extend(part.head.into_iter().flat_map(|head| head.issuers));
            if part.last {
                break;
            }
        }
        staged.as_file().sync_all()?;
        staged.persist(&self.file)?;
        File::open(dir)?.sync_all()?;
        console.master.confirm_backup(issuers).await?;
        Ok(records)
    }

    pub(super) async fn restore(self, path: &Path, json: bool) -> Result<()> {
        let cannot = || format!("cannot restore {}", self.file.display());
        let file = BufReader::new(File::open(&self.file).with_context(cannot)?);
        let backup = Opened::new(file, &self.secret(false)?).with_context(cannot)?;
        let is_configured = path.try_exists()?;
        let sources = if is_configured {
            Sources::read(path)?
        } else {
            Sources::from_texts(config_files(&backup.head, path))
        };
        let config = Config::parse(&sources, path)?;
        let (state_dir, taken_at) = (config.state_dir.clone(), Timestamp(backup.head.taken_at));
        backup.check_room(StateDir(&state_dir))?;

        // The main file comes last, as it tells a second run that the others are there.
        for (path, text) in
            sources.texts().filter(|_| !is_configured).collect::<Vec<_>>().into_iter().rev()
        {
            super::init::write_config(path, text)?;
        }
        StateDir(&state_dir)
            .create()
            .with_context(|| format!("cannot make {}", state_dir.display()))?;
        StateDir(&state_dir).become_owner()?;
        let pin = backup.restore(config, "restore").await.with_context(cannot)?;
        if json {
            return print_json(
                &json!({ "pin": pin, "taken_at": taken_at.to_string(), "config": path, "state_dir": state_dir }),
            );
        }
        print(format_args!(
            "Restored the backup of {taken_at} into {}, {} {}.\n\
             Start it with `systemctl enable --now certmine` or `certmine serve`, then look at `certmine status`.\n\
             Whatever operators did after the backup is forgotten: above all, revoke those agents again.",
            state_dir.display(),
            if is_configured { "and kept" } else { "and wrote" },
            path.display()
        ))
    }

    fn secret(&self, is_new: bool) -> Result<Zeroizing<Vec<u8>>> {
        if let Some(file) = &self.key_file {
            return Ok(read_file(file, MAX_SECRET)?.into());
        }
        if let Some(file) = &self.passphrase_file {
            return Ok(read_password(file)?.as_bytes().to_vec().into());
        }
        if !io::stdin().is_terminal() {
            bail!(WrongUsage(
                "there is no terminal to ask for a passphrase on; pass --passphrase-file or --key-file"
            ));
        }
        let ask = |prompt| {
            rpassword::prompt_password(prompt).map(|typed| Zeroizing::new(typed.into_bytes()))
        };
        let passphrase = ask("Passphrase: ")?;
        ensure!(!is_new || ask("Once more: ")? == passphrase, "the two differ");
        Ok(passphrase)
    }
}

/// The backup's configuration as it would lie at `path`.
fn config_files(head: &BackupHead, path: &Path) -> Vec<(String, PathBuf)> {
    let drop_ins = head.drop_ins.iter().filter_map(|(name, text)| {
        Some((text.clone(), drop_in_dir(path).join(Path::new(name).file_name()?)))
    });
    [(head.config.clone(), path.into())].into_iter().chain(drop_ins).collect()
}
