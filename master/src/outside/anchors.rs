//! The chains of an outside CA, and the roots at `ca/NAME` that they lead to.

use std::collections::BTreeMap;
use std::path::Path;

use certmine_common::certificate::{Certificate, describe};
use certmine_common::config::read_file;
use certmine_common::files::MAX_SIZE;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::material::Material;
use certmine_common::mine::MineName;
use certmine_common::name::Handle;
use certmine_common::time::Timestamp;
use certmine_common::{Invalid, invalid};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::mine;
use crate::store::{Db, Record, Txn};

/// What stands above a leaf. It is kept under `CA/ID`, and never changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chain {
    pub intermediates: Vec<Certificate>,
    pub root: Certificate,
}

impl Record for Chain {
    const TABLE: &'static str = "chain";
}

/// Each published root of a CA, with the end of the last certificate beneath it.
#[derive(Default, Serialize, Deserialize)]
struct Roots(BTreeMap<Certificate, Timestamp>);

impl Record for Roots {
    const TABLE: &'static str = "roots";
}

/// The roots in `file`, or else the system's.
pub fn known_roots(file: Option<&Path>) -> Result<Vec<Certificate>, Invalid> {
    let Some(file) = file else {
        let system = rustls_native_certs::load_native_certs().certs.into_iter();
        return Ok(system.filter_map(|der| Certificate::from_der(der.to_vec()).ok()).collect());
    };
    let material = Material::read(&read_file(file, MAX_SIZE)?);
    Ok(material.map_err(|why| invalid!("{}: {why}", file.display()))?.certificates)
}

impl Chain {
    /// Follows the signatures from `leaf` through `sent` to the highest of the `known` roots that
    /// they reach. A root is never taken on the CA's own word.
    pub fn find(
        leaf: &Certificate,
        sent: &[Certificate],
        known: &[Certificate],
        now: Timestamp,
    ) -> Result<Self, Invalid> {
        let mut path = vec![leaf];
        while let Some(next) = sent.iter().find(|next| {
            !next.is_self_issued()
                && !path.contains(next)
                && path[path.len() - 1].is_signed_by(next)
        }) {
            path.push(next);
        }
        let root_of = |below: &&Certificate| {
            let roots =
                known.iter().filter(|root| root.not_after > now && below.is_signed_by(root));
            roots.max_by_key(|root| root.not_after).cloned()
        };
        let root = path.iter().rev().find_map(root_of).ok_or_else(|| {
            invalid!(
                "its chain leads to {}, which is not among the master's roots; put that root in the CA's `roots_file`",
                describe(&path[path.len() - 1].issuer_der)
            )
        })?;
        Ok(Self { intermediates: path[1..].iter().copied().cloned().collect(), root })
    }

    /// The one that signs the leaves.
    pub fn issuer(&self) -> &Certificate {
        self.intermediates.first().unwrap_or(&self.root)
    }

    pub fn id(&self) -> String {
        let all = self.intermediates.iter().chain([&self.root]);
        Fingerprint::of_parts(all.map(Certificate::der)).hex(16)
    }

    pub async fn all(db: &Db, ca: &Handle) -> Result<Vec<Self>> {
        db.list(format!("{ca}/")).await
    }

    /// Stores it for a leaf that ends at `until`, and publishes its root. An older root stays for
    /// as long as a certificate needs it.
    pub async fn keep(&self, tx: &mut Txn<'_>, ca: &Handle, until: Timestamp) -> Result<()> {
        tx.put(format_args!("{ca}/{}", self.id()), self);
        let Roots(mut roots) = tx.get(ca).await?.unwrap_or_default();
        roots.retain(|_, needed| *needed >= tx.now);
        let needed = roots.entry(self.root.clone()).or_default();
        *needed = until.max(*needed);
        let mut anchors =
            Material { certificates: roots.keys().cloned().collect(), ..Material::default() };
        anchors.sort();
        tx.put(ca, &Roots(roots));
        mine::set(tx, &MineName::anchors(ca), &anchors).await.map(drop)
    }
}

#[test]
fn a_cross_signed_chain_leads_to_the_highest_known_root() {
    use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

    let [old, new, issuing, host, forged] = ["old", "new", "issuing", "host", "old"].map(|name| {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        (params, KeyPair::generate().unwrap())
    });
    let sign = |(params, key): &(CertificateParams, KeyPair), by: &(CertificateParams, KeyPair)| {
        let signed = params.signed_by(key, &Issuer::from_params(&by.0, &by.1)).unwrap();
        Certificate::from_der(signed.der().to_vec()).unwrap()
    };
    let (old_root, new_root, leaf) = (sign(&old, &old), sign(&new, &new), sign(&host, &issuing));
    let (below, cross) = (sign(&issuing, &new), sign(&new, &old));
    let sent = [leaf.clone(), old_root.clone(), cross.clone(), below.clone()];
    let find = |known: &[Certificate]| Chain::find(&leaf, &sent, known, Timestamp::now());

    let both = find(&[new_root.clone(), old_root.clone()]).unwrap();
    assert_eq!(both, Chain { intermediates: vec![below, cross], root: old_root });
    assert_eq!(find(std::slice::from_ref(&new_root)).unwrap().root, new_root);
    // Neither the root that the CA sent nor another of its name will do.
    assert!(find(&[sign(&forged, &forged)]).unwrap_err().0.contains("CN=old"));
}
