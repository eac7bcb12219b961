//! Answers to ACME challenges, in the web root that a declaration names.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use certmine_common::challenge::{Challenge, DIRECTORY};
use certmine_common::files::{Access, Found};

use super::{Item, Pass};
use crate::state::Answer;

impl Pass<'_> {
    /// Has the web root hold the challenges of the order under way, and none of an earlier one.
    /// Returns those that it holds.
    pub(super) fn tend_web_root(&self, item: &mut Item<'_>) -> Vec<Challenge> {
        if self.options.is_dry {
            return Vec::new();
        }
        self.place_challenges(item).map_err(|error| item.outcome.fail(error)).unwrap_or_default()
    }

    fn place_challenges(&self, item: &mut Item<'_>) -> Result<Vec<Challenge>> {
        let (disk, certified) = (self.state.disk, item.declaration.certificate.as_ref());
        let wanted: Vec<(PathBuf, Challenge)> =
            match (certified.and_then(|it| it.web_root.as_ref()), item.record.answer()) {
                (Some(root), Some(Answer::Ordered { challenges, .. })) => challenges
                    .iter()
                    .map(|one| (root.join(DIRECTORY).join(one.token()), one.clone()))
                    .collect(),
                _ => Vec::new(),
            };
        for old in item.record.challenges.clone() {
            if wanted.iter().all(|(path, _)| *path != old) {
                disk.remove(&old).with_context(|| format!("cannot remove {}", old.display()))?;
                item.record.challenges.remove(&old);
            }
        }
        let failed = |path: &PathBuf| format!("cannot write {}", path.display());
        let mut missing = Vec::new();
        for (path, challenge) in &wanted {
            match disk.inspect(path).with_context(|| failed(path))? {
                Found::Nothing => missing.push((path, challenge)),
                Found::File(bytes, _) if *bytes == challenge.as_str().as_bytes() => {}
                _ => bail!("{}: something else is there", failed(path)),
            }
        }
        // On record first, so that no crash leaves one behind.
        item.record.challenges.extend(missing.iter().map(|(path, _)| PathBuf::clone(path)));
        item.save(self.state)?;
        for (path, challenge) in missing {
            let staged = disk.stage(path, challenge.as_str().as_bytes(), Access::mode(0o644));
            staged.and_then(|()| disk.commit(path)).with_context(|| failed(path))?;
        }
        Ok(wanted.into_iter().map(|(_, challenge)| challenge).collect())
    }
}
