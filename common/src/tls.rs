//! TLS on the link between the master and its agents.

use std::fmt;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, CipherSuite, ClientConfig, DigitallySignedStruct, RootCertStore,
    SignatureScheme,
};

use crate::certificate::Certificate;
use crate::fingerprint::Fingerprint;
use crate::key::PrivateKey;
use crate::name::{AgentId, Handle, Name};

pub const ALPN: &[u8] = b"h2";

/// How a holder's URI starts. RFC 5280 wants a full host name in it, and this one never resolves.
const MARK: &str = "https://fleet.certmine.invalid/";

/// Whom a certificate from the fleet CA stands for. It says so in its one URI.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    Master,
    Agent(AgentId),
    Operator(Handle),
}

impl Holder {
    pub fn of(certificate: &Certificate) -> Option<Self> {
        Self::named(&certificate.names)
    }

    pub fn named(names: &[Name]) -> Option<Self> {
        let mut uris = names
            .iter()
            .filter_map(|name| if let Name::Uri(uri) = name { Some(uri) } else { None });
        let mark = uris.next().filter(|_| uris.next().is_none())?.as_str().strip_prefix(MARK)?;
        match mark.split_once('/') {
            None if mark == "master" => Some(Self::Master),
            Some(("agent", id)) => id.parse().ok().map(Self::Agent),
            Some(("operator", name)) => name.parse().ok().map(Self::Operator),
            _ => None,
        }
    }

    pub fn mark(&self) -> Name {
        let uri = match self {
            Self::Master => format!("{MARK}master"),
            Self::Agent(id) => format!("{MARK}agent/{id}"),
            Self::Operator(name) => format!("{MARK}operator/{name}"),
        };
        Name::Uri(uri.parse().expect("an ID fits in a URI"))
    }
}

/// How a client knows its master.
#[derive(Clone, Debug)]
pub enum Trust {
    /// Before it has the fleet's roots: the master presents the root that has this fingerprint.
    Pin(Fingerprint),
    Roots(Vec<Certificate>),
}

pub fn provider() -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    // It is as strong as the keys in the certificates, and CPUs speed up its hash and not SHA-384.
    provider
        .cipher_suites
        .sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}

pub fn root_store<'a>(
    roots: impl IntoIterator<Item = &'a [u8]>,
) -> Result<RootCertStore, rustls::Error> {
    let mut store = RootCertStore::empty();
    roots.into_iter().try_for_each(|root| store.add(root.into()))?;
    Ok(store)
}

pub fn client_config(
    trust: Trust,
    identity: Option<(&PrivateKey, &Certificate)>,
) -> Result<Arc<ClientConfig>, rustls::Error> {
    // Every master takes the first, and the second is part of it. rustls would also make a P-384
    // key for each connection, which nobody uses.
    let kx_groups = vec![aws_lc_rs::kx_group::X25519MLKEM768, aws_lc_rs::kx_group::X25519];
    let provider = Arc::new(CryptoProvider { kx_groups, ..Arc::unwrap_or_clone(provider()) });
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(MasterVerifier { trust, provider }));
    let mut config = match identity {
        Some((key, certificate)) => builder.with_client_auth_cert(
            vec![certificate.der().to_vec().into()],
            key.typed().clone_key(),
        )?,
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![ALPN.to_vec()];
    // A resumed session would outlive a change of roots.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

/// Accepts a certificate that chains to the fleet CA and is marked as a master's.
///
/// The host name is not compared. The fleet CA gives that mark to masters alone, so a name would
/// prove nothing more, and a master stays reachable through any address or load balancer.
#[derive(Debug)]
struct MasterVerifier {
    trust: Trust,
    provider: Arc<CryptoProvider>,
}

/// A server that proved something other than being our master.
pub struct NotOurMaster(&'static str);

impl fmt::Display for NotOurMaster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// rustls shows a verifier's error through `Debug`.
impl fmt::Debug for NotOurMaster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for NotOurMaster {}

impl From<NotOurMaster> for rustls::Error {
    fn from(error: NotOurMaster) -> Self {
        CertificateError::Other(rustls::OtherError(Arc::new(error))).into()
    }
}

impl ServerCertVerifier for MasterVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let roots = match &self.trust {
            Trust::Roots(roots) => root_store(roots.iter().map(Certificate::der))?,
            Trust::Pin(pin) => {
                let root = others.iter().find(|other| Fingerprint::of(other) == *pin).ok_or(NotOurMaster(
                    "the server's CA does not match the pin; compare the pin with `certmine pin` on the master",
                ))?;
                root_store([root.as_ref()])?
            }
        };
        let algorithms = self.provider.signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(leaf)?,
            &roots,
            others,
            now,
            algorithms,
        )?;
        match Certificate::from_der(leaf.to_vec()).ok().as_ref().and_then(Holder::of) {
            Some(Holder::Master) => Ok(ServerCertVerified::assertion()),
            _ => Err(NotOurMaster(
                "the server's certificate is from the fleet CA but is not a master's",
            )
            .into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOfferedOrEnabled.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(
            message,
            leaf,
            signature,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
