//! Backups: the store's keys and values at one moment, whatever engine holds them.

pub mod archive;
pub mod differences;
pub mod restore;

use std::collections::{BTreeSet, VecDeque};

use anyhow::Context;
use bytes::Bytes;
use certmine_common::name::Handle;
use certmine_proto::{BackupHead, BackupPart};
use serde::{Deserialize, Serialize};

use crate::authority::{Ca, IssuerId};
use crate::context::Master;
use crate::error::Result;
use crate::events::Event;
use crate::state_dir::StateDir;
use crate::store::{self, Db, Record, Snapshot, end_of};

const PAGE: usize = 1000;
/// A part ends with the record that takes it past this.
const PART_SIZE: usize = 1 << 20;

/// The CAs' keys that the last backup had, at `backup/last`.
#[derive(Serialize, Deserialize)]
struct Saved(BTreeSet<IssuerId>);

impl Record for Saved {
    const TABLE: &'static str = "backup";
}

/// Notes that a backup with these keys is whole and on disk.
pub async fn confirm(db: &Db, actor: &str, issuers: Vec<IssuerId>) -> Result<()> {
    let mut tx = db.begin(actor);
    tx.put("last", &Saved(issuers.into_iter().collect()));
    tx.commit_unconditionally().await
}

/// The CAs that have changed their keys since the last backup, if there has been one.
pub async fn unsaved_cas(db: &Db) -> Result<Vec<Handle>> {
    let Some(Saved(saved)) = db.get("last").await? else { return Ok(Vec::new()) };
    let cas = db.list::<Ca>("").await?.into_iter();
    Ok(cas.filter(|ca| ca.issuers().any(|id| !saved.contains(id))).map(|ca| ca.name).collect())
}

/// A backup on its way to an operator.
pub struct Export {
    head: Option<BackupHead>,
    snapshot: Box<dyn Snapshot>,
    read: VecDeque<(String, Bytes)>,
    /// `None` once the last part has been made.
    from: Option<String>,
}

impl Export {
    /// The event is committed first, as nobody may take the keys without a trace.
    pub async fn begin(master: &Master, actor: &str) -> Result<Self> {
        let config = master.config();
        let key_file = StateDir(&config.state_dir).key_file();
        let key_file = std::fs::read(&key_file)
            .with_context(|| format!("cannot read {}", key_file.display()))?;
        let mut texts = config.sources.texts();
        let main = texts.next().map(|(_, text)| text.into()).unwrap_or_default();
        let drop_ins = texts.filter_map(|(path, text)| {
            Some((path.file_name()?.to_string_lossy().into(), text.into()))
        });

        let (mut tx, cas) = (master.db.begin(actor), master.db.list::<Ca>("").await?);
        let head = BackupHead {
            store_format: store::FORMAT,
            taken_at: tx.now.0,
            key_file: key_file.into(),
            config: main,
            drop_ins: drop_ins.collect(),
            issuers: cas.iter().flat_map(Ca::issuers).cloned().collect(),
        };
        Event::new("backup.taken", "master").log(&mut tx);
        tx.commit_unconditionally().await?;
        Ok(Self {
            head: Some(head),
            snapshot: master.db.0.snapshot().await?,
            read: VecDeque::new(),
            from: Some(String::new()),
        })
    }

    pub async fn next(&mut self) -> Result<Option<BackupPart>> {
        let Some(from) = &mut self.from else { return Ok(None) };
        if self.read.is_empty() {
            tokio::task::yield_now().await;
            self.read = self.snapshot.scan(from..&end_of(""), PAGE).await?.into();
        }
        let (mut part, mut size) = (
            BackupPart { head: self.head.take(), last: self.read.is_empty(), ..Default::default() },
            0,
        );
        while let Some((key, value)) = self.read.pop_front_if(|_| size < PART_SIZE) {
            size += value.len();
            *from = format!("{key} ");
            part.records.insert(key, value);
        }
        self.from.take_if(|_| part.last);
        Ok(Some(part))
    }
}
