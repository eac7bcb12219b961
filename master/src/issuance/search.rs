//! Finding certificates, a page at a time.

use certmine_common::name::Handle;
use certmine_common::serial::Serial;
use certmine_common::time::{Span, Timestamp};

use super::inventory::{self, Ending, History, HostCache, Issued, State, Withdrawn};
use crate::error::Result;
use crate::selection::Selection;
use crate::store::{Db, Pages, end_of};

const PAGE: usize = 500;

#[derive(Default)]
pub struct Filter {
    pub agents: Option<Selection>,
    pub ca: Option<Handle>,
    /// Live certificates that end within this time.
    pub expiring: Option<Span>,
    /// Any state when empty.
    pub states: Vec<State>,
    /// Live certificates of declarations that their agents still report.
    pub renewable: bool,
}

enum Source {
    ByExpiry(Ending),
    Revoked(Pages<Withdrawn>),
    /// The declaration that is being read, and the latest certificates of those still to come.
    ByAgent(History, std::vec::IntoIter<Serial>),
}

pub struct Search {
    db: Db,
    filter: Filter,
    source: Source,
    hosts: HostCache,
    now: Timestamp,
}

impl Search {
    pub async fn new(db: &Db, filter: Filter) -> Result<Self> {
        let now = Timestamp::now();
        let source = match &filter.agents {
            Some(agents) => {
                Source::ByAgent(History(None), inventory::latest(db, agents).await?.into_iter())
            }
            None if filter.states == [State::Revoked] => Source::Revoked(db.pages("", &end_of(""))),
            None => {
                let from = (filter.expiring.is_some() || filter.renewable).then_some(now);
                Source::ByExpiry(inventory::ending(
                    db,
                    from,
                    filter.expiring.map(|span| now + span + Span(1)),
                ))
            }
        };
        Ok(Self { db: db.clone(), filter, source, hosts: HostCache::default(), now })
    }

    /// A page may be empty without being the last.
    pub async fn next(&mut self) -> Result<Option<Vec<(Issued, State)>>> {
        let Some(candidates) = self.candidates().await? else { return Ok(None) };
        let Filter { ca, expiring, states, renewable, .. } = &self.filter;
        let mut found = Vec::new();
        for issued in
            candidates.into_iter().filter(|issued| ca.as_ref().is_none_or(|ca| *ca == issued.ca))
        {
            let host = self.hosts.of(&self.db, &issued).await?;
            let state = issued.state(host, self.now);
            if (states.is_empty() || states.contains(&state))
                && expiring
                    .is_none_or(|span| state.is_live() && issued.not_after <= self.now + span)
                && (!renewable || (state.is_live() && issued.declaration(host).is_some()))
            {
                found.push((issued, state));
            }
        }
        Ok(Some(found))
    }

    async fn candidates(&mut self) -> Result<Option<Vec<Issued>>> {
        let (history, rest) = match &mut self.source {
            Source::ByExpiry(pages) => return pages.next().await,
            Source::Revoked(pages) => {
                let Some(page) = pages.next().await? else { return Ok(None) };
                return inventory::load(
                    &self.db,
                    page.into_iter().map(|withdrawn| withdrawn.0).collect(),
                )
                .await
                .map(Some);
            }
            Source::ByAgent(history, rest) => (history, rest),
        };
        let (mut tx, mut page) = (self.db.begin(""), Vec::new());
        while page.len() < PAGE {
            match history.next(&mut tx).await? {
                Some(issued) => page.push(issued),
                None if rest.len() == 0 => break,
                None => *history = History(rest.next()),
            }
        }
        Ok(Some(page).filter(|page| !page.is_empty()))
    }
}
