//! What a pass did, for people and for scripts.

use std::fmt::Display;
use std::path::PathBuf;

use certmine_common::mine::MineName;
use certmine_common::name::AgentId;
use certmine_common::serial::Serial;
use certmine_common::text::{count, list, printable};
use certmine_common::time::Timestamp;
use serde::{Serialize, Serializer};

use super::foreign::Backup;
use super::sources::Blocked;
use crate::link::{Link, MAX_TEXT, Trouble};
use crate::state::{Reason, Record};

/// Of more files than this, a line gives only the number.
const FILES_NAMED: usize = 4;

#[derive(Serialize)]
pub(crate) struct Summary {
    pub(crate) id: AgentId,
    pub(crate) changed: bool,
    /// Of the whole host.
    pub(crate) error: Option<String>,
    pub(crate) waiting: Option<String>,
    pub(crate) declarations: Vec<Outcome>,
}

impl Summary {
    pub(super) fn new(id: AgentId, declarations: Vec<Outcome>, link: &Link) -> Self {
        let changed = declarations.iter().any(|outcome| outcome.changed);
        let mut summary = Self { id, changed, error: None, waiting: None, declarations };
        summary.note(link);
        summary
    }

    /// Adds what an earlier pass over the same declarations has done.
    pub(crate) fn after(mut self, earlier: Self) -> Self {
        self.changed |= earlier.changed;
        for (now, mut then) in self.declarations.iter_mut().zip(earlier.declarations) {
            then.files.retain(|file| !now.files.contains(file));
            now.files.extend(then.files);
            now.backups.extend(then.backups);
            now.published = now.published.take().or(then.published);
            now.not_adopted = now.not_adopted.take().or(then.not_adopted);
            now.changed |= then.changed;
            now.issued |= then.issued;
            now.adopted |= then.adopted;
            now.made_key |= then.made_key;
            now.reloaded |= then.reloaded;
        }
        self
    }

    pub(crate) fn note(&mut self, link: &Link) {
        match &link.trouble {
            Some(Trouble::Waiting(why)) => self.waiting = Some(why.clone()),
            Some(Trouble::Away(why) | Trouble::Refused(why)) => {
                self.error = Some(format!("{why}; worked from the cache"));
            }
            None => self.error = link.skew_error(),
        }
    }
}

/// What became of one declaration. In a dry run, what would.
#[derive(Default, Serialize)]
pub(crate) struct Outcome {
    pub(crate) name: String,
    pub(crate) changed: bool,
    /// Those written or removed.
    pub(crate) files: Vec<PathBuf>,
    /// Of files that were there before the agent.
    pub(crate) backups: Vec<Backup>,
    pub(crate) issued: bool,
    /// It has taken over the key or the certificate that was in place.
    pub(crate) adopted: bool,
    /// Why it has not.
    pub(crate) not_adopted: Option<String>,
    pub(crate) made_key: bool,
    /// Its files hold a self-signed pair, for want of a certificate.
    pub(crate) placeholder: bool,
    /// The entry that it has set or, if absent, deleted.
    pub(crate) published: Option<MineName>,
    /// Why it still needs a new certificate.
    pub(crate) needs: Option<Reason>,
    pub(crate) reloaded: bool,
    pub(crate) rolled_back: bool,
    pub(crate) absent: bool,
    /// Of the certificate in its files.
    pub(crate) serial: Option<Serial>,
    #[serde(serialize_with = "rfc3339")]
    pub(crate) not_after: Option<Timestamp>,
    #[serde(serialize_with = "rfc3339")]
    pub(crate) renews_at: Option<Timestamp>,
    pub(crate) served: Option<bool>,
    pub(crate) waiting: Option<String>,
    pub(crate) error: Option<String>,
    #[serde(serialize_with = "rfc3339")]
    pub(crate) retry_at: Option<Timestamp>,
    /// It waits for an order that is going well.
    #[serde(skip)]
    pub(crate) is_ordering: bool,
    /// When it next needs a pass.
    #[serde(skip)]
    pub(crate) wake_at: Option<Timestamp>,
}

fn rfc3339<S: Serializer>(time: &Option<Timestamp>, serializer: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.to_string()).serialize(serializer)
}

impl Outcome {
    pub(super) fn fail(&mut self, error: impl Display) {
        let error = printable(&format!("{error:#}"), MAX_TEXT);
        match &mut self.error {
            Some(earlier) if earlier.contains(&error) => {}
            Some(earlier) => *earlier += &format!("; {error}"),
            None => self.error = Some(error),
        }
    }

    pub(super) fn wait(&mut self, reason: String) {
        self.waiting.get_or_insert(reason);
    }

    pub(super) fn wake_by(&mut self, time: Timestamp) {
        self.wake_at = Some(self.wake_at.map_or(time, |earlier| earlier.min(time)));
    }

    pub(super) fn block(&mut self, blocked: Blocked) {
        match blocked {
            Blocked::Failed(error) => self.fail(error),
            Blocked::NotFetched(pattern) => {
                self.wait(format!("the master has yet to send mine:{pattern}"))
            }
            // Its own request says more.
            Blocked::NoCertificate(_)
                if self.needs.is_some() || self.adopted || self.error.is_some() => {}
            Blocked::NoCertificate(name) => {
                self.wait(format!("cert.{name} has no certificate yet"))
            }
        }
    }

    pub(super) fn conclude(&mut self, record: &Record) {
        let in_place = record.installed.expected.as_ref();
        (self.serial, self.not_after) =
            in_place.map(|leaf| (leaf.serial.clone(), leaf.not_after)).unzip();
        self.renews_at = record.credential.as_ref().map(|latest| latest.life().renews_at());
        if let Some(failure) = &record.failure {
            self.rolled_back = failure.is_rolled_back;
            self.fail(match (failure.is_rolled_back, record.is_owed) {
                (true, _) => format!("{}; rolled back to the old files", failure.error),
                (false, true) => format!("installed, but {}", failure.error),
                (false, false) => failure.error.clone(),
            });
        }
        self.changed |= self.issued || !self.files.is_empty();
        self.changed |= self.adopted || self.made_key || self.published.is_some();
    }

    /// What happened, in a few words. With `is_dry`, what would.
    pub(crate) fn describe(&self, is_dry: bool, now: Timestamp) -> String {
        let tense = |done: &'static str, to_do| if is_dry { to_do } else { done };
        let mut parts = Vec::new();
        let adopted = tense("adopted what was in place", "would offer to adopt what is in place");
        parts.extend(self.adopted.then(|| adopted.to_owned()));
        parts.extend(
            self.not_adopted
                .as_ref()
                .map(|why| format!("cannot adopt the certificate in place: {why}")),
        );
        parts.extend(self.made_key.then(|| tense("made a key", "would make a key").to_owned()));
        parts.extend(self.published.as_ref().map(|entry| match self.absent {
            true => format!("{} {entry}", tense("withdrew", "would withdraw")),
            false => format!("{} {entry}", tense("published", "would publish")),
        }));
        parts.extend(self.issued.then(|| "got a new certificate".to_owned()));
        if let (Some(reason), None, None) = (self.needs, &self.waiting, &self.error) {
            parts.push(format!(
                "{} a certificate ({})",
                tense("needs", "would request"),
                explain(reason)
            ));
        }
        if !self.files.is_empty() {
            let verb = if self.absent {
                tense("removed", "would remove")
            } else {
                tense("updated", "would update")
            };
            parts.push(match self.files.len() {
                ..=FILES_NAMED => {
                    format!("{verb} {}", list(self.files.iter().map(|path| path.display())))
                }
                many => format!("{verb} {}", count(many, "file")),
            });
        }
        parts.extend(self.placeholder.then(|| "a self-signed placeholder stands in".to_owned()));
        for Backup { file, backup } in &self.backups {
            let verb = tense("backed up", "would back up");
            parts.push(format!("{verb} the old {} as {}", file.display(), backup.display()));
        }
        parts.extend(self.reloaded.then(|| tense("reloaded", "would reload").to_owned()));
        parts.extend(self.waiting.as_ref().map(|reason| format!("waiting: {reason}")));
        parts.extend(self.error.as_ref().map(|error| format!("error: {error}")));
        if parts.is_empty() {
            parts.push(
                if self.changed { tense("settled", "would settle") } else { "unchanged" }
                    .to_owned(),
            );
        }
        if self.error.is_none() && self.needs.is_none() {
            parts.extend((self.served == Some(true)).then(|| "served".to_owned()));
            parts.extend(self.renews_at.map(|time| format!("renews {}", time.relative_to(now))));
        }
        format!("{}: {}", self.name, parts.join("; "))
    }
}

fn explain(reason: Reason) -> &'static str {
    match reason {
        Reason::First => "it has none yet",
        Reason::Revoked => "its last is revoked",
        Reason::Changed => "its declaration has changed",
        Reason::Ordered => "the master has ordered a renewal",
        Reason::Due => "it is due for renewal",
    }
}
