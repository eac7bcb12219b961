//! An HTTPS server on loopback, for mocks.

use std::sync::Arc;

use bytes::Bytes;
use certmine_common::{pem, tls};
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use crate::{Machine, Port};

/// Serves until the runtime is dropped. The certificate to trust is the machine's `mock.crt`.
pub(crate) fn listen<F>(
    machine: &Machine,
    respond: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) -> (Port, Runtime)
where
    F: Future<Output = anyhow::Result<Response<Full<Bytes>>>> + Send + 'static,
{
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).expect("a key");
    let certificate = identity.cert.der().clone();
    machine.write("mock.crt", pem::encode("CERTIFICATE", &certificate));
    let config = rustls::ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()
        .expect("the provider has TLS 1.3")
        .with_no_client_auth()
        .with_single_cert(vec![certificate], identity.signing_key.into())
        .expect("the key is the certificate's");
    let (port, acceptor) = (Port::reserve(), TlsAcceptor::from(Arc::new(config)));
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).enable_all().build().expect("a runtime");
    let listener = runtime.block_on(TcpListener::bind(port.to_string())).expect("our port");
    runtime.spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            let (handshake, service) = (acceptor.accept(tcp), service_fn(respond.clone()));
            tokio::spawn(async move {
                let Ok(stream) = handshake.await else { return };
                drop(http1::Builder::new().serve_connection(TokioIo::new(stream), service).await);
            });
        }
    });
    (port, runtime)
}
