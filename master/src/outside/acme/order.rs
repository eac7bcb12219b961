//! The steps of one order. Each starts from what the CA says of it now.

use certmine_common::challenge::Challenge;
use certmine_common::invalid;
use certmine_common::material::Material;
use certmine_common::text::{list, quoted};
use certmine_common::time::Span;
use instant_acme::{
    Account, AuthorizationHandle, AuthorizationStatus, ChallengeHandle, ChallengeStatus,
    ChallengeType, Error, Identifier, NewOrder, OrderStatus,
};

use super::config::identifier;
use super::{Acme, Fault, renewal_id, words};
use crate::outside::ca::{Order, Progress, Step};
use crate::outside::{Failure, dns};

/// A DNS service that fails this often in a row is taken to be misconfigured.
const DNS_TRIES: u32 = 4;

const AT_ONCE: Span = Span(0);

impl Acme<'_> {
    pub(super) async fn step(
        &mut self,
        order: &Order,
        progress: &mut Progress,
    ) -> Result<Step, Fault> {
        let account = self.account().await?;
        let Some(url) = progress.handle.clone() else {
            progress.handle = Some(self.place(&account, order).await?);
            return Ok(Step::Pending("the order is placed".into(), AT_ONCE));
        };
        let mut theirs = account.order(url).await?;
        let pause = self.last().retry_after.unwrap_or_default().max(Span(1));
        let validating =
            || Step::Pending(format!("pending: it validates {}", list(&order.csr.names)), pause);
        let status = theirs.state().status;
        progress.is_submitted |= matches!(status, OrderStatus::Processing | OrderStatus::Valid);
        Ok(match status {
            OrderStatus::Pending if progress.is_announced => validating(),
            OrderStatus::Pending => match self.prove(&mut theirs, order, progress).await? {
                Some(step) => step,
                None => validating(),
            },
            OrderStatus::Ready => {
                theirs.finalize_csr(&order.der).await?;
                progress.is_submitted = true;
                let pause = self.last().retry_after.unwrap_or(AT_ONCE);
                Step::Pending("processing: it has the CSR".into(), pause)
            }
            OrderStatus::Processing => Step::Pending("processing: it has the CSR".into(), pause),
            OrderStatus::Valid => {
                let pem = theirs.certificate().await?.unwrap_or_default();
                Step::Issued(Material::read(pem.as_bytes())?.certificates)
            }
            OrderStatus::Invalid => Step::Refused(why_invalid(&mut theirs).await?),
        })
    }

    /// Returns the order's URL.
    async fn place(&self, account: &Account, order: &Order) -> Result<String, Fault> {
        let identifiers = order.csr.names.iter().map(identifier).collect::<Result<Vec<_>, _>>()?;
        let new = || {
            let new = NewOrder::new(&identifiers);
            self.config.profile.iter().fold(new, |new, profile| new.profile(profile))
        };
        if let Some(replaced) = order.replaces.as_ref().and_then(renewal_id) {
            match account.new_order(&new().replaces(replaced)).await.map_err(Fault::from) {
                Ok(placed) => return Ok(placed.url().into()),
                // It may have been placed, for all that is known.
                Err(Fault::Acme(Error::Other(cause))) if cause.is::<Failure>() => {
                    return Err(Error::Other(cause).into());
                }
                Err(fault) if self.last().status.is_server_error() => return Err(fault),
                Err(fault) if fault.kind() == Some("rateLimited") => return Err(fault),
                // It has no ARI, or that certificate is replaced already or another account's.
                Err(_) => {}
            }
        }
        Ok(account.new_order(&new()).await?.url().into())
    }

    /// Notes the open challenges or, once all are on record, has the CA look at them.
    async fn prove(
        &self,
        theirs: &mut instant_acme::Order,
        order: &Order,
        progress: &mut Progress,
    ) -> Result<Option<Step>, Fault> {
        let before = progress.clone();
        let mut authorizations = theirs.authorizations();
        while let Some(mut authorization) = authorizations.next().await.transpose()? {
            match self.open_challenge(&mut authorization) {
                Ok(Some(challenge)) => note(&challenge, order, progress)?,
                Ok(None) => {}
                Err(failure) => return Ok(Some(Step::Refused(failure))),
            }
        }
        if *progress != before {
            return Ok(Some(Step::Pending("its challenges are being set up".into(), AT_ONCE)));
        }
        if let Some(config) = self.config.dns.as_ref().filter(|_| !progress.dns.is_empty()) {
            match dns::present(config, &progress.dns).await {
                Err(failure) if order.setbacks + 1 >= DNS_TRIES => {
                    return Ok(Some(Step::Refused(failure)));
                }
                result => result?,
            }
        }
        let mut authorizations = theirs.authorizations();
        while let Some(mut authorization) = authorizations.next().await.transpose()? {
            if let Some(mut challenge) = self.open_challenge(&mut authorization)? {
                // The CA may have moved on since it was read. The next step sees how it stands.
                challenge.set_ready().await.map_err(|error| self.failure(error.into()))?;
            }
        }
        progress.is_announced = true;
        Ok(None)
    }

    fn open_challenge<'a>(
        &self,
        authorization: &'a mut AuthorizationHandle<'a>,
    ) -> Result<Option<ChallengeHandle<'a>>, Failure> {
        if authorization.status != AuthorizationStatus::Pending {
            return Ok(None);
        }
        let name = quoted(&authorization.identifier().to_string());
        let (kind, shown) = match self.config.dns_for(authorization.identifier().identifier) {
            Some(_) => (ChallengeType::Dns01, "dns-01"),
            None => (ChallengeType::Http01, "http-01"),
        };
        let challenge = authorization.challenge(kind);
        let challenge = challenge.ok_or_else(|| invalid!("it offers no {shown} for {name}"))?;
        Ok(Some(challenge).filter(|challenge| challenge.status == ChallengeStatus::Pending))
    }
}

fn note(
    challenge: &ChallengeHandle<'_>,
    order: &Order,
    progress: &mut Progress,
) -> Result<(), Failure> {
    fn add<T: PartialEq>(all: &mut Vec<T>, one: T) {
        if !all.contains(&one) {
            all.push(one);
        }
    }
    // A CA must not have us prove a name that policy has not seen.
    let (asked, answer) = (challenge.identifier(), challenge.key_authorization());
    if !asked.to_string().parse().is_ok_and(|name| order.csr.names.contains(&name)) {
        Err(invalid!(
            "it asks for proof of {}, which was not ordered",
            quoted(&asked.to_string())
        ))?;
    }
    match (&challenge.r#type, asked.identifier) {
        (ChallengeType::Dns01, Identifier::Dns(domain)) => {
            let name = format!("_acme-challenge.{domain}").parse()?;
            add(&mut progress.dns, dns::Txt { name, value: answer.dns_value() });
        }
        _ => add(&mut progress.http, answer.as_str().parse::<Challenge>()?),
    }
    Ok(())
}

/// The cause of a failed validation is in its challenge, and seldom in the order.
async fn why_invalid(theirs: &mut instant_acme::Order) -> Result<Failure, Fault> {
    let (of_order, mut authorizations) = (theirs.state().error.clone(), theirs.authorizations());
    while let Some(authorization) = authorizations.next().await.transpose()? {
        if let Some(problem) = authorization.challenges.iter().find_map(|it| it.error.as_ref()) {
            let name = quoted(&authorization.identifier().to_string());
            return Ok(Failure::new(format!(
                "the validation of {name} failed: {}",
                words(problem)
            )));
        }
    }
    Ok(Failure::new(of_order.as_ref().map_or_else(|| "the order is invalid".into(), words)))
}
