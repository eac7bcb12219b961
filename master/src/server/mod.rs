//! The running master: its listeners and its background work.

mod listen;
mod monitor;
mod tls;
mod upkeep;
mod web;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use certmine_common::systemd;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::tls::Credentials;
use crate::api::Api;
use crate::config::Config;
use crate::context::Master;
use crate::hub::Hub;
use crate::jobs;
use crate::state_dir::StateDir;

/// Serves until SIGTERM or SIGINT, or until the store fails.
pub async fn serve(config_path: &Path) -> Result<()> {
    let (hangup, mut terminate, mut interrupt) = (
        signal(SignalKind::hangup())?,
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    // Each agent holds a connection, and the usual soft limit is 1024.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let config = Config::load(config_path)?;
    StateDir(&config.state_dir).become_owner()?;
    let master = Arc::new(Master::open(config).await?);
    let api =
        Api { hub: Hub::new(&master.db).await?, master: master.clone(), metrics: Arc::default() };
    let config = master.config();
    let credentials = Arc::new(Credentials::new(&master).await?);
    upkeep::refresh_crls(&master).await?;

    let agents = listen::bind(config.listen)?;
    let web = config.http_listen.map(|address| listen::bind(Some(address))).transpose()?;
    let monitor = config.metrics_listen.map(|address| listen::bind(Some(address))).transpose()?;
    let operators = listen::bind_socket(StateDir(&config.state_dir))
        .context("cannot open the operators' socket")?;
    tracing::info!(address = %agents.local_addr()?, pin = %master.pin().await?, "serving");

    tokio::spawn(listen::serve_agents(agents, api.clone(), credentials.clone()));
    tokio::spawn(listen::serve_operators(operators, api.clone()));
    tokio::spawn(jobs::run(master.clone(), api.hub.ca_changes()));
    tokio::spawn(jobs::follow_advice(master.clone()));
    if let Some(listener) = web {
        tokio::spawn(web::serve(listener, master));
    }
    if let Some(listener) = monitor {
        tokio::spawn(monitor::serve(listener, api.clone()));
    }
    tokio::spawn(upkeep::prune(api.clone()));
    tokio::spawn(upkeep::run(api.clone(), credentials));
    tokio::spawn(reload_on(hangup, config_path.to_owned(), api.clone()));
    systemd::ready();
    tokio::select! {
        failure = tokio::spawn(async move { api.hub.run().await }) => match failure?? {},
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

/// A configuration that does not load leaves the last one in force.
async fn reload_on(mut hangup: Signal, path: std::path::PathBuf, api: Api) {
    while hangup.recv().await.is_some() {
        let old = api.master.config();
        match systemd::reloading(|| Config::load(&path)) {
            Err(error) => tracing::error!("the configuration was not reloaded: {error}"),
            Ok(new)
                if (new.listen, new.http_listen, new.metrics_listen, &new.state_dir)
                    != (old.listen, old.http_listen, old.metrics_listen, &old.state_dir) =>
            {
                tracing::error!(
                    "the configuration was not reloaded: a change of `listen`, `http_listen`, `metrics_listen` or `state_dir` needs a restart"
                );
            }
            Ok(new) if let Err(error) = api.master.check(&new).await => {
                tracing::error!("the configuration was not reloaded: {error}");
            }
            Ok(new) => {
                api.master.config.store(Arc::new(new));
                api.hub.wake_all();
                tracing::info!("reloaded the configuration");
            }
        }
    }
}
