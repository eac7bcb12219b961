//! The formats that wrap certificates and keys: PKCS#7, PKCS#12 and encrypted PKCS#8.

use p12_keystore::Pkcs12Archive;
use p12_keystore::error::Error as Pkcs12Error;

use super::Material;
use crate::certificate::Certificate;
use crate::crl::Crl;
use crate::key::PrivateKey;
use crate::{Invalid, der};

const SIGNED_DATA: &[u8] = &[6, 9, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 7, 2];
const PKCS12_VERSION: &[u8] = &[2, 1, 3];

impl Material {
    pub(super) fn add_container(
        &mut self,
        der: &[u8],
        password: Option<&str>,
    ) -> Result<(), Invalid> {
        match der::elements(der)?[..] {
            [SIGNED_DATA, content] => self.add_pkcs7(content),
            [PKCS12_VERSION, ..] => self.add_pkcs12(der, password),
            [[0x30, ..], [4, ..]] => self.add_encrypted_key(der, password),
            _ => Err(invalid!(
                "it is damaged, or is not a certificate, a CRL, a request, a key, PKCS#7 or PKCS#12"
            )),
        }
    }

    /// RFC 2315, section 9.1: the certificates are under tag 0 and the CRLs under tag 1.
    fn add_pkcs7(&mut self, content: &[u8]) -> Result<(), Invalid> {
        let fields = der::elements(der::content(content)?)?;
        if fields
            .get(2)
            .is_some_and(|signed| der::elements(signed).is_ok_and(|parts| parts.len() > 1))
        {
            return Err(invalid!(
                "it is a signed message, such as a CMC request; ask for PKCS#10 or for the certificates alone"
            ));
        }
        for field in fields.into_iter().filter(|field| matches!(field[0], 0xa0 | 0xa1)) {
            for element in der::elements(field)? {
                match field[0] {
                    0xa0 => self.certificates.push(Certificate::from_der(element.to_vec())?),
                    _ => self.crls.push(Crl::from_der(element.to_vec())?),
                }
            }
        }
        Ok(())
    }

    fn add_pkcs12(&mut self, der: &[u8], password: Option<&str>) -> Result<(), Invalid> {
        let archive = Pkcs12Archive::from_pkcs12(der, password.unwrap_or_default()).map_err(|error| match (error, password) {
            (_, None) => invalid!(
                "it is PKCS#12 with a password, and may hold a private key; \
                 `ca import` takes --password-file, and `openssl pkcs12` converts it to PEM"
            ),
            (Pkcs12Error::MacError(_), _) => invalid!("the password is wrong"),
            (error, _) => invalid!("its PKCS#12 cannot be read ({error}); convert it to PEM with `openssl pkcs12 -legacy -noenc`"),
        })?;
        if !archive.secrets.is_empty() {
            return Err(invalid!(
                "it holds secret keys; export only its certificates and private key"
            ));
        }
        for bag in archive.keys {
            self.keys.push(PrivateKey::from_der(bag.key.as_der().to_vec())?);
        }
        for bag in archive.certs {
            self.certificates.push(Certificate::from_der(bag.cert.as_der().to_vec())?);
        }
        Ok(())
    }

    fn add_encrypted_key(&mut self, der: &[u8], password: Option<&str>) -> Result<(), Invalid> {
        let password = password.ok_or_else(|| {
            invalid!("it holds a private key that needs a password; `ca import` takes --password-file, and `openssl pkey` decrypts it")
        })?;
        let encrypted =
            pkcs8::EncryptedPrivateKeyInfoRef::try_from(der).map_err(|_| old_encryption())?;
        let key = encrypted.decrypt(password).map_err(|_| invalid!("the password is wrong"))?;
        self.keys.push(PrivateKey::from_der(key.as_bytes().to_vec())?);
        Ok(())
    }
}

pub(super) fn old_encryption() -> Invalid {
    invalid!(
        "it holds a private key under an old kind of encryption; convert it with `openssl pkcs8 -topk8 -v2 aes-256-cbc -in OLD -out NEW`"
    )
}
