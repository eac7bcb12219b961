//! Plain HTTP, and on `http_listen` CA certificates, CRLs and ACME challenges for anyone, without
//! TLS, as clients expect them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use certmine_common::mine::MineName;
use certmine_common::name::Handle;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Method, Response, StatusCode};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::listen::accepted;
use crate::authority::Ca;
use crate::authority::publish::SignedCrl;
use crate::context::Master;
use crate::error::{Error, Result};
use crate::issuance::job::Served;
use crate::mine::Entry;

/// So that the public cannot take the file descriptors that the fleet needs.
const MAX_CONNECTIONS: usize = 512;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);

/// A content type and a body.
pub(super) type Page = (&'static str, Bytes);

/// What one listener serves.
pub(super) trait Site: Send + Sync + 'static {
    const CACHING: &'static str;

    fn find(&self, path: &str) -> impl Future<Output = Result<Option<Page>>> + Send;
}

impl Site for Master {
    const CACHING: &'static str = "max-age=60";

    async fn find(&self, path: &str) -> Result<Option<Page>> {
        find(self, path).await
    }
}

pub(super) async fn serve(listener: TcpListener, site: Arc<impl Site>) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = room.clone().acquire_owned().await {
        let ((tcp, _), site) = (accepted(|| listener.accept()).await, site.clone());
        tokio::spawn(async move {
            let service = hyper::service::service_fn(|request| respond(&*site, request));
            let connection = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(Duration::from_secs(10))
                .max_buf_size(16 * 1024)
                .keep_alive(false)
                .serve_connection(TokioIo::new(tcp), service);
            drop((tokio::time::timeout(CONNECTION_TIMEOUT, connection).await, place));
        });
    }
}

async fn respond<S: Site, B>(
    site: &S,
    request: http::Request<B>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let failure = |status: StatusCode| (status, "text/plain", format!("{status}\n").into());
    let (status, content_type, body) =
        match (request.method(), site.find(request.uri().path()).await) {
            (&Method::GET | &Method::HEAD, Ok(Some((content_type, body)))) => {
                (StatusCode::OK, content_type, body)
            }
            (_, Ok(Some(_))) => failure(StatusCode::METHOD_NOT_ALLOWED),
            (_, Err(error @ Error::Internal(_))) => {
                tracing::error!("{error}");
                failure(StatusCode::INTERNAL_SERVER_ERROR)
            }
            _ => failure(StatusCode::NOT_FOUND),
        };
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static(S::CACHING));
    Ok(response)
}

/// `/ca/NAME` and `/crl/NAME` are the mine's entries, in PEM. `/ca/NAME/KEY.crt` and
/// `/crl/NAME/KEY.crl` are what certificates point to, in DER.
async fn find(master: &Master, path: &str) -> Result<Option<Page>> {
    match path.split('/').collect::<Vec<_>>()[..] {
        ["", kind @ ("ca" | "crl"), name] => {
            let name: Handle = name.strip_suffix(".pem").unwrap_or(name).parse()?;
            let name = if kind == "ca" { MineName::anchors(&name) } else { MineName::crls(&name) };
            Ok(master
                .db
                .get::<Entry>(name)
                .await?
                .map(|entry| ("application/x-pem-file", entry.content)))
        }
        ["", ".well-known", "acme-challenge", token] => {
            let served = Served::find(&master.db, token).await?;
            Ok(served.map(|answer| ("application/octet-stream", answer.to_string().into())))
        }
        ["", kind, name, file] => {
            let mut tx = master.db.begin("");
            let ca = Ca::get(&mut tx, &name.parse()?).await?;
            for signer in master.keyring.published(&mut tx, &ca).await? {
                match (kind, file.strip_prefix(&signer.keys[0].to_string())) {
                    ("ca", Some(".crt")) => {
                        return Ok(Some((
                            "application/pkix-cert",
                            signer.certificate().der().to_vec().into(),
                        )));
                    }
                    ("crl", Some(".crl")) => {
                        let crl = master.db.get::<SignedCrl>(&signer.keys[0]).await?;
                        return Ok(
                            crl.map(|crl| ("application/pkix-crl", crl.0.der().to_vec().into()))
                        );
                    }
                    _ => {}
                }
            }
            Ok(None)
        }
        _ => Ok(None),
    }
}
