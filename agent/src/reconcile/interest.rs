//! What this host needs to hear of, and the storing of what it has heard.

use std::collections::BTreeSet;

use anyhow::Result;
use certmine_common::mine::MinePattern;
use certmine_proto::Interest;

use super::sources::Credentials;
use super::{Item, Pass};
use crate::state::Mine;

fn patterns(items: &[Item<'_>]) -> BTreeSet<MinePattern> {
    let credentials = Credentials::of(items);
    let present = items.iter().filter(|item| !item.declaration.is_absent);
    let inputs = present.flat_map(|item| item.declaration.inputs());
    let patterns = inputs.filter_map(|source| credentials.pattern_of(source));
    patterns.chain([Mine::fleet_name().into()]).collect()
}

/// Each list is sorted.
pub(super) fn of(items: &[Item<'_>], mine: &Mine) -> Interest {
    fn sorted(all: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
        Vec::from_iter(all.into_iter().map(|one| one.to_string()).collect::<BTreeSet<_>>())
    }
    Interest {
        patterns: sorted(patterns(items)),
        revisions: mine.revisions(),
        serials: sorted(items.iter().flat_map(|item| item.record.serials())),
        groups: sorted(items.iter().flat_map(|item| &item.declaration.service.group)),
    }
}

impl Pass<'_> {
    /// Brings the cache up to date, with a round trip only if the host's needs have changed.
    pub(super) async fn catch_up(&mut self, items: &[Item<'_>]) -> Result<()> {
        self.store_news()?;
        let Some(session) = &mut self.link.session else { return Ok(()) };
        let interest = of(items, &self.mine);
        if !session.covers(&interest) {
            let result = session.subscribe(interest).await;
            self.link.check(result);
            self.store_news()?;
        }
        let result = self.remind(items).await;
        self.link.check(result);
        self.store_news()?;
        let Some(session) = &self.link.session else { return Ok(()) };
        // A master restored from a backup may have forgotten a revocation. This host does not.
        let heard = session.orders.revoked.iter().filter_map(|serial| serial.parse().ok());
        let known: BTreeSet<_> = heard.chain(self.mine.revoked().iter().cloned()).collect();
        let serials = items.iter().flat_map(|item| item.record.serials());
        let revoked = serials.filter(|serial| known.contains(*serial)).cloned().collect();
        self.mine.settle(self.state, patterns(items), revoked)
    }

    fn store_news(&mut self) -> Result<()> {
        let Some(session) = &mut self.link.session else { return Ok(()) };
        if let Some(enrolled) = session.enrolled.take() {
            enrolled.store(self.state, &mut self.identity, &mut self.mine)?;
        }
        session.take_entries().try_for_each(|entry| self.mine.offer(self.state, &entry))
    }
}
