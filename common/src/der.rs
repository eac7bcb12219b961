//! The DER that rcgen and x509-parser leave to us.
//!
//! rcgen keeps one value for each attribute of a name and encodes names its own way. An issuer's
//! name must be its certificate's very bytes, so rcgen only lays a structure out, with a
//! [`Layout`] key that does not sign, and [`sign`] puts the names in and signs once.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rcgen::{PublicKeyData, SignatureAlgorithm, SigningKey};
use serde::{Deserialize, Deserializer, Serializer, de};
use x509_parser::asn1_rs::{Any, FromBer};

use crate::Invalid;

/// What an element holds, without its tag and length.
pub fn content(element: &[u8]) -> Result<&[u8], Invalid> {
    Ok(first(element)?.1.data)
}

/// The elements inside a sequence, a set or an explicit tag, each with its tag and length.
pub fn elements(outer: &[u8]) -> Result<Vec<&[u8]>, Invalid> {
    concatenated(content(outer)?)
}

/// Elements that follow one another.
pub fn concatenated(mut bytes: &[u8]) -> Result<Vec<&[u8]>, Invalid> {
    let mut elements = Vec::new();
    while !bytes.is_empty() {
        let (element, rest) = bytes.split_at(bytes.len() - first(bytes)?.0.len());
        elements.push(element);
        bytes = rest;
    }
    Ok(elements)
}

fn first(bytes: &[u8]) -> Result<(&[u8], Any<'_>), Invalid> {
    Any::from_ber(bytes).map_err(|_| invalid!("its DER is truncated or damaged"))
}

/// The three parts of a certificate, a request or a CRL.
pub struct Signed<'a> {
    pub body: &'a [u8],
    /// The content of the algorithm identifier.
    pub algorithm: &'a [u8],
    pub signature: &'a [u8],
}

impl<'a> Signed<'a> {
    pub fn split(der: &'a [u8]) -> Result<Self, Invalid> {
        match elements(der)?[..] {
            [body, algorithm, signature] => {
                Ok(Self { body, algorithm: content(algorithm)?, signature: bits(signature)? })
            }
            _ => Err(invalid!("it is not a signed X.509 structure")),
        }
    }
}

/// The bytes of a bit string.
pub(crate) fn bits(element: &[u8]) -> Result<&[u8], Invalid> {
    content(element)?
        .strip_prefix(&[0])
        .ok_or_else(|| invalid!("a bit string does not hold whole bytes"))
}

/// A key as rcgen sees it while laying a structure out: the same algorithm, and no signature.
pub struct Layout<'a>(pub &'a dyn SigningKey);

impl PublicKeyData for Layout<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.algorithm()
    }
}

impl SigningKey for Layout<'_> {
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Vec::new())
    }
}

/// A name to put into a laid-out structure.
pub enum Field<'a> {
    CertificateIssuer(&'a [u8]),
    CertificateSubject(&'a [u8]),
    CrlIssuer(&'a [u8]),
    RequestSubject(&'a [u8]),
}

pub fn sign(
    laid_out: &[u8],
    names: &[Field<'_>],
    key: &dyn SigningKey,
) -> Result<Vec<u8>, Invalid> {
    let outer = elements(laid_out)?;
    let mut fields = elements(outer[0])?;
    for field in names {
        // Positions from RFC 5280, sections 4.1 and 5.1, and RFC 2986, section 4.1.
        match *field {
            Field::CertificateIssuer(name) => fields[3] = name,
            Field::CertificateSubject(name) => fields[5] = name,
            Field::CrlIssuer(name) => fields[2] = name,
            Field::RequestSubject(name) => fields[1] = name,
        }
    }
    let body = sequence(&fields);
    let signature = key.sign(&body).map_err(|error| invalid!("cannot sign: {error}"))?;
    let signature =
        yasna::construct_der(|writer| writer.write_bitvec_bytes(&signature, signature.len() * 8));
    Ok(sequence(&[&body, outer[1], &signature]))
}

pub fn sequence(elements: &[&[u8]]) -> Vec<u8> {
    yasna::construct_der(|writer| {
        writer.write_sequence(|writer| {
            elements.iter().for_each(|element| writer.next().write_der(element))
        });
    })
}

/// For `#[serde(with)]`: bytes in binary formats, base64 in JSON.
pub fn serialize<S: Serializer>(der: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    match serializer.is_human_readable() {
        true => serializer.serialize_str(&BASE64_STANDARD.encode(der)),
        false => serializer.serialize_bytes(der),
    }
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    match deserializer.is_human_readable() {
        true => {
            BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(de::Error::custom)
        }
        false => bytes::Bytes::deserialize(deserializer).map(Vec::from),
    }
}
