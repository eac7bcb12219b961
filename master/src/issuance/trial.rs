//! What would become of a request, without making it.

use std::net::IpAddr;

use certmine_common::csr;
use certmine_common::key::{KeyType, PrivateKey};
use certmine_common::name::{AgentId, Handle, Name};
use certmine_common::subject::Subject;
use certmine_common::text::{list, texts};
use certmine_proto::PolicyVerdict;

use super::inventory::Owner;
use super::requests::Ask;
use super::{Judged, Route};
use crate::agents::{Agent, State};
use crate::context::Master;
use crate::error::{Error, Result};

/// What is left out is as in an agent's `[cert.NAME]`.
pub struct Trial {
    pub agent: AgentId,
    pub policy: Handle,
    pub names: Vec<Name>,
    pub subject: Option<Subject>,
    /// The address that the agent joined from, if absent.
    pub address: Option<IpAddr>,
}

/// Makes a real CSR with a key that is thrown away, and has it judged as an agent's would be.
pub async fn run(master: &Master, mut trial: Trial) -> Result<PolicyVerdict> {
    let (mut tx, config) = (master.db.begin(""), master.config());
    let (agent, now) = (Agent::get(&mut tx, &trial.agent).await?, tx.now);
    if trial.names.is_empty() {
        trial.names.push(Name::Dns(agent.id.clone()));
    }
    let subject = trial.subject.unwrap_or_else(|| Subject::default_for(&trial.names));
    let key = PrivateKey::generate(KeyType::default())?;
    let csr = csr::create(&key, &subject.without_long_names(&trial.names), &trial.names)?;
    let ask = Ask {
        owner: Owner { agent: trial.agent, declaration: "trial".parse()? },
        policy: trial.policy,
        csr: csr::verify(&csr)?,
        der: csr.into(),
        // Only the host knows, so it is taken to have one.
        web_root: Some(Vec::new()),
        attempt: Default::default(),
        address: trial.address.unwrap_or(agent.key.address).to_canonical(),
    };
    let (id, names) = (&agent.id, list(&ask.csr.names));
    let (verdict, message) = match super::judge(&mut tx, master, &config, &agent, &ask, now).await {
        _ if agent.state != State::Accepted => {
            ("refused", format!("the agent {id} is {}", agent.state))
        }
        Ok(judged) if judged.must_wait => {
            ("approval", format!("{id} would get {names} once an operator has approved"))
        }
        Ok(Judged { route: Route::Outside(ca, _), .. }) => {
            ("granted", format!("{names} would be ordered for {id} from the CA {ca}"))
        }
        Ok(Judged { permit, route: Route::Local(signer), .. }) => {
            let lifetime = signer.end(now, permit.policy().lifetime).since(now);
            ("granted", format!("{id} would get {names} from the CA {}, for {lifetime}", signer.ca))
        }
        Err(Error::Refused(reason) | Error::NotFound(reason)) => ("refused", reason),
        Err(error) => return Err(error),
    };
    Ok(PolicyVerdict {
        verdict: verdict.into(),
        message,
        names: texts(&ask.csr.names),
        subject: ask.csr.subject.to_string(),
        address: ask.address.to_string(),
    })
}
