//! A `[ca.NAME]` of the type `acme`.

use std::path::PathBuf;

use certmine_common::csr::VerifiedCsr;
use certmine_common::name::Name;
use certmine_common::subject::Attribute;
use certmine_common::text::quoted;
use certmine_common::time::Span;
use certmine_common::{Invalid, invalid};
use instant_acme::{Identifier, LetsEncrypt};
use serde::Deserialize;

use crate::outside::ca::Terms;
use crate::outside::dns;
use crate::outside::http::Url;
use crate::outside::secret::Secret;

/// With doubling, one host fails four validations in its first hour. Let's Encrypt allows five.
const BACKOFF: Span = Span::minutes(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    directory: Option<Url>,
    contact: Option<String>,
    #[serde(default)]
    accept_terms: bool,
    profile: Option<String>,
    eab_key_id: Option<String>,
    eab_key_file: Option<PathBuf>,
    eab_key_env: Option<String>,
    dns: Option<dns::Config>,
    ca_file: Option<PathBuf>,
    roots_file: Option<PathBuf>,
    backoff: Option<Span>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Table")]
pub struct Config {
    pub(super) directory: Url,
    /// A `mailto:` URL.
    pub(super) contact: Option<String>,
    pub(super) profile: Option<String>,
    /// The ID and the key of an external account.
    pub(super) binding: Option<(String, Secret)>,
    pub(super) dns: Option<dns::Config>,
    /// What the directory's HTTPS is checked against.
    pub(super) ca_file: Option<PathBuf>,
    roots_file: Option<PathBuf>,
    backoff: Span,
}

impl TryFrom<Table> for Config {
    type Error = Invalid;

    fn try_from(table: Table) -> Result<Self, Invalid> {
        if !table.accept_terms {
            return Err(invalid!("read the CA's terms of service, then add accept_terms = true"));
        }
        if [&table.ca_file, &table.roots_file].into_iter().flatten().any(|it| it.is_relative()) {
            return Err(invalid!("`ca_file` and `roots_file` must be absolute paths"));
        }
        let key = Secret::optional("eab_key", table.eab_key_file, table.eab_key_env)?;
        if table.eab_key_id.is_some() != key.is_some() {
            return Err(invalid!(
                "`eab_key_id` goes together with `eab_key_file` or `eab_key_env`"
            ));
        }
        let mailbox =
            |text: String| text.trim().trim_start_matches("mailto:").parse().map(Name::Email);
        Ok(Self {
            directory: table.directory.unwrap_or(Url::known(LetsEncrypt::Production.url())),
            contact: table.contact.map(mailbox).transpose()?.map(|to| format!("mailto:{to}")),
            profile: table.profile,
            binding: table.eab_key_id.zip(key),
            dns: table.dns,
            ca_file: table.ca_file,
            roots_file: table.roots_file,
            backoff: table.backoff.unwrap_or(BACKOFF),
        })
    }
}

impl Config {
    pub fn terms(&self) -> Terms<'_> {
        Terms {
            kind: "acme",
            url: self.directory.as_str(),
            roots_file: self.roots_file.as_deref(),
            backoff: self.backoff,
            shares_orders: true,
        }
    }

    pub fn admits(&self, csr: &VerifiedCsr, can_answer_http: bool) -> Result<(), Invalid> {
        if csr.asks_for_ca {
            return Err(invalid!("ACME gives no CA certificates"));
        }
        for name in &csr.names {
            let is_by_dns = self.dns_for(&identifier(name)?).is_some();
            if matches!(name, Name::Wildcard(_)) && !is_by_dns {
                return Err(invalid!("{name} can only be proved in the DNS; give the CA a `dns`"));
            }
            if !is_by_dns && !can_answer_http {
                return Err(invalid!(
                    "nothing would answer the challenge for {name}; set `http_listen` on the master, or `web_root` on the host"
                ));
            }
        }
        let is_a_name = |value: &str| Name::host(value).is_ok_and(|name| csr.names.contains(&name));
        match csr.subject.0.iter().find(|(key, value)| *key != Attribute::CN || !is_a_name(value)) {
            Some((key, value)) => Err(invalid!(
                "ACME certifies names alone, so take {key}={} out of the subject",
                quoted(value)
            )),
            None => Ok(()),
        }
    }

    /// An address has no place in the DNS, and is always proved over HTTP.
    pub(super) fn dns_for(&self, identifier: &Identifier) -> Option<&dns::Config> {
        self.dns.as_ref().filter(|_| matches!(identifier, Identifier::Dns(_)))
    }
}

pub(super) fn identifier(name: &Name) -> Result<Identifier, Invalid> {
    match name {
        Name::Dns(_) | Name::Wildcard(_) => Ok(Identifier::Dns(name.to_string())),
        Name::Ip(address) => Ok(Identifier::Ip(*address)),
        _ => Err(invalid!("ACME certifies DNS names and addresses, and {name} is neither")),
    }
}
