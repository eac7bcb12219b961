//! The HTTPS client for every outside system. It follows no redirect, so credentials go only where
//! they were sent, and its errors name the host alone.

use std::error::Error;
use std::fmt;
use std::path::Path;
use std::pin::Pin;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use certmine_common::config::read_file;
use certmine_common::material::Material;
use certmine_common::text::{list, printable};
use certmine_common::time::Span;
use certmine_common::{Invalid, invalid, serde_as_text, tls};
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use instant_acme::{BodyWrapper, BytesResponse};

use super::Failure;
use super::secret::SecretText;

/// For one request, from connecting to the last byte of the reply.
const TIMEOUT: Span = Span(30);
/// The longest `Retry-After` that is waited for on the spot.
const PATIENCE: Span = Span(20);
const MAX_REPLY: usize = 4 << 20;
const MAX_CA_FILE: u64 = 4 << 20;
const AGENT: &str = concat!("certmine/", env!("CARGO_PKG_VERSION"));

/// An `https://` URL from the configuration, without credentials or a query.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Url(String);

serde_as_text!(Url);

impl Url {
    /// One of our own constants.
    pub fn known(url: &'static str) -> Self {
        Self(url.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `path` is already percent-encoded, and has no slash in front.
    pub fn join(&self, path: &str) -> String {
        format!("{}/{path}", self.0.trim_end_matches('/'))
    }
}

impl FromStr for Url {
    type Err = Invalid;

    /// The error does not quote the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        match text.parse::<Uri>() {
            Ok(uri) if uri.scheme_str() == Some("https") && !text.contains(['@', '?', '#']) => {
                Ok(Self(text.into()))
            }
            _ => Err(invalid!("a URL here starts with https:// and has no user name or query")),
        }
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Clones share their connections.
#[derive(Clone)]
pub struct Client(legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>);

impl Client {
    /// Trusts only the CAs in `ca_file` or, without one, the system's.
    pub fn new(ca_file: Option<&Path>) -> Result<Self, Failure> {
        let tls = rustls::ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| Failure::new(error.to_string()))?;
        let tls = match ca_file {
            Some(path) => tls.with_root_certificates(roots(path)?),
            None => tls.with_native_roots().map_err(|error| {
                invalid!("cannot read the system's roots: {error}; install ca-certificates")
            })?,
        };
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls.with_no_client_auth())
            .https_only()
            .enable_http1()
            .build();
        let mut builder = legacy::Client::builder(TokioExecutor::new());
        Ok(Self(builder.pool_timer(TokioTimer::new()).build(connector)))
    }

    /// A reply is `Ok` whatever its status.
    pub async fn send(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, Failure> {
        let host = request.uri().host().unwrap_or_default().to_owned();
        request.headers_mut().entry(USER_AGENT).or_insert(HeaderValue::from_static(AGENT));
        let exchange = async {
            let (head, body) = self.0.request(request.map(Full::new)).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY).collect().await?.to_bytes();
            Ok::<_, Box<dyn Error + Send + Sync>>(Response::from_parts(head, body))
        };
        let cause = match tokio::time::timeout(TIMEOUT.duration(), exchange).await {
            Ok(Ok(response)) => return Ok(response),
            Ok(Err(error)) => causes(&*error),
            Err(_) => format!("timed out after {TIMEOUT}"),
        };
        Err(Failure::new(printable(&format!("no usable answer from {host}: {cause}"), 500)))
    }

    /// Like [`Self::send`], but sits out a brief throttling. A long one is the caller's to handle.
    pub async fn send_patiently(
        &self,
        request: Request<Bytes>,
    ) -> Result<Response<Bytes>, Failure> {
        for pause in [Span(1), Span(2), Span(4)] {
            let response = self.send(request.clone()).await?;
            let wait = retry_after(response.headers(), SystemTime::now()).unwrap_or(pause);
            if response.status() != StatusCode::TOO_MANY_REQUESTS || wait > PATIENCE {
                return Ok(response);
            }
            tokio::time::sleep(wait.duration()).await;
        }
        self.send(request).await
    }
}

/// A [`Failure`] comes back inside `instant_acme::Error::Other`.
impl instant_acme::HttpClient for Client {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let client = self.clone();
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let Ok(body) = body.collect().await;
            match client.send(Request::from_parts(head, body.to_bytes())).await {
                Ok(response) => Ok(response.map(Full::new).into()),
                Err(failure) => Err(instant_acme::Error::Other(failure.into())),
            }
        })
    }
}

fn roots(path: &Path) -> Result<rustls::RootCertStore, Invalid> {
    let refuse = |why: &dyn fmt::Display| invalid!("{}: {why}", path.display());
    let material = Material::read(&read_file(path, MAX_CA_FILE)?).map_err(|why| refuse(&why))?;
    if material.certificates.is_empty() {
        return Err(refuse(&"it holds no certificate"));
    }
    tls::root_store(material.certificates.iter().map(|root| root.der())).map_err(|why| refuse(&why))
}

fn causes(error: &(dyn Error + 'static)) -> String {
    // hyper-util's own layer says no more than "client error".
    let chain = std::iter::successors(Some(error), |&error| error.source());
    list(chain.filter(|error| !error.is::<legacy::Error>() || error.source().is_none()))
}

/// A call to a JSON API that takes a bearer token.
pub fn json_request(
    method: Method,
    url: &str,
    token: &SecretText,
    body: Option<&serde_json::Value>,
) -> Result<Request<Bytes>, Failure> {
    let mut bearer = HeaderValue::try_from(format!("Bearer {}", token.expose()))
        .map_err(|_| Failure::new("the token must be one line with nothing else"))?;
    bearer.set_sensitive(true);
    let request = Request::builder().method(method).uri(url).header(AUTHORIZATION, bearer);
    match body {
        Some(body) => {
            request.header(CONTENT_TYPE, "application/json").body(body.to_string().into())
        }
        None => request.body(Bytes::new()),
    }
    .map_err(|error| Failure::new(format!("cannot form the request: {error}")))
}

/// Text as one part of a path, or as a value in a query.
pub fn escape(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('+', "%20")
}

/// A reply that was not the one hoped for, with the service's own `words` on it.
pub fn refusal(service: &str, response: &Response<Bytes>, words: &str) -> Failure {
    Failure {
        message: format!("{service} answers {}: {}", response.status(), printable(words, 500)),
        retry_after: retry_after(response.headers(), SystemTime::now()),
    }
}

/// The wait that a reply asks for, as seconds or as a date.
pub fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Span> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default(),
    };
    Some(Span(wait.as_secs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = httpdate::parse_http_date("Thu, 31 Jan 2030 12:00:00 GMT").unwrap();
        for (text, wait) in [
            ("120", Some(Span(120))),
            ("Thu, 31 Jan 2030 13:00:00 GMT", Some(Span::hours(1))),
            ("Thu, 31 Jan 2030 11:00:00 GMT", Some(Span(0))),
            ("soon", None),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, HeaderValue::from_static(text))]);
            assert_eq!(retry_after(&headers, now), wait, "{text}");
        }
    }

    #[test]
    fn a_url_is_https_and_holds_no_credentials() {
        assert_eq!("https://a.test/v4/ ".parse::<Url>().unwrap().join("x"), "https://a.test/v4/x");
        for text in ["http://a.test", "a.test", "https://me:hunter2@a.test", "https://a.test?k=1"] {
            assert!(!text.parse::<Url>().unwrap_err().0.contains("hunter2"));
        }
    }
}
