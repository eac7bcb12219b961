//! The one order of a PEM file, so that the same content gives the same bytes.

use std::collections::{BTreeSet, HashMap, HashSet};

use certmine_common::certificate::Certificate;
use certmine_common::crl::Crl;
use certmine_common::key::PublicKey;
use certmine_common::material::Material;
use zeroize::Zeroizing;

/// The CAs among some certificates, by their subject.
pub(super) struct Issuers<'a>(HashMap<&'a [u8], Vec<&'a Certificate>>);

impl<'a> Issuers<'a> {
    pub(super) fn among(pool: &BTreeSet<&'a Certificate>) -> Self {
        let mut by_subject: HashMap<&[u8], Vec<_>> = HashMap::new();
        for certificate in pool.iter().copied().filter(|certificate| certificate.is_ca) {
            by_subject.entry(&certificate.subject_der).or_default().push(certificate);
        }
        Self(by_subject)
    }

    /// `first`, then its issuers. Where CAs have signed each other, this has no end.
    pub(super) fn chain(&self, first: &'a Certificate) -> impl Iterator<Item = &'a Certificate> {
        std::iter::successors(Some(first), |child| {
            let candidates =
                self.0.get(&child.issuer_der[..]).filter(|_| !child.is_self_issued())?;
            candidates.iter().copied().find(|issuer| child.names_as_issuer(issuer))
        })
    }
}

/// Keys and leaves in the order of `parts`, each leaf followed by its issuers, and the `chains`
/// that have no leaf here. Then, each sorted, the other certificates, the CRLs and the public keys.
pub(super) fn pem<'a>(
    parts: &[&'a Material],
    chains: impl IntoIterator<Item = &'a Certificate>,
) -> Zeroizing<Vec<u8>> {
    let pool: BTreeSet<_> = parts.iter().flat_map(|part| &part.certificates).collect();
    let issuers = Issuers::among(&pool);
    let mut blocks: Vec<Zeroizing<String>> = Vec::new();
    let (mut keys, mut placed) = (HashSet::new(), HashSet::new());
    // A CA's or a self-signed certificate is an anchor, unless a key here belongs to it. Keys are
    // parsed to find that out only in the rare file that has certificates but no ordinary leaf.
    let is_plain_leaf =
        |certificate: &Certificate| !certificate.is_ca && !certificate.is_self_issued();
    let own_keys: Vec<_> = match pool.is_empty() || pool.iter().copied().any(is_plain_leaf) {
        true => Vec::new(),
        false => parts
            .iter()
            .flat_map(|part| &part.keys)
            .filter_map(|key| key.public_key().ok())
            .collect(),
    };
    let is_leaf = |leaf: &&Certificate| is_plain_leaf(leaf) || own_keys.contains(&leaf.public_key);
    let mut place = |first, blocks: &mut Vec<_>| {
        let chain = issuers.chain(first).take_while(|next| placed.insert(*next));
        blocks.extend(chain.map(|certificate| Zeroizing::new(certificate.to_pem())));
    };
    for part in parts {
        blocks
            .extend(part.keys.iter().filter(|key| keys.insert(key.der())).map(|key| key.to_pem()));
        part.certificates.iter().filter(is_leaf).for_each(|leaf| place(leaf, &mut blocks));
    }
    chains.into_iter().for_each(|first| place(first, &mut blocks));
    let crls: BTreeSet<_> = parts.iter().flat_map(|part| &part.crls).collect();
    let public_keys: BTreeSet<_> = parts.iter().flat_map(|part| &part.public_keys).collect();
    let rest = pool.iter().filter(|other| !placed.contains(*other)).map(|other| other.to_pem());
    let rest = rest.chain(crls.into_iter().map(Crl::to_pem));
    blocks.extend(rest.chain(public_keys.into_iter().map(PublicKey::to_pem)).map(Zeroizing::new));
    Zeroizing::new(blocks.iter().map(|block| block.as_bytes()).collect::<Vec<_>>().concat())
}

#[cfg(test)]
mod tests {
    use certmine_common::key::{KeyType, PrivateKey};
    use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

    use super::*;

    type Signer = Issuer<'static, KeyPair>;

    fn make(name: &str, is_ca: bool, by: Option<&Signer>) -> (Certificate, Signer) {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::NoCa };
        params.use_authority_key_identifier_extension = true;
        let made = by.map_or_else(|| params.self_signed(&key), |by| params.signed_by(&key, by));
        (Certificate::from_der(made.unwrap().der().to_vec()).unwrap(), Issuer::new(params, key))
    }

    fn of(certificates: &[&Certificate]) -> Material {
        Material {
            certificates: certificates.iter().copied().cloned().collect(),
            ..Material::default()
        }
    }

    #[test]
    fn a_leaf_is_followed_by_its_own_issuers() {
        let ((root, by_root), (twin, _)) = (make("root", true, None), make("root", true, None));
        let (middle, by_middle) = make("middle", true, Some(&by_root));
        let (leaf, _) = make("leaf", false, Some(&by_middle));
        let key = PrivateKey::generate(KeyType::default()).unwrap();
        let keys = Material { keys: vec![key.clone()], ..Material::default() };
        let bytes = pem(&[&of(&[&twin, &root]), &keys, &of(&[&middle, &leaf]), &keys], []);
        assert_eq!(
            *bytes,
            (key.to_pem().to_string() + &of(&[&leaf, &middle, &root, &twin]).public_pem())
                .as_bytes()
        );
    }

    #[test]
    fn the_same_anchors_give_the_same_bytes() {
        let [a, b, server] = [("a", true), ("b", true), ("server", false)]
            .map(|(name, is_ca)| make(name, is_ca, None).0);
        assert_eq!(
            pem(&[&of(&[&a, &b]), &of(&[&server])], []),
            pem(&[&of(&[&server, &b, &a, &b])], [])
        );
    }

    #[test]
    fn a_chain_without_its_leaf_keeps_its_order() {
        let (_, by_root) = make("root", true, None);
        for name in ["u", "upper, with a long name"] {
            let (upper, by_upper) = make(name, true, Some(&by_root));
            let (lower, _) = make("lower", true, Some(&by_upper));
            let chain = of(&[&lower, &upper]);
            assert_eq!(*pem(&[&chain], [&lower]), chain.public_pem().as_bytes());
        }
    }
}
