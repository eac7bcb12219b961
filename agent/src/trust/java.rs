//! A Java runtime's `cacerts`, or another key store that is there already, through `keytool`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use certmine_common::certificate::Certificate;
use certmine_common::files::{Access, Found};

use super::{Survey, System, Workplace, fingerprint_in};
use crate::disk::Disk;
use crate::keystore::{Entries, Kind, Password};
use crate::service::Command;
use crate::state::cannot;

/// The password goes to `keytool` in this variable, as its arguments are public.
const PASSWORD: &str = "CERTMINE_STORE_PASSWORD";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Java {
    /// When absent, that of the `keytool` on the path.
    pub(crate) home: Option<PathBuf>,
    pub(crate) keystore: Option<PathBuf>,
    pub(crate) password: Password,
}

impl Java {
    fn home(&self) -> Result<PathBuf> {
        let on_the_path = || {
            let path = env::var_os("PATH")?;
            let mut dirs = env::split_paths(&path);
            let keytool = dirs.find_map(|dir| fs::canonicalize(dir.join("keytool")).ok())?;
            keytool.ancestors().nth(2).map(Path::to_owned)
        };
        let home = self.home.clone().or_else(on_the_path);
        home.context("found no keytool; install Java, or set `java_home`")
    }

    /// The file itself, as `cacerts` is often a link that several runtimes share.
    pub(super) fn locate(&self, disk: &dyn Disk) -> Result<PathBuf> {
        let path = match &self.keystore {
            Some(path) => path.clone(),
            None => {
                let home = self.home()?;
                let paths = ["lib", "jre/lib"].map(|lib| home.join(lib).join("security/cacerts"));
                paths.into_iter().find(|path| disk.exists(path)).with_context(|| {
                    format!("{} has no cacerts; check `java_home`", home.display())
                })?
            }
        };
        if !disk.exists(&path) {
            bail!("there is no {}; a [bundle] builds a new key store", path.display());
        }
        // Reading comes first, as it refuses a link that another user could have made.
        let real = disk.read(&path).and_then(|_| fs::canonicalize(&path));
        let real = real.with_context(|| cannot("read", &path))?;
        if System::of_this_host(disk).is_ok_and(|system| system.generates(&real)) {
            bail!("this system builds {} from its own store; use [trust.system]", real.display());
        }
        Ok(real)
    }

    async fn keytool(&self, at: Workplace<'_>, store: &Path, words: &[&str]) -> Result<String> {
        let (program, store) = (self.home()?.join("bin/keytool"), store.to_string_lossy());
        let common = ["-keystore", &store, "-storepass:env", PASSWORD, "-J-Duser.language=en"];
        let command = Command::new(&program.to_string_lossy(), &[words, &common].concat());
        let password = self.password.read(at.state.disk)?;
        let prepare = |process: &mut tokio::process::Command| {
            process.env(PASSWORD, &*password);
        };
        command.ask(prepare, b"", at.limit).await
    }

    pub(super) async fn aliases(&self, at: Workplace<'_>) -> Result<Vec<String>> {
        let listing = self.keytool(at, at.path, &["-list"]).await?;
        let trusted = listing.lines().filter(|line| line.contains("trustedCertEntry"));
        Ok(trusted.filter_map(|line| Some(line.split_once(',')?.0.to_owned())).collect())
    }

    pub(super) async fn survey(&self, at: Workplace<'_>) -> Result<Survey> {
        let ours: BTreeSet<_> =
            self.aliases(at).await?.iter().filter_map(|alias| fingerprint_in(alias)).collect();
        Ok(Survey { trusted: ours.clone(), ours, ..Survey::default() })
    }

    /// `keytool` writes in place, so it gets a copy, which then replaces the store at once.
    pub(super) async fn change(
        &self,
        at: Workplace<'_>,
        missing: &[&Certificate],
        surplus: &[String],
    ) -> Result<()> {
        if missing.is_empty() && surplus.is_empty() {
            return Ok(());
        }
        let disk = at.state.disk;
        let found = disk.inspect(at.path).with_context(|| cannot("read", at.path))?;
        let Found::File(old, access) = found else { bail!("{} is gone", at.path.display()) };
        let copy = Scratch::new(at, "keytool-store", &old)?;
        for alias in surplus {
            self.keytool(at, &copy.path, &["-delete", "-alias", alias]).await?;
        }
        if !missing.is_empty() {
            // One run adds them all.
            let entries = Entries { keys: Vec::new(), trusted: missing.iter().copied().collect() };
            let bytes = entries.write(Kind::Jks, Password::CUSTOMARY)?;
            let news = Scratch::new(at, "keytool-news", &bytes)?;
            let source = ["-srckeystore", &news.path.to_string_lossy(), "-srcstoretype", "jks"];
            let import = ["-importkeystore", "-noprompt", "-srcstorepass", Password::CUSTOMARY];
            self.keytool(at, &copy.path, &[&import[..], &source].concat()).await?;
        }
        if disk.read(at.path).with_context(|| cannot("read", at.path))? != old {
            bail!("another program changed {} meanwhile", at.path.display());
        }
        put(disk, at.path, &disk.read(&copy.path)?, access)
    }
}

fn put(disk: &dyn Disk, path: &Path, bytes: &[u8], access: Access) -> Result<()> {
    let written = disk.stage(path, bytes, access).and_then(|()| disk.commit(path));
    written.inspect_err(|_| disk.discard(path)).with_context(|| cannot("write", path))
}

/// A file in the state directory, for as long as this lives.
struct Scratch<'a> {
    disk: &'a dyn Disk,
    path: PathBuf,
}

impl<'a> Scratch<'a> {
    fn new(at: Workplace<'a>, name: &str, bytes: &[u8]) -> Result<Self> {
        let (disk, path) = (at.state.disk, at.state.dir.join(name));
        put(disk, &path, bytes, Access::mode(0o600)).map(|()| Self { disk, path })
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        // The next use replaces one that stays.
        drop(self.disk.remove(&self.path));
    }
}
