//! The key file, under which the keys of CAs and of ACME accounts are encrypted in the store.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use bytes::Bytes;
use certmine_common::key::{PrivateKey, PublicKey};
use certmine_common::{files, random};
use zeroize::Zeroizing;

const HEADER: &str = "certmine-key-1:";

pub struct SealingKey(RandomizedNonceKey);

impl SealingKey {
    pub fn create(path: &Path) -> Result<()> {
        let text = Zeroizing::new(format!("{HEADER}{}\n", hex::encode(random::bytes::<32>())));
        files::write(path, text.as_bytes(), 0o600)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn load(path: &Path) -> Result<Self> {
        let shown = path.display();
        let text = std::fs::read(path).map(Zeroizing::new);
        let text = text.with_context(|| {
            format!("cannot read {shown}, without which no CA's key can be used")
        })?;
        if path.metadata()?.permissions().mode() & 0o077 != 0 {
            bail!("{shown} is open to other users; run `chmod 600` on it");
        }
        let key = text
            .trim_ascii()
            .strip_prefix(HEADER.as_bytes())
            .and_then(|digits| hex::decode(digits).ok());
        let key =
            key.and_then(|key| RandomizedNonceKey::new(&AES_256_GCM, &Zeroizing::new(key)).ok());
        key.map(Self).with_context(|| format!("{shown} is damaged; put back a copy of it"))
    }

    /// The result is bound to `public`, so that one CA's key cannot be put in another's record.
    pub fn seal(&self, key: &PrivateKey, public: &PublicKey) -> Result<Bytes> {
        let mut sealed = Vec::with_capacity(key.der().len() + AES_256_GCM.tag_len());
        sealed.extend(key.der());
        let nonce = self
            .0
            .seal_in_place_append_tag(Aad::from(public.der()), &mut sealed)
            .context("cannot encrypt a key")?;
        Ok([nonce.as_ref(), &sealed[..]].concat().into())
    }

    pub fn open(&self, sealed: &[u8], public: &PublicKey) -> Result<PrivateKey> {
        let wrong = || {
            anyhow!(
                "the key file does not open the CAs' keys; it must be the master.key that belongs to this store"
            )
        };
        let (nonce, sealed) = sealed.split_first_chunk::<NONCE_LEN>().ok_or_else(wrong)?;
        let mut buffer = Zeroizing::new(sealed.to_vec());
        let der = self
            .0
            .open_in_place(Nonce::from(nonce), Aad::from(public.der()), &mut buffer)
            .map_err(|_| wrong())?;
        Ok(PrivateKey::from_der(der.to_vec())?)
    }
}
