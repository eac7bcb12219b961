//! From what is on disk to an open session, by way of a fresh identity where one is needed.

use anyhow::anyhow;
use certmine_common::endpoint::Endpoint;
use certmine_common::random;
use certmine_common::time::Timestamp;
use certmine_common::tls::Trust;
use certmine_proto::Interest;
use tonic::{Code, Status};

use super::enrol::connect;
use super::{Enrolment, Session, Trouble, explain};
use crate::state::{Entry, Grant, Identity, Mine};

/// All that connecting needs. It writes nothing: the next pass stores what the session brings.
pub(crate) struct Dial {
    pub(crate) masters: Vec<Endpoint>,
    pub(crate) identity: Identity,
    pub(crate) trust: Trust,
    pub(crate) interest: Interest,
    /// Get a new identity even if this one is young.
    pub(crate) should_renew: bool,
    /// Let the master hold its answer until an operator has accepted this host.
    pub(crate) should_wait: bool,
}

impl Dial {
    /// Tries each master, starting at any, so that a fleet spreads over them.
    pub(crate) async fn open(mut self) -> Result<Session, Trouble> {
        let start = usize::from(u16::from_ne_bytes(random::bytes())) % self.masters.len().max(1);
        self.masters.rotate_left(start);
        let mut errors = Vec::new();
        for master in &self.masters {
            match self.open_at(master).await {
                Err(Trouble::Away(error)) => errors.push(error),
                decided => return decided,
            }
        }
        errors.sort();
        Err(Trouble::Away(errors.join("; ")))
    }

    async fn open_at(&self, master: &Endpoint) -> Result<Session, Trouble> {
        let lost =
            |status| anyhow!("cannot sync with the master at {master}: {}", explain(&status));
        let is_young = |grant: &&Grant| !self.should_renew && Timestamp::now() < grant.renews_at();
        if let Some(grant) = self.identity.grant.as_ref().filter(is_young) {
            match self.sync(master, &self.trust, grant).await? {
                Ok(session) if !session.orders.renew_identity => return Ok(session),
                Err(status) if status.code() == Code::DeadlineExceeded => Err(lost(status))?,
                // TLS 1.3 shows a refused client certificate only as a failed first call.
                _ => {}
            }
        }
        let (trust, identity, should_wait) = (&self.trust, &self.identity, self.should_wait);
        let enrolled =
            Enrolment { master, trust, identity, token: None, should_wait }.send().await?;
        let known = self.interest.revisions.get(Mine::fleet_name().as_str());
        let trust = match known < Some(&enrolled.fleet.revision) {
            true => &Trust::Roots(Entry::received(&enrolled.fleet)?.roots()?),
            false => trust,
        };
        let mut session = self.sync(master, trust, &enrolled.grant).await?.map_err(lost)?;
        session.enrolled = Some(enrolled);
        Ok(session)
    }

    /// The outer error is from connecting, and the inner one from the first call.
    async fn sync(
        &self,
        master: &Endpoint,
        trust: &Trust,
        grant: &Grant,
    ) -> anyhow::Result<Result<Session, Status>> {
        let channel =
            connect(master, trust, Some((&self.identity.key, &grant.certificate))).await?;
        Ok(Session::open(channel, self.interest.clone(), grant.renews_at()).await)
    }
}
