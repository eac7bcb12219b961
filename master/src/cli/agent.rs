//! `certmine agent`.

use anyhow::{Result, bail};
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::{AgentId, Handle};
use certmine_common::program::{Exit, note};
use certmine_common::text::{list, texts};
use certmine_proto::{
    Agent, AgentDetails, AgentFilter, Claim, Claims, DeclarationReport, Labelling,
};

use super::console::{self, Console, named};
use super::table::{both, columns, fields, pairs, relative};
use crate::selection::Selection;

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine agent list
  certmine agent accept web1.example.com --fingerprint sha256:…
  certmine agent accept 'web*.example.com' --yes
  certmine agent label web1.example.com role=web old-
  certmine agent revoke web1.example.com";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the agents, or those that match
    List {
        #[arg(value_name = "GLOB")]
        globs: Vec<Selection>,
    },
    /// Show an agent, other keys that claim its ID, and its last report
    Show { id: AgentId },
    /// Admit pending hosts
    #[command(after_help = EXAMPLES)]
    Accept(Pending),
    /// Turn down pending hosts, or with --fingerprint another key's claim to an ID
    Reject(Pending),
    /// Cut hosts off and revoke their certificates
    Revoke(Known),
    /// Free IDs, with their labels and approvals; their certificates stay valid
    Forget(Known),
    /// Set labels with KEY=VALUE and remove them with KEY-
    #[command(after_help = EXAMPLES)]
    Label {
        #[arg(value_name = "GLOB")]
        glob: Selection,
        #[arg(required = true, value_name = "KEY=VALUE|KEY-", value_parser = edit)]
        edits: Vec<(String, Option<String>)>,
    },
}

#[derive(clap::Args)]
pub(super) struct Pending {
    /// IDs, or shell globs over the pending ones
    #[arg(value_name = "GLOB", required_unless_present_any = ["all", "fingerprint"])]
    globs: Vec<Selection>,
    /// Every pending host
    #[arg(long, conflicts_with_all = ["globs", "fingerprint"])]
    all: bool,
    /// Only this key, as `certmine-agent join` printed it
    #[arg(long, value_name = "F")]
    fingerprint: Option<Fingerprint>,
}

#[derive(clap::Args)]
pub(super) struct Known {
    /// IDs or shell globs
    #[arg(value_name = "GLOB", required = true)]
    globs: Vec<Selection>,
}

fn edit(text: &str) -> Result<(String, Option<String>)> {
    match text.strip_suffix('-').filter(|key| !key.contains('=')) {
        Some(key) => Ok((key.parse::<Handle>()?.to_string(), None)),
        None => console::label(text).map(|(key, value)| (key, Some(value))),
    }
}

impl Command {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        let changes = match self {
            Self::List { globs } => {
                let agents = console
                    .master
                    .list_agents(AgentFilter { globs: texts(globs) })
                    .await?
                    .into_inner()
                    .agents;
                return console.list(
                    &agents,
                    "agents",
                    ["ID", "STATE", "SEEN", "FINGERPRINT", "LABELS"],
                    row,
                );
            }
            Self::Show { id } => {
                let details = console.master.get_agent(named(id)).await?.into_inner();
                return console.show(&details, describe);
            }
            Self::Accept(pending) => {
                let claims = pending.claims(console, "accept").await?;
                console.master.accept_agents(claims).await?
            }
            Self::Reject(pending) => {
                let claims = pending.claims(console, "reject").await?;
                console.master.reject_agents(claims).await?
            }
            Self::Revoke(Known { globs }) => {
                let mut agents = select(console, &globs).await?;
                agents.retain(|agent| agent.state != "pending" || is_named(&globs, agent));
                let claims = agreed(console, "revoke", &globs, &agents)?;
                console.master.revoke_agents(claims).await?
            }
            Self::Forget(Known { globs }) => {
                let agents = select(console, &globs).await?;
                let claims = agreed(console, "forget", &globs, &agents)?;
                console.master.forget_agents(claims).await?
            }
            Self::Label { glob, edits } => {
                let globs = [glob];
                let agents = select(console, &globs).await?;
                let claims = agreed(console, "label", &globs, &agents)?;
                let mut labelling = Labelling {
                    ids: claims.claims.into_iter().map(|claim| claim.id).collect(),
                    ..Labelling::default()
                };
                for (key, value) in edits {
                    match value {
                        Some(value) => drop(labelling.set.insert(key, value)),
                        None => labelling.remove.push(key),
                    }
                }
                console.master.label_agents(labelling).await?
            }
        };
        console.changes(changes.into_inner())
    }
}

impl Pending {
    async fn claims(&self, console: &mut Console, verb: &str) -> Result<Claims> {
        let mut agents = select(console, &self.globs).await?;
        let keys = |agent: &Agent| {
            texts(
                [&agent.fingerprint]
                    .into_iter()
                    .chain(agent.conflicts.iter().map(|rival| &rival.fingerprint)),
            )
        };
        if let Some(fingerprint) = self.fingerprint.map(|fingerprint| fingerprint.to_string()) {
            agents
                .retain(|agent| keys(agent).contains(&fingerprint) || is_named(&self.globs, agent));
            return match &agents[..] {
                [agent] => Ok(Claims { claims: vec![Claim { id: agent.id.clone(), fingerprint }] }),
                [] => bail!("no host has claimed an ID with the key {fingerprint}"),
                _ => bail!(
                    "that could mean any of {}; name one",
                    list(agents.iter().map(|agent| &agent.id))
                ),
            };
        }
        agents.retain(|agent| agent.state == "pending" || is_named(&self.globs, agent));
        for agent in agents.extract_if(.., |agent| {
            verb == "accept" && agent.state != "accepted" && !agent.conflicts.is_empty()
        }) {
            let conflict = format!(
                "{} is in conflict, claimed by the keys {}; choose one with --fingerprint",
                agent.id,
                list(keys(&agent))
            );
            if is_named(&self.globs, &agent) {
                bail!(conflict);
            }
            note(format_args!("skipped: {conflict}"));
        }
        agreed(console, verb, &self.globs, &agents)
    }
}

/// Asks first, unless the operator has typed each ID. No selection at all is `--all`.
fn agreed(console: &Console, verb: &str, globs: &[Selection], agents: &[Agent]) -> Result<Claims> {
    if globs.is_empty() || globs.iter().any(|glob| matches!(glob, Selection::Glob(_))) {
        console.confirm(
            verb,
            "agent",
            agents
                .iter()
                .map(|agent| format!("{}  {}  {}", agent.id, agent.address, agent.fingerprint)),
        )?;
    }
    let claim =
        |agent: &Agent| Claim { id: agent.id.clone(), fingerprint: agent.fingerprint.clone() };
    Ok(Claims { claims: agents.iter().map(claim).collect() })
}

fn is_named(globs: &[Selection], agent: &Agent) -> bool {
    globs.iter().any(|glob| matches!(glob, Selection::Id(id) if id.as_str() == agent.id))
}

/// Each selection must match someone, so that a typo is not taken for success.
pub(super) async fn select(console: &mut Console, globs: &[Selection]) -> Result<Vec<Agent>> {
    let agents =
        console.master.list_agents(AgentFilter { globs: texts(globs) }).await?.into_inner().agents;
    match globs.iter().find(|glob| !agents.iter().any(|agent| glob.matches(&agent.id))) {
        Some(glob) => bail!(
            "no agent matches {glob}; see `certmine agent list`, or run `certmine-agent join` on the host"
        ),
        None => Ok(agents),
    }
}

fn seen(agent: &Agent) -> String {
    match &agent.last_seen {
        _ if agent.connected => "connected".into(),
        Some(time) => relative(time),
        None => "never".into(),
    }
}

fn row(agent: &Agent) -> [String; 5] {
    let state =
        format!("{}{}", agent.state, if agent.conflicts.is_empty() { "" } else { ", conflict" });
    [agent.id.clone(), state, seen(agent), agent.fingerprint.clone(), pairs(&agent.labels)]
}

fn describe(AgentDetails { agent, report }: &AgentDetails) -> String {
    let (agent, report) = (agent.clone().unwrap_or_default(), report.clone().unwrap_or_default());
    let conflicts = agent.conflicts.iter().map(|rival| {
        (
            "conflict",
            format!(
                "{} from {}, {}",
                rival.fingerprint,
                rival.address,
                relative(&rival.claimed_at)
            ),
        )
    });
    let record = [
        ("id", agent.id.clone()),
        ("state", agent.state.clone()),
        ("seen", seen(&agent)),
        ("fingerprint", agent.fingerprint.clone()),
        ("joined", format!("from {} at {}", agent.address, both(&agent.claimed_at))),
        ("labels", pairs(&agent.labels)),
        ("version", report.agent_version),
        ("error", report.error),
    ];
    let declarations = report.declarations.iter().map(|declaration| {
        [declaration.name.clone(), standing(declaration), list(&declaration.files)]
    });
    format!("{}\n\n{}", fields(record.into_iter().chain(conflicts)), columns(declarations))
}

fn standing(declaration: &DeclarationReport) -> String {
    match declaration {
        _ if !declaration.error.is_empty() => format!("failed: {}", declaration.error),
        _ if !declaration.waiting.is_empty() => format!("waiting: {}", declaration.waiting),
        _ if declaration.absent => "absent".into(),
        _ if declaration.served => "served".into(),
        _ => "in place".into(),
    }
}
