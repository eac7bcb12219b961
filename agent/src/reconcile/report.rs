//! What the master is told.

use std::collections::BTreeSet;

use certmine_proto::{DeclarationReport, Report};

use super::Item;
use super::sources::Credentials;
use crate::state::Mine;

pub(super) fn of(items: &[Item<'_>], mine: &Mine) -> Report {
    let credentials = Credentials::of(items);
    Report {
        declarations: items.iter().map(|item| declaration(item, &credentials)).collect(),
        error: String::new(),
        fleet_revision: mine.fleet().map_or(0, |fleet| fleet.revision),
        agent_version: env!("CARGO_PKG_VERSION").to_owned(),
        cached: mine.revisions(),
    }
}

fn declaration(item: &Item<'_>, credentials: &Credentials<'_>) -> DeclarationReport {
    let Item { declaration, record, outcome, .. } = item;
    let declared = declaration.sources().filter(|_| !declaration.is_absent);
    let mut patterns: BTreeSet<_> =
        declared.filter_map(|source| credentials.pattern_of(source)).collect();
    patterns.extend(record.installed.patterns.iter().cloned());
    let is_empty = record.installed == Default::default()
        && record.key.is_none()
        && record.published.is_none();
    let is_gone =
        declaration.is_absent && is_empty && outcome.error.is_none() && outcome.waiting.is_none();
    DeclarationReport {
        name: declaration.name.clone(),
        patterns: patterns.iter().map(ToString::to_string).collect(),
        mine: record
            .settled
            .mine
            .iter()
            .map(|(name, revision)| (name.to_string(), *revision))
            .collect(),
        serials: record.installed.serials.iter().map(ToString::to_string).collect(),
        settled: !record.is_owed && (!is_empty || is_gone),
        served: outcome.served == Some(true),
        absent: is_gone,
        error: outcome.error.clone().unwrap_or_default(),
        waiting: outcome.waiting.clone().unwrap_or_default(),
        files: record.installed.files.keys().map(|path| path.display().to_string()).collect(),
        reload: declaration.service.reloader().unwrap_or_default(),
    }
}
