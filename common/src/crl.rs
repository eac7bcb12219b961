//! Certificate revocation lists.

use x509_parser::prelude::{ASN1Time, CertificateRevocationList, FromDer, X509Name};

use crate::der::{self, Signed};
use crate::serial::Serial;
use crate::time::Timestamp;
use crate::{Invalid, pem};

/// A CRL of which only the head is parsed, as its entries may be many. CRLs sort by their DER.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Crl {
    der: bytes::Bytes,
    pub issuer_der: Vec<u8>,
    pub this_update: Timestamp,
    pub next_update: Option<Timestamp>,
}

serde_as_der!(Crl);

impl Crl {
    pub fn from_der(der: Vec<u8>) -> Result<Self, Invalid> {
        const INTEGER: u8 = 2;
        let time = |element: &[u8]| {
            ASN1Time::from_der(element).ok().map(|(_, time)| Timestamp(time.timestamp()))
        };
        let mut fields = der::elements(Signed::split(&der)?.body)?;
        fields.retain(|field| field[0] != INTEGER);
        if let [_, issuer, this_update, rest @ ..] = &fields[..]
            && let (Ok(_), Some(this_update)) = (X509Name::from_der(issuer), time(this_update))
        {
            let (issuer_der, next_update) =
                (issuer.to_vec(), rest.first().and_then(|next| time(next)));
            return Ok(Self { der: der.into(), issuer_der, this_update, next_update });
        }
        Err(invalid!("it is not a CRL, or it is damaged"))
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    /// Each serial, with when it was revoked and RFC 5280's code for why.
    pub fn entries(&self) -> Result<Vec<(Serial, Timestamp, u8)>, Invalid> {
        let (_, crl) = CertificateRevocationList::from_der(&self.der)
            .map_err(|_| invalid!("the CRL is damaged"))?;
        let entries = crl.iter_revoked_certificates().map(|entry| {
            let code = entry.reason_code().map_or(0, |(_, code)| code.0);
            (
                Serial::from_bytes(entry.raw_serial()),
                Timestamp(entry.revocation_date.timestamp()),
                code,
            )
        });
        Ok(entries.collect())
    }

    pub fn to_pem(&self) -> String {
        pem::encode("X509 CRL", &self.der)
    }
}
