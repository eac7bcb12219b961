//! Distinguished names.

use std::fmt;
use std::str::FromStr;

use x509_parser::asn1_rs::Tag;
use x509_parser::x509::X509Name;
use yasna::models::ObjectIdentifier;

use crate::Invalid;
use crate::name::Name;
use crate::text::{is_printable, list, printable, quoted};

const MAX_ATTRIBUTES: usize = 50;

/// A type of attribute, such as CN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attribute(&'static Definition);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Definition {
    /// The first is the one that is shown.
    names: &'static [&'static str],
    oid: &'static [u64],
    encoding: Encoding,
    /// In characters, from RFC 5280's appendix A where it has one.
    limit: usize,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Encoding {
    Utf8,
    Printable,
    Ascii,
}

const fn define(
    names: &'static [&str],
    oid: &'static [u64],
    encoding: Encoding,
    limit: usize,
) -> Definition {
    Definition { names, oid, encoding, limit }
}

static DEFINITIONS: [Definition; 24] = [
    define(&["CN", "commonName"], &[2, 5, 4, 3], Encoding::Utf8, 64),
    define(&["C", "countryName"], &[2, 5, 4, 6], Encoding::Printable, 2),
    define(&["ST", "S", "stateOrProvinceName"], &[2, 5, 4, 8], Encoding::Utf8, 128),
    define(&["L", "localityName"], &[2, 5, 4, 7], Encoding::Utf8, 128),
    define(&["O", "organizationName"], &[2, 5, 4, 10], Encoding::Utf8, 64),
    define(&["OU", "organizationalUnitName"], &[2, 5, 4, 11], Encoding::Utf8, 64),
    define(&["DC", "domainComponent"], &[0, 9, 2342, 19_200_300, 100, 1, 25], Encoding::Ascii, 63),
    define(&["UID", "userId"], &[0, 9, 2342, 19_200_300, 100, 1, 1], Encoding::Utf8, 256),
    define(&["emailAddress", "E", "email"], &[1, 2, 840, 113_549, 1, 9, 1], Encoding::Ascii, 255),
    define(&["serialNumber"], &[2, 5, 4, 5], Encoding::Printable, 64),
    define(&["street", "streetAddress"], &[2, 5, 4, 9], Encoding::Utf8, 128),
    define(&["postalCode"], &[2, 5, 4, 17], Encoding::Utf8, 40),
    define(&["title", "T"], &[2, 5, 4, 12], Encoding::Utf8, 64),
    define(&["SN", "surname"], &[2, 5, 4, 4], Encoding::Utf8, 128),
    define(&["GN", "givenName", "G"], &[2, 5, 4, 42], Encoding::Utf8, 128),
    define(&["description"], &[2, 5, 4, 13], Encoding::Utf8, 1024),
    define(&["businessCategory"], &[2, 5, 4, 15], Encoding::Utf8, 128),
    define(&["dnQualifier"], &[2, 5, 4, 46], Encoding::Printable, 64),
    define(&["organizationIdentifier"], &[2, 5, 4, 97], Encoding::Utf8, 128),
    define(&["initials", "I"], &[2, 5, 4, 43], Encoding::Utf8, 64),
    define(&["name"], &[2, 5, 4, 41], Encoding::Utf8, 128),
    define(&["pseudonym"], &[2, 5, 4, 65], Encoding::Utf8, 128),
    define(&["unstructuredName"], &[1, 2, 840, 113_549, 1, 9, 2], Encoding::Ascii, 255),
    define(&["unstructuredAddress"], &[1, 2, 840, 113_549, 1, 9, 8], Encoding::Utf8, 255),
];

serde_as_text!(Attribute, Subject);

impl Attribute {
    pub const CN: Self = Self(&DEFINITIONS[0]);

    fn check(self, value: &str) -> Result<(), Invalid> {
        let allowed = |c: char| match self.0.encoding {
            Encoding::Utf8 => is_printable(c),
            Encoding::Printable => c.is_ascii_alphanumeric() || " '()+,-./:=?".contains(c),
            Encoding::Ascii => c == ' ' || c.is_ascii_graphic(),
        };
        let shortest = if self.0.names[0] == "C" { 2 } else { 1 };
        if let Some(bad) = value.chars().find(|&c| !allowed(c)) {
            return Err(invalid!("the subject's {self} {} cannot hold {bad:?}", quoted(value)));
        }
        match value.chars().count() {
            length if length > self.0.limit => Err(invalid!(
                "the subject's {self} {} is longer than X.509's {} characters",
                quoted(value),
                self.0.limit
            )),
            length if length < shortest => {
                Err(invalid!("the subject's {self} {} is too short", quoted(value)))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.names[0])
    }
}

impl FromStr for Attribute {
    type Err = Invalid;

    /// A short name, a long name or a dotted OID.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let oid = text.parse::<ObjectIdentifier>().ok();
        let is_named = |known: &&Definition| {
            known.names.iter().any(|name| name.eq_ignore_ascii_case(text))
                || oid.as_ref().is_some_and(|oid| oid.components() == known.oid)
        };
        DEFINITIONS.iter().find(is_named).map(Self).ok_or_else(|| {
            let known = list(DEFINITIONS.iter().map(Self));
            invalid!("{} is not a subject attribute that certmine knows; use {known}", quoted(text))
        })
    }
}

/// Attributes in the order of their DER, which is the reverse of how RFC 4514 writes them.
///
/// Values are held as they were given; [`Subject::to_der`] checks that X.509 can carry them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Subject(pub Vec<(Attribute, String)>);

impl Subject {
    /// The first name as a CN, if it is a host's name or address and fits.
    pub fn default_for(names: &[Name]) -> Self {
        let first = names.first().filter(|name| !matches!(name, Name::Uri(_) | Name::Email(_)));
        Self(first.map(|name| (Attribute::CN, name.to_string())).into_iter().collect())
            .without_long_names(names)
    }

    /// Leaves out a CN that X.509 has no room for, if it only repeats one of `names`.
    pub fn without_long_names(mut self, names: &[Name]) -> Self {
        self.0.retain(|(attribute, value)| {
            *attribute != Attribute::CN
                || value.chars().count() <= attribute.0.limit
                || !Name::host(value).is_ok_and(|name| names.contains(&name))
        });
        self
    }

    pub fn common_names(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.0
            .iter()
            .filter(|(attribute, _)| *attribute == Attribute::CN)
            .map(|(_, value)| value.as_str())
    }

    pub fn check(&self) -> Result<(), Invalid> {
        if self.0.len() > MAX_ATTRIBUTES {
            return Err(invalid!(
                "the subject has {} attributes; the limit is {MAX_ATTRIBUTES}",
                self.0.len()
            ));
        }
        self.0.iter().try_for_each(|(attribute, value)| attribute.check(value))
    }

    pub fn to_der(&self) -> Result<Vec<u8>, Invalid> {
        self.check()?;
        let write = |writer: yasna::DERWriter<'_>, attribute: Attribute, value: &str| {
            writer.write_sequence(|writer| {
                writer.next().write_oid(&ObjectIdentifier::from_slice(attribute.0.oid));
                match attribute.0.encoding {
                    Encoding::Utf8 => writer.next().write_utf8_string(value),
                    // yasna's own call for these panics on a '?', which X.680 allows.
                    Encoding::Printable => writer
                        .next()
                        .write_tagged_implicit(yasna::tags::TAG_PRINTABLESTRING, |writer| {
                            writer.write_bytes(value.as_bytes())
                        }),
                    Encoding::Ascii => writer.next().write_ia5_string(value),
                }
            });
        };
        Ok(yasna::construct_der(|writer| {
            writer.write_sequence(|writer| {
                for (attribute, value) in &self.0 {
                    writer.next().write_set(|writer| write(writer.next(), *attribute, value));
                }
            });
        }))
    }

    /// Fails on an attribute that it does not know, rather than drop it.
    pub(crate) fn from_x509(name: &X509Name<'_>) -> Result<Self, Invalid> {
        x509_attributes(name)
            .map(|(oid, value)| Ok((oid.parse()?, value)))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Any name at all in RFC 4514's form, safe to show.
    pub(crate) fn describe(name: &X509Name<'_>) -> String {
        let named = |(oid, value): (String, String)| {
            (oid.parse().map_or(oid, |known: Attribute| known.to_string()), value)
        };
        let attributes: Vec<_> = x509_attributes(name).map(named).collect();
        printable(&rfc_4514(&attributes), 1000)
    }
}

/// Each attribute's dotted OID and its text.
fn x509_attributes<'a>(name: &'a X509Name<'_>) -> impl Iterator<Item = (String, String)> + 'a {
    name.iter_attributes().map(|attribute| {
        let value = attribute.attr_value();
        let encoding = match value.tag() {
            Tag::BmpString => encoding_rs::UTF_16BE,
            Tag::TeletexString => encoding_rs::WINDOWS_1252,
            _ => encoding_rs::UTF_8,
        };
        (
            attribute.attr_type().to_id_string(),
            encoding.decode_without_bom_handling(value.data).0.into_owned(),
        )
    })
}

fn rfc_4514(attributes: &[(impl fmt::Display, String)]) -> String {
    let mut text = String::new();
    for (attribute, value) in attributes.iter().rev() {
        text += &format!("{}{attribute}=", if text.is_empty() { "" } else { "," });
        for (at, c) in value.char_indices() {
            if "\",+;<>\\".contains(c)
                || (at == 0 && " #".contains(c))
                || (at + 1 == value.len() && c == ' ')
            {
                text.push('\\');
            }
            text.push(c);
        }
    }
    text
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&rfc_4514(&self.0))
    }
}

impl FromStr for Subject {
    type Err = Invalid;

    /// Takes RFC 4514's `CN=web,O=Example` and OpenSSL's `/O=Example/CN=web`, which are one name.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim_start();
        let (parts, is_reversed) = match text.strip_prefix('/') {
            Some(rest) => (split(rest, '/'), false),
            None => (split(text, ','), true),
        };
        let mut attributes = Vec::new();
        for part in parts.into_iter().filter(|part| !part.trim().is_empty()) {
            let (attribute, value) = part.split_once('=').ok_or_else(|| {
                invalid!(
                    "{} in the subject is not ATTRIBUTE=value, as in CN=web,O=Example; \
                     put a backslash before a comma or slash that belongs to a value",
                    quoted(part)
                )
            })?;
            attributes.push((attribute.parse()?, unescape(value, is_reversed)?));
        }
        if is_reversed {
            attributes.reverse();
        }
        Ok(Self(attributes))
    }
}

/// Splits at each separator that is neither escaped nor within double quotes.
fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut is_escaped, mut is_quoted) = (false, false);
    let parts = text.split(|c| {
        let is_plain = !is_escaped;
        is_escaped = is_plain && c == '\\';
        is_quoted ^= is_plain && c == '"';
        is_plain && !is_quoted && c == separator
    });
    parts.collect()
}

fn unescape(value: &str, has_hex: bool) -> Result<String, Invalid> {
    let trimmed = value.trim_start();
    let mut rest = trimmed
        .trim_end()
        .strip_prefix('"')
        .and_then(|rest| rest.strip_suffix('"'))
        .unwrap_or(trimmed)
        .as_bytes();
    // Spaces at the end are dropped, but for those that are escaped.
    let (mut bytes, mut kept) = (Vec::new(), 0);
    while let [first, after @ ..] = rest {
        let mut byte = [*first];
        rest = match after {
            _ if *first != b'\\' => after,
            [high, low, after @ ..]
                if has_hex && hex::decode_to_slice([*high, *low], &mut byte).is_ok() =>
            {
                after
            }
            [escaped, after @ ..] => {
                byte = [*escaped];
                after
            }
            [] => {
                return Err(invalid!("the subject's value {} ends in a backslash", quoted(value)));
            }
        };
        bytes.extend(byte);
        if !first.is_ascii_whitespace() {
            kept = bytes.len();
        }
    }
    bytes.truncate(kept);
    String::from_utf8(bytes)
        .map_err(|_| invalid!("the escapes in the subject's value {} are not UTF-8", quoted(value)))
}

#[cfg(test)]
mod tests {
    use x509_parser::prelude::FromDer;

    use super::*;

    #[test]
    fn both_forms_give_one_name_with_repeats_in_order() {
        let canonical = r"CN=web,OU=Web,OU=Ops,O=Bücher\, Inc.,DC=example,DC=test";
        for typed in [
            canonical,
            "/DC=test/DC=example/O=Bücher, Inc./OU=Ops/OU=Web/CN=web/",
            r#"cn = web, OU=Web, OU=Ops, O="Bücher, Inc.", DC=example, DC=test "#,
            r"2.5.4.3=web,OU=Web,OU=Ops,O=B\C3\BCcher\2C Inc.,DC=example,DC=test",
        ] {
            let subject: Subject = typed.parse().unwrap();
            assert_eq!(subject.to_string(), canonical);
            let der = subject.to_der().unwrap();
            assert_eq!(Subject::from_x509(&X509Name::from_der(&der).unwrap().1), Ok(subject));
        }
    }

    #[test]
    fn any_value_reads_back_from_its_text() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let value = (0..random.usize(1..6))
                .filter_map(|_| {
                    random.choice([' ', '"', '\\', ',', '/', '=', '#', '+', 'a', 'ü', '0'])
                })
                .collect();
            let subject = Subject(vec![(Attribute::CN, value), (Attribute::CN, "x".into())]);
            assert_eq!(subject.to_string().parse(), Ok(subject));
        }
    }

    #[test]
    fn every_character_is_either_encoded_or_refused() {
        for (definition, c) in
            DEFINITIONS.iter().flat_map(|known| ('\0'..='ÿ').map(move |c| (known, c)))
        {
            let subject = Subject(vec![(Attribute(definition), format!("{c}{c}"))]);
            if let Ok(der) = subject.to_der() {
                assert_eq!(Subject::from_x509(&X509Name::from_der(&der).unwrap().1), Ok(subject));
            }
        }
    }

    #[test]
    fn what_x509_cannot_carry_is_refused() {
        for typed in ["C=USA", "CN=", "DC=bücher", r"CN=a\0Ab", &format!("O={}", "x".repeat(65))] {
            assert!(typed.parse::<Subject>().unwrap().to_der().is_err(), "{typed}");
        }
    }
}
