//! Names in their one canonical form, so that equal names compare equal.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use crate::Invalid;
use crate::text::quoted;

checked_string! {
    /// A host name in lower-case ASCII, without a trailing dot. Underscores are allowed.
    DnsName
}

/// An agent is known by a DNS name, never by an address.
pub type AgentId = DnsName;

impl DnsName {
    pub fn first_label(&self) -> &str {
        self.0.split('.').next().unwrap_or_default()
    }
}

impl FromStr for DnsName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refuse = |why: &str| invalid!("{} is not a DNS name: {why}", quoted(text));
        if text.trim().parse::<IpAddr>().is_ok() {
            return Err(refuse("it is an IP address"));
        }
        let ascii = idna::domain_to_ascii_cow(text.trim().as_bytes(), idna::AsciiDenyList::EMPTY)
            .map_err(|_| refuse("it is not a valid international name"))?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if name.len() > 253 {
            return Err(refuse("it is longer than 253 characters"));
        }
        if let Some(bad) = name.chars().find(|&c| !c.is_ascii_alphanumeric() && !"-_.".contains(c))
        {
            return Err(refuse(&format!("it holds {bad:?}")));
        }
        for label in name.split('.') {
            if !(1..=63).contains(&label.len()) {
                return Err(refuse("each part between dots needs 1 to 63 characters"));
            }
            if label.starts_with('-') || label.ends_with('-') {
                return Err(refuse("a part starts or ends with a hyphen"));
            }
        }
        if name.rsplit('.').next().is_some_and(|last| last.bytes().all(|b| b.is_ascii_digit())) {
            return Err(refuse("its last part is a number"));
        }
        Ok(Self(name.into()))
    }
}

checked_string! {
    /// An absolute URI in ASCII, with its scheme and host in lower case.
    Uri
}

impl FromStr for Uri {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refuse = |why: &str| invalid!("{} is not a usable URI: {why}", quoted(text));
        let is_scheme = |scheme: &str| {
            scheme.starts_with(|c: char| c.is_ascii_alphabetic())
                && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
        };
        let Some((scheme, rest)) =
            text.split_once(':').filter(|(scheme, rest)| is_scheme(scheme) && !rest.is_empty())
        else {
            return Err(refuse("it needs a scheme, as in spiffe://example.com/web"));
        };
        if text.len() > 2048 {
            return Err(refuse("it is longer than 2048 characters"));
        }
        if let Some(bad) =
            rest.chars().find(|&c| !c.is_ascii_graphic() || "\"<>\\^`{|}".contains(c))
        {
            return Err(refuse(&format!("{bad:?} must be percent-encoded")));
        }
        // A reader that resolves these would see another path than the one that policy matched.
        if rest
            .to_ascii_lowercase()
            .replace("%2e", ".")
            .split('/')
            .any(|part| part == "." || part == "..")
        {
            return Err(refuse("its path holds . or .."));
        }
        let host_end = rest
            .strip_prefix("//")
            .map_or(0, |after| 2 + after.find(['/', '?', '#']).unwrap_or(after.len()));
        let (host, path) = rest.split_at(host_end);
        Ok(Self(
            format!("{}:{}{path}", scheme.to_ascii_lowercase(), host.to_ascii_lowercase()).into(),
        ))
    }
}

checked_string! {
    /// A mailbox, with its domain made canonical.
    Email
}

impl FromStr for Email {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_user = |user: &str| {
            (1..=64).contains(&user.len()) && user.bytes().all(|b| b.is_ascii_graphic())
        };
        match text.split_once('@') {
            Some((user, domain)) if is_user(user) => {
                Ok(Self(format!("{user}@{}", domain.parse::<DnsName>()?).into()))
            }
            _ => Err(invalid!("{} is not an email address", quoted(text))),
        }
    }
}

/// A subject alternative name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Name {
    Dns(DnsName),
    /// `*.` and this name.
    Wildcard(DnsName),
    Ip(IpAddr),
    Uri(Uri),
    Email(Email),
}

serde_as_text!(Name);

impl Name {
    /// A DNS name or a wildcard.
    pub fn dns(text: &str) -> Result<Self, Invalid> {
        match text.strip_prefix("*.") {
            Some(rest) => rest.parse().map(Self::Wildcard),
            None => text.parse().map(Self::Dns),
        }
    }

    pub fn ip(text: &str) -> Result<Self, Invalid> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let address = bare
            .parse::<IpAddr>()
            .map_err(|_| invalid!("{} is not an IP address", quoted(text)))?;
        Ok(Self::Ip(address.to_canonical()))
    }

    /// A DNS name, a wildcard or an address: what a common name can stand for.
    pub fn host(text: &str) -> Result<Self, Invalid> {
        Self::ip(text).or_else(|_| Self::dns(text))
    }
}

impl FromStr for Name {
    type Err = Invalid;

    /// Takes a bare name, or one behind OpenSSL's `DNS:`, `IP:`, `URI:` or `email:`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let Some((prefix, rest)) = text.split_once(':') else {
            return if text.contains('@') {
                text.parse().map(Self::Email)
            } else {
                Self::host(text)
            };
        };
        match prefix.trim().to_ascii_lowercase().as_str() {
            "dns" => Self::dns(rest.trim()),
            "ip" | "ip address" => Self::ip(rest.trim()),
            "uri" => rest.trim().parse().map(Self::Uri),
            "email" => rest.trim().parse().map(Self::Email),
            "urn" => text.parse().map(Self::Uri),
            _ if rest.starts_with("//") => text.parse().map(Self::Uri),
            _ => Self::ip(text).map_err(|_| {
                invalid!(
                    "{} is not a DNS name, an address or a URI; a name takes no port",
                    quoted(text)
                )
            }),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(name) => name.fmt(f),
            Self::Wildcard(name) => write!(f, "*.{name}"),
            Self::Ip(address) => address.fmt(f),
            // Each prefix appears only where `from_str` needs it to tell the type.
            Self::Uri(uri) if uri.0.parse::<Self>().as_ref() == Ok(self) => uri.fmt(f),
            Self::Uri(uri) => write!(f, "URI:{uri}"),
            Self::Email(email) if email.0.contains(':') => write!(f, "email:{email}"),
            Self::Email(email) => email.fmt(f),
        }
    }
}

checked_string! {
    /// What users call a CA, a policy, a group, a label or a declaration. It is safe in a path.
    Handle
}

impl Handle {
    /// The CA of the link between the master and its agents.
    pub fn fleet() -> Self {
        Self("fleet".into())
    }

    pub fn is_fleet(&self) -> bool {
        &*self.0 == "fleet"
    }
}

impl FromStr for Handle {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.len() <= 100 && is_plain(text) {
            true => Ok(Self(text.into())),
            false => Err(invalid!(
                "{} is not a valid name: use up to 100 letters, digits, '-', '_' and '.', and start with a letter or digit",
                quoted(text)
            )),
        }
    }
}

/// Whether text can be one part of a path or a key as it is.
pub(crate) fn is_plain(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_a_name_are_one_name() {
        for (typed, canonical) in [
            ("Web1.Example.COM.", "web1.example.com"),
            ("DNS: Bücher.example", "xn--bcher-kva.example"),
            ("_ldap._tcp.example.com", "_ldap._tcp.example.com"),
            ("dns:*.Apps.example.com", "*.apps.example.com"),
            ("IP:2001:0DB8:0::000A", "2001:db8::a"),
            ("[::1]", "::1"),
            ("IP Address:10.0.0.1", "10.0.0.1"),
            ("SPIFFE://Example.com/Web", "spiffe://example.com/Web"),
            ("URI:mailto:a@example.com", "URI:mailto:a@example.com"),
            ("Ops@Example.com", "Ops@example.com"),
        ] {
            let name: Name = typed.parse().unwrap();
            assert_eq!(name.to_string(), canonical);
            assert_eq!(canonical.parse(), Ok(name));
        }
    }

    #[test]
    fn malformed_names_are_refused_with_the_cause() {
        for (typed, cause) in [
            ("", "1 to 63"),
            ("a..b", "1 to 63"),
            ("-a.example", "hyphen"),
            ("a b.example", "' '"),
            ("a.*.example", "'*'"),
            ("10.0.0.256", "number"),
            ("DNS:10.0.0.1", "IP address"),
            ("example.com:443", "no port"),
            ("spiffe://example.com/a/%2E./b", ". or .."),
        ] {
            let error = typed.parse::<Name>().unwrap_err().0;
            assert!(error.contains(cause), "{typed}: {error}");
        }
    }
}
