//! The key stores that Java reads: PKCS#12 and JKS.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::SystemTime;
use std::{fmt, io};

use anyhow::{Context, Result, ensure};
use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::key::PrivateKey;
use certmine_common::{der, random, text};
use p12_keystore::{KeyStoreEntry, PrivateKeyChain};
use rustls::pki_types::PrivateKeyDer;
use zeroize::Zeroizing;

use crate::disk::Disk;
use crate::trust::name_of;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Pkcs12,
    Jks,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Password {
    Text(Zeroizing<String>),
    /// Read at each pass.
    File(PathBuf),
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

impl Password {
    /// That of every `cacerts` as it is shipped.
    pub(crate) const CUSTOMARY: &str = "changeit";

    pub(crate) fn new(text: &str) -> Result<Self> {
        checked(text).map(Self::Text)
    }

    pub(crate) fn read(&self, disk: &dyn Disk) -> Result<Zeroizing<String>> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path) => {
                let read =
                    || checked(text::decode(&disk.read(path)?).trim_end_matches(['\r', '\n']));
                read().with_context(|| format!("cannot use the password in {}", path.display()))
            }
        }
    }
}

fn checked(password: &str) -> Result<Zeroizing<String>> {
    ensure!(!password.is_empty(), "the password is empty");
    ensure!(
        password.bytes().all(|byte| matches!(byte, b' '..=b'~')),
        "Java takes only a password that is one line of ASCII"
    );
    Ok(Zeroizing::new(password.to_owned()))
}

pub(crate) struct KeyEntry<'a> {
    pub(crate) alias: String,
    pub(crate) key: &'a PrivateKey,
    /// The key's own certificate, then its issuers.
    pub(crate) chain: Vec<&'a Certificate>,
}

pub(crate) struct Entries<'a> {
    pub(crate) keys: Vec<KeyEntry<'a>>,
    pub(crate) trusted: BTreeSet<&'a Certificate>,
}

impl Entries<'_> {
    /// Stands for all that [`Self::write`] takes, whose salts give other bytes each time.
    pub(crate) fn recipe(&self, kind: Kind, password: &str) -> Fingerprint {
        let keys = self.keys.iter().map(|entry| {
            let chain = entry.chain.iter().map(|certificate| certificate.der());
            Fingerprint::of_parts(
                [entry.alias.as_bytes(), entry.key.der()].into_iter().chain(chain),
            )
        });
        let keys = Fingerprint::of_parts(keys.map(|entry| entry.0));
        let trusted = Fingerprint::of_parts(self.trusted.iter().map(|anchor| anchor.der()));
        Fingerprint::of_parts([&[kind as u8], password.as_bytes(), &keys.0, &trusted.0])
    }

    pub(crate) fn write(&self, kind: Kind, password: &str) -> Result<Vec<u8>> {
        match kind {
            Kind::Pkcs12 => self.pkcs12(password).context("cannot build PKCS#12"),
            Kind::Jks => self.jks(password.as_bytes()).context("cannot build JKS"),
        }
    }

    fn pkcs12(&self, password: &str) -> Result<Vec<u8>> {
        let convert = |ours: &&Certificate| p12_keystore::Certificate::from_der(ours.der());
        let mut store = p12_keystore::KeyStore::new();
        for entry in &self.keys {
            let key = p12_keystore::PrivateKey::from_der(&entry.pkcs8()?)?;
            let chain: Vec<_> = entry.chain.iter().map(convert).collect::<Result<_, _>>()?;
            let chain = PrivateKeyChain::new(entry.alias.as_str(), key, chain);
            store.add_entry(&entry.alias, KeyStoreEntry::PrivateKeyChain(chain));
        }
        for anchor in &self.trusted {
            let entry = KeyStoreEntry::Certificate(convert(anchor)?);
            store.add_entry(&name_of(&anchor.fingerprint()), entry);
        }
        Ok(store.writer(password).write()?)
    }

    fn jks(&self, password: &[u8]) -> Result<Vec<u8>> {
        let convert = |ours: &&Certificate| jks::Certificate {
            cert_type: "X.509".into(),
            content: ours.der().to_vec(),
        };
        let mut store = jks::KeyStore::with_options(jks::KeyStoreOptions {
            ordered_aliases: true,
            min_password_len: 1,
            rng: Box::new(Salts),
            ..Default::default()
        });
        let creation_time = SystemTime::now();
        for entry in &self.keys {
            let key = jks::PrivateKeyEntry {
                creation_time,
                private_key: entry.pkcs8()?.to_vec(),
                certificate_chain: entry.chain.iter().map(convert).collect(),
            };
            store.set_private_key_entry(&entry.alias, key, password)?;
        }
        for anchor in &self.trusted {
            let entry =
                jks::TrustedCertificateEntry { creation_time, certificate: convert(anchor) };
            store.set_trusted_certificate_entry(&name_of(&anchor.fingerprint()), entry)?;
        }
        let mut bytes = Vec::new();
        store.store(&mut bytes, password)?;
        Ok(bytes)
    }
}

impl KeyEntry<'_> {
    /// A key from a `file:` source may be in PKCS#1 or SEC1, which PKCS#8 only wraps.
    fn pkcs8(&self) -> Result<Zeroizing<Vec<u8>>> {
        if let PrivateKeyDer::Pkcs8(_) = self.key.typed() {
            return Ok(self.key.der().to_vec().into());
        }
        const VERSION: &[u8] = &[2, 1, 0];
        let public = self.key.public_key()?;
        let algorithm = der::elements(public.der())?[0];
        let key = Zeroizing::new(yasna::construct_der(|writer| writer.write_bytes(self.key.der())));
        Ok(der::sequence(&[VERSION, algorithm, &key]).into())
    }
}

/// Without its own source of randomness, which we leave out, the crate would salt with zeros.
struct Salts;

impl jks::common::RandomReader for Salts {
    fn read(&mut self, salt: &mut [u8]) -> io::Result<()> {
        salt.fill_with(|| random::bytes::<1>()[0]);
        Ok(())
    }
}
