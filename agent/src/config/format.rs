//! The form in which a bundle is written.

use anyhow::{Result, bail, ensure};
use certmine_common::name::Handle;
use serde::Deserialize;

use super::values::FilePath;
use crate::keystore::{Kind, Password};

const MAX_ALIAS: usize = 255;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Format {
    #[default]
    Pem,
    Der,
    Keystore(Keystore),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Keystore {
    pub(crate) kind: Kind,
    pub(crate) password: Password,
    /// Of the first key.
    pub(crate) alias: String,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum FormatName {
    #[default]
    Pem,
    Der,
    #[serde(alias = "p12", alias = "pfx", alias = "PKCS12")]
    Pkcs12,
    #[serde(alias = "JKS")]
    Jks,
}

impl FormatName {
    pub(super) fn with(
        self,
        bundle: &Handle,
        password: Option<Password>,
        alias: Option<String>,
    ) -> Result<Format> {
        let kind = match self {
            Self::Pem | Self::Der if password.is_some() || alias.is_some() => {
                bail!(r#"a password or an alias needs format = "pkcs12" or "jks""#)
            }
            Self::Pem => return Ok(Format::Pem),
            Self::Der => return Ok(Format::Der),
            Self::Pkcs12 => Kind::Pkcs12,
            Self::Jks => Kind::Jks,
        };
        let Some(password) = password else {
            bail!(r#"a key store needs `password_file`, or else password = "changeit""#)
        };
        let alias = alias.unwrap_or_else(|| bundle.to_string());
        ensure!(
            (1..=MAX_ALIAS).contains(&alias.len())
                && alias.bytes().all(|byte| matches!(byte, b' '..=b'~')),
            "`alias` must be 1 to {MAX_ALIAS} characters of ASCII"
        );
        Ok(Format::Keystore(Keystore { kind, password, alias }))
    }
}

/// A password in the configuration itself. No error quotes it, as serde's own would.
#[derive(Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct Inline(Password);

impl TryFrom<toml::Value> for Inline {
    type Error = anyhow::Error;

    fn try_from(value: toml::Value) -> Result<Self> {
        let Some(text) = value.as_str() else { bail!("put the password in quotes") };
        Password::new(text).map(Self)
    }
}

pub(super) fn password(inline: Option<Inline>, file: Option<FilePath>) -> Result<Option<Password>> {
    ensure!(inline.is_none() || file.is_none(), "keep one of `password` and `password_file`");
    Ok(inline.map(|inline| inline.0).or(file.map(|file| Password::File(file.0))))
}

#[cfg(test)]
mod tests {
    use super::super::example;

    #[test]
    fn mistakes_are_named_and_no_password_is_quoted() {
        for (keys, cause) in [
            ("format = 'pkcs12'", "needs `password_file`"),
            ("password = '271828'", "needs format"),
            ("format = 'jks'\npassword = 271828", "in quotes"),
            ("format = 'jks'\npassword = 271828x", "agent.toml:6"),
            ("format = 'jks'\npassword = '271828é'", "ASCII"),
            ("format = 'jks'\npassword = '271828'\npassword_file = '/p'", "keep one"),
            ("format = 'jks'\npassword = '271828'\nalias = ''", "`alias`"),
        ] {
            let text = format!("[bundle.a]\nfile = '/a'\nfrom = ['mine:a']\n{keys}");
            let error = example(&text).unwrap_err().0;
            assert!(error.contains(cause) && !error.contains("271828"), "{error}");
        }
    }
}
