//! Building and signing certificates and CRLs. Nothing here does I/O.

use std::fmt;

use anyhow::Context;
use certmine_common::certificate::Certificate;
use certmine_common::crl::Crl;
use certmine_common::csr::VerifiedCsr;
use certmine_common::der::{self, Field, Layout};
use certmine_common::fingerprint::Fingerprint;
use certmine_common::key::{Algorithm, PublicKey};
use certmine_common::name::{Handle, Name};
use certmine_common::serial::Serial;
use certmine_common::subject::Subject;
use certmine_common::time::{Span, Timestamp};
use certmine_common::tls::Holder;
use certmine_common::{csr, random};
use rcgen::{
    CertificateParams, CertificateRevocationListParams, CrlDistributionPoint, CustomExtension,
    ExtendedKeyUsagePurpose, IsCa, KeyIdMethod, KeyPair, KeyUsagePurpose, RevokedCertParams,
    SubjectPublicKeyInfo,
};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::limits::Limits;
use crate::error::{Result, refused};
use crate::policy::{Permit, Usage};

/// So that a peer whose clock is a little behind accepts a new certificate.
pub const BACKDATING: Span = Span::minutes(5);

/// Names one key of a CA, in records and in URLs.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct KeyId(String);

impl KeyId {
    pub fn of(ca: &Certificate) -> Self {
        Self::from_identifier(&identifier(ca))
    }

    /// The key that signed a certificate of ours.
    pub fn that_signed(certificate: &Certificate) -> Self {
        Self::from_identifier(certificate.authority_key_id.as_deref().unwrap_or_default())
    }

    fn from_identifier(identifier: &[u8]) -> Self {
        Self(Fingerprint::of(identifier).hex(8))
    }
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn identifier(ca: &Certificate) -> Vec<u8> {
    ca.subject_key_id.clone().or_else(|| ca.public_key.identifier().ok()).unwrap_or_default()
}

/// The start of the serial of a certificate that ends at `not_after`: five bytes, positive.
/// Records are kept under their serials, so what expires when is a range of keys.
pub fn serial_prefix(not_after: Timestamp) -> [u8; 5] {
    let [_, _, _, prefix @ ..] = (not_after.0.clamp(0, (1 << 38) - 1) | 1 << 38).to_be_bytes();
    prefix
}

/// A certificate that only lacks its issuer and its dates.
pub struct Blueprint {
    subject: Vec<u8>,
    names: Vec<Name>,
    key: PublicKey,
    params: CertificateParams,
    lifetime: Span,
}

impl Blueprint {
    /// Of the request it takes the key, the subject and the names, and nothing else.
    pub fn leaf(permit: &Permit<'_>, lifetime: Span) -> Result<Self> {
        let csr = permit.csr();
        if csr.asks_for_ca {
            // It can sign leaves, and no further CA.
            let limits = Limits { path_length: Some(0), ..Limits::default() };
            let mut ca = Self::ca(&csr.subject, &csr.public_key, &limits, lifetime)?;
            ca.params.subject_alt_names = csr::layout(&csr.subject, &csr.names)?.subject_alt_names;
            return Ok(Self { names: csr.names.clone(), ..ca });
        }
        Self::end_entity(
            &csr.public_key,
            &csr.subject,
            &csr.names,
            permit.policy().usages.iter().copied(),
            lifetime,
        )
    }

    /// For the link. Only a master's is good for a server, and a master's is good for nothing else.
    pub fn identity(
        holder: &Holder,
        key: &PublicKey,
        hosts: &[Name],
        lifetime: Span,
    ) -> Result<Self> {
        let usage = if *holder == Holder::Master { Usage::Server } else { Usage::Client };
        Self::end_entity(
            key,
            &Subject::default(),
            &[hosts, &[holder.mark()]].concat(),
            [usage],
            lifetime,
        )
    }

    fn end_entity(
        key: &PublicKey,
        subject: &Subject,
        names: &[Name],
        usages: impl IntoIterator<Item = Usage>,
        lifetime: Span,
    ) -> Result<Self> {
        let mut params = csr::layout(subject, names)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages.push(KeyUsagePurpose::DigitalSignature);
        if let Algorithm::Rsa(_) = key.algorithm()? {
            params.key_usages.push(KeyUsagePurpose::KeyEncipherment);
        }
        params.extended_key_usages.extend(usages.into_iter().map(|usage| match usage {
            Usage::Server => ExtendedKeyUsagePurpose::ServerAuth,
            Usage::Client => ExtendedKeyUsagePurpose::ClientAuth,
        }));
        params.key_identifier_method = KeyIdMethod::PreSpecified(key.identifier()?);
        Ok(Self {
            subject: subject.to_der()?,
            names: names.to_vec(),
            key: key.clone(),
            params,
            lifetime,
        })
    }

    pub fn ca(subject: &Subject, key: &PublicKey, limits: &Limits, lifetime: Span) -> Result<Self> {
        if subject.0.is_empty() {
            return Err(refused!(
                "a CA's subject cannot be empty; give one such as \"CN=Example CA,O=Example\""
            ));
        }
        Ok(Self::authority(subject.to_der()?, key, key.identifier()?, limits, lifetime))
    }

    /// The same CA again, with its name, key and limits, for another issuer to sign.
    pub fn same_ca(ca: &Certificate) -> Self {
        let lifetime = ca.not_after.since(ca.not_before + BACKDATING);
        Self::authority(
            ca.subject_der.clone(),
            &ca.public_key,
            identifier(ca),
            &Limits::of(ca),
            lifetime,
        )
    }

    fn authority(
        subject: Vec<u8>,
        key: &PublicKey,
        identifier: Vec<u8>,
        limits: &Limits,
        lifetime: Span,
    ) -> Self {
        let mut params = CertificateParams::default();
        csr::lay_out_ca(&mut params, limits.path_length, limits.extension.as_deref());
        params.key_identifier_method = KeyIdMethod::PreSpecified(identifier);
        Self { subject, names: Vec::new(), key: key.clone(), params, lifetime }
    }

    pub fn self_sign(self, key: &KeyPair, now: Timestamp) -> Result<Certificate> {
        let (name, identifier, not_after) =
            (self.subject.clone(), self.key.identifier()?, now + self.lifetime);
        self.build(&name, identifier, key, now, not_after)
    }

    fn build(
        mut self,
        issuer: &[u8],
        identifier: Vec<u8>,
        key: &KeyPair,
        now: Timestamp,
        not_after: Timestamp,
    ) -> Result<Certificate> {
        self.params.serial_number =
            Some([&serial_prefix(not_after)[..], &random::bytes::<13>()].concat().into());
        self.params.not_before = (now - BACKDATING).date_time();
        self.params.not_after = not_after.date_time();
        self.params.use_authority_key_identifier_extension = true;
        let public = SubjectPublicKeyInfo::from_der(self.key.der())
            .context("cannot encode the public key")?;
        let laid_out = self
            .params
            .signed_by(&public, &layout(identifier, key))
            .context("cannot lay out the certificate")?;
        let names = [Field::CertificateIssuer(issuer), Field::CertificateSubject(&self.subject)];
        let certificate = Certificate::from_der(der::sign(laid_out.der(), &names, key)?)?;
        match certificate.public_key == self.key {
            true => Ok(certificate),
            false => {
                Err(refused!("the public key is not in a form that can be certified unchanged"))
            }
        }
    }
}

fn layout(identifier: Vec<u8>, key: &KeyPair) -> rcgen::Issuer<'static, Layout<'_>> {
    let mut params = CertificateParams::default();
    params.key_identifier_method = KeyIdMethod::PreSpecified(identifier);
    rcgen::Issuer::new(params, Layout(key))
}

/// The start of the fingerprint of a CA's certificate.
pub type IssuerId = String;

/// One certificate of a CA with its key, ready to sign.
pub struct Signer {
    pub id: IssuerId,
    pub ca: Handle,
    /// Its own certificate, then each one above it, to the root.
    pub path: Vec<Certificate>,
    /// The keys of `path`.
    pub keys: Vec<KeyId>,
    /// The limits of `path`.
    pub limits: Vec<Limits>,
    pub(super) key: Zeroizing<KeyPair>,
}

impl Signer {
    pub fn certificate(&self) -> &Certificate {
        &self.path[0]
    }

    /// What goes after a leaf: the path without its root.
    pub fn intermediates(&self) -> &[Certificate] {
        &self.path[..self.path.len() - 1]
    }

    /// No certificate outlasts any above it.
    pub fn end(&self, now: Timestamp, lifetime: Span) -> Timestamp {
        self.path.iter().map(|above| above.not_after).fold(now + lifetime, Timestamp::min)
    }

    /// `http_url` is where the master serves its CAs and CRLs, if it does.
    pub fn sign(
        &self,
        mut blueprint: Blueprint,
        now: Timestamp,
        http_url: Option<&str>,
    ) -> Result<Certificate> {
        let (ca, not_after) = (&self.ca, self.end(now, blueprint.lifetime));
        if not_after <= now {
            return Err(refused!(
                "the CA {ca} expired on {not_after}; replace it with `certmine ca rotate {ca}`"
            ));
        }
        self.allows(&blueprint)?;
        if let Some(url) = http_url {
            let uris = vec![format!("{url}/crl/{ca}/{}.crl", self.keys[0])];
            blueprint.params.crl_distribution_points.push(CrlDistributionPoint { uris });
            blueprint
                .params
                .custom_extensions
                .push(ca_issuers(&format!("{url}/ca/{ca}/{}.crt", self.keys[0])));
        }
        blueprint.build(
            &self.certificate().subject_der,
            identifier(self.certificate()),
            &self.key,
            now,
            not_after,
        )
    }

    /// Whether clients would accept the certificate under every CA of the path.
    pub fn allows(&self, blueprint: &Blueprint) -> Result<()> {
        self.allows_parts(
            &blueprint.subject,
            &blueprint.names,
            matches!(blueprint.params.is_ca, IsCa::Ca(_)),
        )
    }

    pub fn allows_request(&self, csr: &VerifiedCsr) -> Result<()> {
        self.allows_parts(&csr.subject.to_der()?, &csr.names, csr.asks_for_ca)
    }

    fn allows_parts(&self, subject: &[u8], names: &[Name], is_ca: bool) -> Result<()> {
        for (below, (above, limits)) in self.path.iter().zip(&self.limits).enumerate() {
            if is_ca && limits.path_length.is_some_and(|length| below >= length.into()) {
                return Err(refused!(
                    "the path length of {} allows no further CA beneath {}",
                    above.describe(),
                    self.ca
                ));
            }
            if is_ca && above.subject_der == subject {
                return Err(refused!(
                    "a CA above it already has the subject {}; give another",
                    above.describe()
                ));
            }
            limits
                .allow(subject, names)
                .map_err(|why| refused!("{} cannot certify {why}", above.describe()))?;
        }
        Ok(())
    }

    /// Vouches for a successor for the whole of its life, even past this certificate's own end.
    pub fn cross_sign(&self, successor: &Certificate, now: Timestamp) -> Result<Certificate> {
        let own = self.certificate();
        Blueprint::same_ca(successor).build(
            &own.subject_der,
            identifier(own),
            &self.key,
            now,
            successor.not_after,
        )
    }

    pub fn sign_crl<'a>(
        &self,
        number: u64,
        revoked: impl Iterator<Item = (&'a Serial, Timestamp, rcgen::RevocationReason)>,
        now: Timestamp,
        lifetime: Span,
    ) -> Result<Crl> {
        let entry = |(serial, at, reason): (&Serial, Timestamp, _)| RevokedCertParams {
            serial_number: serial.to_bytes().into(),
            revocation_time: at.date_time(),
            // RFC 5280 asks for no reason rather than this one.
            reason_code: Some(reason)
                .filter(|reason| *reason != rcgen::RevocationReason::Unspecified),
            invalidity_date: None,
        };
        let identifier = identifier(self.certificate());
        let params = CertificateRevocationListParams {
            this_update: (now - BACKDATING).date_time(),
            next_update: (now + lifetime).date_time(),
            crl_number: number.into(),
            issuing_distribution_point: None,
            revoked_certs: revoked.map(entry).collect(),
            key_identifier_method: KeyIdMethod::PreSpecified(identifier.clone()),
        };
        let laid_out =
            params.signed_by(&layout(identifier, &self.key)).context("cannot lay out the CRL")?;
        let issuer = [Field::CrlIssuer(&self.certificate().subject_der)];
        Ok(Crl::from_der(der::sign(laid_out.der(), &issuer, &*self.key)?)?)
    }
}

/// The Authority Information Access extension of RFC 5280, section 4.2.2.1, which rcgen lacks.
fn ca_issuers(url: &str) -> CustomExtension {
    const CA_ISSUERS: &[u8] = &[6, 8, 0x2b, 6, 1, 5, 5, 7, 0x30, 2];
    let location = yasna::construct_der(|writer| {
        writer.write_tagged_implicit(yasna::Tag::context(6), |writer| writer.write_ia5_string(url));
    });
    let access = der::sequence(&[&der::sequence(&[CA_ISSUERS, &location])]);
    CustomExtension::from_oid_content(&[1, 3, 6, 1, 5, 5, 7, 1, 1], access)
}
