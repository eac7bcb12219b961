//! An operator's decisions on requests.

use certmine_common::text::{list, printable};

use super::inventory::{Issued, Slot};
use super::job::Job;
use super::pace::Pace;
use super::requests::{Approved, Request, State};
use super::{Judged, Route};
use crate::context::Master;
use crate::error::{Error, Result, refused};
use crate::events::Wake;
use crate::outcome::Outcome;
use crate::store::Txn;

/// Signs the request, so that the certificate is there when its agent asks again, or orders it.
pub async fn approve(tx: &mut Txn<'_>, master: &Master, id: &str) -> Result<Outcome> {
    let request = Request::get(tx, id).await?;
    match (request.state, &request.ca) {
        (State::Issued, _) => return Outcome::unchanged("already issued"),
        (State::Pending, Some(ca)) => {
            return Outcome::unchanged(format!("already with the CA {ca}"));
        }
        (_, Some(_)) => {
            return Err(refused!(
                "its order has ended; `certmine request withdraw {}` lets the agent ask again",
                request.id
            ));
        }
        _ => {}
    }
    match grant(tx, master, request.clone()).await {
        Err(Error::Refused(reason) | Error::NotFound(reason)) => {
            Request { state: State::Failed, reason: Some(reason.clone()), ..request }
                .save(tx, "request.failed");
            Err(Error::Refused(reason))
        }
        message => {
            let Request { id, ask, .. } = request;
            tx.put(Approved::key(&ask.owner.agent, ask.scope()), &Approved(id));
            Outcome::changed(message?)
        }
    }
}

async fn grant(tx: &mut Txn<'_>, master: &Master, request: Request) -> Result<String> {
    let (config, ask) = (master.config(), &request.ask.clone());
    let Judged { permit, route, .. } = super::judge_again(tx, master, &config, ask).await?;
    let mut slot = tx.get::<Slot>(&ask.owner).await?.unwrap_or_default();
    let (agent, names) = (&ask.owner.agent, list(&ask.csr.names));
    match route {
        Route::Local(signer) => {
            let lifetime = permit.policy().lifetime;
            let issued = super::issue(tx, master, &config, &signer, &permit, lifetime).await?;
            let Issued { serial, .. } =
                super::deliver(tx, Issued { approval: Some(ask.scope()), ..issued }, ask, &slot);
            Request { state: State::Issued, reason: None, serial: Some(serial.clone()), ..request }
                .save(tx, "request.approved");
            Ok(format!("issued {serial} to {agent} for {names}"))
        }
        Route::Outside(name, ca) => {
            let (request, _) = Job::start(tx, (name, ca), request, &mut slot).await?;
            request.event("request.approved").waking(Wake::Agent(agent.clone())).log(tx);
            Ok(format!("ordered {names} from the CA {name} for {agent}"))
        }
    }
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
            if request.ca.is_some() {
                tx.delete::<Approved>(Approved::key(&request.ask.owner.agent, request.ask.scope()));
            }
            Request { state: State::Denied, reason: Some(reason), ..request }
                .save(tx, "request.denied");
            Outcome::changed("denied")
        }
    }
}

/// Takes back an approval, so that the next renewal waits, or a denial or a failure, so that the
/// agent asks anew.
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
            if let Some(key) = request.ca.as_ref().map(|ca| request.ask.pace_key(ca))
                && let Some(mut pace) = tx.get::<Pace>(&key).await?
            {
                pace.lift();
                tx.put(key, &pace);
            }
            tx.delete::<Request>(&request.id);
            "withdrawn; the agent may ask again"
        }
    };
    request.event("request.withdrawn").waking(Wake::Agent(agent.clone())).log(tx);
    Outcome::changed(message)
}
