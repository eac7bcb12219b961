//! DNS-01: puts a CA's challenges into the DNS, and takes them out again.

use certmine_common::command::Command;
use certmine_common::name::DnsName;
use certmine_common::time::Span;
use serde::{Deserialize, Serialize};

use super::Failure;

/// The `dns` table of an ACME CA.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(tag = "provider", rename_all = "lowercase", deny_unknown_fields)]
pub enum Config {
    Exec { command: Command },
}

/// One value at `_acme-challenge.DOMAIN`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Txt {
    pub name: DnsName,
    pub value: String,
}

/// Adds the values, and returns once every authoritative server has them all. Safe to repeat.
pub async fn present(config: &Config, records: &[Txt]) -> Result<(), Failure> {
    run(config, "present", records).await
}

/// Removes these values and no others. Safe to repeat.
pub async fn clean(config: &Config, records: &[Txt]) -> Result<(), Failure> {
    run(config, "cleanup", records).await
}

async fn run(config: &Config, action: &str, records: &[Txt]) -> Result<(), Failure> {
    let Config::Exec { command } = config;
    for Txt { name, value } in records {
        let command = command.with(&[action, &format!("{name}."), value]);
        command.run(Span(60).duration()).await.map_err(|e| Failure::new(format!("{e:#}")))?;
    }
    Ok(())
}
