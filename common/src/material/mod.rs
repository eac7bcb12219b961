//! The one reader of the certificates, keys, requests and CRLs that users bring.

mod containers;

use x509_parser::prelude::{FromDer, X509CertificationRequest};

use crate::certificate::Certificate;
use crate::crl::Crl;
use crate::key::{PrivateKey, PublicKey};
use crate::{Invalid, der, pem, text};

/// The largest file that is read, and so the largest entry in the mine.
pub const MAX_SIZE: usize = 16 * 1024 * 1024;

const SEQUENCE: u8 = 0x30;

/// What a file holds, each kind in the file's order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Material {
    pub keys: Vec<PrivateKey>,
    pub certificates: Vec<Certificate>,
    pub crls: Vec<Crl>,
    pub public_keys: Vec<PublicKey>,
    /// As DER, not yet verified.
    pub requests: Vec<Vec<u8>>,
}

impl Material {
    /// Reads PEM, bare base64 or DER, and the containers in them that need no password. An empty
    /// file gives no material and no error.
    pub fn read(bytes: &[u8]) -> Result<Self, Invalid> {
        Self::unlock(bytes, None)
    }

    pub fn unlock(bytes: &[u8], password: Option<&str>) -> Result<Self, Invalid> {
        let mut material = Self::default();
        match bytes {
            _ if bytes.len() > MAX_SIZE => {
                return Err(invalid!("it is larger than the limit of {} MiB", MAX_SIZE >> 20));
            }
            // No text has these bytes after a '0': they are DER's lengths.
            [SEQUENCE, 0x80..=0x84, ..] | [SEQUENCE, _, 2 | SEQUENCE, 1..=0x13, ..] => {
                material.add_all(bytes, password)?
            }
            [0xfe, 0xed, 0xfe, 0xed, ..] | [0xce, 0xce, 0xce, 0xce, ..] => {
                return Err(invalid!(
                    "it is a Java key store; convert it with `keytool -importkeystore -deststoretype pkcs12`"
                ));
            }
            _ => material.add_text(bytes, password)?,
        }
        Ok(material)
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Puts the public material in one order, each piece once, so that a set has one PEM.
    pub fn sort(&mut self) {
        fn sort<T: Ord>(items: &mut Vec<T>) {
            items.sort();
            items.dedup();
        }
        sort(&mut self.certificates);
        sort(&mut self.crls);
        sort(&mut self.public_keys);
    }

    /// The certificates, the CRLs and the public keys.
    pub fn public_pem(&self) -> String {
        let certificates = self.certificates.iter().map(Certificate::to_pem);
        certificates
            .chain(self.crls.iter().map(Crl::to_pem))
            .chain(self.public_keys.iter().map(PublicKey::to_pem))
            .collect()
    }

    fn add_text(&mut self, bytes: &[u8], password: Option<&str>) -> Result<(), Invalid> {
        let text = text::decode(bytes);
        // In UTF-16, a part that was appended in another encoding reads as harmless commentary.
        if matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
            && bytes.windows(5).any(|five| five == b"-----")
        {
            return Err(invalid!(
                "it mixes UTF-16 with another encoding; save each part as UTF-8 and join them again"
            ));
        }
        if !text.contains("-----") {
            return match pem::base64(&text).as_deref().map(Vec::as_slice) {
                Ok([]) => Ok(()),
                Ok(der @ [SEQUENCE, ..]) => self.add_all(der, password),
                // As Kubernetes and many APIs hand it out.
                Ok(pem @ [b'-', ..]) => self.add_text(pem, password),
                _ => Err(nothing_known()),
            };
        }
        match &pem::blocks(&text)?[..] {
            [] => Err(nothing_known()),
            blocks => blocks.iter().try_for_each(|block| {
                self.add_block(block, password).map_err(|cause| block.error(cause))
            }),
        }
    }

    fn add_block(&mut self, block: &pem::Block<'_>, password: Option<&str>) -> Result<(), Invalid> {
        match block.label {
            // `openssl ecparam -genkey` writes this before a key that names its curve anyway.
            "EC PARAMETERS" => Ok(()),
            "OPENSSH PRIVATE KEY" => Err(invalid!(
                "it holds a private key in OpenSSH's format; convert it with `ssh-keygen -p -m pkcs8`"
            )),
            _ if block.body.contains("Proc-Type:") => Err(containers::old_encryption()),
            // OpenSSL's notes on trust follow the certificate. Tag 0 lists what it is distrusted for.
            "TRUSTED CERTIFICATE" => match der::concatenated(&pem::base64(block.body)?)?[..] {
                [_, notes] if der::elements(notes)?.iter().any(|note| note[0] == 0xa0) => {
                    Err(invalid!(
                        "it is marked as distrusted, and that mark cannot be carried over; take it out"
                    ))
                }
                [certificate] | [certificate, _] => self.add(certificate, password),
                _ => Err(invalid!("it is damaged")),
            },
            _ => self.add_all(&pem::base64(block.body)?, password),
        }
    }

    fn add_all(&mut self, der: &[u8], password: Option<&str>) -> Result<(), Invalid> {
        match der.is_empty() {
            true => Err(invalid!("it is empty")),
            false => der::concatenated(der)?
                .into_iter()
                .try_for_each(|element| self.add(element, password)),
        }
    }

    /// Goes by the content, since tools disagree about labels.
    fn add(&mut self, der: &[u8], password: Option<&str>) -> Result<(), Invalid> {
        if let Ok(certificate) = Certificate::from_der(der.to_vec()) {
            self.certificates.push(certificate);
        } else if let Ok(crl) = Crl::from_der(der.to_vec()) {
            self.crls.push(crl);
        } else if X509CertificationRequest::from_der(der).is_ok() {
            self.requests.push(der.to_vec());
        } else if let Ok(key) = PublicKey::from_der(der.to_vec()) {
            self.public_keys.push(key);
        } else if let Ok(key) = PrivateKey::from_der(der.to_vec()) {
            self.keys.push(key);
        } else {
            self.add_container(der, password)?;
        }
        Ok(())
    }
}

fn nothing_known() -> Invalid {
    invalid!("it holds no certificates, requests or keys in PEM, DER, PKCS#7 or PKCS#12")
}
