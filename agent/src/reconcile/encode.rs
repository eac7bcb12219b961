//! From an output's sources to its bytes, in each format.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use zeroize::Zeroizing;

use super::Item;
use super::render::{self, Issuers};
use super::sources::Part;
use super::target::Target;
use crate::config::{Format, Keystore};
use crate::disk::Disk;
use crate::keystore::{Entries, KeyEntry};
use crate::state::{File, Snapshot, cannot};

type Bytes = Zeroizing<Vec<u8>>;

pub(super) struct Encoder<'a> {
    disk: &'a dyn Disk,
    /// The recipe and the content of each key store that was installed.
    known: HashSet<(Fingerprint, Fingerprint)>,
    /// Those of this pass by their recipe, so that declarations that share one agree.
    made: HashMap<Fingerprint, Bytes>,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(disk: &'a dyn Disk, items: &[Item<'_>]) -> Self {
        let pair =
            |snapshot: &Snapshot| Some((snapshot.recipe?, snapshot.files.values().next()?.content));
        let known = items.iter().filter_map(|item| pair(&item.record.installed)).collect();
        Self { disk, known, made: HashMap::new() }
    }

    pub(super) fn encode(
        &mut self,
        target: &mut Target,
        installed: &Snapshot,
        (path, format): (&Path, &Format),
        parts: &[Rc<Part>],
    ) -> Result<Bytes> {
        let encoded = match format {
            Format::Pem => {
                let materials: Vec<_> = parts.iter().map(|part| &part.material).collect();
                Ok(render::pem(&materials, parts.iter().filter_map(|part| part.chain_start())))
            }
            Format::Der => der(parts),
            Format::Keystore(keystore) => self.keystore(target, installed, (path, keystore), parts),
        };
        encoded.with_context(|| cannot("build", path))
    }

    /// Keeps the bytes on disk if they are known to come from the same recipe.
    fn keystore(
        &mut self,
        target: &mut Target,
        installed: &Snapshot,
        (path, keystore): (&Path, &Keystore),
        parts: &[Rc<Part>],
    ) -> Result<Bytes> {
        let password = keystore.password.read(self.disk)?;
        let entries = entries(parts, &keystore.alias)?;
        let recipe = entries.recipe(keystore.kind, &password);
        let found = File::found(self.disk.inspect(path)?);

        target.snapshot.recipe = Some(recipe);
        target.snapshot.trusted = entries.trusted.iter().map(|one| one.fingerprint()).collect();
        // Nothing is known of what somebody else's key store holds.
        target.may_distrust = !installed.trusted.is_subset(&target.snapshot.trusted)
            || (found.is_some() && installed.recipe.is_none());
        target.is_hollow = entries.keys.is_empty() && entries.trusted.is_empty();

        if let Some(file) = found.filter(|file| self.known.contains(&(recipe, file.mark().content)))
        {
            return Ok(file.bytes);
        }
        let bytes = match self.made.remove(&recipe) {
            Some(bytes) => bytes,
            None => entries.write(keystore.kind, &password)?.into(),
        };
        self.made.insert(recipe, bytes.clone());
        Ok(bytes)
    }
}

/// Programs read the first object in DER and ignore the rest, so there must be no rest.
fn der(parts: &[Rc<Part>]) -> Result<Bytes> {
    let mut objects = BTreeSet::new();
    for material in parts.iter().map(|part| &part.material) {
        objects.extend(material.keys.iter().map(|key| key.der()));
        objects.extend(material.certificates.iter().map(Certificate::der));
        objects.extend(material.crls.iter().map(|crl| crl.der()));
        objects.extend(material.public_keys.iter().map(|key| key.der()));
    }
    if objects.len() > 1 {
        bail!(
            "DER holds one certificate, key or CRL, and its sources have {}; \
             use another format, or leaf:NAME for a certificate without its chain",
            objects.len()
        );
    }
    Ok(objects.first().map_or_else(Vec::new, |der| der.to_vec()).into())
}

/// Each key with its chain. Every other certificate is trusted.
fn entries<'a>(parts: &'a [Rc<Part>], alias: &str) -> Result<Entries<'a>> {
    let materials = parts.iter().map(|part| &part.material);
    ensure!(
        materials
            .clone()
            .all(|material| material.crls.is_empty() && material.public_keys.is_empty()),
        "a key store cannot hold a CRL or a public key; give those a bundle of their own"
    );
    let pool: BTreeSet<_> = materials.clone().flat_map(|material| &material.certificates).collect();
    let issuers = Issuers::among(&pool);
    let (mut keys, mut chained) = (Vec::<KeyEntry<'_>>::new(), HashSet::new());
    for key in materials.flat_map(|material| &material.keys) {
        let public = key.public_key()?;
        let own = pool.iter().copied().filter(|certificate| certificate.public_key == public);
        let leaf = own
            .max_by_key(|certificate| certificate.not_after)
            .context("a key needs its certificate; add cert:NAME beside key:NAME")?;
        if keys.iter().all(|entry| entry.chain[0] != leaf) {
            let mut seen = HashSet::new();
            let chain = issuers.chain(leaf).take_while(|next| seen.insert(*next));
            let chain: Vec<_> =
                chain.filter(|next| *next == leaf || !next.is_self_issued()).collect();
            chained.extend(chain.iter().copied());
            let alias = match keys.len() {
                0 => alias.to_owned(),
                before => format!("{alias}-{}", before + 1),
            };
            keys.push(KeyEntry { alias, key, chain });
        }
    }
    let mut trusted = BTreeSet::new();
    for part in parts {
        // An intermediate is trusted only if a source of anchors has it too.
        let held = &part.material.certificates;
        if part.is_issued && held.first().is_some_and(|first| chained.contains(first)) {
            continue;
        }
        let is_chain = part.is_chain || keys.iter().any(|entry| held.contains(entry.chain[0]));
        trusted.extend(held.iter().filter(|one| !is_chain || !chained.contains(one)));
    }
    Ok(Entries { keys, trusted })
}
