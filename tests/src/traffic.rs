//! A client that makes one new TLS connection after another.

use std::error::Error;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use certmine_common::tls;
use rustls::client::WantsClientCert;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, ConfigBuilder, RootCertStore, StreamOwned};

use crate::wait::DEADLINE;
use crate::{Balancer, Host, Service, Software, wait_until};

/// Connections from a host to some services in turn, until one fails or this is dropped.
pub struct Traffic {
    rounds: Arc<AtomicUsize>,
    thread: JoinHandle<Result<(), String>>,
}

struct Destination {
    software: Software,
    address: String,
    name: String,
}

impl Traffic {
    /// What the client's host declares. As a service does, the client keeps to the files that it
    /// has until it is reloaded, and the reload lets the connection under way end first.
    pub const DECLARATION: &str = "
        [cert.client]
        key_file = '$DIR/ssl/client.key'
        cert_file = '$DIR/ssl/client.crt'
        ca_file = '$DIR/ssl/ca.crt'
        reload = ['flock', '$DIR/lock', 'cp', '-rT', '$DIR/ssl', '$DIR/loaded']
    ";

    pub fn start(client: &Host, services: &[Service<'_>]) -> Self {
        let destination = |service: &Service<'_>| Destination {
            software: service.software,
            address: service.port.to_string(),
            name: service.host.name.clone(),
        };
        let destinations: Vec<_> = services.iter().map(destination).collect();
        let dir = client.path("");
        Self::spawn(destinations, move |destination| {
            let lock = File::open(dir.join("lock"))?;
            lock.lock()?;
            let read = |file| fs::read(dir.join("loaded").join(file));
            let (key, chain) = (read("client.key")?, read("client.crt")?);
            let chain = CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>()?;
            let key = PrivateKeyDer::from_pem_slice(&key)?;
            destination.visit(trusting(&read("ca.crt")?)?.with_client_auth_cert(chain, key)?)
        })
    }

    /// From a client without a certificate, which trusts `anchors` and asks for `name`.
    pub fn public(anchors: &str, name: &str, balancers: &[Balancer<'_>]) -> Self {
        let destination = |balancer: &Balancer<'_>| Destination {
            software: Software::Haproxy,
            address: balancer.port.to_string(),
            name: name.into(),
        };
        let anchors = anchors.to_owned();
        Self::spawn(balancers.iter().map(destination).collect(), move |destination| {
            destination.visit(trusting(anchors.as_bytes())?.with_no_client_auth())
        })
    }

    fn spawn(
        destinations: Vec<Destination>,
        visit: impl Fn(&Destination) -> Result<(), Box<dyn Error>> + Send + 'static,
    ) -> Self {
        let rounds = Arc::<AtomicUsize>::default();
        let counter = Arc::downgrade(&rounds);
        let thread = thread::spawn(move || {
            while let Some(rounds) = counter.upgrade() {
                for destination in &destinations {
                    visit(destination)
                        .map_err(|error| format!("{:?}: {error}", destination.software))?;
                    thread::sleep(Duration::from_millis(3));
                }
                rounds.fetch_add(1, Ordering::SeqCst);
            }
            Ok(())
        });
        Self { rounds, thread }
    }

    /// Asserts that no connection has failed, once each service has taken a few more.
    #[track_caller]
    pub fn flows(self) -> Self {
        let goal = self.rounds.load(Ordering::SeqCst) + 5;
        wait_until("there is more traffic", || {
            self.thread.is_finished() || self.rounds.load(Ordering::SeqCst) >= goal
        });
        assert!(!self.thread.is_finished(), "a connection failed: {:?}", self.thread.join());
        self
    }
}

fn trusting(
    anchors: &[u8],
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>, Box<dyn Error>> {
    let mut roots = RootCertStore::empty();
    for anchor in CertificateDer::pem_slice_iter(anchors) {
        roots.add(anchor?)?;
    }
    Ok(ClientConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots))
}

impl Destination {
    /// A server refuses a client's certificate only after the handshake, so this awaits an answer.
    fn visit(&self, config: ClientConfig) -> Result<(), Box<dyn Error>> {
        let mut tcp = TcpStream::connect(&self.address)?;
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(DEADLINE))?;
        let (request, expected): (&[u8], &[u8]) = match self.software {
            Software::Postgres => {
                // SSLRequest and its one-byte answer; then StartupMessage and AuthenticationOk.
                tcp.write_all(b"\0\0\0\x08\x04\xd2\x16\x2f")?;
                tcp.read_exact(&mut [0])?;
                (b"\0\0\0\x17\0\x03\0\0user\0postgres\0\0", b"R\0\0\0\x08\0\0\0\0")
            }
            _ => (b"GET / HTTP/1.1\r\nHost: web\r\nConnection: close\r\n\r\n", b"HTTP/1.1 200"),
        };
        let connection = ClientConnection::new(Arc::new(config), self.name.clone().try_into()?)?;
        let mut stream = StreamOwned::new(connection, tcp);
        stream.write_all(request)?;
        let mut answer = vec![0; expected.len()];
        stream.read_exact(&mut answer)?;
        match answer == expected {
            true => Ok(()),
            false => Err(format!("it answered {}", answer.escape_ascii()).into()),
        }
    }
}
