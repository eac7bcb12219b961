//! An admin's decisions on operators.

use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::Handle;

use super::{Operator, Role, Waiting};
use crate::error::{Error, Result, refused};
use crate::events::Event;
use crate::outcome::Outcome;
use crate::store::Txn;

/// Accepting one of several keys that claim a name drops the others.
pub async fn accept(
    tx: &mut Txn<'_>,
    name: &Handle,
    key: Fingerprint,
    role: Role,
) -> Result<Outcome> {
    let revoked_keys = match tx.get::<Operator>(name).await? {
        None => Vec::new(),
        Some(known) if known.revoked_keys.contains(&key) => {
            return Err(refused!("that key is revoked; {name} has to log in with a new one"));
        }
        Some(known) if known.is_revoked() => known.revoked_keys,
        Some(known) if known.key == key => return set_role(tx, name, role).await,
        Some(_) => {
            return Err(refused!(
                "{name} is accepted with another key; to replace it, `certmine operator revoke {name}` first"
            ));
        }
    };
    // Asking for the claim catches a typo. Strangers who fill the list must not keep anyone out.
    let waiting = Waiting::get(tx).await?;
    if !waiting.has(name, key) && !waiting.is_full() {
        return Err(refused!("the key {key} has not claimed {name}; see `certmine operator list`"));
    }
    Waiting::remove(tx, |claimed, _| claimed == name).await?;
    tx.put(name, &Operator { name: name.clone(), key, role, accepted_at: tx.now, revoked_keys });
    Event::new("operator.accepted", name).with("fingerprint", key).with("role", role).log(tx);
    Outcome::changed(format!("accepted as {role}"))
}

pub async fn set_role(tx: &mut Txn<'_>, name: &Handle, role: Role) -> Result<Outcome> {
    match tx.get::<Operator>(name).await? {
        None => Err(unknown(name)),
        Some(operator) if operator.is_revoked() => Err(refused!("{name} is revoked")),
        Some(operator) if operator.role == role => Outcome::unchanged(format!("already {role}")),
        Some(operator) => {
            Event::new("operator.role_changed", name)
                .with("role", role)
                .with("was", operator.role)
                .log(tx);
            tx.put(name, &Operator { role, ..operator });
            Outcome::changed(format!("now {role}"))
        }
    }
}

/// Cuts off the name's key. Where it has none, this drops the claims to it.
pub async fn revoke(tx: &mut Txn<'_>, name: &Handle) -> Result<Outcome> {
    let known = tx.get::<Operator>(name).await?;
    if let Some(mut operator) = known.clone().filter(|operator| !operator.is_revoked()) {
        operator.revoked_keys.push(operator.key);
        tx.put(name, &operator);
        Event::new("operator.revoked", name).with("fingerprint", operator.key).log(tx);
        return Outcome::changed("revoked");
    }
    match (Waiting::remove(tx, |claimed, _| claimed == name).await?, known) {
        (0, None) => Err(unknown(name)),
        (0, Some(_)) => Outcome::unchanged("already revoked"),
        _ => {
            Event::new("operator.rejected", name).log(tx);
            Outcome::changed("no longer pending")
        }
    }
}

fn unknown(name: &Handle) -> Error {
    Error::NotFound(format!("no operator {name} is accepted; see `certmine operator list`"))
}
