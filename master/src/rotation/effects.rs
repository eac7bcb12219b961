//! What entering each phase does to a CA. Each commits together with the phase itself.

use certmine_common::certificate::Certificate;
use certmine_common::name::Handle;
use serde::{Deserialize, Serialize};

use super::phases::{Phase, Rotation};
use crate::authority::publish::{self, Reason, Revoked, SignedCrl};
use crate::authority::{Ca, Keyring};
use crate::context::Master;
use crate::error::Result;
use crate::events::{Event, Wake};
use crate::store::{Record, Txn};

/// Clients follow six intermediates at most, and each rotation adds one.
const MAX_BRIDGED_ROTATIONS: usize = 6;

/// For each rotation of the fleet CA, the old root and the new one as signed by it. The master
/// presents them all, so that a host that knows only an old root or an old pin can still verify it.
#[derive(Default, Serialize, Deserialize)]
pub struct Bridge(pub Vec<[Certificate; 2]>);

impl Record for Bridge {
    const TABLE: &'static str = "bridge";
}

pub(super) async fn enter(
    tx: &mut Txn<'_>,
    master: &Master,
    rotation: &mut Rotation,
    phase: Phase,
) -> Result<()> {
    let mut ca = Ca::get(tx, &rotation.ca).await?;
    let is_leaving_active =
        master.keyring.signer(tx, &ca.active).await?.keys[0] == rotation.leaving;
    match phase {
        Phase::Publish => {}
        Phase::Reissue if is_leaving_active => switch(tx, master, &mut ca).await?,
        Phase::Reissue => {}
        Phase::Retire => withdraw(tx, master, &mut ca, Reason::Superseded).await?,
    }
    if rotation.compromised {
        withdraw(tx, master, &mut ca, Reason::CaCompromise).await?;
    }
    tx.put(&ca.name, &ca);
    if phase != Phase::Reissue || rotation.compromised {
        publish::sign_crls(tx, &master.keyring, &master.config(), &ca).await?;
        let entries = publish::update_mine(tx, &master.keyring, ca).await?;
        rotation.awaited = entries.into_iter().map(|entry| (entry.name, entry.revision)).collect();
    }
    rotation.phase = phase;
    tx.put(&rotation.ca, rotation);
    Event::new(&format!("rotation.{phase}"), &rotation.ca).waking(Wake::Cas).log(tx);
    Ok(())
}

/// Makes the key on standby the one that signs, and has it certify the CAs beneath.
///
/// Those keep their names and keys, so their CRLs stay good for old and new leaves alike.
async fn switch(tx: &mut Txn<'_>, master: &Master, ca: &mut Ca) -> Result<()> {
    let (keyring, config) = (&master.keyring, master.config());
    if let ([old, new], true) = (&keyring.published(tx, ca).await?[..], ca.name.is_fleet()) {
        let mut bridge = tx.get::<Bridge>(Handle::fleet()).await?.unwrap_or_default();
        bridge.0.insert(0, [old.certificate().clone(), old.cross_sign(new.certificate(), tx.now)?]);
        bridge.0.truncate(MAX_BRIDGED_ROTATIONS);
        tx.put(Handle::fleet(), &bridge);
    }
    if let Some(standby) = &mut ca.standby {
        std::mem::swap(standby, &mut ca.active);
    }
    tx.put(&ca.name, ca);
    for mut child in ca.clone().family(tx).await?.into_iter().skip(1) {
        let Some(parent) = &child.parent else { continue };
        let parent = keyring.active(tx, parent).await?;
        child.active =
            keyring.move_under(tx, &child.active, &parent, config.http_url.as_deref()).await?;
        tx.put(&child.name, &child);
    }
    Ok(())
}

/// Destroys the key on standby. An intermediate is in no trust store to be removed from, so its
/// parent revokes it.
async fn withdraw(tx: &mut Txn<'_>, master: &Master, ca: &mut Ca, reason: Reason) -> Result<()> {
    let Some(id) = ca.standby.take() else { return Ok(()) };
    let old = master.keyring.signer(tx, &id).await?;
    let certificates = Keyring::certificates(tx, &id).await?;
    master.keyring.remove(tx, &id);
    tx.delete::<SignedCrl>(&old.keys[0]);
    for serial in tx.list::<Revoked>(format!("{}/", old.keys[0])).await?.keys() {
        tx.delete::<Revoked>(format_args!("{}/{serial}", old.keys[0]));
    }
    if let Some(parent) = &ca.parent {
        for certificate in
            certificates.iter().filter(|certificate| certificate.is_signed_by(&old.path[1]))
        {
            let (serial, not_after) = (certificate.serial.clone(), certificate.not_after);
            Revoked { serial, not_after, at: tx.now, reason }.add(tx, &old.keys[1]);
        }
        let parent = Ca::get(tx, parent).await?;
        publish::sign_crls(tx, &master.keyring, &master.config(), &parent).await?;
        tx.put(&ca.name, ca);
        publish::update_mine(tx, &master.keyring, parent).await?;
    }
    Ok(())
}
