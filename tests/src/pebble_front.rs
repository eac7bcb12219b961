//! What Debian's Pebble lacks, added by a proxy in front of it: renewal information (RFC 9773),
//! profiles, and errors on demand.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::Bytes;
use certmine_common::material::Material;
use certmine_common::time::{Span, Timestamp};
use certmine_common::tls;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio_rustls::TlsConnector;

use crate::{Pebble, Port, https};

/// Pebble builds its URLs from the `Host` header, so a client that starts here stays here.
pub struct PebbleFront {
    pub port: Port,
    shared: Arc<Shared>,
    _runtime: Runtime,
}

struct Shared {
    pebble: (String, TlsConnector),
    script: Mutex<Script>,
}

#[derive(Default)]
pub struct Script {
    /// The payload of each new order, with its time, refused ones included.
    pub orders: Vec<(Timestamp, Value)>,
    /// The IDs of the certificates that were asked about, and of those to renew now.
    pub asked: Vec<String>,
    pub due: Vec<String>,
    /// Sent in place of every certificate.
    pub certificate: Option<String>,
    /// The next call to this path is never answered.
    pub hang: Option<&'static str>,
    /// For the next call to a path: a status, a type of problem and a `Retry-After`.
    pub errors: BTreeMap<&'static str, (u16, &'static str, Option<u64>)>,
}

impl PebbleFront {
    pub fn start(pebble: &Pebble) -> Self {
        let root = Material::read(pebble.read("https.crt").as_bytes()).expect("Pebble's root");
        let roots = tls::root_store([root.certificates[0].der()]).expect("it is a root");
        let client = rustls::ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()
            .expect("the provider has TLS 1.3")
            .with_root_certificates(roots)
            .with_no_client_auth();
        let shared = Arc::new(Shared {
            pebble: (pebble.port.to_string(), Arc::new(client).into()),
            script: Mutex::default(),
        });
        let own = shared.clone();
        let (port, runtime) = https::listen(pebble, move |request| respond(own.clone(), request));
        Self { port, shared, _runtime: runtime }
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.shared.script.lock()
    }
}

async fn respond(shared: Arc<Shared>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let (path, body) = (head.uri.path().to_owned(), body.collect().await?.to_bytes());
    let (host, mut order) = (head.headers["host"].to_str()?.to_owned(), Value::Null);
    if path == "/order-plz" {
        let signed: Value = serde_json::from_slice(&body)?;
        let payload = BASE64_URL_SAFE_NO_PAD.decode(signed["payload"].as_str().unwrap_or_default());
        order = serde_json::from_slice(&payload?)?;
    }
    if shared.script.lock().hang.take_if(|start| path.starts_with(*start)).is_some() {
        return std::future::pending().await;
    }
    if let Some(own) = shared.script.lock().answer(&path, &order) {
        return own;
    }

    let (address, connector) = &shared.pebble;
    let stream = connector.connect("127.0.0.1".try_into()?, TcpStream::connect(address).await?);
    let (mut pebble, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream.await?)).await?;
    tokio::spawn(connection);
    let response = pebble.send_request(Request::from_parts(head, Full::new(body))).await?;
    let (mut head, body) = response.into_parts();
    let mut body = body.collect().await?.to_bytes();
    let added = match &*path {
        "/dir" => Some(("renewalInfo", json!(format!("https://{host}/renewal")))),
        "/order-plz" => order.get("replaces").map(|id| ("replaces", id.clone())),
        _ => None,
    };
    if let Some((key, value)) = added {
        let mut object: Value = serde_json::from_slice(&body)?;
        object[key] = value;
        body = object.to_string().into();
    }
    head.headers.remove("content-length");
    head.headers.remove("transfer-encoding");
    Ok(Response::from_parts(head, body.into()))
}

impl Script {
    /// `None` leaves the call to Pebble.
    fn answer(&mut self, path: &str, order: &Value) -> Option<Result<Response<Full<Bytes>>>> {
        let now = Timestamp::now();
        self.orders.extend(order.is_object().then(|| (now, order.clone())));
        let (status, body, retry_after) = if let Some((status, kind, wait)) =
            self.errors.extract_if(.., |start, _| path.starts_with(start)).next().map(|it| it.1)
        {
            let kind = format!("urn:ietf:params:acme:error:{kind}");
            (status, json!({ "type": kind, "detail": "the mock says no" }).to_string(), wait)
        } else if let Some(id) = path.strip_prefix("/renewal/") {
            self.asked.push(id.into());
            let is_due = self.due.iter().any(|due| due == id);
            let start = if is_due { now - Span::days(2) } else { now + Span::days(60) };
            let (start, end) = (start.to_string(), (start + Span::days(1)).to_string());
            (200, json!({ "suggestedWindow": { "start": start, "end": end } }).to_string(), Some(1))
        } else {
            (200, self.certificate.clone().filter(|_| path.starts_with("/certZ/"))?, None)
        };
        let response = retry_after
            .into_iter()
            .fold(Response::builder().status(status), |it, wait| it.header("retry-after", wait));
        Some(response.body(body.into()).map_err(Into::into))
    }
}
