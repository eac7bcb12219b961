//! Bare key pairs. Nothing renews one, as whatever it has signed depends on it.

use anyhow::Result;
use certmine_common::key::PrivateKey;

use super::adopt::Holders;
use super::issue::generate;
use super::{Item, Pass};
use crate::config::Paired;

impl Pass<'_> {
    pub(super) async fn obtain_keys(&self, items: &mut [Item<'_>]) {
        let holders = Holders::of(items);
        for item in items.iter_mut().filter(|item| item.is_usable()) {
            let Some(paired) = &item.declaration.keypair else { continue };
            if let Err(error) = self.obtain_key(item, paired, &holders).await {
                item.outcome.fail(error);
            }
        }
    }

    async fn obtain_key(
        &self,
        item: &mut Item<'_>,
        paired: &Paired,
        holders: &Holders<'_>,
    ) -> Result<()> {
        let fits = |key: &PrivateKey| {
            let algorithm = key.public_key().and_then(|public| public.algorithm());
            algorithm.is_ok_and(|has| paired.key_type.is_none_or(|kind| kind.algorithm() == has))
        };
        let found = match &item.record.key {
            Some(key) if fits(key) => return Ok(()),
            Some(_) => None,
            None => holders.read(self.state.disk, &paired.name)?.keys.into_iter().find(fits),
        };
        let is_adopted = found.is_some();
        let key = match found {
            Some(key) => key,
            None => generate(paired.key_type.unwrap_or_default()).await?,
        };
        // Only a key that is on disk may reach a file or the mine.
        let old = item.record.key.replace(key);
        item.save(self.state).inspect_err(|_| item.record.key = old)?;
        (item.outcome.adopted, item.outcome.made_key) = (is_adopted, !is_adopted);
        Ok(())
    }
}
