//! What a declaration's files should be, and how the disk differs from that.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail};
use certmine_common::certificate::{Certificate, chains_to};
use certmine_common::files::Access;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::material::Material;
use certmine_common::name::{Handle, Name};
use certmine_common::text::{list, quoted};
use certmine_common::time::Timestamp;
use nix::unistd::{Group, User, geteuid};

use super::encode::Encoder;
use super::plan::Known;
use super::sources::{Blocked, Part, Sources, suspects};
use super::stores::{Trust, keepers};
use super::{Item, foreign};
use crate::config::{Account, Output, Ownership, Place, Source};
use crate::schedule::last_sixth;
use crate::service::Expected;
use crate::state::{File, Files, Mark, Snapshot, cannot};

#[derive(Default)]
pub(super) struct Target {
    pub(super) snapshot: Snapshot,
    /// What to write and remove.
    pub(super) changes: Files,
    /// What those paths hold now.
    pub(super) previous: Files,
    /// The disk holds what was last installed, and putting it back would disturb nobody else.
    pub(super) is_reversible: bool,
    /// An entry that the service last had has been deleted from the mine, which nothing may undo.
    pub(super) has_deletion: bool,
    /// The paths that the agent has never written, whatever is there.
    pub(super) foreign: BTreeSet<PathBuf>,
    /// The service has its key or its certificate already, from before the agent came.
    pub(super) is_moving_in: bool,
    pub(super) trust: Option<Trust>,
    /// It is a key store or a database, whose bytes do not show this, and may lose an anchor.
    pub(super) may_distrust: bool,
    /// It is a key store with no entry.
    pub(super) is_hollow: bool,
    /// The certificates that leave the store.
    pub(super) distrusted: BTreeSet<Fingerprint>,
}

impl Target {
    pub(super) fn fingerprint(&self) -> Fingerprint {
        let contents = self.snapshot.files.values().map(|mark| mark.content.0);
        self.snapshot.recipe.unwrap_or_else(|| Fingerprint::of_parts(contents))
    }

    /// The certificates that the changes would take off the disk.
    pub(super) fn dropped(&self) -> BTreeSet<Certificate> {
        let held = |files: &Files| -> BTreeSet<_> {
            let read = files.values().flatten().filter_map(|file| Material::read(&file.bytes).ok());
            read.flat_map(|material| material.certificates).collect()
        };
        &held(&self.previous) - &held(&self.changes)
    }
}

pub(super) struct Planner<'a> {
    pub(super) sources: Sources<'a>,
    pub(super) keepers: HashMap<PathBuf, &'a str>,
    encoder: Encoder<'a>,
    known: Known<'a>,
    /// The files of the declarations that are not absent.
    declared: BTreeSet<&'a PathBuf>,
    own_paths: BTreeSet<&'a Path>,
    /// Which declaration first planned each shared file, and with what content.
    claims: HashMap<&'a Path, (&'a str, Fingerprint)>,
    accounts: Accounts,
}

impl<'a> Planner<'a> {
    pub(super) fn new(sources: Sources<'a>, known: Known<'a>, items: &'a [Item<'_>]) -> Self {
        let present = items.iter().filter(|item| !item.declaration.is_absent);
        let declared = present.flat_map(|item| item.declaration.files()).collect();
        let own_paths = foreign::own_paths(items);
        let (keepers, encoder) = (keepers(sources.disk, items), Encoder::new(sources.disk, items));
        Self {
            sources,
            keepers,
            encoder,
            known,
            declared,
            own_paths,
            claims: HashMap::new(),
            accounts: Accounts::default(),
        }
    }

    pub(super) fn target(&mut self, item: &'a Item<'_>) -> Result<Target, Blocked> {
        if item.declaration.is_absent {
            return Ok(self.removal(item)?);
        }
        let mut settled = item.record.settled.mine.iter();
        let has_deletion =
            settled.any(|(name, revision)| self.sources.mine.is_deleted_since(name, *revision));
        let mut target = Target { is_reversible: !has_deletion, has_deletion, ..Target::default() };
        for name in item.declaration.certificates() {
            self.note_certificate(&mut target.snapshot, name)?;
        }
        for output in &item.declaration.outputs {
            let parts = self.sources.gather(&output.sources)?;
            note_parts(&mut target.snapshot, &parts);
            match &output.place {
                Place::File(path) => self.plan_file(&mut target, item, output, path, &parts)?,
                Place::Trust(store) => self.plan_store(&mut target, item, store, &parts)?,
            }
            guard_against_typos(&target, item, &parts)?;
        }
        if !target.changes.is_empty() {
            item.declaration.certificates().try_for_each(|name| self.vet(item, name))?;
        }
        Ok(target)
    }

    fn removal(&self, item: &Item<'_>) -> Result<Target> {
        let mut target = Target::default();
        if let Some(store) = item.declaration.store() {
            self.plan_store(&mut target, item, store, &[])?;
        }
        let recorded = item.record.installed.files.keys().chain(item.record.settled.files.keys());
        let is_kept = |path: &&PathBuf| {
            self.declared.contains(path)
                || path.parent().is_some_and(|dir| {
                    self.keepers.contains_key(dir) && item.declaration.store().is_some()
                })
        };
        for path in item.declaration.files().chain(recorded).filter(|path| !is_kept(path)) {
            self.note_foreign(&mut target, path);
            self.compare(&mut target, path, None)?;
        }
        Ok(target)
    }

    fn note_foreign(&self, target: &mut Target, path: &Path) {
        target.foreign.extend((!self.own_paths.contains(path)).then(|| path.to_owned()));
    }

    fn note_certificate(&self, snapshot: &mut Snapshot, name: &Handle) -> Result<(), Blocked> {
        let (_, credential) = self.sources.credentials.get(name)?;
        let leaf = &credential.leaf;
        snapshot.serials.insert(leaf.serial.clone());
        lower(&mut snapshot.valid_until, leaf.not_after);
        snapshot.urgent_at.insert(credential.life().urgent_at());
        snapshot.expected.get_or_insert_with(|| {
            let name =
                leaf.names.iter().find(|name| matches!(name, Name::Dns(_) | Name::Wildcard(_)));
            Expected {
                fingerprint: leaf.fingerprint(),
                serial: leaf.serial.clone(),
                not_after: leaf.not_after,
                name: name.map(Name::to_string),
            }
        });
        Ok(())
    }

    /// Checks a certificate before anything is written with it.
    fn vet(&mut self, item: &Item<'_>, name: &Handle) -> Result<(), Blocked> {
        let (certified, credential) = self.sources.credentials.get(name)?;
        let parts = self.sources.gather(&certified.anchors)?;
        let anchors: Vec<_> =
            parts.iter().flat_map(|part| part.material.certificates.clone()).collect();
        if !chains_to(&credential.chain(), &anchors) {
            let (ca, from) = (&credential.ca, list(&certified.anchors));
            Err(anyhow!(
                "the certificate from the CA {ca} does not chain to its anchors ({from}); \
                 check `ca_from`, or run `certmine cert renew` on the master"
            ))?;
        }
        let is_dead =
            credential.is_revoked(self.known.revoked) || credential.leaf.not_after < self.known.now;
        if is_dead && !item.record.installed.serials.contains(&credential.leaf.serial) {
            Err(anyhow!("the latest certificate of cert.{name} has expired or is revoked"))?;
        }
        Ok(())
    }

    fn plan_file(
        &mut self,
        target: &mut Target,
        item: &'a Item<'_>,
        output: &Output,
        path: &'a Path,
        parts: &[Rc<Part>],
    ) -> Result<()> {
        let has_key = parts.iter().any(|part| !part.material.keys.is_empty());
        let mut file = File {
            bytes: self.encoder.encode(
                target,
                &item.record.installed,
                (path, &output.format),
                parts,
            )?,
            access: self.accounts.access(&output.ownership, has_key)?,
        };
        foreign::keep_equivalent(self.sources.disk, target, item, (output, path), &mut file);
        self.note_foreign(target, path);
        let actual = self.compare(target, path, Some(file))?;

        let installed = item.record.installed.files.get(path);
        let is_as_installed =
            installed.is_none_or(|mark| actual.is_some_and(|actual| mark.fits(&actual)));
        if !output.is_shared {
            target.is_reversible &= is_as_installed;
            return Ok(());
        }
        // A shared file is never rolled back, and half of a pair must not be.
        let is_paired = has_key || output.sources.iter().any(Source::is_of_pair);
        target.is_reversible &= !is_paired;
        let Snapshot { files, kept, .. } = &target.snapshot;
        let content = *kept.get(path).unwrap_or(&files[path].content);
        match *self.claims.entry(path).or_insert((&item.declaration.name, content)) {
            (_, first) if first == content => Ok(()),
            (other, _) => {
                bail!("[{other}] gives {} other content; give each its own file", path.display())
            }
        }
    }

    /// Adds `wanted` to the target, and returns what is at `path` now.
    pub(super) fn compare(
        &self,
        target: &mut Target,
        path: &Path,
        wanted: Option<File>,
    ) -> Result<Option<Mark>> {
        let found = self.sources.disk.inspect(path).with_context(|| cannot("use", path))?;
        let found = File::found(found);
        let mark = wanted.as_ref().map(File::mark);
        let actual = found.as_ref().map(|found| match wanted.as_ref().zip(mark) {
            // Nearly every file is as it should be, and comparing is quicker than hashing again.
            Some((wanted, mark)) if wanted.bytes == found.bytes => {
                Mark { access: found.access, ..mark }
            }
            _ => found.mark(),
        });
        target.snapshot.files.extend(mark.map(|mark| (path.to_owned(), mark)));
        if !mark.zip(actual).map_or(mark == actual, |(mark, actual)| mark.fits(&actual)) {
            target.changes.insert(path.to_owned(), wanted);
            target.previous.insert(path.to_owned(), found);
        }
        Ok(actual)
    }
}

/// Users and groups, each looked up once.
#[derive(Default)]
pub(super) struct Accounts(HashMap<(&'static str, String), u32>);

impl Accounts {
    pub(super) fn access(&mut self, ownership: &Ownership, has_key: bool) -> Result<Access> {
        let user = |name: &str| Ok(User::from_name(name)?.map(|user| user.uid.as_raw()));
        let group = |name: &str| Ok(Group::from_name(name)?.map(|group| group.gid.as_raw()));
        Ok(Access {
            uid: self.id("user", &ownership.owner, user)?.or(Some(geteuid().as_raw())),
            gid: self.id("group", &ownership.group, group)?,
            mode: if has_key { ownership.mode_with_key } else { ownership.mode_without_key },
        })
    }

    fn id(
        &mut self,
        kind: &'static str,
        account: &Option<Account>,
        look_up: impl FnOnce(&str) -> Result<Option<u32>>,
    ) -> Result<Option<u32>> {
        let key = match account {
            None => return Ok(None),
            Some(Account::Id(id)) => return Ok(Some(*id)),
            Some(Account::Name(name)) => (kind, name.clone()),
        };
        if !self.0.contains_key(&key) {
            let id = look_up(&key.1)?
                .with_context(|| format!("there is no {kind} {}", quoted(&key.1)))?;
            self.0.insert(key.clone(), id);
        }
        Ok(Some(self.0[&key]))
    }
}

fn note_parts(snapshot: &mut Snapshot, parts: &[Rc<Part>]) {
    for part in parts {
        snapshot.patterns.extend(part.pattern.clone());
        snapshot.mine.extend(part.revisions.clone());
        for crl in &part.material.crls {
            let Some(end) = crl.next_update else { continue };
            lower(&mut snapshot.valid_until, end);
            snapshot.urgent_at.insert(last_sixth(crl.this_update, end));
        }
    }
}

fn lower(earliest: &mut Option<Timestamp>, time: Timestamp) {
    *earliest = Some(earliest.map_or(time, |earliest| earliest.min(time)));
}

/// A pattern may match nothing, but a misspelt one must not take trust away.
fn guard_against_typos(target: &Target, item: &Item<'_>, parts: &[Rc<Part>]) -> Result<()> {
    let installed = &item.record.installed;
    let Some(pattern) = suspects(parts, &installed.patterns).next() else { return Ok(()) };
    let harm = if target.may_distrust
        || target.dropped().iter().any(|old| !installed.serials.contains(&old.serial))
    {
        "drop certificates that are in place"
    } else if target.is_hollow
        || target.changes.values().flatten().any(|file| file.bytes.is_empty())
    {
        "write an empty file"
    } else {
        return Ok(());
    };
    bail!(
        "mine:{pattern} matches nothing, and going on would {harm}; see `certmine mine list` on the master"
    )
}
