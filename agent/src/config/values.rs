//! Single values of the configuration, each checked as it is read.

use std::path::PathBuf;
use std::str::FromStr;

use certmine_common::endpoint::Endpoint;
use certmine_common::text::{is_printable, quoted};
use certmine_common::{Invalid, invalid, serde_as_text};
use serde::Deserialize;

use super::Source;

serde_as_text!(Source);

impl FromStr for Source {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.split_once(':').map(|(kind, rest)| (kind.trim(), rest.trim())) {
            Some(("mine", pattern)) => pattern.parse().map(Self::Mine),
            Some(("file", path)) => {
                FilePath::try_from(path.to_owned()).map(|path| Self::File(path.0))
            }
            Some(("key", name)) => name.parse().map(Self::Key),
            Some(("public_key", name)) => name.parse().map(Self::PublicKey),
            Some(("cert", name)) => name.parse().map(Self::Cert),
            Some(("leaf", name)) => name.parse().map(Self::Leaf),
            Some(("chain", name)) => name.parse().map(Self::Chain),
            None if text.trim() == "system" => Ok(Self::System),
            _ => Err(invalid!(
                "{} is not a source: use mine:NAME, file:PATH, cert:NAME, leaf:NAME, \
                 chain:NAME, key:NAME, public_key:NAME or system",
                quoted(text)
            )),
        }
    }
}

/// A path that means the same from any working directory.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct AbsolutePath(pub(super) PathBuf);

impl TryFrom<String> for AbsolutePath {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        if !text.chars().all(is_printable) {
            return Err(invalid!("the path {} holds a control character", quoted(&text)));
        }
        if !text.starts_with('/') {
            return Err(invalid!("the path {} must be absolute: start it with /", quoted(&text)));
        }
        Ok(Self(PathBuf::from(text).components().collect()))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct FilePath(pub(super) PathBuf);

impl TryFrom<String> for FilePath {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        if let Some((_, "" | "." | "..")) = text.rsplit_once('/') {
            return Err(invalid!("{} is a directory; add the file's name", quoted(&text)));
        }
        AbsolutePath::try_from(text).map(|path| Self(path.0))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct Mode(pub(super) u32);

impl TryFrom<toml::Value> for Mode {
    type Error = &'static str;

    /// A bare number is refused, as `640` and `0o640` differ and cannot be told apart here.
    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let digits = value.as_str().map(|text| text.trim_start_matches("0o"));
        match digits.map(|digits| u32::from_str_radix(digits, 8)) {
            Some(Ok(mode @ 0o400..=0o777)) => Ok(Self(mode)),
            _ => Err(r#"a mode is octal digits in quotes that let the owner read, such as "0640""#),
        }
    }
}

/// A user or a group. A name is looked up at each pass, as a package may create it later.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(crate) enum Account {
    Id(u32),
    Name(String),
}

impl TryFrom<toml::Value> for Account {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value {
            toml::Value::String(name) if !name.is_empty() => {
                Ok(name.parse().map_or(Self::Name(name), Self::Id))
            }
            other => other.try_into().map(Self::Id).map_err(|_| "expected a name or a number"),
        }
    }
}

/// Where a service listens.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Address(pub(super) Endpoint);

impl TryFrom<String> for Address {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let refuse = |_| invalid!("{} is not a HOST:PORT, such as 127.0.0.1:443", quoted(&text));
        Endpoint::parse(&text, 0).map(Self).map_err(refuse)
    }
}
