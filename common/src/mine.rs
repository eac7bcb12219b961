//! The names of the mine's entries, and the patterns that select them.

use std::str::FromStr;

use crate::Invalid;
use crate::name::{AgentId, Handle, is_plain};
use crate::text::quoted;

const MAX_NAME: usize = 400;
/// The most PEM that an agent may put in one entry.
pub const MAX_PUBLISHED: usize = 64 << 10;

checked_string! {
    /// Such as `ca/main` or `partners/acme`.
    MineName
}

impl MineName {
    /// Where a CA's trust anchors are.
    pub fn anchors(ca: &Handle) -> Self {
        Self(format!("ca/{ca}").into())
    }

    pub fn crls(ca: &Handle) -> Self {
        Self(format!("crl/{ca}").into())
    }

    pub fn published_by(agent: &AgentId, name: &Handle) -> Self {
        Self(format!("agent/{agent}/{name}").into())
    }

    /// Whether it belongs to the master or to an agent, and so not to operators.
    pub fn is_reserved(&self) -> bool {
        matches!(self.0.split('/').next(), Some("ca" | "crl" | "agent"))
    }
}

impl FromStr for MineName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        check(text, text).map(|()| Self(text.into()))
    }
}

checked_string! {
    /// A name in which `*` stands for any text without a `/`.
    MinePattern
}

impl MinePattern {
    /// All that an agent has published.
    pub fn published_by(agent: &AgentId) -> Self {
        Self(format!("agent/{agent}/*").into())
    }

    /// The one name that it matches, if it has no `*`.
    pub fn exact(&self) -> Option<MineName> {
        (!self.0.contains('*')).then(|| MineName(self.0.clone()))
    }

    /// What every matching name starts with.
    pub fn prefix(&self) -> &str {
        self.0.split('*').next().unwrap_or_default()
    }

    pub fn matches(&self, name: &MineName) -> bool {
        // Any admitted host can write under `agent/`, so only a pattern that says so reaches it.
        if name.0.starts_with("agent/") && !self.0.starts_with("agent/") {
            return false;
        }
        let mut parts = name.0.split('/');
        self.0
            .split('/')
            .all(|pattern| parts.next().is_some_and(|part| matches_part(pattern, part)))
            && parts.next().is_none()
    }
}

fn matches_part(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    between
        .and_then(|text| {
            middle.split('*').try_fold(text, |text, piece| Some(text.split_once(piece)?.1))
        })
        .is_some()
}

impl From<MineName> for MinePattern {
    fn from(name: MineName) -> Self {
        Self(name.0)
    }
}

impl FromStr for MinePattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        check(&text.replace('*', "x"), text).map(|()| Self(text.into()))
    }
}

fn check(name: &str, typed: &str) -> Result<(), Invalid> {
    match name.len() <= MAX_NAME && name.split('/').all(is_plain) {
        true => Ok(()),
        false => Err(invalid!(
            "{} is not a name in the mine: use up to {MAX_NAME} letters, digits, '-', '_' and '.', \
             with '/' between parts, as in partners/acme",
            quoted(typed)
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stays_in_one_part_and_out_of_agents_entries() {
        for (pattern, name, expected) in [
            ("ca/main", "ca/main", true),
            ("ca/main", "ca/main2", false),
            ("partners/*", "partners/acme", true),
            ("partners/*", "partners/acme/old", false),
            ("p*s/*-eu-*a", "partners/x-eu-beta", true),
            ("a*a", "a", false),
            ("*/*/*", "agent/web1/key", false),
            ("agent/*/key", "agent/web1/key", true),
        ] {
            let matched = pattern.parse::<MinePattern>().unwrap().matches(&name.parse().unwrap());
            assert_eq!(matched, expected, "{pattern} on {name}");
        }
    }

    #[test]
    fn a_name_cannot_leave_a_directory() {
        for name in ["", "/a", "a/", "a/../b", "a//b", "a/*"] {
            assert!(name.parse::<MineName>().is_err(), "{name}");
        }
    }
}
