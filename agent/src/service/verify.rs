//! Asks a service which certificate it really serves.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use certmine_common::endpoint::Endpoint;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::serial::Serial;
use certmine_common::time::{Span, Timestamp};
use certmine_common::tls;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_rustls::TlsConnector;

/// The longest that one handshake may take.
const HANDSHAKE: Duration = Duration::from_secs(3);
/// PostgreSQL's SSLRequest: its own length, then the code 80877103.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Protocol {
    #[default]
    Tls,
    Postgres,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Verify {
    pub(crate) address: Endpoint,
    pub(crate) name: Option<String>,
    pub(crate) protocol: Protocol,
    /// How long a service may take to serve a new certificate.
    pub(crate) patience: Duration,
    pub(crate) interval: Span,
}

/// The certificate in a declaration's files, which its service should serve.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Expected {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) serial: Serial,
    pub(crate) not_after: Timestamp,
    /// Its first DNS name.
    pub(crate) name: Option<String>,
}

impl Verify {
    /// Looks until the service has had its time.
    pub(crate) async fn wait_for(&self, expected: &Expected) -> Result<(), String> {
        let deadline = Instant::now() + self.patience;
        let mut pause = Duration::from_millis(10);
        loop {
            let result = self.look_for(expected).await;
            if result.is_ok() || Instant::now() >= deadline {
                return result;
            }
            sleep_until(deadline.min(Instant::now() + pause)).await;
            pause = Duration::from_millis(500).min(pause * 2);
        }
    }

    pub(crate) async fn look_for(&self, expected: &Expected) -> Result<(), String> {
        let address = &self.address;
        match self.served(self.name.as_ref().or(expected.name.as_ref())).await {
            Ok(served) if served == expected.fingerprint => Ok(()),
            Ok(_) => Err(format!("verify failed: {address} serves another certificate")),
            Err(error) => Err(format!("verify failed: {address}: {error:#}")),
        }
    }

    async fn served(&self, name: Option<&String>) -> Result<Fingerprint> {
        let provider = tls::provider();
        let algorithms = provider.signature_verification_algorithms;
        let witness = Arc::new(Witness { algorithms, leaf: OnceLock::new() });
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(witness.clone())
            .with_no_client_auth();
        let handshake = timeout(HANDSHAKE.min(self.patience), self.shake_hands(config, name)).await;
        // A server that demands a client certificate hangs up, but has proved its own by then.
        witness.leaf.get().copied().ok_or_else(|| match handshake {
            Ok(Err(error)) => error,
            _ => anyhow!("no answer to a TLS handshake"),
        })
    }

    async fn shake_hands(&self, config: ClientConfig, name: Option<&String>) -> Result<()> {
        let mut stream =
            TcpStream::connect((self.address.host.as_str(), self.address.port)).await?;
        stream.set_nodelay(true)?;
        if self.protocol == Protocol::Postgres {
            stream.write_all(&SSL_REQUEST).await?;
            ensure!(stream.read_u8().await? == b'S', "the server does not offer TLS");
        }
        let name = match name {
            // Any name that a wildcard covers will select it.
            Some(name) => ServerName::try_from(name.replace('*', "certmine"))?,
            None => stream.peer_addr()?.ip().into(),
        };
        let connector = TlsConnector::from(Arc::new(config));
        let mut stream = connector.connect(name, stream).await.context("no TLS handshake")?;
        Ok(stream.shutdown().await?)
    }
}

/// Judges no chain, and notes the leaf once the server has shown that it holds the key. Nothing is
/// sent over a connection made this way.
#[derive(Debug)]
struct Witness {
    algorithms: WebPkiSupportedAlgorithms,
    leaf: OnceLock<Fingerprint>,
}

impl Witness {
    fn note(&self, leaf: &CertificateDer<'_>) {
        self.leaf.get_or_init(|| Fingerprint::of(leaf));
    }
}

impl ServerCertVerifier for Witness {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms)
            .inspect(|_| self.note(leaf))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, leaf, signature, &self.algorithms)
            .inspect(|_| self.note(leaf))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
