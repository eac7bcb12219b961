//! An operator's decisions on requests.

use certmine_common::text::printable;

use super::inventory::{Issued, Slot};
use super::requests::{Approved, Request, State};
use crate::agents::{self, Agent};
use crate::context::Master;
use crate::error::{Error, Result, refused};
use crate::events::Wake;
use crate::outcome::Outcome;
use crate::policy::{self, Asker};
use crate::store::Txn;

/// Signs the request, so that the certificate is there when its agent asks again.
pub async fn approve(tx: &mut Txn<'_>, master: &Master, id: &str) -> Result<Outcome> {
    let request = Request::get(tx, id).await?;
    if request.state == State::Issued {
        return Outcome::unchanged("already issued");
    }
    let issued = match sign(tx, master, &request).await {
        Err(Error::Refused(reason) | Error::NotFound(reason)) => {
            Request { state: State::Failed, reason: Some(reason.clone()), ..request }
                .save(tx, "request.failed");
            return Err(Error::Refused(reason));
        }
        issued => issued?,
    };
    let (ask, scope) = (&request.ask, request.ask.scope());
    let slot = tx.get::<Slot>(&ask.owner).await?.unwrap_or_default();
    let issued = super::deliver(tx, Issued { approval: Some(scope), ..issued }, ask, &slot);
    tx.put(Approved::key(&ask.owner.agent, scope), &Approved(request.id.clone()));
    let message =
        format!("issued {} to {} for {}", issued.serial, ask.owner.agent, issued.names.join(", "));
    Request { state: State::Issued, reason: None, serial: Some(issued.serial), ..request }
        .save(tx, "request.approved");
    Outcome::changed(message)
}

/// The agent and the policy may have changed while the request waited, so both are checked again.
async fn sign(tx: &mut Txn<'_>, master: &Master, Request { ask, .. }: &Request) -> Result<Issued> {
    let (agent, config) = (Agent::get(tx, &ask.owner.agent).await?, master.config());
    if agent.state != agents::State::Accepted {
        return Err(refused!("the agent {} is {}", agent.id, agent.state));
    }
    let asker = Asker { id: &agent.id, labels: &agent.labels, address: Some(ask.address) };
    let permit = policy::permit(&config.policies, &ask.policy, &ask.csr, Some(&asker))?;
    let signer = master.keyring.active(tx, &permit.policy().ca).await?;
    super::issue(tx, master, &config, &signer, &permit, permit.policy().lifetime).await
}

pub async fn deny(tx: &mut Txn<'_>, id: &str, reason: &str) -> Result<Outcome> {
    let request = Request::get(tx, id).await?;
    match request.state {
        State::Denied => Outcome::unchanged("already denied"),
        State::Issued => Err(refused!(
            "it is issued; `certmine request withdraw` ends its approval, and `certmine cert revoke` its certificate"
        )),
        State::Pending | State::Failed => {
            let reason = if reason.is_empty() {
                "no reason was given".into()
            } else {
                printable(reason, 500)
            };
            Request { state: State::Denied, reason: Some(reason), ..request }
                .save(tx, "request.denied");
            Outcome::changed("denied")
        }
    }
}

/// Takes back an approval, so that the next renewal waits, or a denial, so that the agent asks anew.
pub async fn withdraw(tx: &mut Txn<'_>, id: &str) -> Result<Outcome> {
    let request = Request::get(tx, id).await?;
    let agent = &request.ask.owner.agent;
    let approval = Approved::key(agent, request.ask.scope());
    let message = match request.state {
        State::Pending => {
            return Err(refused!(
                "nothing has been decided; `certmine request deny {}` turns it down",
                request.id
            ));
        }
        State::Issued if tx.get::<Approved>(&approval).await?.is_none() => {
            return Outcome::unchanged("its approval has already ended");
        }
        State::Issued => {
            tx.delete::<Approved>(approval);
            "withdrawn; the certificate stays valid, and its next renewal waits for approval"
        }
        State::Denied | State::Failed => {
            tx.delete::<Request>(&request.id);
            "withdrawn; the agent may ask again"
        }
    };
    request.event("request.withdrawn").waking(Wake::Agent(agent.clone())).log(tx);
    Outcome::changed(message)
}
