//! `metrics_listen`: metrics and health, without TLS.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};

use super::web::{self, Page, Site};
use crate::api::Api;
use crate::error::{Error, Result};
use crate::metrics;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Between surveys it rests this many times as long as the last one took, within these limits.
const REST: u32 = 50;
const SHORTEST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(300);

struct Monitor(Api);

pub(super) async fn serve(listener: TcpListener, api: Api) {
    tokio::spawn(web::serve(listener, Arc::new(Monitor(api.clone()))));
    loop {
        let started = Instant::now();
        if let Err(error) = api.metrics.survey(&api.master, &api.hub).await {
            tracing::error!("cannot survey the fleet for the metrics: {error}");
        }
        sleep((REST * started.elapsed()).clamp(SHORTEST_REST, LONGEST_REST)).await;
    }
}

impl Site for Monitor {
    const CACHING: &'static str = "no-store";

    async fn find(&self, path: &str) -> Result<Option<Page>> {
        match path {
            "/metrics" => Ok(Some((OPEN_METRICS, self.0.metrics.encode()?.into()))),
            "/health" => match metrics::health(&self.0.master).await {
                Ok(()) => Ok(Some(("text/plain", "ok\n".into()))),
                Err(error) => Err(Error::Internal(anyhow::anyhow!("not healthy: {error}"))),
            },
            _ => Ok(None),
        }
    }
}
