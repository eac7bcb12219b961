//! An NSS database, as Firefox, Chromium and 389 Directory Server keep, through `certutil`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use certmine_common::certificate::Certificate;
use certmine_common::material::Material;
use nix::unistd::geteuid;

use super::{Survey, Workplace, fingerprint_in, name_of};
use crate::disk::Disk;
use crate::service::Command;
use crate::state::cannot;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Nss {
    pub(crate) dir: PathBuf,
    pub(crate) password_file: Option<PathBuf>,
}

impl Nss {
    pub(super) fn locate(&self, disk: &dyn Disk) -> Result<PathBuf> {
        let (path, dir) = (self.dir.join("cert9.db"), self.dir.display());
        ensure!(
            disk.exists(&path),
            "{dir} has no NSS database; make one with `certutil -N --empty-password -d sql:{dir}`"
        );
        Ok(path)
    }

    async fn certutil(&self, at: Workplace<'_>, words: &[&str], input: &str) -> Result<String> {
        let database = format!("sql:{}", self.dir.display());
        // With no file at all, it would ask a terminal.
        let password = self.password_file.as_deref().unwrap_or("/dev/null".as_ref());
        let common = ["-d", &database, "-f", &password.to_string_lossy()];
        // A user's database is opened with that user's rights, and its journal stays theirs.
        let owner = fs::metadata(at.path).with_context(|| cannot("read", at.path))?;
        let prepare = |process: &mut tokio::process::Command| {
            if geteuid().is_root() && owner.uid() != 0 {
                process.uid(owner.uid()).gid(owner.gid());
            }
        };
        let command = Command::new("certutil", &[words, &common].concat());
        command.ask(prepare, input.as_bytes(), at.limit).await
    }

    pub(super) async fn survey(&self, at: Workplace<'_>) -> Result<Survey> {
        let listing = self.certutil(at, &["-L"], "").await?;
        let mut survey = Survey::default();
        let mut theirs = Vec::new();
        for (nickname, is_trusted) in listing.lines().filter_map(entry) {
            match fingerprint_in(nickname) {
                Some(ours) => {
                    survey.ours.insert(ours);
                    survey.trusted.extend(is_trusted.then_some(ours));
                }
                None => theirs.push((nickname, is_trusted)),
            }
        }
        // NSS holds a certificate once, so adding one that is there would rewrite its entry.
        for (nickname, is_trusted) in theirs {
            let pem = self.certutil(at, &["-L", "-a", "-n", nickname], "").await?;
            let held = Material::read(pem.as_bytes())?.certificates;
            let held = held.iter().map(Certificate::fingerprint);
            let set = if is_trusted { &mut survey.trusted } else { &mut survey.barred };
            // It prints all that have the same subject, which may include ours.
            set.extend(held.filter(|fingerprint| !survey.ours.contains(fingerprint)));
        }
        Ok(survey)
    }

    pub(super) async fn change(
        &self,
        at: Workplace<'_>,
        missing: &[&Certificate],
        surplus: &[String],
    ) -> Result<()> {
        for nickname in surplus {
            self.certutil(at, &["-D", "-n", nickname], "").await?;
        }
        for anchor in missing {
            let nickname = name_of(&anchor.fingerprint());
            let trust = if anchor.is_ca { "CT,," } else { "P,," };
            self.certutil(at, &["-A", "-a", "-n", &nickname, "-t", trust], &anchor.to_pem())
                .await?;
        }
        Ok(())
    }
}

/// The nickname in a line of `certutil -L`, and whether it is trusted for TLS servers.
fn entry(line: &str) -> Option<(&str, bool)> {
    let (nickname, flags) = line.trim_end().rsplit_once(' ')?;
    let [tls, _, _] = flags.split(',').collect::<Vec<_>>()[..] else { return None };
    Some((nickname.trim_end(), tls.contains(['C', 'P']))).filter(|(name, _)| !name.is_empty())
}
