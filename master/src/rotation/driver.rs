//! Moves rotations on. All of a rotation's state is in the store, so this resumes anywhere.

use std::time::Duration;

use certmine_common::name::Handle;
use certmine_common::time::Timestamp;
use tokio::time::Instant;

use super::effects;
use super::phases::{Order, Phase, Rotation, Step, Survey};
use crate::agents::Agent;
use crate::agents::reports::Host;
use crate::authority::sign::KeyId;
use crate::context::Master;
use crate::error::Result;
use crate::events::{Event, MASTER, Wake};
use crate::issuance::{self, inventory, inventory::Issued};
use crate::store::{Db, Txn};
use crate::watch::Changes;

/// The most orders in one transaction.
const BATCH: usize = 500;

/// Where a rotation stands.
pub struct Standing {
    pub rotation: Rotation,
    pub survey: Survey,
    pub step: Step,
}

impl Standing {
    /// A reload command may only send a signal, so a host can report before its service has acted.
    /// The fleet CA has no services, and a compromised key waits for none.
    fn needs_grace(&self) -> bool {
        !self.rotation.ca.is_fleet() && !self.rotation.compromised
    }
}

pub async fn look(db: &Db, rotation: Rotation) -> Result<Standing> {
    let now = Timestamp::now();
    let is_reissue = rotation.phase == Phase::Reissue && !rotation.ca.is_fleet();
    let certificates =
        if is_reissue { under(db, &rotation.leaving, now).await? } else { Vec::new() };
    let survey = rotation.survey(&Host::all(db).await?, &certificates, now);
    Ok(Standing { step: rotation.next(&survey), rotation, survey })
}

/// The unexpired certificates under a key, without their DER.
pub(super) async fn under(db: &Db, key: &KeyId, now: Timestamp) -> Result<Vec<Issued>> {
    let (mut pages, mut found) = (inventory::ending(db, Some(now), None), Vec::new());
    while let Some(page) = pages.next().await? {
        let wanted = page.into_iter().filter(|issued| issued.keys.contains(key));
        found.extend(wanted.map(|issued| Issued { der: Default::default(), ..issued }));
    }
    Ok(found)
}

/// Takes every step that the evidence allows. `None` means that no rotation is under way any more.
///
/// It stops before a step that has to wait for the services, unless `rested` is the rotation as it
/// stood when that wait began.
pub async fn advance(
    master: &Master,
    ca: &Handle,
    rested: Option<&Rotation>,
) -> Result<Option<Standing>> {
    loop {
        let mut tx = master.db.begin(MASTER);
        let Some(rotation) = tx.get::<Rotation>(ca).await? else { return Ok(None) };
        let mut standing = look(&master.db, rotation).await?;
        match standing.step {
            Step::Wait | Step::AskOperator => return Ok(Some(standing)),
            Step::Enter(_) if standing.needs_grace() && rested != Some(&standing.rotation) => {
                return Ok(Some(standing));
            }
            Step::Enter(phase) => {
                effects::enter(&mut tx, master, &mut standing.rotation, phase).await?
            }
            Step::Finish => {
                tx.delete::<Rotation>(ca);
                Event::new("rotation.ended", ca).waking(Wake::Cas).log(&mut tx);
            }
        }
        // Whether this or another caller took the step, the next round finds it taken.
        let _ = tx.commit().await?;
    }
}

/// Runs a rotation to its end.
pub async fn drive(master: &Master, ca: &Handle) -> Result<()> {
    let (mut changes, mut rested) = (Changes::new(&master.db), None);
    while let Some(Standing { rotation, survey, step }) =
        advance(master, ca, rested.take().as_ref()).await?
    {
        if let Step::Enter(_) = step {
            tokio::time::sleep(Duration::from_secs(master.config().reload_grace.0)).await;
            (changes, rested) = (Changes::new(&master.db), Some(rotation));
        } else if survey.orders.is_empty() {
            changes.next().await;
        } else {
            give_orders(master, &rotation, &survey.orders).await?;
            changes = Changes::new(&master.db);
        }
    }
    Ok(())
}

/// Gives the orders at the rotation's rate, and stops early when the rotation changes.
pub async fn give_orders(master: &Master, rotation: &Rotation, orders: &[Order]) -> Result<()> {
    let size =
        if rotation.rate == 0 { BATCH } else { (rotation.rate as usize / 10).clamp(1, BATCH) };
    for batch in orders.chunks(size) {
        let started = Instant::now();
        loop {
            let mut tx = master.db.begin(MASTER);
            if tx.get::<Rotation>(&rotation.ca).await?.as_ref() != Some(rotation) {
                return Ok(());
            }
            for order in batch {
                give(&mut tx, order, &rotation.leaving).await?;
            }
            if tx.commit().await? {
                break;
            }
        }
        let share = Duration::from_secs(batch.len() as u64).checked_div(rotation.rate);
        tokio::time::sleep_until(started + share.unwrap_or_default()).await;
    }
    Ok(())
}

async fn give(tx: &mut Txn<'_>, order: &Order, leaving: &KeyId) -> Result<()> {
    match order {
        Order::Certificate(serial) => issuance::order_renewal(tx, serial).await.map(drop),
        Order::Identity(id) => {
            if let Some(agent) = tx.get::<Agent>(id).await? {
                tx.put(id, &Agent { leave_fleet_key: Some(leaving.clone()), ..agent });
                Event::of_agent("identity.renewal_ordered", id).log(tx);
            }
            Ok(())
        }
    }
}
