//! The connection to the master.

mod dial;
mod enrol;
mod session;

use std::error::Error;
use std::time::Duration;

use certmine_common::text::printable;
use certmine_common::time::{Span, Timestamp};
pub(crate) use dial::Dial;
pub(crate) use enrol::{Enrolled, Enrolment};
pub(crate) use session::Session;
use tonic::Status;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// The most text from the master that is shown or stored.
pub(crate) const MAX_TEXT: usize = 2000;

/// Why there is no session.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Trouble {
    /// Another master may do better.
    #[error("{0}")]
    Away(String),
    /// An operator has yet to decide about this host.
    #[error("{0}")]
    Waiting(String),
    #[error("{0}")]
    Refused(String),
}

impl From<anyhow::Error> for Trouble {
    fn from(error: anyhow::Error) -> Self {
        Self::Away(format!("{error:#}"))
    }
}

/// A session, or the reason for having none. With neither, the master has not been tried.
#[derive(Default)]
pub(crate) struct Link {
    pub(crate) session: Option<Session>,
    pub(crate) trouble: Option<Trouble>,
}

impl From<Result<Session, Trouble>> for Link {
    fn from(result: Result<Session, Trouble>) -> Self {
        match result {
            Ok(session) => Self { session: Some(session), trouble: None },
            Err(trouble) => Self { session: None, trouble: Some(trouble) },
        }
    }
}

impl Link {
    /// Ends the session if a call on its stream failed.
    pub(crate) fn check(&mut self, result: Result<(), Status>) {
        if let Err(status) = result {
            *self = Err(Trouble::Away(format!("lost the master: {}", explain(&status)))).into();
        }
    }

    /// Returns when the master has news, or is lost. Nothing is lost if this is cancelled.
    pub(crate) async fn listen(&mut self) {
        match &mut self.session {
            Some(session) => {
                let result = session.listen().await;
                self.check(result);
            }
            None => std::future::pending().await,
        }
    }

    /// Returns when what has waited is worth another try, or the master is lost.
    pub(crate) async fn await_retry(&mut self) {
        if let Some(session) = &mut self.session {
            let result = session.await_retry().await;
            self.check(result);
        }
    }

    /// Compares the clocks again.
    pub(crate) async fn refresh(&mut self) {
        if let Some(session) = &mut self.session {
            let result = session.refresh().await;
            self.check(result);
        }
    }

    /// A time of the master's by this host's clock.
    pub(crate) fn local(&self, time: Timestamp) -> Timestamp {
        Timestamp(time.0.saturating_sub(self.skew()))
    }

    /// The seconds by which the master's clock is ahead of this host's.
    pub(crate) fn skew(&self) -> i64 {
        self.session.as_ref().map_or(0, |session| session.skew)
    }

    /// A difference between the clocks that is large enough to break TLS for someone.
    pub(crate) fn skew_error(&self) -> Option<String> {
        let (size, side) =
            (self.skew().unsigned_abs(), if self.skew() > 0 { "behind" } else { "ahead of" });
        (size > 60).then(|| {
            let size = Span(size).rounded();
            format!(
                "clock skew: this host's clock is {size} {side} the master's; set the time on both"
            )
        })
    }
}

/// What the master said, or else the root cause of the failure to hear it.
pub(crate) fn explain(status: &Status) -> String {
    let cause = std::iter::successors(status.source(), |&error| error.source()).last();
    printable(&cause.map_or_else(|| status.message().to_owned(), ToString::to_string), MAX_TEXT)
}

async fn within<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    let late = |_| Status::deadline_exceeded(format!("the master did not answer in {limit:?}"));
    tokio::time::timeout(limit, call).await.map_err(late)?
}
