//! The local CAs: their records and their keys.

pub mod create;
pub mod import;
pub mod limits;
pub mod publish;
pub mod sign;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use certmine_common::certificate::Certificate;
use certmine_common::key::{Algorithm, PrivateKey};
use certmine_common::name::Handle;
use certmine_common::time::{self, Timestamp};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use self::limits::Limits;
pub use self::sign::IssuerId;
use self::sign::{Blueprint, KeyId, Signer};
use crate::error::{Error, Result};
use crate::seal::SealingKey;
use crate::store::{Record, Txn};

const BEAT: Duration = Duration::from_millis(12);

/// Small, because every signature is committed on the condition that this has not changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ca {
    pub name: Handle,
    pub parent: Option<Handle>,
    /// The issuer that signs.
    pub active: IssuerId,
    /// The other published issuer, during a rotation.
    pub standby: Option<IssuerId>,
}

impl Record for Ca {
    const TABLE: &'static str = "ca";
}

impl Ca {
    pub async fn get(tx: &mut Txn<'_>, name: &Handle) -> Result<Self> {
        let missing =
            || format!("the master has no CA {name}; make it with `certmine ca create {name}`");
        tx.get(name).await?.ok_or_else(|| Error::NotFound(missing()))
    }

    pub fn issuers(&self) -> impl Iterator<Item = &IssuerId> {
        [&self.active].into_iter().chain(&self.standby)
    }

    /// This CA and each one above it.
    pub async fn lineage(self, tx: &mut Txn<'_>) -> Result<Vec<Self>> {
        let mut lineage = vec![self];
        while let Some(parent) = lineage.last().and_then(|ca| ca.parent.clone()) {
            lineage.push(Self::get(tx, &parent).await?);
        }
        Ok(lineage)
    }

    /// This CA and all beneath it, each after its parent. Whoever makes a CA rewrites its parent's
    /// [`Children`], so the transaction fails if one is made meanwhile.
    pub async fn family(self, tx: &mut Txn<'_>) -> Result<Vec<Self>> {
        let (mut family, mut next) = (vec![self], 0);
        while let Some(ca) = family.get(next) {
            for child in tx.get::<Children>(&ca.name).await?.unwrap_or_default().0 {
                family.push(Self::get(tx, &child).await?);
            }
            next += 1;
        }
        Ok(family)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Children(Vec<Handle>);

impl Record for Children {
    const TABLE: &'static str = "children";
}

/// One certificate of a CA. The record never changes, so every master may cache it for good.
#[derive(Serialize, Deserialize)]
pub struct Issuer {
    ca: Handle,
    /// Its own certificate, then each one above it, to the root.
    path: Vec<Certificate>,
    sealed_key: Bytes,
    /// The certificates that the same key had before.
    earlier: Vec<Certificate>,
}

impl Record for Issuer {
    const TABLE: &'static str = "issuer";
}

pub struct Keyring {
    pub seal: SealingKey,
    signers: RwLock<HashMap<IssuerId, Arc<Signer>>>,
    slow_signatures: Semaphore,
}

impl Keyring {
    pub fn new(seal: SealingKey) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { seal, signers: RwLock::default(), slow_signatures: Semaphore::new(2 * cores) }
    }

    pub async fn signer(&self, tx: &mut Txn<'_>, id: &IssuerId) -> Result<Arc<Signer>> {
        if let Some(signer) = self.signers.read().get(id) {
            return Ok(signer.clone());
        }
        let Issuer { ca, path, sealed_key, .. } = Self::issuer(tx, id).await?;
        let key = self.seal.open(&sealed_key, &path[0].public_key)?.pair()?;
        let signer = Arc::new(Signer {
            id: id.clone(),
            ca,
            keys: path.iter().map(KeyId::of).collect(),
            limits: path.iter().map(Limits::of).collect(),
            path,
            key,
        });
        self.signers.write().insert(id.clone(), signer.clone());
        Ok(signer)
    }

    /// The signer that a CA uses now.
    pub async fn active(&self, tx: &mut Txn<'_>, name: &Handle) -> Result<Arc<Signer>> {
        let ca = Ca::get(tx, name).await?;
        self.signer(tx, &ca.active).await
    }

    /// The active signer, then the one on standby.
    pub async fn published(&self, tx: &mut Txn<'_>, ca: &Ca) -> Result<Vec<Arc<Signer>>> {
        let mut signers = Vec::new();
        for id in ca.issuers() {
            signers.push(self.signer(tx, id).await?);
        }
        Ok(signers)
    }

    /// RSA takes milliseconds, so it signs away from the threads that answer calls.
    pub async fn sign(
        &self,
        signer: &Arc<Signer>,
        blueprint: Blueprint,
        now: Timestamp,
        http_url: Option<&str>,
    ) -> Result<Certificate> {
        if !matches!(signer.certificate().public_key.algorithm(), Ok(Algorithm::Rsa(_))) {
            return signer.sign(blueprint, now, http_url);
        }
        let (signer, http_url) = (signer.clone(), http_url.map(str::to_owned));
        let turn = self.slow_signatures.acquire().await;
        let signed =
            tokio::task::spawn_blocking(move || signer.sign(blueprint, now, http_url.as_deref()));
        let certificate = signed.await.context("signing was cut short")?;
        drop(turn);
        // While others queue, those that are signed go on together, and so share a sync.
        if self.slow_signatures.available_permits() == 0 {
            let past = Duration::from_nanos((time::clock().as_nanos() % BEAT.as_nanos()) as u64);
            tokio::time::sleep(BEAT - past).await;
        }
        certificate
    }

    pub fn add(
        &self,
        tx: &mut Txn<'_>,
        ca: &Handle,
        path: Vec<Certificate>,
        key: &PrivateKey,
    ) -> Result<IssuerId> {
        let sealed_key = self.seal.seal(key, &path[0].public_key)?;
        Ok(Self::put(tx, &Issuer { ca: ca.clone(), path, sealed_key, earlier: Vec::new() }))
    }

    /// Gives an issuer's key a new certificate from `parent`, in place of its old one.
    pub async fn move_under(
        &self,
        tx: &mut Txn<'_>,
        id: &IssuerId,
        parent: &Arc<Signer>,
        http_url: Option<&str>,
    ) -> Result<IssuerId> {
        let old = Self::issuer(tx, id).await?;
        let certificate =
            self.sign(parent, Blueprint::same_ca(&old.path[0]), tx.now, http_url).await?;
        self.remove(tx, id);
        let (path, earlier) =
            ([&[certificate], &parent.path[..]].concat(), [&old.earlier, &old.path[..1]].concat());
        Ok(Self::put(tx, &Issuer { path, earlier, ..old }))
    }

    /// Every certificate that an issuer's key has had.
    pub async fn certificates(tx: &mut Txn<'_>, id: &IssuerId) -> Result<Vec<Certificate>> {
        let Issuer { path, earlier, .. } = Self::issuer(tx, id).await?;
        Ok([&earlier, &path[..1]].concat())
    }

    pub fn remove(&self, tx: &mut Txn<'_>, id: &IssuerId) {
        tx.delete::<Issuer>(id);
        self.signers.write().remove(id);
    }

    async fn issuer(tx: &mut Txn<'_>, id: &IssuerId) -> Result<Issuer> {
        Ok(tx.get(id).await?.with_context(|| {
            format!("the CA's key {id} has just been retired, or is missing from the store")
        })?)
    }

    fn put(tx: &mut Txn<'_>, issuer: &Issuer) -> IssuerId {
        let id = issuer.path[0].fingerprint().hex(16);
        tx.put(&id, issuer);
        id
    }
}
