//! The calls that the `certmine` command makes.

use std::time::Duration;

use certmine_common::material::Material;
use certmine_common::mine::MineName;
use certmine_common::name::{AgentId, Handle, Name};
use certmine_common::serial::Serial;
use certmine_common::text::quoted;
use certmine_common::time::{Span, Timestamp};
use certmine_common::{csr, invalid};
use certmine_proto::operators_server::Operators;
use certmine_proto::rotation_order::Action;
use certmine_proto::{self as proto, Changes, Claims, Decision, Empty, Named, Names};
use tokio::time::{Instant, timeout_at};
use tonic::Request;

use super::access::Called;
use super::{Api, Reply, Stream, cas, parse, parse_all, parse_optional, reply, stream, views};
use crate::agents::decide::{self, Target};
use crate::agents::reports::{Host, Reported};
use crate::agents::{self, Agent, tokens};
use crate::authority::Ca;
use crate::authority::create::{Draft, Origin};
use crate::backup::{Export, differences};
use crate::error::{Error, Result, refused};
use crate::issuance::inventory::Issued;
use crate::issuance::search::{Filter, Search};
use crate::issuance::trial::{self, Trial};
use crate::issuance::{self, approvals, requests};
use crate::operators::{self, Waiting};
use crate::outcome::{Outcomes, for_each_target};
use crate::progress::Goal;
use crate::rotation::{self, driver};
use crate::selection::Selection;
use crate::{audit, events, groups, mine, revocation, status, watch};

#[tonic::async_trait]
impl Operators for Api {
    type WaitStream = Stream<proto::Progress>;
    type ListCertificatesStream = Stream<proto::CertificateList>;
    type BackupStream = Stream<proto::BackupPart>;
    type ListEventsStream = Stream<proto::EventList>;

    async fn get_status(&self, _: Request<Empty>) -> Reply<proto::Status> {
        reply(status::status(&self.master, &self.hub).await?)
    }

    async fn wait(&self, request: Request<proto::Goal>) -> Reply<Self::WaitStream> {
        let proto::Goal { what, timeout_seconds } = request.into_inner();
        let db = &self.master.db;
        let changes = watch::Changes::new(db);
        let goal =
            match what.ok_or_else(|| Error::from(invalid!("there is nothing to wait for")))? {
                proto::goal::What::Entry(entry) => {
                    Goal::entry(db, parse(&entry.name)?, entry.revision).await?
                }
                proto::goal::What::Renewal(serials) => Goal::renewal(parse_all(&serials.names)?),
                proto::goal::What::Rotation(ca) => Goal::Rotation(parse(&ca)?),
            };
        let deadline = Instant::now() + Duration::from_secs(timeout_seconds.min(Span::days(365).0));
        stream(Some((self.clone(), goal, changes, deadline, true)), |state| async move {
            let Some((api, mut goal, mut changes, deadline, is_first)) = state else {
                return Ok(None);
            };
            if !is_first {
                drop(timeout_at(deadline, changes.next()).await);
            }
            let is_late = Instant::now() >= deadline;
            let progress = goal.look(&api.master.db, is_late).await?;
            let last = progress.is_over || is_late;
            let waiting = progress
                .waiting
                .iter()
                .filter(|_| last)
                .map(|(id, reason)| api.waiter(id, reason))
                .collect();
            let message = proto::Progress {
                total: progress.total as u64,
                done: progress.done as u64,
                waiting,
                last,
            };
            Ok(Some((message, (!last).then_some((api, goal, changes, deadline, false)))))
        })
    }

    async fn list_agents(&self, request: Request<proto::AgentFilter>) -> Reply<proto::AgentList> {
        let globs: Vec<Selection> = parse_all(&request.into_inner().globs)?;
        let prefix = if let [only] = &globs[..] { only.prefix() } else { "" };
        let mut agents = Vec::new();
        for agent in self.master.db.list::<Agent>(prefix).await? {
            if globs.is_empty() || globs.iter().any(|glob| glob.matches(agent.id.as_str())) {
                agents.push(self.agent_view(agent).await?);
            }
        }
        reply(proto::AgentList { agents })
    }

    async fn get_agent(&self, request: Request<Named>) -> Reply<proto::AgentDetails> {
        let agent =
            Agent::get(&mut self.master.db.begin(""), &parse(&request.into_inner().name)?).await?;
        let report =
            self.master.db.get::<Reported>(&agent.id).await?.map(|reported| reported.report);
        reply(proto::AgentDetails { agent: Some(self.agent_view(agent).await?), report })
    }

    async fn accept_agents(&self, request: Request<Claims>) -> Reply<Changes> {
        let (actor, targets) = targets(request)?;
        for_each_target!(self.master.db, &actor, &targets, |tx, target| decide::accept(
            &mut tx, target
        )
        .await)
        .and_then(changes)
    }

    async fn reject_agents(&self, request: Request<Claims>) -> Reply<Changes> {
        let (actor, targets) = targets(request)?;
        for_each_target!(self.master.db, &actor, &targets, |tx, target| decide::reject(
            &mut tx, target
        )
        .await)
        .and_then(changes)
    }

    async fn revoke_agents(&self, request: Request<Claims>) -> Reply<Changes> {
        let (actor, targets) = targets(request)?;
        changes(revocation::revoke_agents(&self.master, &actor, &targets).await?)
    }

    async fn forget_agents(&self, request: Request<Claims>) -> Reply<Changes> {
        let (actor, targets) = targets(request)?;
        for_each_target!(self.master.db, &actor, &targets, |tx, target| revocation::forget(
            &mut tx, target
        )
        .await)
        .and_then(changes)
    }

    async fn label_agents(&self, request: Request<proto::Labelling>) -> Reply<Changes> {
        let (actor, proto::Labelling { ids, set, remove }) = request.by_operator()?;
        let (ids, set, remove) = (
            parse_all::<AgentId>(&ids)?,
            agents::labels(set).map_err(Error::from)?,
            parse_all(&remove)?,
        );
        for_each_target!(self.master.db, &actor, &ids, |tx, id| decide::label(
            &mut tx, id, &set, &remove
        )
        .await)
        .and_then(changes)
    }

    async fn create_token(&self, request: Request<proto::NewToken>) -> Reply<proto::CreatedToken> {
        let (actor, new) = request.by_operator()?;
        let labels = agents::labels(new.labels).map_err(Error::from)?;
        let (token, grant) = tokens::create(
            &self.master,
            &actor,
            parse(&new.pattern)?,
            new.uses,
            parse(&new.ttl)?,
            labels,
        )
        .await?;
        reply(proto::CreatedToken { token: token.expose(), details: Some(views::token(grant)) })
    }

    async fn list_tokens(&self, _: Request<Empty>) -> Reply<proto::TokenList> {
        let mut grants = self.master.db.list::<tokens::Grant>("").await?;
        grants.sort_by_key(|grant| grant.expires);
        reply(proto::TokenList { tokens: grants.into_iter().map(views::token).collect() })
    }

    async fn revoke_tokens(&self, request: Request<Names>) -> Reply<Changes> {
        let (actor, Names { names }) = request.by_operator()?;
        for_each_target!(self.master.db, &actor, &names, |tx, id| tokens::revoke(&mut tx, id).await)
            .and_then(changes)
    }

    async fn list_requests(&self, _: Request<Empty>) -> Reply<proto::RequestList> {
        let mut stored = self.master.db.list::<requests::Request>("").await?;
        stored.sort_by_key(|request| (request.state, request.created));
        let mut requests = Vec::new();
        for request in stored {
            requests.push(self.request_view(request).await?);
        }
        reply(proto::RequestList { requests })
    }

    async fn get_request(&self, request: Request<Named>) -> Reply<proto::Request> {
        let request =
            requests::Request::get(&mut self.master.db.begin(""), &request.into_inner().name)
                .await?;
        reply(self.request_view(request).await?)
    }

    async fn approve_requests(&self, request: Request<Decision>) -> Reply<Changes> {
        let (actor, Decision { ids, .. }) = request.by_operator()?;
        for_each_target!(self.master.db, &actor, &ids, |tx, id| approvals::approve(
            &mut tx,
            &self.master,
            id
        )
        .await)
        .and_then(changes)
    }

    async fn deny_requests(&self, request: Request<Decision>) -> Reply<Changes> {
        let (actor, Decision { ids, reason }) = request.by_operator()?;
        for_each_target!(self.master.db, &actor, &ids, |tx, id| approvals::deny(
            &mut tx, id, &reason
        )
        .await)
        .and_then(changes)
    }

    async fn withdraw_requests(&self, request: Request<Decision>) -> Reply<Changes> {
        let (actor, Decision { ids, .. }) = request.by_operator()?;
        for_each_target!(self.master.db, &actor, &ids, |tx, id| approvals::withdraw(&mut tx, id)
            .await)
        .and_then(changes)
    }

    async fn list_certificates(
        &self,
        request: Request<proto::CertificateFilter>,
    ) -> Reply<Self::ListCertificatesStream> {
        let asked = request.into_inner();
        let filter = Filter {
            agents: parse_optional(&asked.agent)?,
            ca: parse_optional(&asked.ca)?,
            expiring: parse_optional(&asked.expiring)?,
            states: asked.states.iter().map(|state| choice(state)).collect::<Result<_>>()?,
            renewable: asked.renewable,
        };
        if let Some(ca) = &filter.ca
            && !self.master.config().outside.contains_key(ca)
        {
            Ca::get(&mut self.master.db.begin(""), ca).await?;
        }
        stream(Search::new(&self.master.db, filter).await?, |mut search| async move {
            let page =
                search.next().await?.map(|page| page.into_iter().map(views::certificate).collect());
            Ok(page.map(|certificates| (proto::CertificateList { certificates }, search)))
        })
    }

    async fn get_certificate(&self, request: Request<Named>) -> Reply<proto::CertificateDetails> {
        let issued =
            Issued::get(&mut self.master.db.begin(""), &parse(&request.into_inner().name)?).await?;
        reply(self.certificate_details(issued).await?)
    }

    async fn sign_certificate(
        &self,
        request: Request<proto::ForeignRequest>,
    ) -> Reply<proto::CertificateDetails> {
        let (actor, asked) = request.by_operator()?;
        let mut csr = csr::verify(&asked.csr).map_err(Error::from)?;
        for name in parse_all::<Name>(&asked.names)? {
            if !csr.names.contains(&name) {
                csr.names.push(name);
            }
        }
        if csr.names.is_empty() && !csr.asks_for_ca {
            return Err(refused!(
                "the request has no name, and its CN cannot be one; give one with --name"
            )
            .into());
        }
        let (policy, ca, lifetime) =
            (parse(&asked.policy)?, parse_optional(&asked.ca)?, parse_optional(&asked.lifetime)?);
        let issued =
            issuance::sign_foreign(&self.master, &actor, &csr, &policy, ca.as_ref(), lifetime)
                .await?;
        reply(self.certificate_details(issued).await?)
    }

    async fn revoke_certificates(&self, request: Request<proto::Revocation>) -> Reply<Changes> {
        let (actor, proto::Revocation { serials, reason }) = request.by_operator()?;
        changes(
            revocation::revoke_certificates(
                &self.master,
                &actor,
                &parse_all(&serials)?,
                choice(&reason)?,
            )
            .await?,
        )
    }

    async fn renew_certificates(&self, request: Request<Names>) -> Reply<Changes> {
        let (actor, Names { names }) = request.by_operator()?;
        let mut all = Changes::default();
        // In batches, since agents that renew meanwhile would keep one large transaction from committing.
        for serials in parse_all::<Serial>(&names)?.chunks(500) {
            let outcomes: Result<_> =
                for_each_target!(self.master.db, &actor, serials, |tx, serial| {
                    issuance::order_renewal(&mut tx, serial).await
                });
            all.changes.extend(Changes::from(outcomes?).changes);
        }
        reply(all)
    }

    async fn list_cas(&self, _: Request<Empty>) -> Reply<proto::CaList> {
        let mut cas = Vec::new();
        for ca in self.master.db.list("").await? {
            cas.push(self.ca_view(ca).await?);
        }
        for (name, ca) in &self.master.config().outside {
            cas.push(self.outside_view(name, ca).await?);
        }
        reply(proto::CaList { cas })
    }

    async fn get_ca(&self, request: Request<Named>) -> Reply<proto::Ca> {
        let name: Handle = parse(&request.into_inner().name)?;
        reply(match self.master.config().outside.get(&name) {
            Some(ca) => self.outside_view(&name, ca).await?,
            None => self.ca_view(Ca::get(&mut self.master.db.begin(""), &name).await?).await?,
        })
    }

    async fn create_ca(&self, request: Request<proto::NewCa>) -> Reply<proto::Ca> {
        let (actor, new) = request.by_operator()?;
        let (name, parent) = (parse(&new.name)?, parse_optional::<Handle>(&new.parent)?);
        let draft = Draft::new(&name, parent.is_none(), cas::options(new.options)?).await?;
        reply(self.add_ca(&actor, &name, &Origin::Made { draft, parent }, &[]).await?)
    }

    async fn request_ca(&self, request: Request<proto::NewCa>) -> Reply<proto::CaRequest> {
        let (actor, new) = request.by_operator()?;
        let request = self
            .request_key(&actor, &parse(&new.name)?, cas::options(new.options)?, new.successor)
            .await?;
        reply(proto::CaRequest {
            pem: certmine_common::pem::encode("CERTIFICATE REQUEST", &request),
        })
    }

    async fn import_ca(&self, request: Request<proto::CaImport>) -> Reply<proto::Ca> {
        let (actor, proto::CaImport { name, files }) = request.by_operator()?;
        let (import, crls) = cas::files(files.unwrap_or_default())?;
        reply(self.add_ca(&actor, &parse(&name)?, &Origin::Imported(import), &crls).await?)
    }

    async fn rotate_ca(&self, request: Request<proto::RotationOrder>) -> Reply<proto::Rotation> {
        let (actor, order) = request.by_operator()?;
        let (ca, action) = (parse(&order.ca)?, order.action());
        let command = rotation::Command {
            start: Some(cas::options(order.options)?).filter(|_| action == Action::Start),
            successor: order.successor.map(cas::files).transpose()?,
            confirm: order.auto_continue || action == Action::Continue,
            abort: action == Action::Abort,
            compromised: order.compromised,
            skip: order.skip,
            rate: order.rate,
        };
        rotation::command(&self.master, &actor, &ca, &command).await?;
        reply(self.rotation_view(&ca, driver::advance(&self.master, &ca, None).await?))
    }

    async fn plan_rotation(&self, request: Request<Named>) -> Reply<proto::RotationPlan> {
        reply(proto::RotationPlan {
            changes: rotation::plan::plan(&self.master, &parse(&request.into_inner().name)?)
                .await?,
        })
    }

    async fn list_mine(&self, _: Request<Empty>) -> Reply<proto::EntryList> {
        reply(proto::EntryList {
            entries: self.master.db.list("").await?.iter().map(views::entry).collect(),
        })
    }

    async fn get_entry(&self, request: Request<Named>) -> Reply<proto::EntryContent> {
        let entry = mine::get(&self.master.db, &parse(&request.into_inner().name)?).await?;
        if entry.is_deleted() {
            return Err(Error::NotFound(format!(
                "{} was deleted at {}",
                entry.name,
                entry.updated()
            ))
            .into());
        }
        reply(proto::EntryContent {
            entry: Some(views::entry(&entry)),
            pem: String::from_utf8_lossy(&entry.content).into(),
        })
    }

    async fn put_entry(&self, request: Request<proto::NewEntry>) -> Reply<proto::EntryChange> {
        let (actor, new) = request.by_operator()?;
        let (material, warnings) =
            mine::publishable(&new.content, Timestamp::now()).map_err(Error::from)?;
        let (entry, changed) =
            mine::edit(&self.master.db, &actor, &parse(&new.name)?, &material).await?;
        reply(proto::EntryChange { entry: Some(views::entry(&entry)), changed, warnings })
    }

    async fn delete_entry(&self, request: Request<Named>) -> Reply<proto::EntryChange> {
        let (actor, Named { name }) = request.by_operator()?;
        let name = mine::get(&self.master.db, &parse(&name)?).await?.name;
        let (entry, changed) =
            mine::edit(&self.master.db, &actor, &name, &Material::default()).await?;
        reply(proto::EntryChange {
            entry: Some(views::entry(&entry)),
            changed,
            warnings: Vec::new(),
        })
    }

    async fn settle_entries(&self, request: Request<Names>) -> Reply<Changes> {
        let (actor, Names { names }) = request.by_operator()?;
        let (db, names) = (&self.master.db, parse_all::<MineName>(&names)?);
        let found = differences::find(db, &Host::all(db).await?).await?;
        for_each_target!(db, &actor, &names, |tx, name| differences::settle(&mut tx, name, &found)
            .await)
        .and_then(changes)
    }

    async fn backup(&self, request: Request<Empty>) -> Reply<Self::BackupStream> {
        let (actor, _) = request.by_operator()?;
        stream(Export::begin(&self.master, &actor).await?, |mut export| async move {
            Ok(export.next().await?.map(|part| (part, export)))
        })
    }

    async fn confirm_backup(&self, request: Request<Names>) -> Reply<Empty> {
        let (actor, Names { names }) = request.by_operator()?;
        crate::backup::confirm(&self.master.db, &actor, names).await?;
        reply(Empty {})
    }

    async fn list_groups(&self, _: Request<Empty>) -> Reply<proto::GroupList> {
        let mut groups = Vec::new();
        for name in self.master.config().groups.keys() {
            groups.push(views::group(name, self.master.db.get(name).await?.unwrap_or_default()));
        }
        reply(proto::GroupList { groups })
    }

    async fn resume_group(&self, request: Request<Named>) -> Reply<Changes> {
        let (actor, Named { name }) = request.by_operator()?;
        let name: Handle = parse(&name)?;
        for_each_target!(self.master.db, &actor, [&name], |tx, name| groups::resume(
            &mut tx,
            &self.master,
            name
        )
        .await)
        .and_then(changes)
    }

    async fn test_policy(
        &self,
        request: Request<proto::PolicyTrial>,
    ) -> Reply<proto::PolicyVerdict> {
        let asked = request.into_inner();
        let address = asked.address.map(|address| address.parse()).transpose();
        let trial = Trial {
            agent: parse(&asked.agent)?,
            policy: parse(&asked.policy)?,
            names: parse_all(&asked.names)?,
            subject: parse_optional(&asked.subject)?,
            address: address.map_err(|_| Error::from(invalid!("that is not an IP address")))?,
        };
        reply(trial::run(&self.master, trial).await?)
    }

    async fn list_operators(&self, _: Request<Empty>) -> Reply<proto::OperatorList> {
        let waiting = Waiting::get(&mut self.master.db.begin("")).await?;
        reply(views::operators(self.master.db.list("").await?, waiting))
    }

    async fn appoint_operator(&self, request: Request<proto::Appointment>) -> Reply<Changes> {
        let (actor, asked) = request.by_operator()?;
        let (name, role) = (parse::<Handle>(&asked.name)?, choice(&asked.role)?);
        let key = parse_optional(&asked.fingerprint)?;
        for_each_target!(self.master.db, &actor, [&name], |tx, name| match key {
            Some(key) => operators::decide::accept(&mut tx, name, key, role).await,
            None => operators::decide::set_role(&mut tx, name, role).await,
        })
        .and_then(changes)
    }

    async fn revoke_operators(&self, request: Request<Names>) -> Reply<Changes> {
        let (actor, Names { names }) = request.by_operator()?;
        let names = parse_all::<Handle>(&names)?;
        for_each_target!(self.master.db, &actor, &names, |tx, name| {
            operators::decide::revoke(&mut tx, name).await
        })
        .and_then(changes)
    }

    async fn verify_events(&self, request: Request<proto::ChainQuery>) -> Reply<proto::Chain> {
        let known = parse_optional(&request.into_inner().includes)?;
        let audit::Chain { base, head } = audit::verify(&self.master.db, known).await?;
        reply(proto::Chain { first: base.seq + 1, last: head.seq, head: head.hash.to_string() })
    }

    async fn list_events(
        &self,
        request: Request<proto::EventFilter>,
    ) -> Reply<Self::ListEventsStream> {
        let proto::EventFilter { since, follow } = request.into_inner();
        let db = self.master.db.clone();
        let first = events::first_since(&db, parse_optional(&since)?.unwrap_or_default()).await?;
        let last = if follow { u64::MAX } else { *db.0.head().borrow() };
        stream((db, first, last), |(db, first, last)| async move {
            if first > last {
                return Ok(None);
            }
            let head =
                db.0.head()
                    .wait_for(|head| *head >= first)
                    .await
                    .map(|head| *head)
                    .map_err(anyhow::Error::from)?;
            let page = events::read(&db, first, head.min(last)).await?;
            let next = page.last().map_or(head, |(link, _)| link.seq) + 1;
            Ok(Some((
                proto::EventList { events: page.into_iter().map(views::event).collect() },
                (db, next, last),
            )))
        })
    }
}

fn changes(outcomes: Outcomes) -> Reply<Changes> {
    reply(outcomes)
}

fn targets(request: Request<Claims>) -> Result<(std::sync::Arc<str>, Vec<Target>)> {
    let (actor, Claims { claims }) = request.by_operator()?;
    let target = |claim: &proto::Claim| {
        Ok(Target { id: parse(&claim.id)?, key: parse(&claim.fingerprint)? })
    };
    Ok((actor, claims.iter().map(target).collect::<Result<_>>()?))
}

fn choice<T: clap::ValueEnum>(text: &str) -> Result<T> {
    T::from_str(text, true)
        .map_err(|_| invalid!("{} is not one of the choices", quoted(text)).into())
}
