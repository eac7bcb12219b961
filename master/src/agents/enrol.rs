//! A key's claim to an ID, and the identity that an accepted key gets.

use std::net::IpAddr;

use certmine_common::certificate::Certificate;
use certmine_common::csr::VerifiedCsr;
use certmine_common::invalid;
use certmine_common::name::{AgentId, Handle, Name};
use certmine_common::time::Timestamp;
use certmine_common::tls::Holder;
use certmine_common::token::Token;

use super::tokens::{self, Grant};
use super::{Agent, Claim, State};
use crate::authority::sign::Blueprint;
use crate::context::Master;
use crate::error::{Result, refused};
use crate::events::Event;
use crate::store::Txn;

/// Further keys are still turned away, but are no longer recorded.
const MAX_RIVALS: usize = 8;

pub enum Answer {
    Identity {
        certificate: Certificate,
        issued_at: Timestamp,
    },
    /// Any state but accepted.
    Is(State),
    /// The ID is another key's.
    Conflict,
}

pub fn claimed_id(csr: &VerifiedCsr) -> Result<&AgentId> {
    match &csr.names[..] {
        [Name::Dns(id)] => Ok(id),
        _ => Err(invalid!("an enrolment must claim one ID, and an ID is a DNS name").into()),
    }
}

pub async fn enrol(
    master: &Master,
    csr: &VerifiedCsr,
    token: Option<&Token>,
    address: IpAddr,
) -> Result<Answer> {
    let (id, config) = (claimed_id(csr)?, master.config());
    if config.is_own_name(id) {
        return Err(refused!(
            "{id} is a name of the master, so no agent can have it; give the agent another with --id"
        ));
    }
    let actor = format!("host:{address}");
    loop {
        let mut tx = master.db.begin(&actor);
        let claim = Claim { fingerprint: csr.public_key.fingerprint(), address, at: tx.now };
        let answer = match settle(&mut tx, id, claim, token).await? {
            Some(State::Accepted) => {
                let blueprint = Blueprint::identity(
                    &Holder::Agent(id.clone()),
                    &csr.public_key,
                    &[],
                    config.identity_lifetime,
                )?;
                let fleet = master.keyring.active(&mut tx, &Handle::fleet()).await?;
                let certificate = master.keyring.sign(&fleet, blueprint, tx.now, None).await?;
                Event::new("identity.issued", id)
                    .with("serial", &certificate.serial)
                    .with("not_after", certificate.not_after)
                    .log(&mut tx);
                Answer::Identity { certificate, issued_at: tx.now }
            }
            Some(state) => Answer::Is(state),
            None => Answer::Conflict,
        };
        if tx.commit().await? {
            return Ok(answer);
        }
    }
}

/// Records the claim, and returns the state of this key, or `None` if the ID is another's.
async fn settle(
    tx: &mut Txn<'_>,
    id: &AgentId,
    claim: Claim,
    token: Option<&Token>,
) -> Result<Option<State>> {
    let known = tx.get::<Agent>(id).await?;
    if let Some(agent) = &known {
        if agent.rejected_keys.contains(&claim.fingerprint) {
            return Ok(Some(State::Rejected));
        }
        // This comes before the token, so that a join whose answer was lost can be repeated.
        if agent.key.fingerprint == claim.fingerprint && agent.state != State::Pending {
            return Ok(Some(agent.state));
        }
    }
    let grant = match token {
        Some(token) => Some(tokens::check(tx, token, id).await?),
        None => None,
    };
    let is_new = known.is_none();
    let mut agent = known.unwrap_or_else(|| Agent {
        id: id.clone(),
        state: State::Pending,
        key: claim.clone(),
        labels: Default::default(),
        rivals: Vec::new(),
        rejected_keys: Vec::new(),
        leave_fleet_key: None,
    });
    let event = |kind| Event::of_agent(kind, id).with("fingerprint", claim.fingerprint);
    if let Some(grant) = grant.filter(|_| agent.state == State::Pending) {
        event("agent.accepted").with("token", grant.id()).log(tx);
        accept_by_token(tx, agent, claim, &grant);
        return Ok(Some(State::Accepted));
    }
    if is_new {
        tx.put(id, &agent);
        event("agent.pending").log(tx);
    }
    if agent.key.fingerprint == claim.fingerprint {
        return Ok(Some(State::Pending));
    }
    if agent.rivals.len() < MAX_RIVALS
        && agent.rivals.iter().all(|rival| rival.fingerprint != claim.fingerprint)
    {
        event("agent.conflict").waking(None).log(tx);
        agent.rivals.push(claim);
        tx.put(id, &agent);
    }
    Ok(None)
}

fn accept_by_token(tx: &mut Txn<'_>, mut agent: Agent, claim: Claim, grant: &Grant) {
    tokens::spend(tx, grant);
    if agent.key.fingerprint != claim.fingerprint {
        // They were set for the other key.
        agent.labels.clear();
        agent.rivals.retain(|rival| rival.fingerprint != claim.fingerprint);
        agent.rivals.push(std::mem::replace(&mut agent.key, claim));
    }
    agent.state = State::Accepted;
    agent.labels.extend(grant.labels.clone());
    tx.put(&agent.id, &agent);
}
