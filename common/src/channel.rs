//! One gRPC connection to the master.
//!
//! tonic's own channel reconnects and queues behind its caller's back. The agent has to know when
//! a connection ends, and chooses its credentials anew for each.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::body::Body;
use tonic::codegen::BoxFuture;

use crate::endpoint::Endpoint;

/// Long enough for a master that a whole fleet has just come back to.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// A client pings a silent connection after this long, which also keeps NAT and load balancers open.
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(25);
pub const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(15);

/// What the generated clients take. The connection closes when the last clone and call are gone.
#[derive(Clone, Debug)]
pub struct Channel(http2::SendRequest<Body>);

impl Channel {
    /// A TLS failure is an `io::Error` that holds the `rustls::Error`.
    pub async fn connect(master: &Endpoint, tls: Arc<ClientConfig>) -> io::Result<Self> {
        let connect = async {
            let name = ServerName::try_from(master.host.clone()).map_err(io::Error::other)?;
            let tcp = TcpStream::connect((master.host.as_str(), master.port)).await?;
            tcp.set_nodelay(true)?;
            Self::over(TlsConnector::from(tls).connect(name, tcp).await?).await
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connect).await.map_err(|_| io::ErrorKind::TimedOut)?
    }

    pub async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<Self> {
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEPALIVE_INTERVAL)
            .keep_alive_timeout(KEEPALIVE_TIMEOUT)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(io::Error::other)?;
        // Its failure reaches the calls that were using it.
        tokio::spawn(connection);
        Ok(Self(sender))
    }
}

impl tower_service::Service<http::Request<Body>> for Channel {
    type Response = http::Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        // HTTP/2 wants a scheme and an authority. The master ignores both.
        let mut uri = std::mem::take(request.uri_mut()).into_parts();
        uri.scheme = Some(http::uri::Scheme::HTTPS);
        uri.authority = Some(http::uri::Authority::from_static("certmine"));
        *request.uri_mut() = http::Uri::from_parts(uri).expect("a gRPC call has a path");
        Box::pin(self.0.send_request(request))
    }
}
