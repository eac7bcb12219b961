//! Certificates, parsed once.

use std::sync::Arc;

use x509_parser::extensions::ParsedExtension;
use x509_parser::prelude::{FromDer, X509Certificate, X509Name, X509Version};

use crate::fingerprint::Fingerprint;
use crate::key::PublicKey;
use crate::name::Name;
use crate::serial::Serial;
use crate::subject::Subject;
use crate::time::Timestamp;
use crate::{Invalid, csr, pem};

/// Cheap to clone. Certificates compare and sort by their DER.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Certificate(Arc<Fields>);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fields {
    der: Vec<u8>,
    pub serial: Serial,
    pub subject_der: Vec<u8>,
    pub issuer_der: Vec<u8>,
    pub public_key: PublicKey,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    pub is_ca: bool,
    pub subject_key_id: Option<Vec<u8>>,
    pub authority_key_id: Option<Vec<u8>>,
    /// Those of the types that certmine knows.
    pub names: Vec<Name>,
}

serde_as_der!(Certificate);

impl std::ops::Deref for Certificate {
    type Target = Fields;

    fn deref(&self) -> &Fields {
        &self.0
    }
}

impl Certificate {
    pub fn from_der(der: Vec<u8>) -> Result<Self, Invalid> {
        let Ok(([], parsed)) = X509Certificate::from_der(&der) else {
            return Err(invalid!("it is not an X.509 certificate, or it is damaged"));
        };
        let mut fields = Fields {
            der: Vec::new(),
            serial: Serial::from_bytes(parsed.raw_serial()),
            subject_der: parsed.subject().as_raw().to_vec(),
            issuer_der: parsed.issuer().as_raw().to_vec(),
            public_key: PublicKey(parsed.public_key().raw.to_vec()),
            not_before: Timestamp(parsed.validity().not_before.timestamp()),
            not_after: Timestamp(parsed.validity().not_after.timestamp()),
            // Version 1 has no extensions, and old roots use it.
            is_ca: parsed.version() == X509Version::V1
                && parsed.subject().as_raw() == parsed.issuer().as_raw(),
            subject_key_id: None,
            authority_key_id: None,
            names: Vec::new(),
        };
        for extension in parsed.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::BasicConstraints(constraints) => fields.is_ca = constraints.ca,
                ParsedExtension::SubjectKeyIdentifier(id) => {
                    fields.subject_key_id = Some(id.0.to_vec())
                }
                ParsedExtension::AuthorityKeyIdentifier(authority) => {
                    fields.authority_key_id =
                        authority.key_identifier.as_ref().map(|id| id.0.to_vec());
                }
                ParsedExtension::SubjectAlternativeName(san) => {
                    fields.names =
                        san.general_names.iter().filter_map(|name| csr::name(name).ok()).collect();
                }
                _ => {}
            }
        }
        Ok(Self(Arc::new(Fields { der, ..fields })))
    }

    pub fn der(&self) -> &[u8] {
        &self.0.der
    }

    pub fn to_pem(&self) -> String {
        pem::encode("CERTIFICATE", self.der())
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(self.der())
    }

    /// Fails if it has an attribute that certmine could not write.
    pub fn subject(&self) -> Result<Subject, Invalid> {
        Subject::from_x509(&parsed_name(&self.subject_der))
    }

    /// The subject for people.
    pub fn describe(&self) -> String {
        describe(&self.subject_der)
    }

    /// Whether the names and key identifiers fit. No signature is checked.
    pub fn names_as_issuer(&self, issuer: &Self) -> bool {
        self.issuer_der == issuer.subject_der
            && self
                .authority_key_id
                .as_ref()
                .zip(issuer.subject_key_id.as_ref())
                .is_none_or(|(a, b)| a == b)
    }

    pub fn is_self_issued(&self) -> bool {
        self.names_as_issuer(self)
    }

    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        issuer.is_ca && self.names_as_issuer(issuer) && issuer.public_key.verify(self.der()).is_ok()
    }
}

/// Whether signatures lead from the first certificate, through those after it, to an anchor.
pub fn chains_to(chain: &[Certificate], anchors: &[Certificate]) -> bool {
    let [first, rest @ ..] = chain else { return false };
    anchors.iter().any(|anchor| anchor == first || first.is_signed_by(anchor))
        || (rest.first().is_some_and(|next| first.is_signed_by(next)) && chains_to(rest, anchors))
}

/// A name from a certificate or a CRL, for people.
pub fn describe(name: &[u8]) -> String {
    Subject::describe(&parsed_name(name))
}

fn parsed_name(der: &[u8]) -> X509Name<'_> {
    X509Name::from_der(der).expect("the name was parsed with its certificate").1
}
