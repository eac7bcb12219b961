//! Revoking certificates and agents, and forgetting agents.

use std::collections::BTreeSet;

use certmine_common::certificate::Certificate;
use certmine_common::material::Material;
use certmine_common::name::{AgentId, Handle};
use certmine_common::serial::Serial;
use certmine_common::text::count;

use crate::agents::decide::Target;
use crate::agents::reports::Reported;
use crate::agents::{Agent, LastSeen, State};
use crate::authority::Ca;
use crate::authority::publish::{self, Reason, Revoked};
use crate::context::Master;
use crate::error::{Result, refused};
use crate::events::{Event, Wake};
use crate::issuance::Compromised;
use crate::issuance::inventory::{self, History, Issued};
use crate::issuance::requests::{self, Approved};
use crate::mine::{self, Entry};
use crate::outcome::{Outcome, Outcomes};
use crate::selection::Selection;
use crate::store::Txn;

/// Revocations that commit together with the CRLs that list them, each CRL signed once.
struct Revoking<'a> {
    tx: Txn<'a>,
    cas: BTreeSet<Handle>,
    reason: Reason,
    outcomes: Outcomes,
}

impl<'a> Revoking<'a> {
    fn begin(master: &'a Master, actor: &'a str, reason: Reason) -> Self {
        Self {
            tx: master.db.begin(actor),
            cas: BTreeSet::new(),
            reason,
            outcomes: Outcomes::default(),
        }
    }

    async fn serial(&mut self, serial: &Serial) -> Result<Outcome> {
        match Issued::get(&mut self.tx, serial).await? {
            Issued { revoked: Some(_), .. } => Outcome::unchanged("already revoked"),
            issued => self.certificate(issued).and_then(|()| Outcome::changed("revoked")),
        }
    }

    fn certificate(&mut self, issued: Issued) -> Result<()> {
        let (tx, serial, reason) = (&mut self.tx, issued.serial.clone(), self.reason);
        if reason == Reason::KeyCompromise {
            tx.put(
                Certificate::from_der(issued.der.to_vec())?.public_key.fingerprint(),
                &Compromised(serial.clone()),
            );
        }
        let agent = issued.owner.as_ref().map(|owner| owner.agent.clone());
        if let (Some(agent), Some(scope)) = (&agent, issued.approval) {
            tx.delete::<Approved>(Approved::key(agent, scope));
        }
        Event::new("cert.revoked", &serial)
            .with("reason", reason)
            .waking(agent.map(Wake::Agent))
            .log(tx);
        Revoked { serial, not_after: issued.not_after, at: tx.now, reason }
            .add(tx, &issued.keys[0]);
        self.cas.insert(issued.ca.clone());
        Issued { revoked: Some((tx.now, reason)), ..issued }.save(tx);
        Ok(())
    }

    async fn agent(&mut self, target: &Target) -> Result<Outcome> {
        let agent = target.agent(&mut self.tx).await?;
        if agent.state == State::Pending {
            return Err(refused!(
                "it was never accepted; turn it down with `certmine agent reject {target}`"
            ));
        }
        let mut revoked = 0;
        for latest in inventory::latest(self.tx.db, &Selection::Id(agent.id.clone())).await? {
            let mut history = History(Some(latest));
            while let Some(issued) = history.next(&mut self.tx).await? {
                if issued.revoked.is_none() && issued.not_after >= self.tx.now {
                    self.certificate(issued)?;
                    revoked += 1;
                }
            }
        }
        if agent.state == State::Revoked && revoked == 0 {
            return Outcome::unchanged("already revoked");
        }
        strip(&mut self.tx, &agent.id).await?;
        if agent.state != State::Revoked {
            Event::of_agent("agent.revoked", &target.id)
                .with("reason", self.reason)
                .log(&mut self.tx);
            self.tx.put(&target.id, &Agent { state: State::Revoked, ..agent });
        }
        Outcome::changed(format!("revoked, with {}", count(revoked, "certificate")))
    }

    async fn commit(mut self, master: &Master) -> Result<Option<Outcomes>> {
        for name in &self.cas {
            let ca = Ca::get(&mut self.tx, name).await?;
            publish::sign_crls(&mut self.tx, &master.keyring, &master.config(), &ca).await?;
            publish::update_mine(&mut self.tx, &master.keyring, ca).await?;
        }
        Ok(self.tx.commit().await?.then_some(self.outcomes))
    }
}

pub async fn revoke_certificates(
    master: &Master,
    actor: &str,
    serials: &[Serial],
    reason: Reason,
) -> Result<Outcomes> {
    loop {
        let mut revoking = Revoking::begin(master, actor, reason);
        for serial in serials {
            let outcome = revoking.serial(serial).await;
            revoking.outcomes.add(serial, outcome)?;
        }
        if let Some(outcomes) = revoking.commit(master).await? {
            return Ok(outcomes);
        }
    }
}

pub async fn revoke_agents(master: &Master, actor: &str, targets: &[Target]) -> Result<Outcomes> {
    let outcomes = revoke_agents_once(master, actor, targets).await?;
    // A certificate may have been signed between the listing of an agent's certificates and the
    // commit that cut it off. No more can be signed now, so a second round leaves none.
    revoke_agents_once(master, actor, targets).await?;
    Ok(outcomes)
}

async fn revoke_agents_once(master: &Master, actor: &str, targets: &[Target]) -> Result<Outcomes> {
    loop {
        let mut revoking = Revoking::begin(master, actor, Reason::PrivilegeWithdrawn);
        for target in targets {
            let outcome = revoking.agent(target).await;
            revoking.outcomes.add(target, outcome)?;
        }
        if let Some(outcomes) = revoking.commit(master).await? {
            return Ok(outcomes);
        }
    }
}

/// Frees the ID. Its certificates stay valid and on record.
pub async fn forget(tx: &mut Txn<'_>, target: &Target) -> Result<Outcome> {
    let id = target.agent(tx).await?.id;
    strip(tx, &id).await?;
    tx.delete::<Agent>(&id);
    tx.delete::<Reported>(&id);
    tx.delete::<LastSeen>(&id);
    Event::of_agent("agent.forgotten", &id).log(tx);
    Outcome::changed("forgotten")
}

/// Takes away an agent's requests, its approvals and what it has published.
async fn strip(tx: &mut Txn<'_>, id: &AgentId) -> Result<()> {
    requests::clear(tx, id).await?;
    for entry in tx.list::<Entry>(format!("agent/{id}/")).await?.values() {
        mine::set(tx, &entry.name, &Material::default()).await?;
    }
    Ok(())
}
