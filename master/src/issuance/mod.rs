//! From a request to a recorded certificate.

pub mod adoption;
pub mod approvals;
pub mod inventory;
pub mod job;
pub mod pace;
pub mod requests;
pub mod search;
pub mod trial;

use std::sync::Arc;

use certmine_common::certificate::Certificate;
use certmine_common::csr::VerifiedCsr;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::Handle;
use certmine_common::serial::Serial;
use certmine_common::time::{Span, Timestamp};
use serde::{Deserialize, Serialize};

use self::inventory::{Issued, Owner, Slot, Unowned};
use self::job::Job;
use self::requests::{Approved, Ask, Request, State};
use crate::agents::{self, Agent, Peer};
use crate::authority::sign::{Blueprint, Signer};
use crate::config::Config;
use crate::context::Master;
use crate::error::{Error, Result, refused};
use crate::events::{Event, Wake};
use crate::outcome::Outcome;
use crate::outside::ca;
use crate::policy::{self, Approval, Asker, Permit};
use crate::store::{Record, Txn};

pub enum Answer {
    /// With its intermediates.
    Issued(Box<Issued>, Vec<Certificate>),
    /// The ID of a request that waits for an operator.
    Pending(String),
    /// It waits for an outside CA.
    Ordered(Box<(Request, Job)>),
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
        && let Some(intermediates) = issued.intermediates(tx, &master.keyring).await?
    {
        return Ok(Answer::Issued(Box::new(issued), intermediates));
    }

    let Judged { permit, route, approval, must_wait } =
        judge(tx, master, &config, &agent, ask, must_outlast).await?;
    if (must_wait || matches!(route, Route::Outside(..)))
        && let Some(Request { id, state: State::Denied, reason: Some(reason), .. }) =
            Request::open(tx, ask, slot).await?
    {
        return Ok(Answer::Refused(format!("an operator denied the request {id}: {reason}")));
    }
    match route {
        _ if must_wait => Ok(Answer::Pending(Request::queue(tx, ask, slot).await?.id)),
        Route::Local(signer) => {
            let issued =
                issue(tx, master, &config, &signer, &permit, permit.policy().lifetime).await?;
            Request::drop_open(tx, slot);
            let issued = deliver(tx, Issued { approval, ..issued }, ask, slot);
            Ok(Answer::Issued(Box::new(issued), signer.intermediates().to_vec()))
        }
        // Boxed, so that local signing does not carry room for it.
        Route::Outside(name, ca) => Box::pin(order(tx, (name, ca), ask, slot)).await,
    }
}

async fn order(
    tx: &mut Txn<'_>,
    ca: (&Handle, &ca::Config),
    ask: &Ask,
    slot: &mut Slot,
) -> Result<Answer> {
    let (request, mut job) = match Job::find(tx, ca.0, ask, slot).await? {
        Some(found) => found,
        None => Job::start(tx, ca, Request::new(ask, tx.now), slot).await?,
    };
    job.hear(tx, ask);
    Ok(Answer::Ordered(Box::new((request, job))))
}

/// Who makes a certificate.
pub enum Route<'a> {
    /// The master, at once.
    Local(Arc<Signer>),
    /// An outside CA, by way of a [`Job`].
    Outside(&'a Handle, &'a ca::Config),
}

/// A request that its policy grants, and that its CA can sign.
pub struct Judged<'a> {
    permit: Permit<'a>,
    pub route: Route<'a>,
    /// The approval that it needs, if it needs one.
    approval: Option<Fingerprint>,
    /// No operator has given that yet.
    pub must_wait: bool,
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
    let route = if let Some((name, ca)) = config.outside.get_key_value(&permit.policy().ca) {
        let can_answer_http = config.http_listen.is_some() || ask.web_root.is_some();
        ca.admits(&ask.csr, can_answer_http)
            .map_err(|why| refused!("the CA {name} cannot issue this: {why}"))?;
        ensure_uncompromised(tx, &ask.csr).await?;
        Route::Outside(name, ca)
    } else {
        let signer = master.keyring.active(tx, &permit.policy().ca).await?;
        let (ca, ca_end) = (&signer.ca, signer.end(tx.now, Span(u64::MAX)));
        if ca_end <= must_outlast {
            return Err(refused!(
                "a renewal would gain no time, as the CA {ca} expires at {ca_end}; run `certmine ca rotate {ca}`"
            ));
        }
        signer.allows_request(&ask.csr)?;
        Route::Local(signer)
    };
    let approval = (permit.policy().approval == Approval::Manual).then(|| ask.scope());
    let must_wait = match approval {
        Some(scope) => tx.get::<Approved>(Approved::key(&agent.id, scope)).await?.is_none(),
        None => false,
    };
    Ok(Judged { permit, route, approval, must_wait })
}

/// For a request that has waited, since its agent and its policy may have changed meanwhile.
pub async fn judge_again<'a>(
    tx: &mut Txn<'_>,
    master: &Master,
    config: &'a Config,
    ask: &'a Ask,
) -> Result<Judged<'a>> {
    let agent = Agent::get(tx, &ask.owner.agent).await?;
    if agent.state != agents::State::Accepted {
        return Err(refused!("the agent {} is {}", agent.id, agent.state));
    }
    judge(tx, master, config, &agent, ask, Timestamp::default()).await
}

async fn ensure_uncompromised(tx: &mut Txn<'_>, csr: &VerifiedCsr) -> Result<()> {
    match tx.get(csr.public_key.fingerprint()).await? {
        Some(Compromised(serial)) => Err(refused!(
            "this key was revoked as compromised, with the certificate {serial}; make a new one"
        )),
        None => Ok(()),
    }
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
    let ca = ca.unwrap_or(&permit.policy().ca);
    config.ensure_local(ca)?;
    loop {
        let mut tx = master.db.begin(actor);
        let signer = master.keyring.active(&mut tx, ca).await?;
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
    ensure_uncompromised(tx, permit.csr()).await?;
    let blueprint = Blueprint::leaf(permit, lifetime)?;
    let certificate =
        master.keyring.sign(signer, blueprint, tx.now, config.http_url.as_deref()).await?;
    Ok(Issued::new(&certificate, signer, permit.name(), tx.now))
}

/// Records a certificate as the answer to an owner's attempt.
pub fn deliver(tx: &mut Txn<'_>, issued: Issued, ask: &Ask, slot: &Slot) -> Issued {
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

pub fn record(tx: &mut Txn<'_>, issued: &Issued) {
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
