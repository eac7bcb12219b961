//! Making a CA, or a successor for one.

use anyhow::Context;
use certmine_common::certificate::Certificate;
use certmine_common::key::{KeyType, PrivateKey};
use certmine_common::name::Handle;
use certmine_common::subject::{Attribute, Subject};
use certmine_common::time::Span;
use certmine_common::{Invalid, csr, random};

use super::import::Import;
use super::limits::Limits;
use super::sign::{BACKDATING, Blueprint};
use super::{Ca, Children, IssuerId, Keyring, publish};
use crate::config::Config;
use crate::error::{Result, refused};
use crate::events::{Event, Wake};
use crate::store::Txn;

const ROOT_LIFETIME: Span = Span::days(3650);
const INTERMEDIATE_LIFETIME: Span = Span::days(1825);
/// rustls follows no more than six intermediates.
pub(super) const MAX_DEPTH: usize = 6;

/// What an operator may choose.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Options {
    pub subject: Option<Subject>,
    pub key_type: Option<KeyType>,
    pub lifetime: Option<Span>,
    pub limits: Option<Limits>,
}

/// A new key, and what its certificate is to say.
pub struct Draft {
    subject: Subject,
    pub(super) key: PrivateKey,
    limits: Limits,
    lifetime: Span,
}

impl Draft {
    pub async fn new(name: &Handle, is_root: bool, options: Options) -> Result<Self> {
        // Two installations must not give their CAs one name, as clients look issuers up by it.
        let name: String = name.as_str().chars().take(36).collect();
        let default = Subject(vec![(
            Attribute::CN,
            format!("certmine {name} CA {}", hex::encode(random::bytes::<3>())),
        )]);
        Ok(Self {
            subject: options.subject.unwrap_or(default),
            key: generate(options.key_type.unwrap_or_default()).await?,
            limits: options.limits.unwrap_or_default(),
            lifetime: options.lifetime.unwrap_or(if is_root {
                ROOT_LIFETIME
            } else {
                INTERMEDIATE_LIFETIME
            }),
        })
    }

    /// Like `old` in all that the options leave open.
    pub async fn successor(old: &Certificate, options: Options) -> Result<Self> {
        let algorithm = old.public_key.algorithm()?;
        let same_type = KeyType::ALL.into_iter().find(|known| known.algorithm() == algorithm);
        let key_type = options
            .key_type
            .or(same_type)
            .ok_or_else(|| refused!("certmine makes no {algorithm} keys; give --key-type"))?;
        let limits = Limits::of(old);
        Ok(Self {
            subject: options.subject.map_or_else(|| old.subject().map(next_generation), Ok)?,
            key: generate(key_type).await?,
            limits: Limits { path_length: limits.path_length, ..options.limits.unwrap_or(limits) },
            lifetime: options.lifetime.unwrap_or(old.not_after.since(old.not_before + BACKDATING)),
        })
    }

    /// For another CA to sign.
    pub(super) fn request(&self) -> Result<Vec<u8>, Invalid> {
        csr::create_for_ca(&self.key, &self.subject, &[], self.limits.extension.as_deref())
    }

    /// Certifies the key, by `parent` or by itself, and stores it.
    pub async fn certify(
        &self,
        tx: &mut Txn<'_>,
        keyring: &Keyring,
        config: &Config,
        name: &Handle,
        parent: Option<&Handle>,
    ) -> Result<IssuerId> {
        let blueprint =
            Blueprint::ca(&self.subject, &self.key.public_key()?, &self.limits, self.lifetime)?;
        let Some(parent) = parent else {
            let root = blueprint.self_sign(&*self.key.pair()?, tx.now)?;
            return keyring.add(tx, name, vec![root], &self.key);
        };
        let signer = keyring.active(tx, parent).await?;
        if signer.path.len() >= MAX_DEPTH {
            return Err(refused!(
                "{parent} is {MAX_DEPTH} CAs deep, and clients follow no longer chain"
            ));
        }
        let certificate =
            keyring.sign(&signer, blueprint, tx.now, config.http_url.as_deref()).await?;
        keyring.add(tx, name, [&[certificate], &signer.path[..]].concat(), &self.key)
    }
}

async fn generate(key_type: KeyType) -> Result<PrivateKey> {
    Ok(tokio::task::spawn_blocking(move || PrivateKey::generate(key_type))
        .await
        .context("making a key was cut short")??)
}

/// Where a new CA's key and certificate come from.
pub enum Origin {
    Made { draft: Draft, parent: Option<Handle> },
    Imported(Import),
}

pub async fn ensure_new(tx: &mut Txn<'_>, name: &Handle) -> Result<()> {
    match tx.get::<Ca>(name).await? {
        Some(_) => Err(refused!(
            "the CA {name} exists already; `certmine ca rotate {name}` gives it a new key"
        )),
        None => Ok(()),
    }
}

/// Makes a CA and publishes it.
pub async fn create(
    tx: &mut Txn<'_>,
    keyring: &Keyring,
    config: &Config,
    name: &Handle,
    origin: &Origin,
) -> Result<Ca> {
    config.ensure_local(name)?;
    if let Origin::Made { parent: Some(parent), .. } = origin {
        config.ensure_local(parent)?;
    }
    ensure_new(tx, name).await?;
    let (kind, (active, parent)) = match origin {
        Origin::Made { parent: Some(parent), .. } if parent.is_fleet() => {
            return Err(refused!(
                "the fleet CA signs only the master and its agents; name another parent"
            ));
        }
        Origin::Made { draft, parent } => (
            "ca.created",
            (draft.certify(tx, keyring, config, name, parent.as_ref()).await?, parent.clone()),
        ),
        Origin::Imported(import) => ("ca.imported", import.add(tx, keyring, name).await?),
    };
    if let Some(parent) = &parent {
        add_child(tx, parent, name).await?;
    }
    let certificate = keyring.signer(tx, &active).await?.certificate().clone();
    // Its intermediates may have been imported before it.
    for orphan in tx.list::<Ca>("").await?.into_keys() {
        let orphan = Ca::get(tx, &orphan.parse()?).await?;
        let signer = keyring.signer(tx, &orphan.active).await?;
        if orphan.parent.is_none()
            && orphan.standby.is_none()
            && signer.path.get(1) == Some(&certificate)
        {
            add_child(tx, name, &orphan.name).await?;
            tx.put(orphan.name.clone(), &Ca { parent: Some(name.clone()), ..orphan });
        }
    }
    let ca = Ca { name: name.clone(), parent, active, standby: None };
    tx.put(name, &ca);
    Event::new(kind, name)
        .with("subject", certificate.describe())
        .with("fingerprint", certificate.fingerprint())
        .waking(Wake::Cas)
        .log(tx);
    publish::sign_crls(tx, keyring, config, &ca).await?;
    publish::update_mine(tx, keyring, ca.clone()).await?;
    Ok(ca)
}

async fn add_child(tx: &mut Txn<'_>, parent: &Handle, child: &Handle) -> Result<()> {
    let mut children = tx.get::<Children>(parent).await?.unwrap_or_default();
    children.0.push(child.clone());
    tx.put(parent, &children);
    Ok(())
}

/// "Example CA" is followed by "Example CA G2", and that by "Example CA G3". Some clients take
/// the first CA that has an issuer's name, so two that are trusted together must not share one.
fn next_generation(mut subject: Subject) -> Subject {
    if subject.common_names().next().is_none() {
        subject.0.push((Attribute::CN, "CA".into()));
    }
    if let Some((_, name)) =
        subject.0.iter_mut().rfind(|(attribute, _)| *attribute == Attribute::CN)
    {
        let numbered = name
            .rsplit_once(" G")
            .and_then(|(stem, number)| Some((stem, number.parse::<u16>().ok()?)));
        let (stem, number) = numbered.unwrap_or((name, 1));
        let suffix = format!(" G{}", u32::from(number) + 1);
        *name = stem.chars().take(64 - suffix.len()).chain(suffix.chars()).collect();
    }
    subject
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_successor_has_a_name_of_its_own() {
        for (old, new) in [
            ("CN=Corp CA,O=Corp", "CN=Corp CA G2,O=Corp"),
            ("CN=Corp G9", "CN=Corp G10"),
            ("O=Corp", "CN=CA G2,O=Corp"),
        ] {
            assert_eq!(next_generation(old.parse().unwrap()).to_string(), new);
        }
    }
}
