//! Certificate requests.

use std::net::IpAddr;

use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DistinguishedName, DnType, IsCa,
    KeyUsagePurpose, SanType,
};
use serde::{Deserialize, Serialize};
use x509_parser::cri_attributes::X509CriAttribute;
use x509_parser::extensions::{GeneralName, ParsedExtension, X509Extension};
use x509_parser::oid_registry::OID_X509_EXT_SUBJECT_ALT_NAME;
use x509_parser::prelude::{FromDer, X509CertificationRequest};

use crate::Invalid;
use crate::der::{self, Field, Layout};
use crate::key::{PrivateKey, PublicKey};
use crate::name::Name;
use crate::subject::Subject;
use crate::text::{printable, quoted};

pub const MAX_NAMES: usize = 500;
const MAX_SIZE: usize = 256 * 1024;

/// All that certmine takes from a request whose signature it has checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VerifiedCsr {
    pub public_key: PublicKey,
    pub subject: Subject,
    /// Canonical, in the request's order, each once. A request that has none gets its CN, if that
    /// can be a name.
    pub names: Vec<Name>,
    pub asks_for_ca: bool,
}

/// Makes a request, as DER.
pub fn create(key: &PrivateKey, subject: &Subject, names: &[Name]) -> Result<Vec<u8>, Invalid> {
    sign(key, subject, &layout(subject, names)?)
}

/// Makes a request for a CA certificate. `constraints` is the name constraints' DER.
pub fn create_for_ca(
    key: &PrivateKey,
    subject: &Subject,
    names: &[Name],
    constraints: Option<&[u8]>,
) -> Result<Vec<u8>, Invalid> {
    let mut params = layout(subject, names)?;
    lay_out_ca(&mut params, None, constraints);
    sign(key, subject, &params)
}

fn sign(
    key: &PrivateKey,
    subject: &Subject,
    params: &CertificateParams,
) -> Result<Vec<u8>, Invalid> {
    let pair = key.pair()?;
    let laid_out = params
        .serialize_request(&Layout(&*pair))
        .map_err(|error| invalid!("cannot make the request: {error}"))?;
    der::sign(laid_out.der(), &[Field::RequestSubject(&subject.to_der()?)], &*pair)
}

pub fn lay_out_ca(
    params: &mut CertificateParams,
    path_length: Option<u8>,
    constraints: Option<&[u8]>,
) {
    params.is_ca = IsCa::Ca(
        path_length.map_or(BasicConstraints::Unconstrained, BasicConstraints::Constrained),
    );
    params.key_usages = vec![
        KeyUsagePurpose::DigitalSignature,
        KeyUsagePurpose::KeyCertSign,
        KeyUsagePurpose::CrlSign,
    ];
    if let Some(constraints) = constraints {
        let mut extension =
            CustomExtension::from_oid_content(&[2, 5, 29, 30], constraints.to_vec());
        extension.set_criticality(true);
        params.custom_extensions.push(extension);
    }
}

/// rcgen's parameters for these names. The subject is a stand-in, to be replaced by [`der::sign`].
pub fn layout(subject: &Subject, names: &[Name]) -> Result<CertificateParams, Invalid> {
    let mut params = CertificateParams::default();
    // rcgen marks the names critical when the subject is empty, as RFC 5280 asks.
    params.distinguished_name = DistinguishedName::new();
    if !subject.0.is_empty() {
        params.distinguished_name.push(DnType::CommonName, "");
    }
    for name in names {
        let ascii = |text: String| text.try_into().map_err(|_| invalid!("{name} is not ASCII"));
        params.subject_alt_names.push(match name {
            Name::Dns(_) | Name::Wildcard(_) => SanType::DnsName(ascii(name.to_string())?),
            Name::Ip(address) => SanType::IpAddress(*address),
            Name::Uri(uri) => SanType::URI(ascii(uri.to_string())?),
            Name::Email(email) => SanType::Rfc822Name(ascii(email.to_string())?),
        });
    }
    Ok(params)
}

pub fn verify(der: &[u8]) -> Result<VerifiedCsr, Invalid> {
    read(der).map_err(|cause| invalid!("the request is refused: {cause}"))
}

fn read(der: &[u8]) -> Result<VerifiedCsr, Invalid> {
    if der.len() > MAX_SIZE {
        return Err(invalid!("it is larger than {} KiB", MAX_SIZE / 1024));
    }
    let Ok(([], request)) = X509CertificationRequest::from_der(der) else {
        return Err(invalid!("it is not a PKCS#10 certificate request, or it is damaged"));
    };
    let info = &request.certification_request_info;
    let public_key = PublicKey(info.subject_pki.raw.to_vec());
    public_key.algorithm()?;
    public_key.verify(der)?;

    let (mut names, mut asks_for_ca) = (Vec::new(), false);
    for attribute in info.iter_attributes() {
        for extension in extensions(attribute)? {
            match extension.parsed_extension() {
                ParsedExtension::SubjectAlternativeName(san)
                    if names.len() + san.general_names.len() > MAX_NAMES =>
                {
                    return Err(invalid!("it has more than {MAX_NAMES} names"));
                }
                ParsedExtension::SubjectAlternativeName(san) => {
                    for name in san.general_names.iter().map(name) {
                        let name = name?;
                        if !names.contains(&name) {
                            names.push(name);
                        }
                    }
                }
                ParsedExtension::BasicConstraints(constraints) => asks_for_ca |= constraints.ca,
                _ if extension.oid == OID_X509_EXT_SUBJECT_ALT_NAME => {
                    return Err(invalid!("its names are damaged"));
                }
                _ => {}
            }
        }
    }

    let subject = Subject::from_x509(&info.subject)?;
    if names.is_empty() && !asks_for_ca {
        names.extend(subject.common_names().next_back().and_then(|common| Name::host(common).ok()));
    }
    let subject = subject.without_long_names(&names);
    subject.check()?;
    Ok(VerifiedCsr { public_key, subject, names, asks_for_ca })
}

/// The extensions that an attribute asks for. Windows has also used an attribute of its own for that.
fn extensions<'a>(attribute: &X509CriAttribute<'a>) -> Result<Vec<X509Extension<'a>>, Invalid> {
    if !["1.2.840.113549.1.9.14", "1.3.6.1.4.1.311.2.1.14"]
        .contains(&&*attribute.oid.to_id_string())
    {
        return Ok(Vec::new());
    }
    let parse = |der| {
        X509Extension::from_der(der)
            .map(|parsed| parsed.1)
            .map_err(|_| invalid!("its extensions are damaged"))
    };
    der::elements(der::content(attribute.value)?)?.into_iter().map(parse).collect()
}

pub(crate) fn name(name: &GeneralName<'_>) -> Result<Name, Invalid> {
    match *name {
        GeneralName::DNSName(text) => Name::dns(text),
        GeneralName::URI(text) => text.parse().map(Name::Uri),
        GeneralName::RFC822Name(text) => text.parse().map(Name::Email),
        GeneralName::IPAddress(bytes) => <[u8; 4]>::try_from(bytes)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
            .map(|address| Name::Ip(address.to_canonical()))
            .map_err(|_| invalid!("{} is not an IP address", quoted(&hex::encode(bytes)))),
        _ => Err(invalid!(
            "the name {} is not a DNS name, an address, a URI or a mailbox",
            printable(&name.to_string(), 200)
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::KeyType;

    fn request(subject: &str, names: &[&str]) -> Vec<u8> {
        let names: Vec<Name> = names.iter().map(|name| name.parse().unwrap()).collect();
        create(
            &PrivateKey::generate(KeyType::EcdsaP384).unwrap(),
            &subject.parse().unwrap(),
            &names,
        )
        .unwrap()
    }

    #[test]
    fn a_request_reads_back_whole() {
        let names = ["a.example", "*.b.example", "::1", "spiffe://example/a"];
        let csr = verify(&request("CN=a,O=x,O=y", &names)).unwrap();
        assert_eq!(csr.subject.to_string(), "CN=a,O=x,O=y");
        assert_eq!(csr.names.iter().map(Name::to_string).collect::<Vec<_>>(), names);
    }

    #[test]
    fn a_lone_common_name_becomes_the_name() {
        assert_eq!(
            verify(&request("CN=Old.Example.", &[])).unwrap().names,
            ["old.example".parse().unwrap()]
        );
    }

    #[test]
    fn an_altered_request_is_refused() {
        let mut der = request("CN=aaaa", &[]);
        let at = der.windows(4).position(|window| window == b"aaaa").unwrap();
        der[at] = b'b';
        assert!(verify(&der).unwrap_err().0.contains("signature does not verify"));
    }
}
