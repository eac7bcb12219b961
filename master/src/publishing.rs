//! What agents put in the mine, each under `agent/ID/`.

use certmine_common::material::Material;
use certmine_common::mine::{MAX_PUBLISHED, MineName};
use certmine_common::name::Handle;
use certmine_common::time::Timestamp;
use certmine_common::{Invalid, invalid};

use crate::agents::Peer;
use crate::context::Master;
use crate::error::{Error, Result};
use crate::mine::{self, Entry};

pub async fn publish(master: &Master, peer: &Peer, name: &Handle, content: &[u8]) -> Result<()> {
    let entry = MineName::published_by(&peer.id, name);
    loop {
        let mut tx = master.db.begin(&peer.actor);
        let (agent, config) = (peer.agent(&mut tx).await?, master.config());
        let rule = config.publications.get(name).ok_or_else(|| {
            Error::Denied(format!("the master's configuration has no [publish.{name}]"))
        })?;
        rule.admits(&peer.asker(&agent)).map_err(|why| {
            Error::Denied(format!("[publish.{name}] does not admit {}: {why}", peer.id))
        })?;
        let material = read(content, tx.now)?;
        mine::settle(&mut tx, &entry, &material).await?;
        if tx.commit().await? {
            return Ok(());
        }
    }
}

/// Needs no rule, so that a host can take back what an earlier rule let it publish.
pub async fn withdraw(master: &Master, peer: &Peer, name: &Handle) -> Result<()> {
    let entry = MineName::published_by(&peer.id, name);
    loop {
        let mut tx = master.db.begin(&peer.actor);
        peer.agent(&mut tx).await?;
        if tx.get::<Entry>(&entry).await?.is_some() {
            mine::settle(&mut tx, &entry, &Material::default()).await?;
        }
        if tx.commit().await? {
            return Ok(());
        }
    }
}

fn read(content: &[u8], now: Timestamp) -> Result<Material, Invalid> {
    if content.len() > MAX_PUBLISHED {
        return Err(invalid!("it is larger than the limit of {} KiB", MAX_PUBLISHED >> 10));
    }
    Ok(mine::publishable(content, now)?.0)
}
