//! Many agents in this process: the real daemon on a real connection each, with files in memory.

use std::future::pending;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use certmine_agent::config::{Config, DEFAULT_STATE_DIR};
use certmine_agent::daemon::{self, Wake, Wakes};
use certmine_agent::disk::Disk;
use certmine_agent::join::Applicant;
use certmine_common::config::Sources;
use certmine_common::time::Timestamp;
use certmine_tests::Master;
use futures_util::stream::{self, StreamExt};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::runtime::Runtime;

use crate::memory::MemoryDisk;

pub const CERTIFICATE: &str = "/ssl/host.crt";
pub const BUNDLE: &str = "/ssl/peers.pem";
const DECLARATIONS: &str = r#"
[cert.host]
key_file = "/ssl/host.key"
cert_file = "/ssl/host.crt"

[bundle.peers]
file = "/ssl/peers.pem"
from = ["mine:ca/main", "mine:partners/*"]
"#;

/// Dropping it ends the agents.
pub struct Simulator {
    runtime: Runtime,
    config: Config,
    disks: Vec<Arc<MemoryDisk>>,
}

impl Simulator {
    pub fn new(master: &Master, agents: usize) -> Self {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("the limit of open files");
        assert!(agents as u64 + 200 <= most, "{most} open files are too few; raise `ulimit -Hn`");
        setrlimit(Resource::RLIMIT_NOFILE, most, most).expect("a process may go up to its limit");
        let text = format!("master = ['{}']\n{DECLARATIONS}", master.port);
        let config = Config::parse(&Sources::from_texts([(text, "agent.toml".into())]));
        Self {
            runtime: Runtime::new().expect("a runtime"),
            config: config.expect("a valid configuration"),
            disks: (0..agents).map(|_| Arc::default()).collect(),
        }
    }

    pub fn id(index: usize) -> String {
        format!("host-{index}.example.com")
    }

    /// Has each ask once, as `join --pin` does.
    pub fn ask_to_join(&self, master: &Master) {
        let pin = master.pin().parse().expect("a pin");
        let ask = |(index, disk): (usize, &Arc<MemoryDisk>)| {
            let (disk, master) = (disk.clone(), self.config.masters[0].clone());
            self.runtime.spawn(async move {
                let (id, state_dir) = (Self::id(index).parse()?, Path::new(DEFAULT_STATE_DIR));
                let applicant = Applicant { disk: &*disk, state_dir, master, id, pin, token: None };
                applicant.prepare().await?;
                applicant.ask().await
            })
        };
        let asked = stream::iter(self.disks.iter().enumerate()).map(ask).buffer_unordered(64);
        self.runtime.block_on(asked.for_each(async |answer| {
            answer.expect("no panic").expect("the master takes the claim");
        }));
    }

    /// Starts every daemon at once.
    pub fn start(&self) {
        for disk in &self.disks {
            let daemon = daemon::run(self.config.clone(), disk.clone(), Timer);
            self.runtime.spawn(async { daemon.await.expect("the daemon keeps running") });
        }
    }

    /// One file of every host, empty where it is missing.
    pub fn read(&self, file: &str) -> impl Iterator<Item = String> {
        self.disks.iter().map(move |disk| {
            String::from_utf8_lossy(&disk.read(Path::new(file)).unwrap_or_default()).into()
        })
    }
}

/// A host on which nothing happens but the passing of time.
struct Timer;

impl Wakes for Timer {
    async fn next(&mut self, deadline: Option<Timestamp>) -> Result<Wake> {
        let Some(deadline) = deadline else { return pending().await };
        let seconds = (deadline.0 - Timestamp::now().0).max(0).unsigned_abs();
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        Ok(Wake::Look)
    }
}
