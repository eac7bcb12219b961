//! What the master does by itself: its own certificate, CRLs, rotations and pruning.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use certmine_common::name::Handle;
use tokio::task::JoinHandle;

use super::tls::Credentials;
use crate::api::Api;
use crate::authority::Ca;
use crate::authority::publish::{self, CrlState};
use crate::context::Master;
use crate::error::Result;
use crate::events::MASTER;
use crate::retention;
use crate::rotation::driver;
use crate::rotation::phases::Rotation;

/// Everything here is due by the wall clock, which can step, so it is looked at often.
const TICK: Duration = Duration::from_secs(1);

pub(super) async fn run(api: Api, credentials: Arc<Credentials>) {
    let (master, mut changes) = (api.master, api.hub.ca_changes());
    let (mut drivers, mut last_errors) = (HashMap::new(), Vec::new());
    loop {
        let results = [
            credentials.refresh(&master).await,
            refresh_crls(&master).await.map_err(Into::into),
            start_drivers(&master, &mut drivers).await.map_err(Into::into),
        ];
        let errors: Vec<_> =
            results.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
        errors
            .iter()
            .filter(|error| !last_errors.contains(*error))
            .for_each(|error| tracing::error!("{error}"));
        api.metrics.upkeep_failures.inc_by(errors.len() as u64);
        last_errors = errors;
        drop(tokio::time::timeout(TICK, changes.changed()).await);
    }
}

/// Apart from the rest, since a round can take long.
pub(super) async fn prune(Api { master, hub, metrics }: Api) {
    loop {
        // An event stays until it has woken those whom it concerns.
        let (keep, through) = (master.config().retention, *master.db.0.head().borrow());
        hub.catch_up().await;
        if let Err(error) = retention::prune(&master.db, &keep, through).await {
            metrics.upkeep_failures.inc();
            tracing::error!("cannot prune the store: {error}");
        }
        tokio::time::sleep(keep.interval().duration()).await;
    }
}

pub(super) async fn refresh_crls(master: &Master) -> Result<()> {
    let config = master.config();
    for (name, state) in master.db.begin(MASTER).list::<CrlState>("").await? {
        let mut tx = master.db.begin(MASTER);
        if state.is_due(tx.now, config.crl_lifetime) {
            let ca = Ca::get(&mut tx, &name.parse()?).await?;
            publish::sign_crls(&mut tx, &master.keyring, &config, &ca).await?;
            publish::update_mine(&mut tx, &master.keyring, ca).await?;
            // Whoever got in first has signed them, or else the next tick does.
            let _ = tx.commit().await?;
        }
    }
    Ok(())
}

async fn start_drivers(
    master: &Arc<Master>,
    drivers: &mut HashMap<Handle, JoinHandle<()>>,
) -> Result<()> {
    drivers.retain(|_, driver| !driver.is_finished());
    for Rotation { ca, .. } in master.db.list("").await? {
        let master = master.clone();
        drivers.entry(ca.clone()).or_insert_with(|| {
            tokio::spawn(async move {
                if let Err(error) = driver::drive(&master, &ca).await {
                    tracing::error!(%ca, "the rotation cannot go on for now: {error}");
                }
            })
        });
    }
    Ok(())
}
