//! Patterns that grant. `*` stays inside one DNS label, `**` spans one or more, and whatever a
//! placeholder stands for is literal.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use certmine_common::name::{DnsName, Handle, Name, Uri};
use certmine_common::template::{self, Piece};
use certmine_common::text::quoted;
use certmine_common::{Invalid, invalid, serde_as_text};
use ipnet::IpNet;

use super::Asker;

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Text(String),
    /// Any text, or at least one character, without these bytes.
    Any {
        without: &'static [u8],
        at_least_one: bool,
    },
    Id,
    ShortId,
    PeerIp,
    Label(Handle),
}

impl Part {
    fn placeholder(name: &str) -> Result<Self, Invalid> {
        match (name, name.strip_prefix("label.")) {
            (_, Some(key)) => key.parse().map(Self::Label),
            ("id", _) => Ok(Self::Id),
            ("short_id", _) => Ok(Self::ShortId),
            ("peer_ip", _) => Ok(Self::PeerIp),
            _ => Err(invalid!(
                "{} is not a placeholder; a policy has {{id}}, {{short_id}}, {{peer_ip}} and {{label.KEY}}",
                quoted(&format!("{{{name}}}"))
            )),
        }
    }

    /// `None` where the asker has no such thing, and then nothing matches.
    fn literal(&self, asker: Option<&Asker<'_>>) -> Option<String> {
        match self {
            Self::Text(text) => Some(text.clone()),
            Self::Any { .. } => None,
            Self::Id => Some(asker?.id.to_string()),
            Self::ShortId => Some(asker?.id.first_label().into()),
            Self::PeerIp => Some(asker?.address?.to_string()),
            Self::Label(key) => asker?.labels.get(key).cloned(),
        }
    }
}

/// A pattern for any text, such as an attribute of a subject.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    parts: Vec<Part>,
    ignores_case: bool,
}

impl Pattern {
    fn parse(text: &str, is_uri: bool) -> Result<Self, Invalid> {
        let (mut parts, mut slashes) = (Vec::new(), 0);
        for piece in template::pieces(text)? {
            let mut rest = match piece {
                Piece::Text(rest) => rest,
                Piece::Placeholder(name) => {
                    parts.push(Part::placeholder(name)?);
                    continue;
                }
            };
            while let Some((before, after)) = rest.split_once('*') {
                slashes += before.matches('/').count();
                let is_double = after.starts_with('*');
                // In a URI, no star may move the end of the host or start a query.
                let without: &[u8] = match (is_uri, is_double) {
                    (false, false) => b".",
                    (false, true) => b"",
                    (true, false) => b"./:@?#%",
                    (true, true) if slashes < 3 => b"/:@?#%",
                    (true, true) => b"?#",
                };
                parts.extend([
                    Part::Text(before.into()),
                    Part::Any { without, at_least_one: is_double },
                ]);
                rest = after.trim_start_matches('*');
            }
            slashes += rest.matches('/').count();
            parts.push(Part::Text(rest.into()));
        }
        Ok(Self { text: text.into(), parts, ignores_case: false })
    }

    /// Something that it could match, by which to check its form.
    fn example(&self) -> String {
        self.parts.iter().map(|part| if let Part::Text(text) = part { text } else { "x" }).collect()
    }

    pub fn has_placeholders(&self) -> bool {
        self.text.contains('{')
    }

    /// Takes time in proportion to the pattern's length times the text's, whatever they hold.
    pub fn matches(&self, text: &str, asker: Option<&Asker<'_>>) -> bool {
        let text = text.as_bytes();
        // The lengths of text that the parts so far can match, in rising order.
        let mut ends = vec![0];
        for part in &self.parts {
            if let Part::Any { without, at_least_one } = part {
                let (mut starts, mut is_open) =
                    (std::mem::take(&mut ends).into_iter().peekable(), false);
                for end in 0..=text.len() {
                    let starts_here = starts.next_if_eq(&end).is_some();
                    if is_open || (starts_here && !at_least_one) {
                        ends.push(end);
                    }
                    is_open = (is_open || starts_here)
                        && text.get(end).is_some_and(|byte| !without.contains(byte));
                }
            } else {
                let Some(mut literal) = part.literal(asker) else { return false };
                if self.ignores_case {
                    literal.make_ascii_lowercase();
                }
                ends.retain(|&end| text[end..].starts_with(literal.as_bytes()));
                ends.iter_mut().for_each(|end| *end += literal.len());
            }
        }
        ends.last() == Some(&text.len())
    }
}

impl FromStr for Pattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::parse(text, false)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident),+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name(pub Pattern);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        serde_as_text!($name);
    )+};
}

serde_as_text!(Pattern);

patterns! {
    /// For DNS names.
    NamePattern,
    /// For agents' IDs, where a placeholder would have nobody to refer to.
    IdPattern,
    /// For what follows the `*.` of a wildcard.
    WildcardPattern,
    UriPattern
}

impl FromStr for NamePattern {
    type Err = Invalid;

    fn from_str(typed: &str) -> Result<Self, Invalid> {
        let text = typed.trim();
        let text = text
            .split_at_checked(4)
            .filter(|(prefix, _)| prefix.eq_ignore_ascii_case("dns:"))
            .map_or(text, |split| split.1);
        let text = text.strip_suffix('.').unwrap_or(text);
        let canonical = |label: &str| match label {
            _ if label.contains("**") && label != "**" => {
                Err(invalid!("in {}, ** must be a whole label", quoted(typed)))
            }
            _ if label.is_ascii() => Ok(label.to_owned()),
            _ => label.parse().map(|label: DnsName| label.to_string()),
        };
        let labels = text.split('.').map(canonical).collect::<Result<Vec<_>, _>>()?;
        let pattern = Pattern { ignores_case: true, ..labels.join(".").parse()? };
        match pattern.example().parse::<Name>() {
            Ok(Name::Dns(_)) => Ok(Self(pattern)),
            Ok(_) => Err(invalid!(
                "{} is not a DNS name; a policy grants addresses in `ips` and URIs in `uris`",
                quoted(typed)
            )),
            Err(cause) => Err(invalid!("{} can match no name: {cause}", quoted(typed))),
        }
    }
}

impl FromStr for IdPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse::<NamePattern>()?.0 {
            pattern if pattern.has_placeholders() => {
                Err(invalid!("{} selects IDs, so it takes no placeholder", quoted(text)))
            }
            pattern => Ok(Self(pattern)),
        }
    }
}

impl FromStr for WildcardPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let rest = text.trim().strip_prefix("*.");
        let rest = rest.ok_or_else(|| {
            invalid!(
                "{} is not a wildcard such as *.example.com; grant it in `names`",
                quoted(text)
            )
        })?;
        Ok(Self(Pattern { text: text.into(), ..rest.parse::<NamePattern>()?.0 }))
    }
}

impl FromStr for UriPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let pattern = Pattern::parse(text.trim().trim_start_matches("URI:"), true)?;
        match pattern.example().parse::<Uri>()?.as_str() == pattern.example() {
            true => Ok(Self(pattern)),
            false => {
                Err(invalid!("write the scheme and the host of {} in lower case", quoted(text)))
            }
        }
    }
}

/// An address, a network, or a placeholder that stands for one address.
#[derive(Clone, Debug)]
pub struct IpPattern(Addresses);

#[derive(Clone, Debug)]
enum Addresses {
    Network(IpNet),
    Placeholder(Part),
}

impl IpPattern {
    pub fn matches(&self, address: IpAddr, asker: Option<&Asker<'_>>) -> bool {
        match &self.0 {
            Addresses::Network(network) => network.contains(&address),
            Addresses::Placeholder(part) => {
                part.literal(asker).is_some_and(|text| Name::ip(&text) == Ok(Name::Ip(address)))
            }
        }
    }
}

impl FromStr for IpPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        match (&template::pieces(text)?[..], text.parse(), text.parse()) {
            ([Piece::Placeholder(name)], ..) => Part::placeholder(name).map(Addresses::Placeholder),
            (_, Ok(Name::Ip(address)), _) => Ok(Addresses::Network(address.into())),
            (_, _, Ok(network)) => Ok(Addresses::Network(network)),
            _ => Err(invalid!(
                "{} is not an address, a network such as 10.0.0.0/24, or {{peer_ip}}",
                quoted(text)
            )),
        }
        .map(Self)
    }
}

impl<'de> serde::Deserialize<'de> for IpPattern {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(certmine_common::config::Parsed::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stars_keep_to_their_bounds_and_values_are_literal() {
        let labels =
            [("team".parse().unwrap(), "*".into()), ("Site".parse().unwrap(), "EU".into())].into();
        let asker =
            Asker { id: &"web1.example.com".parse().unwrap(), labels: &labels, address: None };
        for (pattern, name, expected) in [
            ("*.Example.com.", "a.example.com", true),
            ("*.example.com", "a.b.example.com", false),
            ("*.example.com", "example.com", false),
            ("web*.example.com", "web.example.com", true),
            ("**.example.com", "a.b.example.com", true),
            ("**.example.com", "example.com", false),
            ("**.example.com", "aexample.com", false),
            ("*.bücher.example", "a.xn--bcher-kva.example", true),
            ("{short_id}.{label.Site}.example", "web1.eu.example", true),
            ("{label.team}.example", "a.example", false),
            ("a{label.none}.example", "a.example", false),
        ] {
            let matched = pattern.parse::<NamePattern>().unwrap().0.matches(name, Some(&asker));
            assert_eq!(matched, expected, "{pattern} on {name}");
        }
    }

    #[test]
    fn a_star_cannot_move_a_uris_host() {
        for (pattern, uri, expected) in [
            ("spiffe://**.example.com/a", "spiffe://x.y.example.com/a", true),
            ("spiffe://**.example.com/a", "spiffe://other.test/x.example.com/a", false),
            ("spiffe://example.com/*", "spiffe://example.com/a/b", false),
            ("spiffe://example.com/**", "spiffe://example.com/a/b.c", true),
        ] {
            assert_eq!(
                pattern.parse::<UriPattern>().unwrap().0.matches(uri, None),
                expected,
                "{pattern} on {uri}"
            );
        }
    }
}
