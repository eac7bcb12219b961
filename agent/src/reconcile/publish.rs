//! Keeping this host's entries in the mine as its `[publish.NAME]` declarations say.

use anyhow::{Result, anyhow};
use certmine_common::fingerprint::Fingerprint;
use certmine_common::material::Material;
use certmine_common::mine::{MAX_PUBLISHED, MineName};
use certmine_common::time::{Span, Timestamp};
use certmine_proto::PublishRequest;
use tonic::Code;

use super::sources::{Blocked, Sources};
use super::{Item, Pass};
use crate::config::Publication;
use crate::link::explain;

const PAUSE: Span = Span(30);

impl Pass<'_> {
    pub(super) async fn publish(&mut self, items: &mut [Item<'_>]) -> Result<()> {
        let contents: Vec<_> = {
            let mut sources = Sources::new(self.state.disk, &self.mine, items);
            let publications = items.iter().map(|item| item.declaration.publication.as_ref());
            publications.map(|own| own.map(|own| (own, content(&mut sources, own)))).collect()
        };
        let mut has_changed = false;
        for (item, content) in items.iter_mut().zip(contents).filter(|(item, _)| item.is_usable()) {
            match content {
                Some((publication, Ok(pem))) => self.send(item, publication, pem).await,
                Some((_, Err(blocked))) => item.outcome.block(blocked),
                None => {}
            }
            has_changed |= item.outcome.published.is_some();
        }
        // This host's own bundles may use its entries.
        if has_changed && !self.options.is_dry {
            self.link.refresh().await;
            self.catch_up(items).await?;
        }
        Ok(())
    }

    /// Calls the master only if its entry is not `pem`. An empty one stands for none.
    async fn send(&mut self, item: &mut Item<'_>, publication: &Publication, pem: String) {
        let Item { record, outcome, .. } = item;
        let entry = MineName::published_by(&self.identity.id, &publication.name);
        let wanted = (!pem.is_empty()).then(|| Fingerprint::of(pem.as_bytes()));
        let Some(session) = &mut self.link.session else {
            if record.published != wanted {
                outcome.wait(format!("the master has yet to update {entry}"));
            }
            return;
        };
        let held = session.orders.published.get(entry.as_str());
        if held.map(|digest| &digest[..]) != wanted.as_ref().map(|digest| &digest.0[..]) {
            let request =
                PublishRequest { name: publication.name.to_string(), content: pem.into() };
            if !self.options.is_dry
                && let Err(status) = session.publish(request).await
            {
                // A change of the rules or of this host's labels wakes it anyway.
                if !matches!(status.code(), Code::PermissionDenied | Code::InvalidArgument) {
                    outcome.wake_by(Timestamp::now() + PAUSE);
                }
                return outcome.fail(format!("cannot publish it: {}", explain(&status)));
            }
            outcome.published = Some(entry);
        }
        record.published = wanted;
    }
}

/// In the order that the master stores, so that digests compare.
fn content(sources: &mut Sources<'_>, publication: &Publication) -> Result<String, Blocked> {
    let mut all = Material::default();
    for (source, part) in publication.sources.iter().zip(sources.gather(&publication.sources)?) {
        let Material { keys, certificates, crls, public_keys, .. } = part.material.clone();
        if !keys.is_empty() {
            Err(anyhow!(
                "{source} holds a private key, which never leaves this host; name a file without it"
            ))?;
        }
        all.certificates.extend(certificates);
        all.crls.extend(crls);
        all.public_keys.extend(public_keys);
    }
    all.sort();
    match all.public_pem() {
        pem if pem.len() > MAX_PUBLISHED => {
            Err(anyhow!("it is larger than the limit of {} KiB", MAX_PUBLISHED >> 10))?
        }
        pem => Ok(pem),
    }
}
