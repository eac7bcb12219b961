//! Waiting for the store to change, for those who then look at much of it.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::store::Db;

/// Certificates also expire, which is no commit.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

const RESTS: u32 = 10;

pub struct Changes {
    head: watch::Receiver<u64>,
    woke: Instant,
}

impl Changes {
    pub fn new(db: &Db) -> Self {
        let mut head = db.0.head();
        head.mark_unchanged();
        Self { head, woke: Instant::now() }
    }

    /// Returns when another look is worth taking. It first rests several times as long as the last
    /// look took, so that watching a large fleet leaves nearly all of the time for serving it.
    pub async fn next(&mut self) {
        let looked = self.woke.elapsed();
        if looked > Duration::from_micros(100) {
            sleep((RESTS * looked).min(LONGEST_WAIT.max(2 * looked))).await;
        }
        if let Ok(Err(_)) = timeout(LONGEST_WAIT.max(20 * looked), self.head.changed()).await {
            // The store has failed, and the master is about to stop.
            std::future::pending::<()>().await;
        }
        self.woke = Instant::now();
    }
}
