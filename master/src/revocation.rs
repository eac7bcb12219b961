//! Revoking certificates and agents, and forgetting agents.

use std::collections::{BTreeMap, BTreeSet};

use certmine_common::certificate::{Certificate, describe};
use certmine_common::crl::Crl;
use certmine_common::material::Material;
use certmine_common::mine::MineName;
use certmine_common::name::{AgentId, Handle};
use certmine_common::serial::Serial;
use certmine_common::text::count;
use certmine_common::time::Timestamp;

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
use crate::outside::Failure;
use crate::selection::Selection;
use crate::store::Txn;

type AtCa = Result<(), Failure>;

/// Revocations that commit together with the CRLs that list them, each CRL signed once.
struct Revoking<'a> {
    tx: Txn<'a>,
    cas: BTreeSet<Handle>,
    reason: Reason,
    outcomes: Outcomes,
    /// Of revoked agents, what only an outside CA can revoke.
    outside: Vec<Serial>,
}

impl<'a> Revoking<'a> {
    fn begin(master: &'a Master, actor: &'a str, reason: Reason) -> Self {
        Self {
            tx: master.db.begin(actor),
            cas: BTreeSet::new(),
            reason,
            outcomes: Outcomes::default(),
            outside: Vec::new(),
        }
    }

    /// `at_ca` is what its outside CA has answered, if that was asked.
    async fn serial(&mut self, serial: &Serial, at_ca: Option<&AtCa>) -> Result<Outcome> {
        match Issued::get(&mut self.tx, serial).await? {
            issued @ Issued { revoked: Some((at, reason)), .. } => {
                if self.reason != Reason::KeyCompromise || reason == self.reason {
                    return Outcome::unchanged("already revoked");
                }
                self.certificate(issued, at, self.reason)?;
                Outcome::changed("already revoked; its key is now on record as compromised")
            }
            issued if issued.is_outside() && at_ca != Some(&Ok(())) => {
                let why = at_ca.and_then(|answer| answer.as_ref().err());
                let why = why.map_or("it is not in the configuration", |why| &why.message);
                Err(refused!("not revoked at the CA {}: {why}", issued.ca))
            }
            issued => self
                .certificate(issued, self.tx.now, self.reason)
                .and_then(|()| Outcome::changed("revoked")),
        }
    }

    fn certificate(&mut self, issued: Issued, at: Timestamp, reason: Reason) -> Result<()> {
        let (tx, serial) = (&mut self.tx, issued.serial.clone());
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
        if let Some(key) = issued.keys.first() {
            Revoked { serial, not_after: issued.not_after, at, reason }.add(tx, key);
            self.cas.insert(issued.ca.clone());
        }
        Issued { revoked: Some((at, reason)), ..issued }.save(tx);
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
                if issued.revoked.is_some() || issued.not_after < self.tx.now {
                    continue;
                }
                if issued.is_outside() {
                    self.outside.push(issued.serial);
                } else {
                    self.certificate(issued, self.tx.now, self.reason)?;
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

    /// Revokes again whatever a CRL lists and the store does not. False if no key of `cas` signed it.
    async fn relearn(&mut self, master: &Master, cas: &[Ca], crl: &Crl) -> Result<bool> {
        let mut signers = Vec::new();
        for ca in cas {
            signers.extend(master.keyring.published(&mut self.tx, ca).await?);
        }
        let Some(signer) =
            signers.iter().find(|signer| signer.certificate().public_key.verify(crl.der()).is_ok())
        else {
            return Ok(false);
        };
        let key = &signer.keys[0];
        let known = self.tx.list::<Revoked>(format!("{key}/")).await?;
        for (serial, at, code) in
            crl.entries()?.into_iter().filter(|(serial, ..)| !known.contains_key(serial.as_str()))
        {
            let reason = Reason::from_code(code);
            let issued = self.tx.get::<Issued>(&serial).await?;
            match issued.filter(|issued| issued.keys.first() == Some(key)) {
                Some(Issued { revoked: Some(_), .. }) => {}
                Some(issued) => self.certificate(issued, at, reason)?,
                None => {
                    Event::new("cert.revoked", &serial).with("reason", reason).log(&mut self.tx);
                    Revoked { serial, not_after: signer.certificate().not_after, at, reason }
                        .add(&mut self.tx, key);
                    self.cas.insert(signer.ca.clone());
                }
            }
        }
        Ok(true)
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
    let (config, mut at_cas) = (master.config(), BTreeMap::new());
    for serial in serials {
        if let Some(issued @ Issued { revoked: None, .. }) = master.db.get(serial).await?
            && let Some(ca) = config.outside.get(&issued.ca)
        {
            let certificate = Certificate::from_der(issued.der.to_vec())?;
            let mut ca = ca.connect(master.home(&issued.ca));
            at_cas.insert(serial, ca.revoke(&certificate, reason.code() as u8).await);
        }
    }
    loop {
        let mut revoking = Revoking::begin(master, actor, reason);
        for serial in serials {
            let outcome = revoking.serial(serial, at_cas.get(serial)).await;
            revoking.outcomes.add(serial, outcome)?;
        }
        if let Some(outcomes) = revoking.commit(master).await? {
            return Ok(outcomes);
        }
    }
}

/// Carries over what an imported CA has revoked, in the transaction that imports it. Says whether
/// that has committed.
pub async fn commit_import(
    master: &Master,
    mut tx: Txn<'_>,
    ca: &Handle,
    crls: &[Crl],
) -> Result<bool> {
    let cas = [Ca::get(&mut tx, ca).await?];
    let mut revoking = Revoking { tx, ..Revoking::begin(master, "", Reason::Unspecified) };
    for crl in crls {
        if !revoking.relearn(master, &cas, crl).await? {
            return Err(refused!(
                "this CA did not sign the CRL of {}; publish that one with `certmine mine put`",
                describe(&crl.issuer_der)
            ));
        }
    }
    Ok(revoking.commit(master).await?.is_some())
}

/// Takes back the revocations that a restore has lost, from a host's copy of `crl/NAME` at
/// `revision`. The CRLs' signatures vouch for them, so the host is not trusted. True if the
/// master's entry now says all that the host's does, and is the newer.
pub async fn relearn(
    master: &Master,
    actor: &str,
    ca: &Handle,
    revision: u64,
    crls: &[Crl],
) -> Result<bool> {
    loop {
        let mut revoking = Revoking::begin(master, actor, Reason::Unspecified);
        let cas = Ca::get(&mut revoking.tx, ca).await?.lineage(&mut revoking.tx).await?;
        let mut is_covered = true;
        for crl in crls {
            is_covered &= revoking.relearn(master, &cas, crl).await?;
        }
        if is_covered && mine::get(&master.db, &MineName::crls(ca)).await?.revision <= revision {
            revoking.cas.insert(ca.clone());
        }
        if revoking.commit(master).await?.is_some() {
            return Ok(is_covered);
        }
    }
}

pub async fn revoke_agents(master: &Master, actor: &str, targets: &[Target]) -> Result<Outcomes> {
    let (mut outcomes, _) = revoke_agents_once(master, actor, targets).await?;
    // A certificate may have been signed between the listing of an agent's certificates and the
    // commit that cut it off. No more can be signed now, so a second round leaves none.
    let (_, outside) = revoke_agents_once(master, actor, targets).await?;
    // Last, so that no outage there keeps an agent connected.
    outcomes
        .extend(revoke_certificates(master, actor, &outside, Reason::PrivilegeWithdrawn).await?);
    Ok(outcomes)
}

async fn revoke_agents_once(
    master: &Master,
    actor: &str,
    targets: &[Target],
) -> Result<(Outcomes, Vec<Serial>)> {
    loop {
        let mut revoking = Revoking::begin(master, actor, Reason::PrivilegeWithdrawn);
        for target in targets {
            let outcome = revoking.agent(target).await;
            revoking.outcomes.add(target, outcome)?;
        }
        let outside = std::mem::take(&mut revoking.outside);
        if let Some(outcomes) = revoking.commit(master).await? {
            return Ok((outcomes, outside));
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
