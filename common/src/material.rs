//! The one reader of the certificates, keys, requests and CRLs that users bring.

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
    /// Reads PEM, bare base64 or DER. An empty file gives no material and no error.
    pub fn read(bytes: &[u8]) -> Result<Self, Invalid> {
        if bytes.len() > MAX_SIZE {
            return Err(invalid!("it is larger than the limit of {} MiB", MAX_SIZE >> 20));
        }
        let mut material = Self::default();
        // No text has this second byte after a '0': it is DER's long form of a length.
        if let [SEQUENCE, 0x80..=0x84, ..] | [SEQUENCE, _, 2 | SEQUENCE, 1..=0x13, ..] = bytes {
            return material.add_all(bytes).map(|()| material);
        }
        let text = text::decode(bytes);
        let blocks = pem::blocks(&text)?;
        if blocks.is_empty() && !text.trim().is_empty() {
            let der = pem::base64(&text).ok().filter(|der| der.starts_with(&[SEQUENCE]));
            material.add_all(&der.ok_or_else(|| {
                invalid!("it holds no certificates or keys in PEM, DER or PKCS#7")
            })?)?;
        }
        for block in blocks {
            material.add_block(&block).map_err(|cause| block.error(cause))?;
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

    fn add_block(&mut self, block: &pem::Block<'_>) -> Result<(), Invalid> {
        match block.label {
            // `openssl ecparam -genkey` writes this before a key that names its curve anyway.
            "EC PARAMETERS" => Ok(()),
            label if label.contains("ENCRYPTED") || block.body.contains("ENCRYPTED") => {
                Err(invalid!(
                    "it holds a private key that is encrypted; decrypt it with `openssl pkey`"
                ))
            }
            _ => self.add_all(&pem::base64(block.body)?),
        }
    }

    fn add_all(&mut self, der: &[u8]) -> Result<(), Invalid> {
        match der.is_empty() {
            true => Err(invalid!("it is empty")),
            false => der::concatenated(der)?.into_iter().try_for_each(|element| self.add(element)),
        }
    }

    /// Goes by the content, since tools disagree about labels.
    fn add(&mut self, der: &[u8]) -> Result<(), Invalid> {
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
            self.add_pkcs7(der)?;
        }
        Ok(())
    }

    /// RFC 2315, section 9.1.
    fn add_pkcs7(&mut self, der: &[u8]) -> Result<(), Invalid> {
        const SIGNED_DATA: &[u8] = &[6, 9, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 7, 2];
        let [SIGNED_DATA, tagged] = der::elements(der)?[..] else {
            return Err(invalid!(
                "it is damaged, or is not a certificate, a CRL, a request, a key or PKCS#7"
            ));
        };
        for field in der::elements(der::content(tagged)?)? {
            for element in
                if let 0xa0 | 0xa1 = field[0] { der::elements(field)? } else { Vec::new() }
            {
                match field[0] {
                    0xa0 => self.certificates.push(Certificate::from_der(element.to_vec())?),
                    _ => self.crls.push(Crl::from_der(element.to_vec())?),
                }
            }
        }
        Ok(())
    }
}
