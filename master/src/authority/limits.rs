//! What a CA's certificate allows beneath it: name constraints, path length and key usage.
//!
//! Clients enforce these. The master checks them too, so that it never issues what they would refuse.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use certmine_common::certificate::Certificate;
use certmine_common::name::{DnsName, Name};
use certmine_common::text::{list, quoted};
use certmine_common::{Invalid, der, invalid};
use ipnet::IpNet;
use x509_parser::extensions::{GeneralName, GeneralSubtree, ParsedExtension};
use x509_parser::prelude::{FromDer, X509Certificate};
use yasna::Tag;

/// A part of the name space, as RFC 5280, section 4.2.1.10, has them. A domain that starts with a
/// dot stands for its subdomains only.
#[derive(Clone, Debug, PartialEq)]
pub enum Subtree {
    Dns(String),
    Ip(IpNet),
    UriHost(String),
    Email(String),
    /// The start of a subject, as DER.
    Directory(Vec<u8>),
}

impl FromStr for Subtree {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (dot, domain) =
            text.trim().strip_prefix('.').map_or(("", text.trim()), |domain| (".", domain));
        match (text.trim().trim_start_matches("IP:").parse::<IpNet>(), domain.parse()) {
            (Ok(network), _) => Ok(Self::Ip(network.trunc())),
            (_, Ok(Name::Ip(address))) => Ok(Self::Ip(address.into())),
            (_, Ok(Name::Dns(domain))) => Ok(Self::Dns(format!("{dot}{domain}"))),
            _ => Err(invalid!(
                "{} is not a domain such as example.com or a network such as 10.0.0.0/8",
                quoted(text)
            )),
        }
    }
}

impl fmt::Display for Subtree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |text| certmine_common::text::printable(text, 300);
        match self {
            Self::Dns(domain) => f.write_str(&shown(domain)),
            Self::Ip(network) => network.fmt(f),
            Self::UriHost(host) => write!(f, "URI:{}", shown(host)),
            Self::Email(domain) => write!(f, "email:{}", shown(domain)),
            Self::Directory(name) => f.write_str(&certmine_common::certificate::describe(name)),
        }
    }
}

impl Subtree {
    fn read(subtree: &GeneralSubtree<'_>) -> Option<Self> {
        Some(match &subtree.base {
            GeneralName::DNSName(domain) => Self::Dns(domain.to_ascii_lowercase()),
            GeneralName::URI(host) => Self::UriHost(host.to_ascii_lowercase()),
            GeneralName::RFC822Name(domain) => Self::Email(domain.to_ascii_lowercase()),
            GeneralName::DirectoryName(name) => Self::Directory(name.as_raw().to_vec()),
            GeneralName::IPAddress(bytes) => {
                let address = |half: &[u8]| {
                    <[u8; 4]>::try_from(half)
                        .map(IpAddr::from)
                        .or_else(|_| <[u8; 16]>::try_from(half).map(IpAddr::from))
                        .ok()
                };
                let (network, mask) = bytes.split_at(bytes.len() / 2);
                Self::Ip(IpNet::with_netmask(address(network)?, address(mask)?).ok()?)
            }
            // certmine issues no name of any other type.
            _ => return None,
        })
    }

    /// `None` if the subtree is of another type than the name, and so says nothing about it.
    fn holds(&self, name: &Name) -> Option<bool> {
        let is_host = |host: &str, of: &str| {
            if of.starts_with('.') { host.ends_with(of) } else { host == of }
        };
        match (self, name) {
            (Self::Dns(domain), Name::Dns(_) | Name::Wildcard(_)) => {
                let name = name.to_string();
                Some(
                    domain.is_empty()
                        || is_host(&name, domain)
                        || name.ends_with(&format!(".{domain}")),
                )
            }
            (Self::Ip(network), Name::Ip(address)) => Some(network.contains(address)),
            (Self::UriHost(host), Name::Uri(uri)) => Some(
                uri.as_str()
                    .parse::<http::Uri>()
                    .is_ok_and(|uri| uri.host().is_some_and(|own| is_host(own, host))),
            ),
            (Self::Email(domain), Name::Email(mailbox)) => {
                let mailbox = mailbox.as_str().to_ascii_lowercase();
                Some(
                    mailbox == *domain
                        || mailbox.split_once('@').is_some_and(|(_, own)| is_host(own, domain)),
                )
            }
            _ => None,
        }
    }

    fn holds_subject(&self, subject: &[u8]) -> Option<bool> {
        let Self::Directory(start) = self else { return None };
        let [start, subject] = [start, subject]
            .map(|name| certmine_common::certificate::describe(name).to_lowercase());
        Some(start.is_empty() || subject == start || subject.ends_with(&format!(",{start}")))
    }

    /// Whether a wildcard would also stand for this very host.
    fn is_under(&self, name: &Name) -> bool {
        let parent = |domain: &str| {
            domain.split_once('.').filter(|(host, _)| !host.is_empty())?.1.parse::<DnsName>().ok()
        };
        matches!((self, name), (Self::Dns(domain), Name::Wildcard(rest)) if parent(domain).as_ref() == Some(rest))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    /// How many more CAs may stand beneath.
    pub path_length: Option<u8>,
    pub permitted: Vec<Subtree>,
    pub excluded: Vec<Subtree>,
    /// The name constraints as DER, so that a successor gets all of them, of whatever type.
    pub extension: Option<Vec<u8>>,
    pub cannot_sign_certificates: bool,
    pub cannot_sign_crls: bool,
}

impl Limits {
    /// For a new CA, from what [`Subtree::from_str`] gives.
    pub fn new(permitted: Vec<Subtree>, excluded: Vec<Subtree>) -> Self {
        let base = |subtree: &Subtree| {
            let octets = |address| match address {
                IpAddr::V4(address) => address.octets().to_vec(),
                IpAddr::V6(address) => address.octets().to_vec(),
            };
            let (tag, bytes) = match subtree {
                Subtree::Ip(network) => {
                    (7, [octets(network.addr()), octets(network.netmask())].concat())
                }
                domain => (2, domain.to_string().into_bytes()),
            };
            der::sequence(&[&yasna::construct_der(|writer| {
                writer.write_tagged_implicit(Tag::context(tag), |writer| writer.write_bytes(&bytes))
            })])
        };
        let extension = yasna::construct_der(|writer| {
            writer.write_sequence(|writer| {
                for (tag, subtrees) in [(0, &permitted), (1, &excluded)]
                    .into_iter()
                    .filter(|(_, subtrees)| !subtrees.is_empty())
                {
                    writer.next().write_tagged_implicit(Tag::context(tag), |writer| {
                        writer.write_sequence(|writer| {
                            subtrees
                                .iter()
                                .for_each(|subtree| writer.next().write_der(&base(subtree)))
                        });
                    });
                }
            });
        });
        let extension = Some(extension).filter(|_| !permitted.is_empty() || !excluded.is_empty());
        Self { permitted, excluded, extension, ..Self::default() }
    }

    pub fn of(ca: &Certificate) -> Self {
        let mut limits = Self::default();
        let Ok((_, parsed)) = X509Certificate::from_der(ca.der()) else { return limits };
        let read = |subtrees: &Option<Vec<_>>| {
            subtrees.iter().flatten().filter_map(Subtree::read).collect()
        };
        for extension in parsed.extensions() {
            match extension.parsed_extension() {
                ParsedExtension::BasicConstraints(basic) => {
                    limits.path_length = basic
                        .path_len_constraint
                        .map(|length| length.try_into().unwrap_or(u8::MAX));
                }
                ParsedExtension::KeyUsage(usage) => {
                    (limits.cannot_sign_certificates, limits.cannot_sign_crls) =
                        (!usage.key_cert_sign(), !usage.crl_sign());
                }
                ParsedExtension::NameConstraints(names) => {
                    (limits.permitted, limits.excluded) =
                        (read(&names.permitted_subtrees), read(&names.excluded_subtrees));
                    limits.extension = Some(extension.value.to_vec());
                }
                _ => {}
            }
        }
        limits
    }

    /// The error says what is outside the constraints, and what they are.
    pub fn allow(&self, subject: &[u8], names: &[Name]) -> Result<(), String> {
        for name in names {
            self.check(|subtree| subtree.holds(name), |subtree| subtree.is_under(name))
                .map_err(|why| format!("the name {name}: {why}"))?;
        }
        match der::content(subject) {
            Ok([]) => Ok(()),
            _ => self
                .check(|subtree| subtree.holds_subject(subject), |_| false)
                .map_err(|why| format!("the subject: {why}")),
        }
    }

    fn check(
        &self,
        holds: impl Fn(&Subtree) -> Option<bool>,
        overlaps: impl Fn(&Subtree) -> bool,
    ) -> Result<(), String> {
        if let Some(excluded) =
            self.excluded.iter().find(|subtree| holds(subtree) == Some(true) || overlaps(subtree))
        {
            return Err(format!("its name constraints exclude {excluded}"));
        }
        let applying: Vec<_> =
            self.permitted.iter().filter(|subtree| holds(subtree).is_some()).collect();
        match applying.is_empty() || applying.iter().any(|subtree| holds(subtree) == Some(true)) {
            true => Ok(()),
            false => Err(format!("its name constraints permit only {}", list(applying))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_held_to_the_subtrees_of_their_type() {
        let parse = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
        let limits = Limits::new(
            parse(&["example.com", ".example.net", "10.0.0.0/8"]),
            parse(&["db.corp.example.com"]),
        );
        for (name, is_allowed) in [
            ("example.com", true),
            ("*.example.com", true),
            ("badexample.com", false),
            ("example.net", false),
            ("a.example.net", true),
            ("x.db.corp.example.com", false),
            ("*.corp.example.com", false),
            ("10.1.2.3", true),
            ("192.0.2.1", false),
            ("::1", false),
            ("spiffe://other.test/a", true),
        ] {
            assert_eq!(
                limits.allow(&[0x30, 0], &[name.parse().unwrap()]).is_ok(),
                is_allowed,
                "{name}"
            );
        }
    }
}
