//! Stand-ins for services that cannot run here, each written from its vendor's API reference. They
//! speak HTTPS on loopback, and refuse whatever that reference does not allow.

mod azure;
mod cloudflare;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use azure::AzureDns;
use bytes::Bytes;
pub use cloudflare::Cloudflare;
use http::request::Parts;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::{Machine, Port, https};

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
        let state = State { api, throttle: None, closed_until: Instant::now(), statuses: vec![] };
        let state = Arc::new(Mutex::new(state));
        let shared = state.clone();
        let (port, runtime) =
            https::listen(machine, move |request| respond(shared.clone(), request));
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

async fn respond<A: Api>(
    state: Arc<Mutex<State<A>>>,
    request: Request<Incoming>,
) -> anyhow::Result<Response<Full<Bytes>>> {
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
