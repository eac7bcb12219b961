//! Secrets that the configuration names but never holds.

use std::fmt;
use std::path::PathBuf;

use certmine_common::config::read_file;
use certmine_common::text::decode;
use certmine_common::{Invalid, invalid};
use zeroize::Zeroizing;

const MAX_SIZE: u64 = 64 << 10;

/// Where a secret is. It is read at each use, so a new one needs no reload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Secret {
    File(PathBuf),
    Variable(String),
}

impl Secret {
    /// From the settings `KEY_file` and `KEY_env`, of which exactly one must be given.
    pub fn named(key: &str, file: Option<PathBuf>, env: Option<String>) -> Result<Self, Invalid> {
        Self::optional(key, file, env)?
            .ok_or_else(|| invalid!("`{key}_file` or `{key}_env` is missing"))
    }

    /// The errors do not quote the setting, which may be the secret itself, pasted by mistake.
    pub fn optional(
        key: &str,
        file: Option<PathBuf>,
        env: Option<String>,
    ) -> Result<Option<Self>, Invalid> {
        let is_variable = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_uppercase())
                && name.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'))
        };
        match (file, env) {
            (None, None) => Ok(None),
            (Some(path), None) if path.is_absolute() => Ok(Some(Self::File(path))),
            (None, Some(name)) if is_variable(&name) => Ok(Some(Self::Variable(name))),
            (Some(_), None) => {
                Err(invalid!("`{key}_file` must be the absolute path of a file with the secret"))
            }
            (None, Some(_)) => Err(invalid!(
                "`{key}_env` must be the name of an environment variable, in capitals"
            )),
            (Some(_), Some(_)) => Err(invalid!("give `{key}_file` or `{key}_env`, not both")),
        }
    }

    /// The secret without the white space around it.
    pub fn read(&self) -> Result<SecretText, Invalid> {
        let bytes = Zeroizing::new(match self {
            Self::File(path) => read_file(path, MAX_SIZE)?,
            Self::Variable(name) => std::env::var_os(name)
                .ok_or_else(|| invalid!("{self} is not set for the master"))?
                .into_encoded_bytes(),
        });
        match decode(&bytes).trim() {
            "" => Err(invalid!("{self} is empty")),
            text => Ok(text.to_owned().into()),
        }
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Variable(name) => write!(f, "the environment variable {name}"),
        }
    }
}

#[derive(Clone, PartialEq, Eq, serde::Deserialize)]
#[serde(from = "String")]
pub struct SecretText(Zeroizing<String>);

impl SecretText {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for SecretText {
    fn from(text: String) -> Self {
        Self(Zeroizing::new(text))
    }
}

impl fmt::Debug for SecretText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretText(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_anew_however_it_was_saved() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let secret = Secret::named("token", Some(file.path().into()), None).unwrap();
        assert!(secret.read().unwrap_err().0.ends_with("is empty"));
        for (saved, token) in
            [(&b"one\n"[..], "one"), (b"\xef\xbb\xbftwo\r\n", "two"), (b"\xff\xfe3\0\n\0", "3")]
        {
            std::fs::write(&file, saved).unwrap();
            assert_eq!(secret.read().unwrap().expose(), token);
        }
    }

    #[test]
    fn a_secret_pasted_in_place_of_its_name_is_not_repeated() {
        for (file, env) in [(Some("hunter2".into()), None), (None, Some("hunter2".into()))] {
            assert!(!Secret::named("token", file, env).unwrap_err().0.contains("hunter2"));
        }
    }
}
