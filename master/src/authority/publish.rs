//! What a CA makes public: its anchors at `ca/NAME` and its CRLs at `crl/NAME`.

use certmine_common::crl::Crl;
use certmine_common::material::Material;
use certmine_common::mine::MineName;
use certmine_common::serial::Serial;
use certmine_common::time::{Span, Timestamp};
use serde::{Deserialize, Serialize};

use super::sign::KeyId;
use super::{Ca, Keyring};
use crate::config::Config;
use crate::error::Result;
use crate::mine::{self, Entry};
use crate::store::{Record, Txn};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    #[default]
    Unspecified,
    #[value(alias = "keyCompromise")]
    KeyCompromise,
    #[value(alias = "CACompromise")]
    CaCompromise,
    #[value(alias = "affiliationChanged")]
    AffiliationChanged,
    Superseded,
    #[value(alias = "cessationOfOperation")]
    CessationOfOperation,
    #[value(alias = "privilegeWithdrawn")]
    PrivilegeWithdrawn,
}

impl Reason {
    pub fn from_code(code: u8) -> Self {
        let mut known = <Self as clap::ValueEnum>::value_variants().iter().copied();
        known.find(|reason| reason.code() as u8 == code).unwrap_or_default()
    }

    pub fn code(self) -> rcgen::RevocationReason {
        match self {
            Self::Unspecified => rcgen::RevocationReason::Unspecified,
            Self::KeyCompromise => rcgen::RevocationReason::KeyCompromise,
            Self::CaCompromise => rcgen::RevocationReason::CaCompromise,
            Self::AffiliationChanged => rcgen::RevocationReason::AffiliationChanged,
            Self::Superseded => rcgen::RevocationReason::Superseded,
            Self::CessationOfOperation => rcgen::RevocationReason::CessationOfOperation,
            Self::PrivilegeWithdrawn => rcgen::RevocationReason::PrivilegeWithdrawn,
        }
    }
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// One line of a CRL, kept under `KEY/SERIAL`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Revoked {
    pub serial: Serial,
    pub not_after: Timestamp,
    pub at: Timestamp,
    pub reason: Reason,
}

impl Record for Revoked {
    const TABLE: &'static str = "revoked";
}

impl Revoked {
    /// The same transaction must go on to [`sign_crls`].
    pub fn add(&self, tx: &mut Txn<'_>, key: &KeyId) {
        tx.put(format_args!("{key}/{}", self.serial), self);
    }
}

/// The latest CRL of one key.
#[derive(Serialize, Deserialize)]
pub struct SignedCrl(pub Crl);

impl Record for SignedCrl {
    const TABLE: &'static str = "crl";
}

/// When a CA last signed its CRLs. Everything that signs them rewrites this, so that two
/// revocations cannot each leave out the other.
#[derive(Default, Serialize, Deserialize)]
pub struct CrlState {
    number: u64,
    signed_at: Timestamp,
    lifetime: Span,
}

impl Record for CrlState {
    const TABLE: &'static str = "crlstate";
}

impl CrlState {
    pub fn next_update(&self) -> Timestamp {
        self.signed_at + self.lifetime
    }

    /// After a third of their life, which leaves the rest for a master or a host to be away.
    pub fn is_due(&self, now: Timestamp, lifetime: Span) -> bool {
        now >= self.signed_at + Span(self.lifetime.0.div_ceil(3))
            || now < self.signed_at - Span::minutes(1)
            || lifetime != self.lifetime
    }
}

/// Signs a CRL with each published key of a CA. The fleet CA has none: the master is the only one
/// to rely on its certificates, and asks the store on every call.
pub async fn sign_crls(
    tx: &mut Txn<'_>,
    keyring: &Keyring,
    config: &Config,
    ca: &Ca,
) -> Result<()> {
    if ca.name.is_fleet() {
        return Ok(());
    }
    let number = mine::rising(tx.get::<CrlState>(&ca.name).await?.unwrap_or_default().number);
    let (now, lifetime) = (tx.now, config.crl_lifetime);
    tx.put(&ca.name, &CrlState { number, signed_at: now, lifetime });
    for signer in keyring.published(tx, ca).await? {
        let key = &signer.keys[0];
        let mut revoked = tx.list::<Revoked>(format!("{key}/")).await?;
        // RFC 5280 keeps an entry until a CRL has been issued after the certificate's end.
        for (serial, _) in revoked.extract_if(.., |_, entry| entry.not_after + lifetime < now) {
            tx.delete::<Revoked>(format_args!("{key}/{serial}"));
        }
        let entries = revoked.values().map(|entry| (&entry.serial, entry.at, entry.reason.code()));
        tx.put(key, &SignedCrl(signer.sign_crl(number, entries, now, lifetime)?));
    }
    Ok(())
}

/// Brings the entries of a CA and of all beneath it up to date, and returns them.
///
/// An intermediate's anchors are its root's. Its CRLs come with those of the CAs above it, because
/// nginx and HAProxy check every link of a chain.
pub async fn update_mine(tx: &mut Txn<'_>, keyring: &Keyring, ca: Ca) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for ca in ca.family(tx).await? {
        let (name, mut anchors, mut crls) =
            (ca.name.clone(), Material::default(), Material::default());
        for above in ca.lineage(tx).await? {
            for signer in keyring.published(tx, &above).await? {
                anchors
                    .certificates
                    .extend(signer.path.last().filter(|_| above.parent.is_none()).cloned());
                crls.crls
                    .extend(tx.get::<SignedCrl>(&signer.keys[0]).await?.map(|signed| signed.0));
            }
        }
        anchors.sort();
        entries.push(mine::set(tx, &MineName::anchors(&name), &anchors).await?.0);
        if !name.is_fleet() {
            entries.push(mine::set(tx, &MineName::crls(&name), &crls).await?.0);
        }
    }
    Ok(entries)
}
