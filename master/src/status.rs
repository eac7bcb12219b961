//! What needs an operator's attention, most urgent first.

use std::collections::{BTreeMap, HashMap};

use certmine_common::name::Handle;
use certmine_common::serial::Serial;
use certmine_common::text::{count, texts};
use certmine_common::time::{Span, Timestamp};
use certmine_proto::{Attention, Status};

use crate::agents::reports::{self, Host, Hosts};
use crate::agents::{Agent, LastSeen, State};
use crate::authority::Ca;
use crate::backup;
use crate::context::Master;
use crate::error::Result;
use crate::groups::Group;
use crate::hub::Hub;
use crate::issuance::inventory::{Issued, Unowned};
use crate::issuance::job::Job;
use crate::issuance::requests::{self, Request};
use crate::rotation::driver;
use crate::rotation::phases::{Rotation, Step};

/// In the order in which they are shown.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
enum Kind {
    CertificateExpiring,
    CertificateRevoked,
    CaExpiring,
    DeploymentFailed,
    OrderFailing,
    GroupHalted,
    MineDiffers,
    PolicyWithoutCa,
    AgentSilent,
    AgentConflict,
    RequestPending,
    AgentPending,
    Rotation,
    BackupOutdated,
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

/// Every kind of thing that can need attention.
pub fn kinds() -> impl Iterator<Item = String> {
    <Kind as clap::ValueEnum>::value_variants().iter().map(Kind::to_string)
}

struct Review<'a> {
    master: &'a Master,
    hub: &'a Hub,
    now: Timestamp,
    status: Status,
    found: Vec<(Kind, String, String)>,
}

pub async fn status(master: &Master, hub: &Hub) -> Result<Status> {
    let status = Status {
        pin: master.pin().await?.to_string(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Status::default()
    };
    let mut review = Review { master, hub, now: Timestamp::now(), status, found: Vec::new() };
    let agents = master.db.list("").await?;
    review.agents(&agents).await?;
    let hosts = Host::among(&master.db, agents).await?;
    review.hosts(&hosts).await?;
    review.backups(&hosts).await?;
    review.unowned_certificates().await?;
    review.requests(&hosts).await?;
    review.cas().await?;
    review.groups().await?;
    review.found.sort();
    let attention = |(kind, subject, message): (Kind, _, _)| Attention {
        kind: kind.to_string(),
        subject,
        message,
    };
    Ok(Status { attention: review.found.into_iter().map(attention).collect(), ..review.status })
}

impl Review<'_> {
    fn note(&mut self, kind: Kind, subject: impl ToString, message: String) {
        self.found.push((kind, subject.to_string(), message));
    }

    fn expiry(&self, not_after: Timestamp) -> String {
        format!(
            "{} {}",
            if not_after < self.now { "expired" } else { "expires" },
            not_after.relative_to(self.now)
        )
    }

    async fn agents(&mut self, agents: &[Agent]) -> Result<()> {
        let silent_after = self.master.config().silent_after;
        self.status.agents = ["pending", "accepted", "rejected", "revoked", "connected"]
            .map(|state| (state.into(), 0))
            .into();
        for Agent { id, state, key, rivals, .. } in agents {
            let is_connected = self.hub.is_connected(id);
            *self.status.agents.entry(state.to_string()).or_default() += 1;
            *self.status.agents.entry("connected".into()).or_default() += u64::from(is_connected);
            if !rivals.is_empty() && matches!(state, State::Pending | State::Accepted) {
                let message = format!(
                    "{} claim this ID; see `certmine agent show {id}`",
                    count(rivals.len() + 1, "key")
                );
                self.note(Kind::AgentConflict, id, message);
            } else if *state == State::Pending {
                self.note(
                    Kind::AgentPending,
                    id,
                    format!("waits for `certmine agent accept {id}`"),
                );
            }
            if *state == State::Accepted && !is_connected {
                let seen = self.master.db.get::<LastSeen>(id).await?.map(|seen| seen.at);
                if seen.unwrap_or(key.at) + silent_after <= self.now {
                    let since =
                        seen.map(|seen| format!("was last seen {}", seen.relative_to(self.now)));
                    self.note(
                        Kind::AgentSilent,
                        id,
                        since.unwrap_or_else(|| "has never connected".into()),
                    );
                }
            }
        }
        Ok(())
    }

    async fn hosts(&mut self, hosts: &Hosts) -> Result<()> {
        for (id, host) in hosts {
            if let Some(reported) =
                host.reported.as_ref().filter(|reported| !reported.report.error.is_empty())
            {
                self.note(Kind::DeploymentFailed, id, reported.report.error.clone());
            }
            for declaration in host.declarations() {
                let name = &declaration.name;
                if !declaration.error.is_empty() {
                    self.note(Kind::DeploymentFailed, id, format!("{name}: {}", declaration.error));
                }
                let serials = declaration
                    .serials
                    .iter()
                    .filter(|_| reports::certificate_name(declaration).is_some());
                for serial in serials.filter_map(|serial| serial.parse::<Serial>().ok()) {
                    let Some(issued) = self.master.db.get::<Issued>(serial).await? else {
                        continue;
                    };
                    self.status.certificates_in_place += 1;
                    self.status.certificates_served += u64::from(declaration.served);
                    // Its agent would have renewed it with a third of its life left.
                    if issued.not_after.since(self.now).0 * 4
                        <= issued.not_after.since(issued.issued_at).0
                    {
                        let message = format!(
                            "{name} {} and has not been renewed",
                            self.expiry(issued.not_after)
                        );
                        self.note(Kind::CertificateExpiring, id, message);
                    } else if issued.revoked.is_some() {
                        self.note(
                            Kind::CertificateRevoked,
                            id,
                            format!("{name} still has a revoked certificate in place"),
                        );
                    }
                }
            }
            tokio::task::consume_budget().await;
        }
        Ok(())
    }

    /// Nobody renews those from `cert sign`, so the last for each set of names is shown in time.
    async fn unowned_certificates(&mut self) -> Result<()> {
        let mut last = HashMap::new();
        for Unowned(serial) in self.master.db.list("").await? {
            let issued = self.master.db.get::<Issued>(serial).await?;
            if let Some(issued) =
                issued.filter(|issued| issued.revoked.is_none() && issued.not_after >= self.now)
            {
                last.insert(issued.names.join(", "), issued);
            }
        }
        for (names, issued) in last {
            let notice = Span(issued.not_after.since(issued.issued_at).0 / 3)
                .clamp(Span::days(7), Span::days(30));
            if issued.not_after <= self.now + notice {
                let message = format!(
                    "{names} {}; sign a new request with `certmine cert sign`",
                    self.expiry(issued.not_after)
                );
                self.note(Kind::CertificateExpiring, issued.serial, message);
            }
        }
        Ok(())
    }

    async fn requests(&mut self, hosts: &Hosts) -> Result<()> {
        for Job { id, ca, ask, trouble, is_over, .. } in self.master.db.list("").await? {
            if let Some(trouble) = trouble {
                let fails = if is_over { "cannot clean up" } else { "is held up" };
                let message = format!("the order {id} at the CA {ca} {fails}: {trouble}");
                self.note(Kind::OrderFailing, ask.owner.agent, message);
            }
        }
        for Request { id, ask, state, ca, reason, .. } in self.master.db.list("").await? {
            // A host that has heard of the failure reports it itself.
            let host = hosts.get(&ask.owner.agent);
            let declared = host.and_then(|host| host.certificate(&ask.owner.declaration));
            if let (requests::State::Failed, Some(_), Some(reason)) = (state, &ca, reason)
                && let Some(declared) = declared.filter(|it| !it.absent && it.error.is_empty())
            {
                self.note(
                    Kind::OrderFailing,
                    ask.owner.agent,
                    format!("{}: {reason}", declared.name),
                );
            } else if state == requests::State::Pending && ca.is_none() {
                self.status.pending_requests += 1;
                let names = certmine_common::text::list(&ask.csr.names);
                self.note(
                    Kind::RequestPending,
                    ask.owner.agent,
                    format!("asks for {names}; `certmine request approve {id}`"),
                );
            }
        }
        Ok(())
    }

    async fn cas(&mut self) -> Result<()> {
        let (master, config) = (self.master, self.master.config());
        let cas: BTreeMap<_, _> = master.db.begin("").list::<Ca>("").await?;
        for (name, ca) in &cas {
            let signer = master.keyring.signer(&mut master.db.begin(""), &ca.active).await?;
            let (start, end) =
                (signer.certificate().not_before, signer.end(self.now, Span(u64::MAX)));
            // Clients outside the fleet can take months to get a new root.
            if end <= self.now + Span(end.since(start).0 / 5).clamp(Span::days(90), Span::days(365))
            {
                self.note(
                    Kind::CaExpiring,
                    name,
                    format!("the CA {}; run `certmine ca rotate {name}`", self.expiry(end)),
                );
            }
        }
        let exists =
            |ca: &_| config.outside.contains_key(ca) || cas.contains_key(Handle::as_str(ca));
        for (name, policy) in config.policies.iter().filter(|(_, policy)| !exists(&policy.ca)) {
            self.note(
                Kind::PolicyWithoutCa,
                name,
                format!("the policy's CA does not exist; run `certmine ca create {}`", policy.ca),
            );
        }
        for rotation in master.db.list::<Rotation>("").await? {
            let driver::Standing { rotation: Rotation { ca, phase, .. }, survey, step } =
                driver::look(&master.db, rotation).await?;
            let message = match step {
                Step::AskOperator => format!(
                    "every host has the new root; `certmine ca rotate {ca} --continue` goes on"
                ),
                _ => format!(
                    "its rotation is in {phase} and waits for {}; see `certmine ca rotate {ca} --status`",
                    count(survey.waiting().count(), "host")
                ),
            };
            self.note(Kind::Rotation, ca, message);
        }
        self.status.cas = cas.into_keys().chain(texts(config.outside.keys())).collect();
        Ok(())
    }

    async fn backups(&mut self, hosts: &Hosts) -> Result<()> {
        for (name, ids) in backup::differences::find(&self.master.db, hosts).await? {
            let message = format!(
                "{}, such as {}, kept a version that the restore has lost; put it again, or `certmine mine settle {name}` for the master's",
                count(ids.len(), "host"),
                ids[0]
            );
            self.note(Kind::MineDiffers, name, message);
        }
        for ca in backup::unsaved_cas(&self.master.db).await? {
            self.note(
                Kind::BackupOutdated,
                ca,
                "the CA has a key that is in no backup; run `certmine backup`".into(),
            );
        }
        Ok(())
    }

    async fn groups(&mut self) -> Result<()> {
        let config = self.master.config();
        for (name, group) in self.master.db.begin("").list::<Group>("").await? {
            if let Some((agent, error)) =
                group.halt.filter(|_| config.groups.contains_key(name.as_str()))
            {
                let message = format!(
                    "halted by {agent}: {error}; mend that host, or run `certmine group resume {name}`"
                );
                self.note(Kind::GroupHalted, name, message);
            }
        }
        Ok(())
    }
}
