//! This host's copy of the mine entries that it uses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::material::Material;
use certmine_common::mine::{MineName, MinePattern};
use certmine_common::name::Handle;
use certmine_common::serial::Serial;
use certmine_common::tls::Trust;
use certmine_proto::MineEntry;
use serde::{Deserialize, Serialize};

use super::State;

const ENTRIES: &str = "mine";
const INDEX: &str = "mine.json";
const REMEDY: &str = "remove it, and the master will send it again";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) name: MineName,
    pub(crate) revision: u64,
    pub(crate) content: Content,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Content {
    Pem(String),
    Deleted,
    /// Why what the master sent was not kept.
    Refused(String),
}

impl Entry {
    pub(crate) fn received(entry: &MineEntry) -> Result<Self> {
        let content = match Material::read(&entry.content) {
            _ if entry.deleted => Content::Deleted,
            Ok(material) if material.keys.is_empty() => Content::Pem(material.public_pem()),
            Ok(_) => Content::Refused("it holds a private key, which the mine never may".into()),
            Err(error) => Content::Refused(error.0),
        };
        Ok(Self { name: entry.name.parse()?, revision: entry.revision, content })
    }

    pub(crate) fn material(&self) -> Result<Material> {
        match &self.content {
            Content::Pem(pem) => Ok(Material::read(pem.as_bytes())?),
            Content::Deleted => Ok(Material::default()),
            Content::Refused(why) => bail!("the entry {} is refused: {why}", self.name),
        }
    }

    /// For `ca/fleet`, which must never leave this host without a way to know its master.
    pub(crate) fn roots(&self) -> Result<Vec<Certificate>> {
        match self.material()?.certificates {
            roots if roots.is_empty() => bail!("the master sent {} without a root", self.name),
            roots => Ok(roots),
        }
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Index {
    /// The master has sent everything that matches these. For any other pattern, an entry that is
    /// not here may well exist.
    complete: BTreeSet<MinePattern>,
    /// The entries that there were then.
    names: BTreeSet<MineName>,
    /// Those of this host's certificates that the master has called revoked.
    revoked: BTreeSet<Serial>,
}

#[derive(Default)]
pub(crate) struct Mine {
    entries: BTreeMap<MineName, Entry>,
    index: Index,
}

impl Mine {
    pub(crate) fn fleet_name() -> MineName {
        MineName::anchors(&Handle::fleet())
    }

    pub(crate) fn load(state: State<'_>) -> Result<Self> {
        let mut index: Index = state.load(INDEX.as_ref(), REMEDY)?.unwrap_or_default();
        let mut entries = BTreeMap::new();
        for path in state.list(ENTRIES)? {
            let entry: Option<Entry> = state.load(&path, REMEDY)?;
            entries.extend(entry.map(|entry| (entry.name.clone(), entry)));
        }
        for lost in index.names.iter().filter(|name| !entries.contains_key(*name)) {
            index.complete.retain(|pattern| !pattern.matches(lost));
        }
        Ok(Self { entries, index })
    }

    /// `None` until the master has answered for `pattern`.
    pub(crate) fn matching<'a>(&'a self, pattern: &'a MinePattern) -> Option<Vec<&'a Entry>> {
        self.index.complete.contains(pattern).then(|| self.select(pattern).collect())
    }

    fn select<'a>(&'a self, pattern: &'a MinePattern) -> impl Iterator<Item = &'a Entry> {
        let from =
            self.entries.range::<str, _>((Bound::Included(pattern.prefix()), Bound::Unbounded));
        from.take_while(|(name, _)| name.as_str().starts_with(pattern.prefix()))
            .filter_map(|(name, entry)| pattern.matches(name).then_some(entry))
    }

    pub(crate) fn pem(&self, name: &str) -> Option<&str> {
        match &self.entries.get(name)?.content {
            Content::Pem(pem) => Some(pem),
            Content::Deleted | Content::Refused(_) => None,
        }
    }

    pub(crate) fn is_deleted_since(&self, name: &MineName, revision: u64) -> bool {
        let newer = self.entries.get(name).filter(|entry| entry.revision > revision);
        newer.is_some_and(|entry| matches!(entry.content, Content::Deleted))
    }

    pub(crate) fn revisions(&self) -> BTreeMap<String, u64> {
        self.entries.values().map(|entry| (entry.name.to_string(), entry.revision)).collect()
    }

    pub(crate) fn revoked(&self) -> &BTreeSet<Serial> {
        &self.index.revoked
    }

    pub(crate) fn fleet(&self) -> Option<&Entry> {
        self.entries.get(&Self::fleet_name())
    }

    /// How to know the master.
    pub(crate) fn trust(&self, pin: Fingerprint) -> Result<Trust> {
        self.fleet().map_or(Ok(Trust::Pin(pin)), |fleet| fleet.roots().map(Trust::Roots))
    }

    /// Keeps `entry`, unless one as new is here.
    pub(crate) fn offer(&mut self, state: State<'_>, entry: &MineEntry) -> Result<()> {
        if self.entries.get(entry.name.as_str()).is_some_and(|old| old.revision >= entry.revision) {
            return Ok(());
        }
        let entry = Entry::received(entry)?;
        if entry.name == Self::fleet_name() {
            entry.roots()?;
        }
        state.save(&path_of(&entry.name), &entry)?;
        self.entries.insert(entry.name.clone(), entry);
        Ok(())
    }

    /// Notes that the cache is complete for `patterns`, and drops what none of them needs.
    pub(crate) fn settle(
        &mut self,
        state: State<'_>,
        patterns: BTreeSet<MinePattern>,
        revoked: BTreeSet<Serial>,
    ) -> Result<()> {
        let needed = patterns.iter().flat_map(|pattern| self.select(pattern));
        let names = needed.map(|entry| entry.name.clone()).collect();
        let index = Index { complete: patterns, names, revoked };
        if index != self.index {
            state.save(INDEX.as_ref(), &index)?;
            self.index = index;
        }
        let mut unused = self.entries.extract_if(.., |name, _| !self.index.names.contains(name));
        unused.try_for_each(|(name, _)| state.remove(&path_of(&name)))
    }
}

/// Hashed, so that the master has no say in a path.
fn path_of(name: &MineName) -> PathBuf {
    Path::new(ENTRIES).join(format!("{}.json", Fingerprint::of(name.as_str().as_bytes()).hex(16)))
}

#[cfg(test)]
mod tests {
    use certmine_common::key::{KeyType, PrivateKey};

    use super::*;
    use crate::disk::HostDisk;

    fn entry(name: &str, revision: u64, content: &str) -> MineEntry {
        let content = content.to_owned().into();
        MineEntry { name: name.into(), revision, content, ..MineEntry::default() }
    }

    #[test]
    fn keeps_the_newest_and_never_a_key_or_an_empty_fleet() {
        let (dir, disk) = (tempfile::tempdir().unwrap(), HostDisk::default());
        let state = State { disk: &disk, dir: dir.path(), is_read_only: false };
        let key = PrivateKey::generate(KeyType::default()).unwrap().to_pem();
        let mut mine = Mine::load(state).unwrap();
        for offered in [entry("a", 5, ""), entry("a", 4, ""), entry("b", 1, &key)] {
            mine.offer(state, &offered).unwrap();
        }
        assert!(mine.offer(state, &entry("ca/fleet", 1, "")).is_err());
        let mine = Mine::load(state).unwrap();
        assert_eq!(mine.revisions(), [("a".into(), 5), ("b".into(), 1)].into());
        assert!(matches!(mine.entries["b"].content, Content::Refused(_)));
    }

    #[test]
    fn a_pattern_counts_only_while_all_its_entries_are_here() {
        let (dir, disk) = (tempfile::tempdir().unwrap(), HostDisk::default());
        let state = State { disk: &disk, dir: dir.path(), is_read_only: false };
        let pattern: MinePattern = "p/*".parse().unwrap();
        let found = || Mine::load(state).unwrap().matching(&pattern).map(|all| all.len());
        let mut mine = Mine::load(state).unwrap();
        for name in ["p/a", "p/b", "q"] {
            mine.offer(state, &entry(name, 1, "")).unwrap();
        }
        assert_eq!(found(), None);
        mine.settle(state, [pattern.clone()].into(), BTreeSet::new()).unwrap();
        assert_eq!((found(), state.list(ENTRIES).unwrap().len()), (Some(2), 2));
        state.remove(&path_of(&"p/a".parse().unwrap())).unwrap();
        assert_eq!(found(), None);
    }
}
