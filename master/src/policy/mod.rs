//! Who gets which names. Nothing here does I/O, and everything is denied unless it is granted.

pub mod pattern;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use certmine_common::csr::VerifiedCsr;
use certmine_common::name::{AgentId, Handle, Name};
use certmine_common::subject::Attribute;
use certmine_common::text::quoted;
use certmine_common::time::Span;
use certmine_common::{Invalid, invalid};
use serde::Deserialize;

use self::pattern::{IdPattern, IpPattern, NamePattern, Pattern, UriPattern, WildcardPattern};

pub type Labels = BTreeMap<Handle, String>;

/// All that policy knows of an agent. None of it is the host's own word.
#[derive(Clone, Copy, Debug)]
pub struct Asker<'a> {
    pub id: &'a AgentId,
    pub labels: &'a Labels,
    pub address: Option<IpAddr>,
}

/// The agents that a `[group.NAME]` or a `[publish.NAME]` is for.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    agents: Option<Vec<IdPattern>>,
    #[serde(default)]
    labels: Labels,
}

impl Rule {
    /// The error says why not.
    pub fn admits(&self, asker: &Asker<'_>) -> Result<(), String> {
        admits(self.agents.as_deref(), &self.labels, asker)
    }
}

fn admits(agents: Option<&[IdPattern]>, labels: &Labels, asker: &Asker<'_>) -> Result<(), String> {
    if agents.is_some_and(|agents| {
        !agents.iter().any(|pattern| pattern.0.matches(asker.id.as_str(), None))
    }) {
        return Err("its `agents` do not match that ID".into());
    }
    match labels.iter().find(|(key, value)| asker.labels.get(*key) != Some(value)) {
        Some((key, value)) => Err(format!("it needs the label {key}={value}")),
        None => Ok(()),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Approval {
    #[default]
    Auto,
    Manual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Usage {
    Server,
    Client,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub ca: Handle,
    agents: Option<Vec<IdPattern>>,
    #[serde(default)]
    labels: Labels,
    #[serde(default)]
    pub approval: Approval,
    #[serde(default)]
    any_name: bool,
    #[serde(default)]
    subordinate_ca: bool,
    #[serde(default)]
    names: Vec<NamePattern>,
    #[serde(default)]
    wildcards: Vec<WildcardPattern>,
    #[serde(default)]
    ips: Vec<IpPattern>,
    #[serde(default)]
    uris: Vec<UriPattern>,
    #[serde(default)]
    subject: BTreeMap<Attribute, Vec<Pattern>>,
    #[serde(default = "both_usages")]
    pub usages: BTreeSet<Usage>,
    #[serde(default = "thirty_days")]
    pub lifetime: Span,
}

fn both_usages() -> BTreeSet<Usage> {
    [Usage::Server, Usage::Client].into()
}

fn thirty_days() -> Span {
    Span::days(30)
}

/// Why a request is not granted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the master has no policy {policy}")]
    NoPolicy { policy: Handle },
    #[error("policy {policy} does not apply to {agent}: {why}")]
    Agent { policy: Handle, agent: AgentId, why: String },
    #[error(
        "policy {policy} does not grant the name {name}; it would need to be in the policy's `{key}`"
    )]
    Name { policy: Handle, name: Name, key: &'static str },
    #[error(
        "policy {policy} does not grant the subject attribute {attribute}={}; it would need to be in the policy's `subject`",
        quoted(value)
    )]
    Subject { policy: Handle, attribute: Attribute, value: String },
    #[error(
        "policy {policy} does not grant CA certificates, and the request asks for CA:TRUE; that needs `subordinate_ca = true`"
    )]
    Ca { policy: Handle },
    #[error("the request has no name, and every certificate needs one")]
    Nameless,
}

impl From<Refusal> for crate::error::Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal.to_string())
    }
}

/// Proof that a policy grants all of a request. A CA signs a leaf only for one of these.
#[derive(Clone, Debug)]
pub struct Permit<'a> {
    name: &'a Handle,
    policy: &'a Policy,
    csr: &'a VerifiedCsr,
}

impl Permit<'_> {
    pub fn name(&self) -> &Handle {
        self.name
    }

    pub fn policy(&self) -> &Policy {
        self.policy
    }

    pub fn csr(&self) -> &VerifiedCsr {
        self.csr
    }
}

/// With no asker, as for an operator's `cert sign`, the policy's `agents` and `labels` do not
/// apply and its placeholders match nothing.
pub fn permit<'a>(
    policies: &'a BTreeMap<Handle, Policy>,
    name: &'a Handle,
    csr: &'a VerifiedCsr,
    asker: Option<&Asker<'_>>,
) -> Result<Permit<'a>, Refusal> {
    let policy = policies.get(name).ok_or_else(|| Refusal::NoPolicy { policy: name.clone() })?;
    if let Some(asker) = asker {
        let refuse = |why| Refusal::Agent { policy: name.clone(), agent: asker.id.clone(), why };
        admits(policy.agents.as_deref(), &policy.labels, asker).map_err(refuse)?;
    }
    if csr.asks_for_ca && !policy.subordinate_ca {
        return Err(Refusal::Ca { policy: name.clone() });
    }
    if csr.names.is_empty() && !csr.asks_for_ca {
        return Err(Refusal::Nameless);
    }
    for wanted in &csr.names {
        policy.grants(wanted, asker).map_err(|key| Refusal::Name {
            policy: name.clone(),
            name: wanted.clone(),
            key,
        })?;
    }
    match csr
        .subject
        .0
        .iter()
        .find(|(attribute, value)| !policy.grants_attribute(*attribute, value, asker))
    {
        Some((attribute, value)) => Err(Refusal::Subject {
            policy: name.clone(),
            attribute: *attribute,
            value: value.clone(),
        }),
        None => Ok(Permit { name, policy, csr }),
    }
}

impl Policy {
    pub fn check(&self) -> Result<(), Invalid> {
        if self.ca.is_fleet() {
            Err(invalid!(
                "the fleet CA signs only the master and its agents; name another CA, such as \"main\""
            ))
        } else if self.any_name && self.approval != Approval::Manual {
            Err(invalid!(
                "`any_name` would let a host take any name unseen; add approval = \"manual\""
            ))
        } else if self.usages.is_empty() {
            Err(invalid!("`usages` is empty; give \"server\", \"client\" or both"))
        } else {
            Ok(())
        }
    }

    /// The error is the key that could grant it.
    fn grants(&self, name: &Name, asker: Option<&Asker<'_>>) -> Result<(), &'static str> {
        let (key, is_granted) = match name {
            Name::Dns(name) => {
                ("names", self.names.iter().any(|grant| grant.0.matches(name.as_str(), asker)))
            }
            Name::Wildcard(rest) => (
                "wildcards",
                self.wildcards.iter().any(|grant| grant.0.matches(rest.as_str(), asker)),
            ),
            Name::Ip(address) => {
                ("ips", self.ips.iter().any(|grant| grant.matches(*address, asker)))
            }
            Name::Uri(uri) => {
                ("uris", self.uris.iter().any(|grant| grant.0.matches(uri.as_str(), asker)))
            }
            Name::Email(_) => ("any_name", false),
        };
        if is_granted || self.any_name { Ok(()) } else { Err(key) }
    }

    fn grants_attribute(
        &self,
        attribute: Attribute,
        value: &str,
        asker: Option<&Asker<'_>>,
    ) -> bool {
        self.any_name
            || (attribute == Attribute::CN
                && Name::host(value).is_ok_and(|name| self.grants(&name, asker).is_ok()))
            || self
                .subject
                .get(&attribute)
                .is_some_and(|grants| grants.iter().any(|grant| grant.matches(value, asker)))
    }
}

#[cfg(test)]
mod tests {
    use certmine_common::csr;
    use certmine_common::key::{KeyType, PrivateKey};

    use super::*;

    const WEB: &str = r#"
        ca = "main"
        agents = ["web*.example.com"]
        labels = { role = "web" }
        names = ["{id}", "*.svc.example.com"]
        wildcards = ["*.apps.example.com"]
        ips = ["{peer_ip}", "10.0.0.0/24"]
        uris = ["spiffe://example.com/{id}"]
        subject = { CN = ["system:node:{id}"], O = ["system:nodes"] }
    "#;

    fn ask(id: &str, role: &str, subject: &str, names: &[&str]) -> Result<(), String> {
        let names: Vec<Name> = names.iter().map(|name| name.parse().unwrap()).collect();
        let key = PrivateKey::generate(KeyType::EcdsaP256).unwrap();
        let csr =
            csr::verify(&csr::create(&key, &subject.parse().unwrap(), &names).unwrap()).unwrap();
        let name: Handle = "web".parse().unwrap();
        let labels = [("role".parse().unwrap(), role.into())].into();
        let asker =
            Asker { id: &id.parse().unwrap(), labels: &labels, address: "192.0.2.1".parse().ok() };
        let policies = [(name.clone(), toml::from_str(WEB).unwrap())].into();
        permit(&policies, &name, &csr, Some(&asker))
            .map(drop)
            .map_err(|refusal| refusal.to_string())
    }

    #[test]
    fn each_kind_of_grant_grants() {
        let names = [
            "web1.example.com",
            "a.svc.example.com",
            "*.apps.example.com",
            "192.0.2.1",
            "10.0.0.9",
            "spiffe://example.com/web1.example.com",
        ];
        for subject in
            ["CN=system:node:web1.example.com,O=system:nodes", "CN=b.svc.example.com", ""]
        {
            assert_eq!(ask("web1.example.com", "web", subject, &names), Ok(()));
        }
    }

    #[test]
    fn a_refusal_names_the_policy_and_the_value() {
        let own = "web1.example.com";
        for (id, role, subject, name, value) in [
            ("db1.example.com", "web", "", "a.svc.example.com", "db1.example.com"),
            (own, "db", "", own, "role=web"),
            (own, "web", "", "web2.example.com", "web2.example.com"),
            (own, "web", "", "*.svc.example.com", "*.svc.example.com"),
            (own, "web", "", "a.apps.example.com", "a.apps.example.com"),
            (own, "web", "", "192.0.2.2", "192.0.2.2"),
            (own, "web", "", "spiffe://example.com/web2", "spiffe://example.com/web2"),
            (own, "web", "", "root@example.com", "root@example.com"),
            (own, "web", "CN=web2.example.com", own, "web2.example.com"),
            (own, "web", "O=system:nodes,O=system:masters", own, "system:masters"),
            (own, "web", "OU=web1.example.com", own, "OU="),
        ] {
            let refusal = ask(id, role, subject, &[name]).unwrap_err();
            assert!(refusal.contains("policy web") && refusal.contains(value), "{refusal}");
        }
    }
}
