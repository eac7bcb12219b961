//! CAs whose certificates were made elsewhere.

use bytes::Bytes;
use certmine_common::certificate::{self, Certificate};
use certmine_common::key::{PrivateKey, PublicKey};
use certmine_common::name::Handle;
use certmine_common::time::Timestamp;
use certmine_common::{Invalid, invalid};
use serde::{Deserialize, Serialize};

use super::create::{Draft, MAX_DEPTH};
use super::limits::Limits;
use super::sign::KeyId;
use super::{Ca, IssuerId, Keyring};
use crate::error::{Result, refused};
use crate::events::Event;
use crate::store::{Record, Txn};

/// A key whose request has gone to another CA, under `NAME/FINGERPRINT`. Each is kept until one
/// comes back, so that a second `--csr` does not void a request that is already on its way.
#[derive(Serialize, Deserialize)]
struct Awaiting {
    public_key: PublicKey,
    sealed_key: Bytes,
}

impl Record for Awaiting {
    const TABLE: &'static str = "awaiting";
}

/// Keeps a draft's key, and returns its request.
pub fn request(
    tx: &mut Txn<'_>,
    keyring: &Keyring,
    name: &Handle,
    draft: &Draft,
) -> Result<Vec<u8>> {
    let public_key = draft.key.public_key()?;
    let (fingerprint, sealed_key) =
        (public_key.fingerprint(), keyring.seal.seal(&draft.key, &public_key)?);
    tx.put(format_args!("{name}/{fingerprint}"), &Awaiting { public_key, sealed_key });
    Event::new("ca.requested", name).with("key", fingerprint).log(tx);
    Ok(draft.request()?)
}

/// What an operator brings: certificates in any order, and a key unless the master has made it.
#[derive(Clone, Debug)]
pub struct Import {
    pub certificates: Vec<Certificate>,
    pub key: Option<PrivateKey>,
}

impl Import {
    /// Checks it and stores it. Also returns the master's own CA that signed it, if there is one.
    pub async fn add(
        &self,
        tx: &mut Txn<'_>,
        keyring: &Keyring,
        name: &Handle,
    ) -> Result<(IssuerId, Option<Handle>)> {
        if name.is_fleet() {
            return Err(refused!(
                "the fleet CA is the master's own, and takes no certificate from elsewhere"
            ));
        }
        let key = self.key(tx, keyring, name).await?;
        let own = own_certificate(&self.certificates, &key.public_key()?, tx.now)?;
        let (mut parent, mut above) = (None, self.certificates.clone());
        for ca in tx.list::<Ca>("").await?.into_values() {
            for signer in keyring.published(tx, &ca).await? {
                if signer.certificate().public_key == own.public_key
                    || signer.keys[0] == KeyId::of(&own)
                {
                    return Err(refused!("the CA {} already has this key", ca.name));
                }
                if signer.id == ca.active
                    && !ca.name.is_fleet()
                    && own.is_signed_by(signer.certificate())
                {
                    (parent, above) = (Some(ca.name.clone()), signer.path.clone());
                }
            }
        }
        Ok((keyring.add(tx, name, path(own, &above, tx.now)?, &key)?, parent))
    }

    async fn key(&self, tx: &mut Txn<'_>, keyring: &Keyring, name: &Handle) -> Result<PrivateKey> {
        if let Some(key) = &self.key {
            return Ok(key.clone());
        }
        let awaiting = tx.list::<Awaiting>(format!("{name}/")).await?;
        awaiting
            .keys()
            .for_each(|fingerprint| tx.delete::<Awaiting>(format_args!("{name}/{fingerprint}")));
        let is_certified = |key: &&Awaiting| {
            self.certificates.iter().any(|certificate| certificate.public_key == key.public_key)
        };
        match awaiting.values().find(is_certified) {
            Some(key) => Ok(keyring.seal.open(&key.sealed_key, &key.public_key)?),
            None if awaiting.is_empty() => {
                Err(refused!("there is no private key; give it with --key"))
            }
            None => Err(refused!(
                "the key does not match: no certificate there is for a request that --csr made for {name}"
            )),
        }
    }
}

/// The latest certificate for the key, provided that it can serve as a CA now.
fn own_certificate(
    certificates: &[Certificate],
    key: &PublicKey,
    now: Timestamp,
) -> Result<Certificate, Invalid> {
    let own = certificates
        .iter()
        .filter(|certificate| certificate.public_key == *key)
        .max_by_key(|own| own.not_after);
    let own = own.ok_or_else(|| invalid!("the key does not match any certificate given"))?;
    if !own.is_ca || Limits::of(own).cannot_sign_certificates {
        return Err(invalid!("{} is not a CA certificate", own.describe()));
    }
    if own.not_before > now {
        return Err(invalid!(
            "{} is not valid before {}; check the clocks",
            own.describe(),
            own.not_before
        ));
    }
    Ok(own.clone())
}

/// From `own` up to a root.
fn path(
    own: Certificate,
    others: &[Certificate],
    now: Timestamp,
) -> Result<Vec<Certificate>, Invalid> {
    let mut path = vec![own];
    while let Some(last) = path.last().filter(|last| !last.is_self_issued()) {
        let named = || others.iter().filter(|other| last.names_as_issuer(other));
        let issuer = named()
            .filter(|other| last.is_signed_by(other))
            .max_by_key(|other| (other.is_self_issued(), other.not_after));
        let (shown, wanted) = (last.describe(), certificate::describe(&last.issuer_der));
        match (issuer, named().next().map(|other| other.public_key.verify(last.der()))) {
            _ if path.len() >= MAX_DEPTH => {
                return Err(invalid!("its chain is more than {MAX_DEPTH} CAs long"));
            }
            (Some(issuer), _) => path.push(issuer.clone()),
            (None, Some(Err(cause))) => {
                return Err(invalid!("{shown} does not chain to {wanted}: {cause}"));
            }
            (None, _) => {
                return Err(invalid!(
                    "{shown} is signed by {wanted}; add that CA's certificate to the file, and so on up to the root"
                ));
            }
        }
    }
    if let Some((_, full)) = path
        .iter()
        .enumerate()
        .find(|(below, ca)| Limits::of(ca).path_length.is_some_and(|length| *below > length.into()))
    {
        return Err(invalid!(
            "the path length of {} allows no such CA beneath it",
            full.describe()
        ));
    }
    match path.iter().find(|certificate| certificate.not_after <= now) {
        Some(expired) => Err(invalid!("{} expired on {}", expired.describe(), expired.not_after)),
        None => Ok(path),
    }
}
