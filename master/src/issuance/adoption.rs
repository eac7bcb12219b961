//! Putting on record a certificate that a host already has.

use certmine_common::certificate::Certificate;

use super::inventory::{Issued, Slot, Unowned};
use super::job::Watch;
use super::requests::Ask;
use super::{Answer, Compromised};
use crate::agents::Peer;
use crate::authority::Ca;
use crate::authority::publish::{CrlState, Reason, Revoked};
use crate::authority::sign::BACKDATING;
use crate::context::Master;
use crate::error::{Error, Result, refused};
use crate::events::Event;
use crate::outside::anchors::Chain;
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
    let (ca, issued_at) = (&permit.policy().ca, certificate.not_before + BACKDATING);
    let (new, intermediates, chain) = if config.outside.contains_key(ca) {
        let mut chains = Chain::all(tx.db, ca).await?.into_iter();
        let chain = chains.find(|chain| certificate.is_signed_by(chain.issuer()));
        let chain = chain.ok_or_else(|| refused!("the CA {ca} has never sent its issuer"))?;
        let new = Issued::under(certificate, ca, chain.id(), permit.name(), issued_at);
        (new, chain.intermediates.clone(), Some(chain))
    } else {
        let local = Ca::get(tx, ca).await?;
        let mut signers = master.keyring.published(tx, &local).await?.into_iter();
        let signer = signers.find(|signer| certificate.is_signed_by(signer.certificate()));
        let signer = signer.ok_or_else(|| refused!("the CA {ca} did not sign it"))?;
        let new = Issued::new(certificate, &signer, permit.name(), issued_at);
        (new, signer.intermediates().to_vec(), None)
    };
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
            return Ok(Answer::Issued(Box::new(known), intermediates));
        }
        // From `cert sign`. The host has its key, and renews it from now on.
        Some(known @ Issued { owner: None, .. }) => {
            Issued { policy: permit.name().clone(), ..known }
        }
        Some(_) => return Err(refused!("it is on record for someone else")),
        None => new,
    };
    // Every revocation rewrites this, so none can pass the record by.
    tx.get::<CrlState>(ca).await?;
    let revoked = match issued.keys.first() {
        Some(key) => tx.get::<Revoked>(format!("{key}/{serial}")).await?,
        None => None,
    };
    let revoked = revoked.map(|entry| (entry.at, entry.reason));
    if let (None, Some(Compromised(other))) =
        (revoked, tx.get(certificate.public_key.fingerprint()).await?)
    {
        return Err(refused!("its key was revoked as compromised, with the certificate {other}"));
    }
    if matches!(revoked, Some((_, Reason::KeyCompromise))) {
        tx.put(certificate.public_key.fingerprint(), &Compromised(serial.clone()));
    }
    if let Some(chain) = chain {
        chain.keep(tx, ca, certificate.not_after).await?;
        Watch(serial.clone()).schedule(tx, tx.now);
    }
    tx.delete::<Unowned>(serial);
    let slot = tx.get::<Slot>(&ask.owner).await?.unwrap_or_default();
    // This makes no approval. It lets a revocation end one that covers the certificate.
    let approval = Some(ask.scope());
    let issued = Issued {
        owner: Some(ask.owner.clone()),
        previous: slot.latest.clone(),
        revoked,
        approval,
        ..issued
    };
    tx.put(&ask.owner, &Slot { latest: Some(serial.clone()), answered: None, ..slot });
    issued.save(tx);
    Event::new("cert.adopted", serial)
        .with("ca", ca)
        .with("names", issued.names.join(", "))
        .log(tx);
    Ok(Answer::Issued(Box::new(issued), intermediates))
}
