//! Putting on record a certificate that a host already has.

use certmine_common::certificate::Certificate;

use super::inventory::{Issued, Slot, Unowned};
use super::requests::Ask;
use super::{Answer, Compromised};
use crate::agents::Peer;
use crate::authority::Ca;
use crate::authority::publish::{CrlState, Revoked};
use crate::authority::sign::BACKDATING;
use crate::context::Master;
use crate::error::{Error, Result, refused};
use crate::events::Event;
use crate::policy;
use crate::store::Txn;

/// This grants nothing: the CA has signed the certificate already, and no approval comes of it.
pub async fn adopt(
    master: &Master,
    peer: &Peer,
    ask: &Ask,
    certificate: &Certificate,
) -> Result<Answer> {
    loop {
        let mut tx = master.db.begin(&peer.actor);
        let answer = match record(&mut tx, master, peer, ask, certificate).await {
            Err(Error::Refused(reason) | Error::NotFound(reason)) => {
                return Ok(Answer::Refused(reason));
            }
            answer => answer?,
        };
        if tx.commit().await? {
            return Ok(answer);
        }
    }
}

async fn record(
    tx: &mut Txn<'_>,
    master: &Master,
    peer: &Peer,
    ask: &Ask,
    certificate: &Certificate,
) -> Result<Answer> {
    let (agent, config, csr) = (peer.agent(tx).await?, master.config(), &ask.csr);
    let is_same = (&certificate.public_key, &certificate.names, certificate.is_ca)
        == (&csr.public_key, &csr.names, csr.asks_for_ca)
        && certificate.subject().is_ok_and(|subject| subject == csr.subject);
    if !is_same {
        return Err(refused!(
            "the request is not for the certificate's own key, subject and names"
        ));
    }
    let permit = policy::permit(&config.policies, &ask.policy, csr, Some(&peer.asker(&agent)))?;
    let ca = Ca::get(tx, &permit.policy().ca).await?;
    let signers = master.keyring.published(tx, &ca).await?;
    let signer = signers.into_iter().find(|signer| certificate.is_signed_by(signer.certificate()));
    let signer = signer.ok_or_else(|| refused!("the CA {} did not sign it", ca.name))?;
    if certificate.not_after < tx.now {
        return Err(refused!("it expired at {}", certificate.not_after));
    }

    let serial = &certificate.serial;
    let issued = match tx.get::<Issued>(serial).await? {
        Some(known) if known.der != certificate.der() => {
            return Err(refused!("another certificate is on record with its serial"));
        }
        Some(Issued { revoked: Some(_), owner: None, .. }) => {
            return Err(refused!("it is revoked"));
        }
        Some(Issued { superseded: true, .. }) => return Err(refused!("it has been replaced")),
        Some(known) if known.owner.as_ref() == Some(&ask.owner) => {
            return Ok(Answer::Issued(Box::new(known), signer));
        }
        // From `cert sign`. The host has its key, and renews it from now on.
        Some(known @ Issued { owner: None, .. }) => {
            Issued { policy: permit.name().clone(), ..known }
        }
        Some(_) => return Err(refused!("it is on record for someone else")),
        None => {
            Issued::new(certificate, &signer, permit.name(), certificate.not_before + BACKDATING)
        }
    };
    // Every revocation rewrites this, so none can pass the record by.
    tx.get::<CrlState>(&ca.name).await?;
    let revoked = tx
        .get::<Revoked>(format!("{}/{serial}", signer.keys[0]))
        .await?
        .map(|entry| (entry.at, entry.reason));
    if let (None, Some(Compromised(other))) =
        (revoked, tx.get(certificate.public_key.fingerprint()).await?)
    {
        return Err(refused!("its key was revoked as compromised, with the certificate {other}"));
    }
    tx.delete::<Unowned>(serial);
    let slot = tx.get::<Slot>(&ask.owner).await?.unwrap_or_default();
    let issued =
        Issued { owner: Some(ask.owner.clone()), previous: slot.latest.clone(), revoked, ..issued };
    tx.put(&ask.owner, &Slot { latest: Some(serial.clone()), answered: None, ..slot });
    issued.save(tx);
    Event::new("cert.adopted", serial)
        .with("ca", &ca.name)
        .with("names", issued.names.join(", "))
        .log(tx);
    Ok(Answer::Issued(Box::new(issued), signer))
}
