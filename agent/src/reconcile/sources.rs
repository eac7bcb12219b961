//! Reading sources, each once in a pass.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use anyhow::{Context, anyhow};
use certmine_common::certificate::Certificate;
use certmine_common::key::PrivateKey;
use certmine_common::material::Material;
use certmine_common::mine::{MineName, MinePattern};
use certmine_common::name::Handle;

use super::Item;
use crate::config::{Certified, Source};
use crate::disk::Disk;
use crate::state::{Credential, Mine};
use crate::trust::System;

/// Why a declaration's files stay as they are.
#[derive(Clone, Debug)]
pub(super) enum Blocked {
    NoCertificate(Handle),
    NotFetched(MinePattern),
    Failed(String),
}

impl From<anyhow::Error> for Blocked {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(format!("{error:#}"))
    }
}

/// The latest credential of each `[cert.NAME]` that has one.
pub(super) struct Credentials<'a>(HashMap<&'a Handle, (&'a Certified, &'a Credential)>);

impl<'a> Credentials<'a> {
    pub(super) fn of(items: &'a [Item<'_>]) -> Self {
        let held = |item: &'a Item<'_>| {
            item.declaration.certificate.as_ref().zip(item.record.credential.as_ref())
        };
        Self(items.iter().filter_map(held).map(|held| (&held.0.name, held)).collect())
    }

    pub(super) fn get(&self, name: &Handle) -> Result<(&'a Certified, &'a Credential), Blocked> {
        self.0.get(name).copied().ok_or_else(|| Blocked::NoCertificate(name.clone()))
    }

    /// What a source takes from the mine, as far as that is known yet.
    pub(super) fn pattern_of(&self, source: &Source) -> Option<MinePattern> {
        match source {
            Source::Mine(pattern) => Some(pattern.clone()),
            Source::Anchors(name) => Some(MineName::anchors(&self.0.get(name)?.1.ca).into()),
            _ => None,
        }
    }
}

/// What one source holds.
#[derive(Default)]
pub(super) struct Part {
    pub(super) material: Material,
    pub(super) pattern: Option<MinePattern>,
    pub(super) revisions: BTreeMap<MineName, u64>,
    /// Its certificates are a leaf's issuers, in order.
    pub(super) is_chain: bool,
    /// Its certificates came with one that the master issued.
    pub(super) is_issued: bool,
}

impl Part {
    pub(super) fn chain_start(&self) -> Option<&Certificate> {
        self.material.certificates.first().filter(|_| self.is_chain)
    }
}

pub(super) struct Sources<'a> {
    pub(super) disk: &'a dyn Disk,
    pub(super) credentials: Credentials<'a>,
    /// The key of each `[keypair.NAME]`, once it has one.
    keypairs: HashMap<&'a Handle, Option<&'a PrivateKey>>,
    pub(super) mine: &'a Mine,
    read: HashMap<Source, Result<Rc<Part>, Blocked>>,
}

impl<'a> Sources<'a> {
    pub(super) fn new(disk: &'a dyn Disk, mine: &'a Mine, items: &'a [Item<'_>]) -> Self {
        let paired = |item: &'a Item<'_>| {
            Some((&item.declaration.keypair.as_ref()?.name, item.record.key.as_ref()))
        };
        let keypairs = items.iter().filter_map(paired).collect();
        Self { disk, credentials: Credentials::of(items), keypairs, mine, read: HashMap::new() }
    }

    fn key(&self, name: &Handle) -> Result<&'a PrivateKey, Blocked> {
        match self.keypairs.get(name) {
            Some(key) => Ok(key.with_context(|| format!("keypair.{name} has no key yet"))?),
            None => Ok(&self.credentials.get(name)?.1.key),
        }
    }

    pub(super) fn gather(&mut self, sources: &[Source]) -> Result<Vec<Rc<Part>>, Blocked> {
        sources.iter().map(|source| self.part(source)).collect()
    }

    fn part(&mut self, source: &Source) -> Result<Rc<Part>, Blocked> {
        let source =
            self.credentials.pattern_of(source).map_or_else(|| source.clone(), Source::Mine);
        if let Some(known) = self.read.get(&source) {
            return known.clone();
        }
        let part = self.load(&source).map(Rc::new);
        self.read.insert(source, part.clone());
        part
    }

    fn load(&self, source: &Source) -> Result<Part, Blocked> {
        let mut material = Material::default();
        match source {
            Source::Mine(pattern) => return self.load_from_mine(pattern),
            Source::Anchors(name) => return Err(Blocked::NoCertificate(name.clone())),
            Source::Key(name) => material.keys.push(self.key(name)?.clone()),
            Source::PublicKey(name) => {
                let key = self.key(name)?.public_key();
                material.public_keys.push(key.with_context(|| format!("cannot use {source}"))?);
            }
            Source::Cert(name) => material.certificates = self.credentials.get(name)?.1.chain(),
            Source::Leaf(name) => {
                material.certificates.push(self.credentials.get(name)?.1.leaf.clone())
            }
            Source::Chain(name) => {
                material.certificates.clone_from(&self.credentials.get(name)?.1.intermediates)
            }
            Source::System => {
                material.certificates = System::of_this_host(self.disk)?.own_roots(self.disk)?;
            }
            Source::File(path) => {
                let read = || usable(Material::read(&self.disk.read(path)?)?);
                material = read().with_context(|| format!("cannot use {source}"))?;
            }
        }
        let is_chain = matches!(source, Source::Chain(_));
        let is_issued = is_chain || matches!(source, Source::Cert(_));
        Ok(Part { material, is_chain, is_issued, ..Part::default() })
    }

    fn load_from_mine(&self, pattern: &MinePattern) -> Result<Part, Blocked> {
        let entries =
            self.mine.matching(pattern).ok_or_else(|| Blocked::NotFetched(pattern.clone()))?;
        if let (Some(name), []) = (pattern.exact(), &entries[..]) {
            Err(anyhow!(
                "mine:{name} has never been published; see `certmine mine list` on the master"
            ))?;
        }
        let mut part = Part { pattern: Some(pattern.clone()), ..Part::default() };
        for entry in entries {
            let Material { certificates, crls, public_keys, .. } = entry.material()?;
            part.material.certificates.extend(certificates);
            part.material.crls.extend(crls);
            part.material.public_keys.extend(public_keys);
            part.revisions.insert(entry.name.clone(), entry.revision);
        }
        // An entry is a set, so its order must not reach a file.
        part.material.sort();
        Ok(part)
    }
}

/// An empty file is far more often a failed download than a wish to trust nobody.
fn usable(material: Material) -> anyhow::Result<Material> {
    anyhow::ensure!(!material.is_empty(), "it is empty");
    anyhow::ensure!(material.requests.is_empty(), "it holds a certificate request");
    Ok(material)
}

/// The patterns that match nothing, not even a deletion, and are not among `familiar`.
pub(super) fn suspects<'a>(
    parts: &'a [Rc<Part>],
    familiar: &'a BTreeSet<MinePattern>,
) -> impl Iterator<Item = &'a MinePattern> {
    let unmatched = parts.iter().filter(|part| part.revisions.is_empty());
    unmatched
        .filter_map(|part| part.pattern.as_ref())
        .filter(|pattern| !familiar.contains(*pattern))
}
