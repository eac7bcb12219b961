//! Which store a `[trust.NAME]` means.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use certmine_common::endpoint::Endpoint;
use certmine_common::text::quoted;

use crate::keystore::Password;
use crate::trust::{Containerd, Database, Java, Nss, Store};

/// The keys that only some types of store have.
pub(super) struct StoreKeys {
    pub(super) dir: Option<PathBuf>,
    pub(super) registry: Option<String>,
    pub(super) java_home: Option<PathBuf>,
    pub(super) keystore: Option<PathBuf>,
    pub(super) password: Option<Password>,
}

impl StoreKeys {
    pub(super) fn store(mut self, kind: &str) -> Result<Store> {
        let store = match kind {
            "system" => Store::System,
            "directory" => Store::Directory(self.dir.take().context("it needs `dir`")?),
            "docker" => Store::Directory(self.dir("/etc/docker/certs.d").join(self.registry()?)),
            "containerd" => Store::Containerd(Containerd {
                root: self.dir("/etc/containerd/certs.d"),
                registry: self.registry()?,
            }),
            "java" => Store::Database(Database::Java(Java {
                home: self.java_home.take(),
                keystore: self.keystore.take(),
                password: self.password.take().map_or(Password::new(Password::CUSTOMARY), Ok)?,
            })),
            "nss" => Store::Database(Database::Nss(Nss {
                dir: self.dir("/etc/pki/nssdb"),
                password_file: match self.password.take() {
                    Some(Password::Text(_)) => bail!("NSS takes its password by `password_file`"),
                    Some(Password::File(path)) => Some(path),
                    None => None,
                },
            })),
            _ => bail!(
                "{} is not a type of trust store; \
                 set `type` to system, java, nss, docker, containerd or directory",
                quoted(kind)
            ),
        };
        for (key, is_left) in [
            ("`dir`", self.dir.is_some()),
            ("`registry`", self.registry.is_some()),
            ("`java_home`", self.java_home.is_some()),
            ("`keystore`", self.keystore.is_some()),
            ("password", self.password.is_some()),
        ] {
            ensure!(!is_left, "a store of type {kind} takes no {key}");
        }
        Ok(store)
    }

    fn dir(&mut self, default: &str) -> PathBuf {
        self.dir.take().unwrap_or_else(|| default.into())
    }

    /// As it is written, since the directory must be spelt as image names spell it.
    fn registry(&mut self) -> Result<String> {
        let example = r#"as in registry = "registry.example.com:5000""#;
        let text =
            self.registry.take().with_context(|| format!("it needs a registry, {example}"))?;
        let is_plain = !text.contains(['/', ' ']) && Endpoint::parse(&text, 443).is_ok();
        ensure!(is_plain, "{} is not a HOST[:PORT], {example}", quoted(&text));
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::super::example;

    #[test]
    fn the_manuals_example_loads() {
        let manual = include_str!("../../../docs/outputs.md");
        let block = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
        assert_eq!(example(block).unwrap().declarations.len(), 5);
    }

    #[test]
    fn mistakes_are_named() {
        for (table, cause) in [
            ("[trust.kolla]", "set `type`"),
            ("[trust.kolla]\ntype = 'directory'", "needs `dir`"),
            ("[trust.docker]", "needs a registry"),
            ("[trust.docker]\nregistry = 'https://r.example.com/v2'", "not a HOST[:PORT]"),
            ("[trust.containerd]\nregistry = '..'", "not a HOST[:PORT]"),
            ("[trust.system]\ndir = '/a'", "takes no `dir`"),
            ("[trust.nss]\npassword = 'a'", "`password_file`"),
        ] {
            let error = example(&format!("{table}\nfrom = ['mine:a']")).unwrap_err().0;
            assert!(error.contains(cause), "{error}");
        }
    }
}
