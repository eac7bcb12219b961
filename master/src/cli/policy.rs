//! `certmine policy`.

use std::net::IpAddr;

use anyhow::Result;
use certmine_common::name::{AgentId, Handle, Name};
use certmine_common::program::Exit;
use certmine_common::subject::Subject;
use certmine_common::text::texts;
use certmine_proto::PolicyTrial;

use super::console::{Console, text};

pub(super) const EXAMPLES: &str = "\
Examples:
  certmine policy test --agent web1.example.com --policy web shop.svc.example.com 10.0.0.7
  certmine policy test --agent node1.example.com --policy kubelet --subject 'CN=node1,O=nodes'

Exit codes: 0 granted, 1 refused, 3 would wait for an approval.";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Say whether an agent would get a certificate, or why not; nothing is issued
    #[command(after_help = EXAMPLES)]
    Test {
        /// The agent that would ask
        #[arg(long, value_name = "ID")]
        agent: AgentId,
        /// The policy that it would name
        #[arg(long, default_value = "host", value_name = "NAME")]
        policy: Handle,
        /// [default: the first name, if it fits a CN]
        #[arg(long, value_name = "DN")]
        subject: Option<Subject>,
        /// The address that it would connect from [default: the one that it joined from]
        #[arg(long, value_name = "IP")]
        from: Option<IpAddr>,
        /// DNS names, addresses and URIs [default: the agent's ID]
        #[arg(value_name = "NAME")]
        names: Vec<Name>,
    },
}

impl Command {
    pub(super) async fn run(self, console: &mut Console) -> Result<Exit> {
        let Self::Test { agent, policy, subject, from, names } = self;
        let trial = PolicyTrial {
            agent: agent.to_string(),
            policy: policy.to_string(),
            names: texts(names),
            subject: text(subject),
            address: text(from),
        };
        let answer = console.master.test_policy(trial).await?.into_inner();
        console.show(&answer, |answer| format!("{}: {}", answer.verdict, answer.message))?;
        Ok(match &*answer.verdict {
            "granted" => Exit::Done,
            "approval" => Exit::Waiting,
            _ => Exit::Failed,
        })
    }
}
