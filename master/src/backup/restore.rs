//! Making a master from a backup.

use std::fs::{self, File};
use std::io::Read;

use anyhow::{Context, Result, bail};
use certmine_common::files;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::time::{self, Timestamp};
use certmine_proto::{BackupHead, BackupPart};

use super::archive::Reader;
use super::differences::Restored;
use crate::agents::tokens::Grant;
use crate::config::Config;
use crate::context::Master;
use crate::events::Event;
use crate::mine::Entry;
use crate::state_dir::StateDir;
use crate::store::sled::Sled;
use crate::store::{self, Batch, Db, Store};

/// A backup whose secret is right and whose format is known.
pub struct Opened<R> {
    pub head: BackupHead,
    first: BackupPart,
    reader: Reader<R>,
}

impl<R: Read> Opened<R> {
    pub fn new(file: R, secret: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(file, secret)?;
        let mut first = reader.next()?.unwrap_or_default();
        let head = first.head.take().context("it is damaged")?;
        if head.store_format > store::FORMAT {
            bail!("it holds a store of format {}, which needs a newer certmine", head.store_format);
        }
        Ok(Self { head, first, reader })
    }

    /// Refuses a state directory that has a master's state, or the key file of another.
    pub fn check_room(&self, dir: StateDir<'_>) -> Result<()> {
        let key = files::if_found(fs::read(dir.key_file()))
            .with_context(|| format!("cannot read {}", dir.0.display()))?;
        if dir.store().try_exists()? || key.is_some_and(|key| key != self.head.key_file) {
            bail!(
                "{} holds a master's state, which a restore never overwrites; move it away first",
                dir.0.display()
            );
        }
        Ok(())
    }

    /// Builds the store beside its place and renames it last, so that a restore that fails or is
    /// killed leaves no master behind. The state directory must exist. Returns the pin.
    pub async fn restore(mut self, config: Config, actor: &str) -> Result<Fingerprint> {
        let path = config.state_dir.canonicalize()?;
        let dir = StateDir(&path);
        let staged = dir.store().with_extension("restoring");
        files::if_found(fs::remove_dir_all(&staged))?;
        let result = self.fill(&staged, actor).await;
        result.inspect_err(|_| drop(fs::remove_dir_all(&staged)))?;

        files::write(&dir.key_file(), &self.head.key_file, 0o600)?;
        fs::rename(&staged, dir.store())?;
        File::open(&path)?.sync_all()?;
        let pin = Master::open(config).await?.pin().await?;
        dir.set_pin(pin)?;
        Ok(pin)
    }

    async fn fill(&mut self, path: &std::path::Path, actor: &str) -> Result<()> {
        let store = Sled::open(path)?;
        let mut next = Some(std::mem::take(&mut self.first));
        while let Some(part) = next {
            let writes = part.records.into_iter().map(|(key, value)| (key, Some(value))).collect();
            store.commit(Batch { writes, ..Batch::default() }).await?;
            next = self.reader.next()?;
        }
        // Opened anew, so that the log goes on from the head that has just been written.
        drop(store);
        let db = Db(std::sync::Arc::new(Sled::open(path)?));
        super::confirm(&db, actor, self.head.issuers.clone()).await?;
        Ok(mark(&db, actor, Timestamp(self.head.taken_at)).await?)
    }
}

/// Notes what may have happened between the backup and now.
async fn mark(db: &Db, actor: &str, taken_at: Timestamp) -> crate::error::Result<()> {
    let (mut tx, now) = (db.begin(actor), time::clock().as_millis() as u64);
    for entry in db.list::<Entry>("").await? {
        let first = entry.lost.as_ref().map_or(entry.revision + 1, |lost| *lost.start());
        tx.put(entry.name.clone(), &Entry { lost: Some(first..=now), ..entry });
    }
    // They may have been used up or revoked since.
    for grant in db.list::<Grant>("").await? {
        tx.delete::<Grant>(grant.id());
    }
    tx.put("last", &Restored { revision: now });
    Event::new("backup.restored", "master").with("taken_at", taken_at).log(&mut tx);
    tx.commit_unconditionally().await
}
