//! A trust store's part in a pass: survey it, plan it, update it and read it back.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail};
use certmine_common::certificate::Certificate;
use certmine_common::files::Access;
use certmine_common::fingerprint::Fingerprint;

use super::deploy::Job;
use super::sources::Part;
use super::target::{Planner, Target};
use super::{Item, Pass};
use crate::disk::Disk;
use crate::service::{Command, Once};
use crate::state::File;
use crate::trust::{Containerd, Store, System, Workplace, directory};

/// What a declaration wants of its store.
pub(super) struct Trust {
    /// The directory, or the database's file.
    path: PathBuf,
    wanted: BTreeSet<Certificate>,
    system: Option<&'static System>,
    /// It is a database, and lacks a change.
    pub(super) is_stale: bool,
}

impl Trust {
    pub(super) fn command(&self) -> Option<Command> {
        self.system.map(|system| system.update(false))
    }

    pub(super) fn stale_file(&self) -> Option<PathBuf> {
        self.is_stale.then(|| self.path.clone())
    }
}

/// The declaration that keeps each store. A second one would undo the work of the first.
pub(super) fn keepers<'a>(disk: &dyn Disk, items: &'a [Item<'_>]) -> HashMap<PathBuf, &'a str> {
    let mut keepers = HashMap::new();
    let mut present: Vec<_> = items.iter().filter(|item| !item.declaration.is_absent).collect();
    present.sort_by_key(|item| item.record.installed == Default::default());
    for Item { declaration, .. } in present {
        if let Some(Ok(path)) = declaration.store().map(|store| store.locate(disk)) {
            keepers.entry(path).or_insert(declaration.name.as_str());
        }
    }
    keepers
}

impl Planner<'_> {
    pub(super) fn plan_store(
        &self,
        target: &mut Target,
        Item { declaration, record, .. }: &Item<'_>,
        store: &Store,
        parts: &[Rc<Part>],
    ) -> Result<()> {
        let disk = self.sources.disk;
        let path = match store.locate(disk) {
            // It has gone with its program.
            Err(_) if declaration.is_absent && matches!(store, Store::Database(_)) => return Ok(()),
            located => located?,
        };
        match self.keepers.get(&path) {
            Some(_) if declaration.is_absent => return Ok(()),
            Some(other) if *other != declaration.name => {
                bail!("[{other}] keeps {} too; list all the sources there", path.display())
            }
            _ => {}
        }
        let wanted: BTreeSet<_> =
            parts.iter().flat_map(|part| part.material.certificates.clone()).collect();
        let mut is_stale = false;
        match store {
            Store::Database(_) => {
                let survey = record.survey.as_ref().context("the store was left as it is")?;
                let trusted: BTreeSet<_> = wanted.iter().map(Certificate::fingerprint).collect();
                is_stale = !survey.is_in_line_with(&trusted);
                target.may_distrust = !survey.ours.is_subset(&trusted);
                let recipe = Fingerprint::of_parts(trusted.iter().map(|anchor| anchor.0));
                target.snapshot.recipe = Some(recipe);
            }
            Store::Containerd(_) => {
                // containerd refuses an empty file.
                let file = (!wanted.is_empty()).then(|| file_of(&wanted));
                self.compare(target, &path.join(Containerd::FILE), file)?;
            }
            Store::System | Store::Directory(_) => {
                for anchor in &wanted {
                    let file = directory::path_of(&path, anchor);
                    self.compare(target, &file, Some(file_of([anchor])))?;
                }
                for (file, _) in directory::ours(disk, &path)? {
                    if !target.snapshot.files.contains_key(&file) {
                        self.compare(target, &file, None)?;
                    }
                }
            }
        }
        let dropped = target.dropped().into_iter().filter(|old| !wanted.contains(old));
        target.distrusted = dropped.map(|old| old.fingerprint()).collect();
        let system = (*store == Store::System).then(|| System::of_this_host(disk)).transpose()?;
        target.trust = Some(Trust { path, wanted, system, is_stale });
        // Undoing a removal would bring back a CA that someone has chosen to distrust.
        target.is_reversible = false;
        Ok(())
    }
}

fn file_of<'a>(anchors: impl IntoIterator<Item = &'a Certificate>) -> File {
    let pem: String = anchors.into_iter().map(Certificate::to_pem).collect();
    File { bytes: pem.into_bytes().into(), access: Access::mode(0o644) }
}

impl Pass<'_> {
    /// Learns what each database holds, as planning runs no command.
    pub(super) async fn survey_stores(&self, items: &mut [Item<'_>]) {
        for Item { declaration, record, outcome, .. } in items {
            let Some(store @ Store::Database(database)) = declaration.store() else { continue };
            // The plan reports one that cannot be found.
            let Ok(path) = &store.locate(self.state.disk) else { continue };
            let at = Workplace { state: self.state, path, limit: declaration.service.timeout };
            let survey = database.survey(at, record.survey.take()).await;
            record.survey = survey.map_err(|error| outcome.fail(error)).ok();
        }
    }

    /// What follows the writing of a store's files.
    pub(super) async fn update_store(&self, job: &mut Job<'_, '_>, once: &mut Once) -> Result<()> {
        let Item { declaration, record, outcome, .. } = &mut *job.item;
        let (Some(trust), Some(store)) = (&job.target.trust, declaration.store()) else {
            return Ok(());
        };
        let (Trust { path, wanted, .. }, disk) = (trust, self.state.disk);
        let limit = declaration.service.timeout;
        match (store, trust.system) {
            (_, Some(system)) => {
                let is_removal = !record.distrusted.is_empty();
                once.run(&system.update(is_removal), limit)
                    .await
                    .map_err(|error| anyhow!(error))?;
                system.read_back(disk, &record.distrusted)?;
                if is_removal {
                    let told = system.tell_java(self.state, limit).await;
                    told.context("Java may still trust a removed CA")?;
                }
                Ok(())
            }
            (Store::Database(database), _) => {
                let at = Workplace { state: self.state, path, limit };
                // The system's update may have changed it since the survey.
                let before = database.survey(at, record.survey.take()).await?;
                record.survey = Some(database.update(at, before, wanted).await?);
                outcome.files.extend(trust.stale_file());
                Ok(())
            }
            (Store::Containerd(_), _) => Containerd::read_back(disk, path, wanted),
            _ => directory::read_back(disk, path, wanted),
        }
    }
}
