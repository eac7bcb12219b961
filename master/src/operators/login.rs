//! A key's claim to an operator's name, and the identity that an accepted key gets.

use std::net::IpAddr;

use certmine_common::certificate::Certificate;
use certmine_common::csr::VerifiedCsr;
use certmine_common::invalid;
use certmine_common::name::Handle;
use certmine_common::tls::Holder;

use super::{Operator, Role, Waiting};
use crate::agents::Claim;
use crate::authority::sign::Blueprint;
use crate::context::Master;
use crate::error::{Error, Result};
use crate::events::Event;

/// `None` while the key waits for an admin.
///
/// Every remote command begins here, so an identity is no event: it grants nothing by itself.
pub async fn login(
    master: &Master,
    csr: &VerifiedCsr,
    address: IpAddr,
) -> Result<Option<(Certificate, Role)>> {
    let Some(holder @ Holder::Operator(name)) = &Holder::named(&csr.names) else {
        return Err(invalid!("a login must claim one operator's name").into());
    };
    let (key, actor) = (csr.public_key.fingerprint(), format!("host:{address}"));
    loop {
        let mut tx = master.db.begin(&actor);
        match tx.get::<Operator>(name).await? {
            Some(operator) if operator.revoked_keys.contains(&key) => {
                return Err(Error::Denied(format!("the operator {name} is revoked")));
            }
            Some(operator) if operator.key == key => {
                let lifetime = master.config().identity_lifetime;
                let blueprint = Blueprint::identity(holder, &csr.public_key, &[], lifetime)?;
                let fleet = master.keyring.active(&mut tx, &Handle::fleet()).await?;
                let identity = master.keyring.sign(&fleet, blueprint, tx.now, None).await?;
                return Ok(Some((identity, operator.role)));
            }
            _ => {}
        }
        let mut waiting = Waiting::get(&mut tx).await?;
        if !waiting.has(name, key) && !waiting.is_full() {
            waiting.0.push((name.clone(), Claim { fingerprint: key, address, at: tx.now }));
            tx.put(Waiting::KEY, &waiting);
            Event::new("operator.pending", name).with("fingerprint", key).log(&mut tx);
        }
        if tx.commit().await? {
            return Ok(None);
        }
    }
}
