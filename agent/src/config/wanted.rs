//! From the names that a declaration writes to the names that this host asks for.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use certmine_common::Invalid;
use certmine_common::csr::{self, MAX_NAMES};
use certmine_common::key::{KeyType, PrivateKey};
use certmine_common::name::{AgentId, Handle, Name};
use certmine_common::subject::Subject;
use certmine_common::template::{Piece, pieces};
use certmine_common::text::quoted;
use serde::{Deserialize, Serialize};

use super::host;

/// What a certificate is asked for. When this changes, so does the certificate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Wanted {
    pub(crate) policy: Handle,
    pub(crate) names: Vec<Name>,
    pub(crate) subject: Subject,
    pub(crate) key_type: KeyType,
    pub(crate) is_ca: bool,
}

impl Wanted {
    /// Whether one certificate would do for both. The order of the names makes no difference.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        (&self.policy, &self.subject, self.key_type, self.is_ca)
            == (&other.policy, &other.subject, other.key_type, other.is_ca)
            && self.has_names(&other.names)
    }

    /// A request for this, as DER.
    pub(crate) fn request(&self, key: &PrivateKey) -> Result<Vec<u8>, Invalid> {
        match self.is_ca {
            true => csr::create_for_ca(key, &self.subject, &self.names, None),
            false => csr::create(key, &self.subject, &self.names),
        }
    }

    pub(crate) fn has_names(&self, names: &[Name]) -> bool {
        self.names.len() == names.len() && self.names.iter().all(|name| names.contains(name))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Template {
    pub(super) policy: Handle,
    pub(super) names: Vec<String>,
    pub(crate) subject: Option<String>,
    pub(crate) key_type: Option<KeyType>,
    pub(super) is_ca: bool,
}

impl Template {
    pub(crate) fn fill(&self, facts: &mut Facts) -> Result<Wanted> {
        ensure!(self.names.len() <= MAX_NAMES, "a certificate can have at most {MAX_NAMES} names");
        let mut names = Vec::new();
        for template in &self.names {
            let name = facts.fill(template)?.map(|text| text.parse::<Name>()).transpose()?;
            names.extend(name.filter(|name| !names.contains(name)));
        }
        let subject = match &self.subject {
            None => Subject::default_for(&names),
            Some(template) => match facts.fill(template)? {
                Some(text) => text.parse()?,
                None => {
                    bail!("the subject {} needs an address that this host lacks", quoted(template))
                }
            },
        };
        // As the master does, since a certificate always has a name.
        if names.is_empty() && !self.is_ca {
            names.extend(subject.common_names().next_back().and_then(|name| Name::host(name).ok()));
        }
        ensure!(
            !names.is_empty() || self.is_ca,
            "the certificate would have no name; add one to `names`"
        );
        let subject = subject.without_long_names(&names);
        subject.check()?;
        let key_type = self.key_type.unwrap_or_default();
        Ok(Wanted { policy: self.policy.clone(), names, subject, key_type, is_ca: self.is_ca })
    }
}

/// The values of the placeholders, each looked up when it is first used.
pub(crate) struct Facts(HashMap<String, Option<String>>);

impl Facts {
    pub(crate) fn of(id: &AgentId) -> Self {
        Self([("id".to_owned(), Some(id.to_string()))].into())
    }

    /// Stand-ins, so that a configuration is valid or not whatever state the network is in.
    pub(super) fn examples(id: Option<&AgentId>) -> Self {
        let values = [
            ("id", id.map_or("host.example.com", AgentId::as_str)),
            ("fqdn", "host.example.com"),
            ("hostname", "host"),
            ("ipv4", "192.0.2.1"),
            ("ipv6", "2001:db8::1"),
        ];
        Self(values.map(|(name, value)| (name.to_owned(), Some(value.to_owned()))).into())
    }

    /// `None` if the text needs an address that this host does not have.
    fn fill(&mut self, template: &str) -> Result<Option<String>> {
        let mut text = String::new();
        for piece in pieces(template)? {
            text += match piece {
                Piece::Text(literal) => literal,
                Piece::Placeholder(name) => match self.get(name)? {
                    Some(value) => value,
                    None => return Ok(None),
                },
            };
        }
        Ok(Some(text))
    }

    fn get(&mut self, name: &str) -> Result<Option<&str>> {
        if !self.0.contains_key(name) {
            let value = match name {
                "fqdn" => Some(host::fqdn()?),
                "hostname" => host::hostname()?.split('.').next().map(str::to_owned),
                "ipv4" => host::ipv4().map(|address| address.to_string()),
                "ipv6" => host::ipv6().map(|address| address.to_string()),
                _ => bail!(
                    "{} is not a placeholder; use {{id}}, {{fqdn}}, {{hostname}}, {{ipv4}} or {{ipv6}}",
                    quoted(&format!("{{{name}}}"))
                ),
            };
            self.0.insert(name.to_owned(), value);
        }
        Ok(self.0[name].as_deref())
    }
}

#[cfg(test)]
mod tests {
    use certmine_common::text::list;

    use super::*;

    fn fill(names: &[&str], subject: Option<&str>, id: &str) -> Result<Wanted> {
        let mut facts = Facts::of(&id.parse()?);
        facts.0.insert("ipv6".into(), None);
        let names = names.iter().map(ToString::to_string).collect();
        let (policy, subject) = ("host".parse()?, subject.map(str::to_owned));
        Template { policy, names, subject, key_type: None, is_ca: false }.fill(&mut facts)
    }

    #[test]
    fn repeats_and_missing_addresses_are_left_out() {
        let wanted =
            fill(&["{id}", "{ipv6}", "WEB1.example.com.", "::1"], None, "web1.example.com");
        let wanted = wanted.unwrap();
        assert_eq!(list(&wanted.names), "web1.example.com, ::1");
        assert!(
            wanted.is_like(&fill(&["::1", "{id}"], Some("CN={id}"), "web1.example.com").unwrap())
        );
        assert!(fill(&["{ipv6}"], None, "web1.example.com").is_err());
    }

    #[test]
    fn a_long_common_name_is_dropped_only_if_it_repeats_a_name() {
        let id = format!("{}.example.com", "a".repeat(60));
        assert_eq!(fill(&["{id}"], Some("CN={id},O=x"), &id).unwrap().subject.to_string(), "O=x");
        assert!(fill(&["other.example.com"], Some("CN={id}"), &id).is_err());
    }
}
