//! From a request to a recorded certificate.

pub mod adoption;
pub mod approvals;
pub mod inventory;
pub mod requests;
pub mod search;
pub mod trial;

use std::sync::Arc;

use certmine_common::csr::VerifiedCsr;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::Handle;
use certmine_common::serial::Serial;
use certmine_common::time::{Span, Timestamp};
use serde::{Deserialize, Serialize};

use self::inventory::{Issued, Owner, Slot, Unowned};
use self::requests::{Approved, Ask, Request};
use crate::agents::{Agent, Peer};
use crate::authority::Ca;
use crate::authority::sign::{Blueprint, Signer};
use crate::config::Config;
use crate::context::Master;
use crate::error::{Error, Result, refused};
use crate::events::{Event, Wake};
use crate::outcome::Outcome;
use crate::policy::{self, Approval, Asker, Permit};
use crate::store::{Record, Txn};

pub enum Answer {
    Issued(Box<Issued>, Arc<Signer>),
    Pending(String),
    Refused(String),
}

/// A key that was revoked as compromised, under its fingerprint. It is never certified again.
#[derive(Serialize, Deserialize)]
pub struct Compromised(pub Serial);

impl Record for Compromised {
    const TABLE: &'static str = "compromised";
}

/// A certificate that cannot end after `must_outlast`, because its CA does not, is refused.
pub async fn answer(
    master: &Master,
    peer: &Peer,
    ask: &Ask,
    must_outlast: Timestamp,
) -> Result<Answer> {
    loop {
        let mut tx = master.db.begin(&peer.actor);
        let mut slot = tx.get::<Slot>(&ask.owner).await?.unwrap_or_default();
        let answer = match decide(&mut tx, master, peer, ask, must_outlast, &mut slot).await {
            Err(Error::Refused(reason) | Error::NotFound(reason)) => {
                if slot.refused.replace(ask.attempt) != Some(ask.attempt) {
                    tx.put(&ask.owner, &slot);
                    Event::new("request.refused", &ask.owner).with("reason", &reason).log(&mut tx);
                }
                Answer::Refused(reason)
            }
            answer => answer?,
        };
        if tx.commit().await? {
            return Ok(answer);
        }
    }
}

async fn decide(
    tx: &mut Txn<'_>,
    master: &Master,
    peer: &Peer,
    ask: &Ask,
    must_outlast: Timestamp,
    slot: &mut Slot,
) -> Result<Answer> {
    let (agent, config) = (peer.agent(tx).await?, master.config());
    if slot.answered == Some(ask.attempt)
        && let Some(serial) = &slot.latest
        && let Some(issued) =
            tx.get::<Issued>(serial).await?.filter(|issued| issued.not_after > tx.now)
        && Ca::get(tx, &issued.ca).await?.issuers().any(|id| *id == issued.issuer)
    {
        let signer = master.keyring.signer(tx, &issued.issuer).await?;
        return Ok(Answer::Issued(Box::new(issued), signer));
    }

    let Judged { permit, signer, approval, must_wait } =
        judge(tx, master, &config, &agent, ask, must_outlast).await?;
    if must_wait {
        let request = Request::queue(tx, ask, slot).await?;
        return Ok(match request.reason {
            Some(reason) => {
                Answer::Refused(format!("an operator denied the request {}: {reason}", request.id))
            }
            None => Answer::Pending(request.id),
        });
    }
    let issued = issue(tx, master, &config, &signer, &permit, permit.policy().lifetime).await?;
    Request::drop_open(tx, slot);
    Ok(Answer::Issued(Box::new(deliver(tx, Issued { approval, ..issued }, ask, slot)), signer))
}

/// A request that its policy grants, and that its CA can sign.
struct Judged<'a> {
    permit: Permit<'a>,
    signer: Arc<Signer>,
    /// The approval that it needs, if it needs one.
    approval: Option<Fingerprint>,
    /// No operator has given that yet.
    must_wait: bool,
}

/// Decides an accepted agent's request, and `policy test`'s. It writes nothing.
async fn judge<'a>(
    tx: &mut Txn<'_>,
    master: &Master,
    config: &'a Config,
    agent: &Agent,
    ask: &'a Ask,
    must_outlast: Timestamp,
) -> Result<Judged<'a>> {
    let asker = Asker { id: &agent.id, labels: &agent.labels, address: Some(ask.address) };
    let permit = policy::permit(&config.policies, &ask.policy, &ask.csr, Some(&asker))?;
    let signer = master.keyring.active(tx, &permit.policy().ca).await?;
    let (ca, ca_end) = (&signer.ca, signer.end(tx.now, Span(u64::MAX)));
    if ca_end <= must_outlast {
        return Err(refused!(
            "a renewal would gain no time, as the CA {ca} expires at {ca_end}; run `certmine ca rotate {ca}`"
        ));
    }
    let approval = (permit.policy().approval == Approval::Manual).then(|| ask.scope());
    let must_wait = match approval {
        Some(scope) => tx.get::<Approved>(Approved::key(&agent.id, scope)).await?.is_none(),
        None => false,
    };
    Ok(Judged { permit, signer, approval, must_wait })
}

/// Signs someone else's request for an operator, whose command is its own approval.
pub async fn sign_foreign(
    master: &Master,
    actor: &str,
    csr: &VerifiedCsr,
    policy: &Handle,
    ca: Option<&Handle>,
    lifetime: Option<Span>,
) -> Result<Issued> {
    let config = master.config();
    let permit = policy::permit(&config.policies, policy, csr, None)?;
    loop {
        let mut tx = master.db.begin(actor);
        let signer = master.keyring.active(&mut tx, ca.unwrap_or(&permit.policy().ca)).await?;
        let issued = issue(
            &mut tx,
            master,
            &config,
            &signer,
            &permit,
            lifetime.unwrap_or(permit.policy().lifetime),
        )
        .await?;
        tx.put(&issued.serial, &Unowned(issued.serial.clone()));
        record(&mut tx, &issued);
        if tx.commit().await? {
            return Ok(issued);
        }
    }
}

/// The one place where a leaf is signed. It writes nothing.
async fn issue(
    tx: &mut Txn<'_>,
    master: &Master,
    config: &Config,
    signer: &Arc<Signer>,
    permit: &Permit<'_>,
    lifetime: Span,
) -> Result<Issued> {
    if signer.ca.is_fleet() {
        return Err(refused!("the fleet CA signs only the master and its agents; name another CA"));
    }
    if let Some(Compromised(serial)) = tx.get(permit.csr().public_key.fingerprint()).await? {
        return Err(refused!(
            "this key was revoked as compromised, with the certificate {serial}; make a new one"
        ));
    }
    let blueprint = Blueprint::leaf(permit, lifetime)?;
    let certificate =
        master.keyring.sign(signer, blueprint, tx.now, config.http_url.as_deref()).await?;
    Ok(Issued::new(&certificate, signer, permit.name(), tx.now))
}

/// Records a certificate as the answer to an owner's attempt.
fn deliver(tx: &mut Txn<'_>, issued: Issued, ask: &Ask, slot: &Slot) -> Issued {
    let issued = Issued { owner: Some(ask.owner.clone()), previous: slot.latest.clone(), ..issued };
    tx.put(
        &ask.owner,
        &Slot {
            latest: Some(issued.serial.clone()),
            answered: Some(ask.attempt),
            refused: None,
            request: None,
        },
    );
    record(tx, &issued);
    issued
}

fn record(tx: &mut Txn<'_>, issued: &Issued) {
    issued.save(tx);
    Event::new("cert.issued", &issued.serial)
        .with("ca", &issued.ca)
        .with("policy", &issued.policy)
        .with("names", issued.names.join(", "))
        .log(tx);
}

/// Tells a certificate's agent to replace it now.
pub async fn order_renewal(tx: &mut Txn<'_>, serial: &Serial) -> Result<Outcome> {
    let issued = Issued::get(tx, serial).await?;
    let Some(Owner { agent, declaration }) = issued.owner.clone() else {
        return Err(refused!(
            "no agent holds it; sign its request again with `certmine cert sign`"
        ));
    };
    if issued.superseded {
        return Outcome::unchanged("already replaced");
    }
    let message = format!("{agent} is to renew cert.{declaration}");
    if issued.renew {
        return Outcome::unchanged(message);
    }
    Issued { renew: true, ..issued }.save(tx);
    Event::new("cert.renewal_ordered", serial)
        .with("agent", &agent)
        .waking(Wake::Agent(agent))
        .log(tx);
    Outcome::changed(message)
}
