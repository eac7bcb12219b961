//! A key and its certificate in the files of different declarations, which must change together.

use std::collections::BTreeMap;

use certmine_common::name::Handle;

use super::Item;
use super::sources::{Blocked, Credentials};
use super::target::Target;
use crate::config::Source;

/// What one declaration's files hold of a pair.
#[derive(Default)]
struct Share {
    has_key: bool,
    has_leaf: bool,
}

/// The declaration `half` is of use only with a file of `other`. Both are indices of items.
struct Tie<'a> {
    name: &'a Handle,
    half: usize,
    other: usize,
}

/// While a split pair changes, lets no half go back alone, nor ahead of one that is blocked.
pub(super) fn keep_together(items: &[Item<'_>], targets: &mut [Option<Result<Target, Blocked>>]) {
    let credentials = Credentials::of(items);
    let is_behind = |index: usize, name| {
        let installed = &items[index].record.installed.serials;
        credentials.get(name).is_ok_and(|(_, latest)| !installed.contains(&latest.leaf.serial))
    };
    let mut ties = ties(items);
    ties.retain(|tie| is_behind(tie.half, tie.name) || is_behind(tie.other, tie.name));
    for index in ties.iter().flat_map(|tie| [tie.half, tie.other]) {
        if let Some(Ok(target)) = &mut targets[index] {
            target.is_reversible = false;
        }
    }
    // One that is held back may hold back a third.
    while let Some(&Tie { name, half, other }) = ties.iter().find(|tie| {
        matches!(&targets[tie.half], Some(Ok(target)) if !target.changes.is_empty())
            && !matches!(targets[tie.other], Some(Ok(_)))
    }) {
        targets[half] = Some(Err(match &targets[other] {
            Some(Err(waiting)) if !matches!(waiting, Blocked::Failed(_)) => waiting.clone(),
            _ => Blocked::Failed(format!(
                "[{}] holds the other half of cert.{name} and cannot be built; mend that first",
                items[other].declaration.name
            )),
        }));
    }
}

fn ties<'a>(items: &[Item<'a>]) -> Vec<Tie<'a>> {
    let mut pairs: BTreeMap<&Handle, BTreeMap<usize, Share>> = BTreeMap::new();
    for (index, item) in items.iter().enumerate().filter(|(_, item)| !item.declaration.is_absent) {
        for source in item.declaration.sources() {
            if let Source::Key(name) | Source::Cert(name) | Source::Leaf(name) = source {
                let share = pairs.entry(name).or_default().entry(index).or_default();
                match source {
                    Source::Key(_) => share.has_key = true,
                    _ => share.has_leaf = true,
                }
            }
        }
    }
    let mut ties = Vec::new();
    for (name, shares) in &pairs {
        for (&half, own) in shares.iter().filter(|(_, own)| own.has_key != own.has_leaf) {
            let completes =
                |other: &Share| if own.has_key { other.has_leaf } else { other.has_key };
            let others = shares.iter().filter(|(_, other)| completes(other));
            ties.extend(others.map(|(&other, _)| Tie { name, half, other }));
        }
    }
    ties
}
