//! Stores that others write to as well, and that only their own tools can change.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use serde::{Deserialize, Serialize};

use super::{Java, Nss, name_of};
use crate::disk::Disk;
use crate::state::{State, cannot};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Database {
    Java(Java),
    Nss(Nss),
}

/// What a database's tool works with.
#[derive(Clone, Copy)]
pub(crate) struct Workplace<'a> {
    pub(crate) state: State<'a>,
    /// The database's file.
    pub(crate) path: &'a Path,
    /// For each command.
    pub(crate) limit: Duration,
}

/// What a database was seen to hold. It is remembered, so that an unchanged pass runs no tool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Survey {
    /// Of the file at the time.
    pub(super) content: Fingerprint,
    /// The entries that have our names.
    pub(crate) ours: BTreeSet<Fingerprint>,
    /// What needs no adding.
    pub(super) trusted: BTreeSet<Fingerprint>,
    /// What cannot be added without overruling somebody else's entry.
    pub(super) barred: BTreeSet<Fingerprint>,
}

impl Survey {
    pub(crate) fn is_in_line_with(&self, wanted: &BTreeSet<Fingerprint>) -> bool {
        self.ours.is_subset(wanted) && wanted.is_subset(&self.trusted)
    }
}

impl Database {
    pub(super) fn locate(&self, disk: &dyn Disk) -> Result<PathBuf> {
        match self {
            Self::Java(java) => java.locate(disk),
            Self::Nss(nss) => nss.locate(disk),
        }
    }

    pub(crate) async fn survey(&self, at: Workplace<'_>, last: Option<Survey>) -> Result<Survey> {
        let bytes = at.state.disk.read(at.path).with_context(|| cannot("read", at.path))?;
        let content = Fingerprint::of(&bytes);
        let survey = match (last.filter(|last| last.content == content), self) {
            (Some(last), _) => last,
            (None, Self::Java(java)) => java.survey(at).await?,
            (None, Self::Nss(nss)) => nss.survey(at).await?,
        };
        Ok(Survey { content, ..survey })
    }

    /// Makes `wanted` our entries, and reads the database back.
    pub(crate) async fn update(
        &self,
        at: Workplace<'_>,
        before: Survey,
        wanted: &BTreeSet<Certificate>,
    ) -> Result<Survey> {
        let fingerprints = wanted.iter().map(Certificate::fingerprint).collect();
        let surplus: Vec<_> = before.ours.difference(&fingerprints).map(name_of).collect();
        let (barred, missing): (Vec<_>, Vec<_>) = wanted
            .iter()
            .filter(|anchor| !before.trusted.contains(&anchor.fingerprint()))
            .partition(|anchor| before.barred.contains(&anchor.fingerprint()));
        match self {
            Self::Java(java) => java.change(at, &missing, &surplus).await?,
            Self::Nss(nss) => nss.change(at, &missing, &surplus).await?,
        }
        let (after, shown) = (self.survey(at, Some(before)).await?, at.path.display());
        match barred.first().map(|anchor| anchor.describe()) {
            Some(name) => bail!(
                "{shown} has {name} already, as not trusted; remove that entry or mark it trusted"
            ),
            None if after.is_in_line_with(&fingerprints) => Ok(after),
            None => bail!("every command succeeded, but {shown} does not show the change"),
        }
    }
}
