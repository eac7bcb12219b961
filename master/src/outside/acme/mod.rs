//! ACME (RFC 8555), with renewal information (RFC 9773).

mod account;
mod config;
mod order;

use std::pin::Pin;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use certmine_common::certificate::Certificate;
use certmine_common::text::printable;
use certmine_common::time::{Span, Timestamp};
use http::StatusCode;
use instant_acme::{
    Account, BodyWrapper, BytesResponse, CertificateIdentifier, Error, HttpClient, Problem,
    RevocationReason, RevocationRequest,
};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;

pub use self::config::Config;
use super::ca::{Advice, Authority, Home, Order, Progress, Step};
use super::http::{Client, retry_after};
use super::{Failure, dns};

pub struct Acme<'a> {
    config: &'a Config,
    home: Home<'a>,
    account: Option<Account>,
    last: Arc<Mutex<Reply>>,
}

/// What instant-acme does not pass on of a reply.
#[derive(Clone, Copy, Default)]
struct Reply {
    status: StatusCode,
    retry_after: Option<Span>,
}

/// Why a call came to nothing.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Acme(#[from] Error),
    #[error(transparent)]
    Other(#[from] Failure),
}

impl From<certmine_common::Invalid> for Fault {
    fn from(invalid: certmine_common::Invalid) -> Self {
        Self::Other(invalid.into())
    }
}

impl Fault {
    /// The type of the CA's problem document, such as `rateLimited`.
    fn kind(&self) -> Option<&str> {
        match self {
            Self::Acme(Error::Api(problem)) => Some(kind(problem)),
            _ => None,
        }
    }
}

fn kind(problem: &Problem) -> &str {
    problem.r#type.as_deref().unwrap_or("error").trim_start_matches("urn:ietf:params:acme:error:")
}

/// A problem in the CA's own words.
fn words(problem: &Problem) -> String {
    let parts = problem.subproblems.iter().filter_map(|part| part.detail.as_deref());
    let details: Vec<_> = problem.detail.as_deref().into_iter().chain(parts).collect();
    printable(&format!("{}: {}", kind(problem), details.join("; ")), 1000)
}

impl<'a> Acme<'a> {
    pub fn new(config: &'a Config, home: Home<'a>) -> Self {
        Self { config, home, account: None, last: Arc::default() }
    }

    fn last(&self) -> Reply {
        *self.last.lock()
    }

    fn failure(&self, fault: Fault) -> Failure {
        let Reply { status, retry_after } = self.last();
        let message = match fault {
            Fault::Other(failure) => return failure,
            Fault::Acme(Error::Api(problem)) => words(&problem),
            Fault::Acme(Error::Json(_) | Error::Str(_)) if !status.is_success() => {
                format!("{} answered {status}", self.config.directory)
            }
            Fault::Acme(error) => printable(&error.to_string(), 1000),
        };
        Failure { message, retry_after: retry_after.filter(|_| !status.is_success()) }
    }

    /// Whether the CA would only say the same again. An order that is open outlasts a rate limit.
    fn is_refusal(&self, fault: &Fault, progress: &Progress) -> bool {
        match fault.kind() {
            None | Some("badNonce" | "orderNotReady") => false,
            Some("rateLimited") => {
                progress.handle.is_none() && self.last().status == StatusCode::TOO_MANY_REQUESTS
            }
            Some(_) => self.last().status.is_client_error(),
        }
    }

    async fn try_revoke(&mut self, certificate: &Certificate, reason: u8) -> Result<(), Fault> {
        let (account, certificate) = (self.account().await?, &certificate.der().into());
        let reason = match reason {
            1 => Some(RevocationReason::KeyCompromise),
            3 => Some(RevocationReason::AffiliationChanged),
            4 => Some(RevocationReason::Superseded),
            5 => Some(RevocationReason::CessationOfOperation),
            // The other reasons are a CA's to give.
            _ => None,
        };
        let revoke = async |reason| {
            account.revoke(&RevocationRequest { certificate, reason }).await.map_err(Fault::from)
        };
        match revoke(reason).await {
            Err(fault) if fault.kind() == Some("badRevocationReason") => revoke(None).await,
            result => result,
        }
    }
}

#[tonic::async_trait]
impl Authority for Acme<'_> {
    async fn advance(&mut self, order: &Order, progress: &mut Progress) -> Result<Step, Failure> {
        match self.step(order, progress).await {
            Ok(step) => Ok(step),
            Err(fault) if fault.kind() == Some("accountDoesNotExist") => {
                // The order was that account's, so a new account starts over.
                self.forget_account().await?;
                progress.handle = None;
                (progress.is_announced, progress.is_submitted) = (false, false);
                Err(self.failure(fault))
            }
            Err(fault) if self.is_refusal(&fault, progress) => {
                Ok(Step::Refused(self.failure(fault)))
            }
            Err(fault) => Err(self.failure(fault)),
        }
    }

    async fn tidy(&mut self, progress: &Progress) -> Result<(), Failure> {
        match &self.config.dns {
            _ if progress.dns.is_empty() => Ok(()),
            Some(config) => dns::clean(config, &progress.dns).await,
            None => Err(Failure::new("the CA no longer has a `dns` to remove its values with")),
        }
    }

    async fn revoke(&mut self, certificate: &Certificate, reason: u8) -> Result<(), Failure> {
        match self.try_revoke(certificate, reason).await {
            Err(fault) if fault.kind() != Some("alreadyRevoked") => Err(self.failure(fault)),
            _ => Ok(()),
        }
    }

    async fn advise(&mut self, certificate: &Certificate) -> Result<Option<Advice>, Failure> {
        let Some(id) = renewal_id(certificate) else { return Ok(None) };
        let account = self.account().await.map_err(|fault| self.failure(fault))?;
        match account.renewal_info(&id).await {
            Ok((info, ask_again)) => {
                let (start, end) = (info.suggested_window.start, info.suggested_window.end);
                let window = Timestamp(start.unix_timestamp())..Timestamp(end.unix_timestamp());
                Ok(Some(Advice { window, ask_again: Span(ask_again.as_secs() + 1) }))
            }
            Err(Error::Unsupported(_)) => Ok(None),
            Err(error) => Err(self.failure(error.into())),
        }
    }
}

fn renewal_id(certificate: &Certificate) -> Option<CertificateIdentifier<'static>> {
    let der = CertificateDer::from(certificate.der());
    CertificateIdentifier::try_from(&der).ok().map(CertificateIdentifier::into_owned)
}

/// A client that notes each [`Reply`].
struct Noting(Client, Arc<Mutex<Reply>>);

impl HttpClient for Noting {
    fn request(
        &self,
        request: http::Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, Error>> + Send>> {
        let (call, last) = (self.0.request(request), self.1.clone());
        Box::pin(async move {
            *last.lock() = Reply::default();
            let response = call.await?;
            let retry_after = retry_after(&response.parts.headers, SystemTime::now());
            *last.lock() = Reply { status: response.parts.status, retry_after };
            Ok(response)
        })
    }
}
