//! Private and public keys.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::signature::Ed25519KeyPair;
use rcgen::{KeyPair, PublicKeyData, RsaKeySize};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::alg_id::{ECDSA_P256, ECDSA_P384, ECDSA_P521, ED25519, RSA_ENCRYPTION};
use x509_parser::asn1_rs::Oid;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
use zeroize::Zeroizing;

use crate::Invalid;
use crate::der::{self, Signed};
use crate::fingerprint::Fingerprint;
use crate::text::{list, quoted};

/// The kinds of key that certmine makes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KeyType {
    #[default]
    EcdsaP256,
    EcdsaP384,
    Ed25519,
    Rsa2048,
    Rsa3072,
    Rsa4096,
}

serde_as_text!(KeyType);

impl KeyType {
    pub const ALL: [Self; 6] = [
        Self::EcdsaP256,
        Self::EcdsaP384,
        Self::Ed25519,
        Self::Rsa2048,
        Self::Rsa3072,
        Self::Rsa4096,
    ];

    pub fn algorithm(self) -> Algorithm {
        match self {
            Self::EcdsaP256 => Algorithm::Ecdsa(256),
            Self::EcdsaP384 => Algorithm::Ecdsa(384),
            Self::Ed25519 => Algorithm::Ed25519,
            Self::Rsa2048 => Algorithm::Rsa(2048),
            Self::Rsa3072 => Algorithm::Rsa(3072),
            Self::Rsa4096 => Algorithm::Rsa(4096),
        }
    }
}

impl fmt::Display for KeyType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.algorithm().fmt(f)
    }
}

impl FromStr for KeyType {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let found =
            Self::ALL.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| {
            invalid!("{} is not a key type; use one of {}", quoted(text), list(Self::ALL))
        })
    }
}

/// The kinds of key that certmine can work with, with their sizes in bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Ecdsa(usize),
    Ed25519,
    Rsa(usize),
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ecdsa(bits) => write!(f, "ecdsa-p{bits}"),
            Self::Ed25519 => f.write_str("ed25519"),
            Self::Rsa(bits) => write!(f, "rsa-{bits}"),
        }
    }
}

/// A private key in PKCS#8, PKCS#1 or SEC1. It is only parsed when it is used.
#[derive(Clone, PartialEq, Eq)]
pub struct PrivateKey(Zeroizing<Vec<u8>>);

serde_as_der!(PrivateKey);

impl PrivateKey {
    pub fn generate(key_type: KeyType) -> Result<Self, Invalid> {
        let rsa = |size| KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
        let pair = match key_type {
            KeyType::EcdsaP256 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
            KeyType::EcdsaP384 => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
            // rcgen writes version 2 of PKCS#8 for these, which OpenSSL 3.0 cannot read.
            KeyType::Ed25519 => {
                let der = Ed25519KeyPair::generate().and_then(|pair| pair.to_pkcs8v1());
                let der = der.map_err(|_| invalid!("cannot make a key of type {key_type}"))?;
                return Self::from_der(der.as_ref().to_vec());
            }
            KeyType::Rsa2048 => rsa(RsaKeySize::_2048),
            KeyType::Rsa3072 => rsa(RsaKeySize::_3072),
            KeyType::Rsa4096 => rsa(RsaKeySize::_4096),
        };
        let pair = Zeroizing::new(
            pair.map_err(|error| invalid!("cannot make a key of type {key_type}: {error}"))?,
        );
        Self::from_der(pair.serialize_der())
    }

    pub fn from_der(der: Vec<u8>) -> Result<Self, Invalid> {
        let der = Zeroizing::new(der);
        // rustls would take PKCS#12, whose version is 3, for a key.
        let has_version =
            der::content(&der).is_ok_and(|fields| matches!(fields, [2, 1, 0 | 1, ..]));
        match has_version && PrivateKeyDer::try_from(&der[..]).is_ok() {
            true => Ok(Self(der)),
            false => Err(invalid!("it is not a private key in PKCS#8, PKCS#1 or SEC1")),
        }
    }

    pub fn der(&self) -> &[u8] {
        &self.0
    }

    pub fn typed(&self) -> PrivateKeyDer<'_> {
        PrivateKeyDer::try_from(self.der()).expect("from_der checked the format")
    }

    pub fn pair(&self) -> Result<Zeroizing<KeyPair>, Invalid> {
        let algorithm =
            der::elements(self.der()).ok().and_then(|all| der::content(all.get(1)?).ok());
        // Unless it is told the type, rcgen parses and checks the key once for each that it tries.
        let pair = match algorithm == Some(ECDSA_P256.as_ref()) {
            true => KeyPair::from_der_and_sign_algo(&self.typed(), &rcgen::PKCS_ECDSA_P256_SHA256),
            false => KeyPair::try_from(&self.typed()),
        };
        pair.map(Zeroizing::new).map_err(|_| {
            invalid!("the private key is damaged, or is not RSA of 2048 bits or more, ECDSA on a NIST curve or Ed25519")
        })
    }

    pub fn public_key(&self) -> Result<PublicKey, Invalid> {
        Ok(PublicKey(self.pair()?.subject_public_key_info()))
    }

    pub fn to_pem(&self) -> Zeroizing<String> {
        let label = match self.typed() {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        Zeroizing::new(crate::pem::encode(label, self.der()))
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PrivateKey(..)")
    }
}

/// A SubjectPublicKeyInfo.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PublicKey(pub(crate) Vec<u8>);

serde_as_der!(PublicKey);

impl PublicKey {
    pub fn from_der(der: Vec<u8>) -> Result<Self, Invalid> {
        match SubjectPublicKeyInfo::from_der(&der) {
            Ok(([], _)) => Ok(Self(der)),
            _ => Err(invalid!("it is not a public key")),
        }
    }

    pub fn der(&self) -> &[u8] {
        &self.0
    }

    pub fn to_pem(&self) -> String {
        crate::pem::encode("PUBLIC KEY", &self.0)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.0)
    }

    /// The key identifier of RFC 7093, section 2, method 1.
    pub fn identifier(&self) -> Result<Vec<u8>, Invalid> {
        Ok(Fingerprint::of(self.parts()?.1).0[..20].to_vec())
    }

    /// Fails for a key that is weak or of a kind that certmine does not certify.
    pub fn algorithm(&self) -> Result<Algorithm, Invalid> {
        let (id, key) = self.parts()?;
        if id == RSA_ENCRYPTION.as_ref() {
            let modulus = der::content(der::content(key)?)?;
            let first = modulus.iter().position(|&byte| byte != 0).unwrap_or(modulus.len());
            let bits = modulus
                .get(first)
                .map_or(0, |top| (modulus.len() - first) * 8 - top.leading_zeros() as usize);
            return match bits {
                ..2048 => Err(invalid!(
                    "an RSA key of {bits} bits is too small; make one of 2048 bits or more"
                )),
                2048..=8192 => Ok(Algorithm::Rsa(bits)),
                _ => Err(invalid!("an RSA key of {bits} bits is too large; the limit is 8192")),
            };
        }
        let others = [
            (ECDSA_P256, Algorithm::Ecdsa(256)),
            (ECDSA_P384, Algorithm::Ecdsa(384)),
            (ECDSA_P521, Algorithm::Ecdsa(521)),
            (ED25519, Algorithm::Ed25519),
        ];
        let found = others
            .into_iter()
            .find(|(known, _)| known.as_ref() == id)
            .map(|(_, algorithm)| algorithm);
        found.ok_or_else(|| {
            invalid!("the key's type, {}, is weak or not supported; use RSA, Ed25519, or ECDSA on P-256, P-384 or P-521", algorithm_name(id))
        })
    }

    /// Checks that this key signed a certificate, a request or a CRL. SHA-1 and MD5 never pass.
    pub fn verify(&self, signed: &[u8]) -> Result<(), Invalid> {
        let (id, key) = self.parts()?;
        let signed = Signed::split(signed)?;
        let mut known = webpki::ALL_VERIFICATION_ALGS.iter();
        known
            .find(|known| {
                known.public_key_alg_id().as_ref() == id
                    && known.signature_alg_id().as_ref() == signed.algorithm
            })
            .ok_or_else(|| {
                let name = algorithm_name(signed.algorithm);
                let fix = if name.contains("PSS") { "`-sigopt rsa_pss_saltlen:digest`" } else { "`-sha256`" };
                invalid!("its signature algorithm, {name}, is weak or not supported; OpenSSL signs it properly with {fix}")
            })?
            .verify_signature(key, signed.body, signed.signature)
            .map_err(|_| invalid!("its signature does not verify"))
    }

    /// The content of the algorithm identifier, and the key's own bytes.
    fn parts(&self) -> Result<(&[u8], &[u8]), Invalid> {
        match der::elements(&self.0)?[..] {
            [id, key] => Ok((der::content(id)?, der::bits(key)?)),
            _ => Err(invalid!("the public key is damaged")),
        }
    }
}

/// The common name of an algorithm or a curve that certmine refuses, or else its OID.
fn algorithm_name(identifier: &[u8]) -> String {
    let elements = der::concatenated(identifier).unwrap_or_default();
    let oid = elements
        .iter()
        .rev()
        .find_map(|element| Oid::from_der(element).ok().filter(|_| element[0] == 6))
        .map(|(_, oid)| oid.to_id_string());
    match oid.unwrap_or_default().as_str() {
        "1.2.840.113549.1.1.4" => "MD5",
        "1.2.840.113549.1.1.5" | "1.3.14.3.2.29" | "1.2.840.10045.4.1" | "1.2.840.10040.4.3" => {
            "SHA-1"
        }
        "1.2.840.113549.1.1.14" | "1.2.840.10045.4.3.1" => "SHA-224",
        "1.2.840.113549.1.1.10" => "RSA-PSS",
        "1.2.840.10040.4.1" => "DSA",
        "1.2.840.10045.2.1" => "ECDSA with explicit parameters",
        "1.2.840.10045.3.1.1" => "P-192",
        "1.3.132.0.33" => "P-224",
        "1.3.132.0.10" => "secp256k1",
        "1.3.101.113" => "Ed448",
        other => other,
    }
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_makes_a_key_of_that_type() {
        for key_type in KeyType::ALL {
            let key = PrivateKey::generate(key_type.to_string().parse().unwrap()).unwrap();
            assert_eq!(key.public_key().unwrap().algorithm(), Ok(key_type.algorithm()));
        }
    }
}
