//! Agents as an operator names them on the command line.

use certmine_common::name::AgentId;
use certmine_common::text::quoted;
use certmine_common::{Invalid, invalid};

/// An ID or a shell glob.
#[derive(Clone, Debug)]
pub enum Selection {
    Id(AgentId),
    Glob(glob::Pattern),
}

impl Selection {
    pub fn matches(&self, id: &str) -> bool {
        match self {
            Self::Id(own) => own.as_str() == id,
            Self::Glob(glob) => glob.matches(id),
        }
    }

    /// What every selected ID starts with.
    pub fn prefix(&self) -> &str {
        match self {
            Self::Id(id) => id.as_str(),
            Self::Glob(glob) => glob.as_str().split(['*', '?', '[']).next().unwrap_or_default(),
        }
    }
}

impl std::str::FromStr for Selection {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if !text.contains(['*', '?', '[']) {
            return text.parse().map(Self::Id);
        }
        // As in a shell, two stars are no more than one.
        let mut glob: Vec<char> =
            text.trim().trim_end_matches('.').to_lowercase().chars().collect();
        glob.dedup_by(|a, b| *a == '*' && *b == '*');
        let glob = glob::Pattern::new(&String::from_iter(glob));
        glob.map(Self::Glob)
            .map_err(|error| invalid!("{} is not a glob: {}", quoted(text), error.msg))
    }
}

impl std::fmt::Display for Selection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Glob(glob) => glob.fmt(f),
        }
    }
}
