//! Stand-ins for services that cannot run here, each written from its vendor's API reference. They
//! speak HTTPS on loopback, and refuse whatever that reference does not allow.

mod azure;
mod cloudflare;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use azure::AzureDns;
use bytes::Bytes;
pub use cloudflare::Cloudflare;
use http::request::Parts;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use crate::{Machine, Port};

/// A status and a JSON body.
pub type Reply = (u16, Value);

pub trait Api: Send + 'static {
    fn answer(&mut self, call: &Call) -> Reply;

    /// The body of a 429.
    fn throttled() -> Value;
}

pub struct Call {
    head: Parts,
    body: Bytes,
}

impl Call {
    pub fn method(&self) -> &str {
        self.head.method.as_str()
    }

    pub fn path(&self) -> Vec<&str> {
        self.head.uri.path().split('/').skip(1).collect()
    }

    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    pub fn query(&self) -> BTreeMap<String, String> {
        let query = self.head.uri.query().unwrap_or_default();
        form_urlencoded::parse(query.as_bytes()).into_owned().collect()
    }

    /// Empty unless the body is declared to be a form.
    pub fn form(&self) -> BTreeMap<String, String> {
        form_urlencoded::parse(self.body_of("application/x-www-form-urlencoded"))
            .into_owned()
            .collect()
    }

    /// Null unless the body is JSON, and declared so.
    pub fn json(&self) -> Value {
        serde_json::from_slice(self.body_of("application/json")).unwrap_or_default()
    }

    fn body_of(&self, content_type: &str) -> &[u8] {
        if self.header("content-type") == content_type { &self.body } else { &[] }
    }
}

struct State<A> {
    api: A,
    /// Seconds, from the next call on.
    throttle: Option<u64>,
    closed_until: Instant,
    statuses: Vec<u16>,
}

pub struct Mock<A> {
    pub port: Port,
    state: Arc<Mutex<State<A>>>,
    _runtime: Runtime,
}

impl<A: Api> Mock<A> {
    /// Writes the certificate to trust for it to the machine's `mock.crt`.
    pub fn start(machine: &Machine, api: A) -> Self {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).expect("a key");
        let certificate = identity.cert.der().clone();
        machine.write("mock.crt", certmine_common::pem::encode("CERTIFICATE", &certificate));
        let tls = rustls::ServerConfig::builder_with_provider(certmine_common::tls::provider())
            .with_safe_default_protocol_versions()
            .expect("the provider has TLS 1.3")
            .with_no_client_auth()
            .with_single_cert(vec![certificate], identity.signing_key.into())
            .expect("the key is the certificate's");

        let state = State { api, throttle: None, closed_until: Instant::now(), statuses: vec![] };
        let (port, state) = (Port::reserve(), Arc::new(Mutex::new(state)));
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().expect("a runtime");
        let listener = runtime.block_on(TcpListener::bind(port.to_string())).expect("our port");
        runtime.spawn(serve(listener, Arc::new(tls).into(), state.clone()));
        Self { port, state, _runtime: runtime }
    }

    pub fn api(&self) -> MappedMutexGuard<'_, A> {
        MutexGuard::map(self.state.lock(), |state| &mut state.api)
    }

    /// Answers 429 to the next call, and to any other within `seconds` of it.
    pub fn throttle(&self, seconds: u64) {
        self.state.lock().throttle = Some(seconds);
    }

    /// How many calls have had this status.
    pub fn answered(&self, status: u16) -> usize {
        self.state.lock().statuses.iter().filter(|&&given| given == status).count()
    }
}

async fn serve<A: Api>(listener: TcpListener, tls: TlsAcceptor, state: Arc<Mutex<State<A>>>) {
    while let Ok((tcp, _)) = listener.accept().await {
        let (handshake, state) = (tls.accept(tcp), state.clone());
        tokio::spawn(async move {
            let Ok(stream) = handshake.await else { return };
            let service = hyper::service::service_fn(|request| respond(&state, request));
            drop(http1::Builder::new().serve_connection(TokioIo::new(stream), service).await);
        });
    }
}

async fn respond<A: Api>(
    state: &Mutex<State<A>>,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    let call = Call { head, body: body.collect().await.unwrap_or_default().to_bytes() };
    let (mut state, now) = (state.lock(), Instant::now());
    if let Some(seconds) = state.throttle.take() {
        state.closed_until = now + Duration::from_secs(seconds);
    }
    let mut response = Response::builder().header("content-type", "application/json");
    let (status, body) = if now < state.closed_until {
        let wait = (state.closed_until - now).as_secs_f64().ceil();
        response = response.header("retry-after", wait as u64);
        (429, A::throttled())
    } else {
        state.api.answer(&call)
    };
    state.statuses.push(status);
    let body = if body.is_null() { String::new() } else { body.to_string() };
    Ok(response.status(status).body(body.into()).expect("a valid status"))
}

/// Whether this is an object with no keys but those.
fn has_only(value: &Value, keys: &[&str]) -> bool {
    value.as_object().is_some_and(|object| object.keys().all(|key| keys.contains(&key.as_str())))
}
