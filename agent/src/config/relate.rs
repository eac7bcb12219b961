//! What holds between declarations: files built from other outputs, and files that several share.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use certmine_common::name::Handle;

use super::{Declaration, Output, Place, Source};

const MAX_DEPTH: usize = 32;

/// An error comes with the index of the declaration at fault.
pub(super) fn relate(declarations: &mut [Declaration]) -> Result<(), (usize, anyhow::Error)> {
    let mut expander = Expander::default();
    let (mut certificates, mut keypairs) = (HashSet::new(), HashSet::new());
    for declaration in declarations.iter().filter(|declaration| !declaration.is_absent) {
        certificates.extend(declaration.certificate.as_ref().map(|own| own.name.clone()));
        keypairs.extend(declaration.keypair.as_ref().map(|own| own.name.clone()));
        for output in &declaration.outputs {
            if let Place::File(path) = &output.place {
                expander.declared.entry(path.clone()).or_insert_with(|| output.sources.clone());
            }
        }
    }
    let mut claims = Claims::default();
    for (index, declaration) in declarations.iter_mut().enumerate() {
        if !declaration.is_absent {
            let related = expander
                .expand_all(declaration)
                .and_then(|()| check_references(declaration, &certificates, &keypairs))
                .and_then(|()| claims.add(declaration));
            related.map_err(|error| (index, error))?;
        }
    }
    for output in declarations.iter_mut().flat_map(|declaration| &mut declaration.outputs) {
        output.is_shared =
            matches!(&output.place, Place::File(path) if claims.shared.contains(path));
    }
    Ok(())
}

/// Puts an output's sources in the place of each `file:` that names it, so that one pass does all.
#[derive(Default)]
struct Expander {
    declared: HashMap<PathBuf, Vec<Source>>,
    expanded: HashMap<PathBuf, Vec<Source>>,
}

impl Expander {
    fn expand_all(&mut self, declaration: &mut Declaration) -> Result<()> {
        let anchors = declaration.certificate.iter_mut().map(|own| &mut own.anchors);
        let published = declaration.publication.iter_mut().map(|own| &mut own.sources);
        let built = declaration.outputs.iter_mut().map(|output| &mut output.sources);
        for sources in built.chain(anchors).chain(published) {
            *sources = self.expand(sources, &mut Vec::new())?;
        }
        Ok(())
    }

    fn expand(&mut self, sources: &[Source], within: &mut Vec<PathBuf>) -> Result<Vec<Source>> {
        let mut all = Vec::new();
        for source in sources {
            match source {
                Source::File(path) if self.declared.contains_key(path) => {
                    all.extend(self.sources_of(path, within)?);
                }
                other => all.push(other.clone()),
            }
        }
        let mut seen = HashSet::new();
        all.retain(|source| seen.insert(source.clone()));
        Ok(all)
    }

    fn sources_of(&mut self, path: &PathBuf, within: &mut Vec<PathBuf>) -> Result<Vec<Source>> {
        if !self.expanded.contains_key(path) {
            let shown = path.display();
            ensure!(!within.contains(path), "{shown} would be built from itself, in a cycle");
            ensure!(within.len() < MAX_DEPTH, "{shown} is more than {MAX_DEPTH} outputs deep");
            within.push(path.clone());
            let sources = self.expand(&self.declared[path].clone(), within)?;
            within.pop();
            self.expanded.insert(path.clone(), sources);
        }
        Ok(self.expanded[path].clone())
    }
}

fn check_references(
    declaration: &Declaration,
    certificates: &HashSet<Handle>,
    keypairs: &HashSet<Handle>,
) -> Result<()> {
    if let Some(name) = declaration.keypair.as_ref().and_then(|own| certificates.get(&own.name)) {
        bail!("key:{name} is the key of [cert.{name}] already; rename one of them");
    }
    for source in declaration.inputs() {
        match source {
            Source::Cert(name) | Source::Leaf(name) | Source::Chain(name) => ensure!(
                certificates.contains(name),
                "{source} needs a [cert.{name}] that is not absent"
            ),
            Source::Key(name) | Source::PublicKey(name) => ensure!(
                certificates.contains(name) || keypairs.contains(name),
                "{source} needs a [cert.{name}] or a [keypair.{name}] that is not absent"
            ),
            _ => {}
        }
    }
    let has_certificate = declaration.certificates().next().is_some();
    ensure!(
        has_certificate || declaration.service.verify.is_none(),
        "`verify` needs a cert: source"
    );
    Ok(())
}

#[derive(Default)]
struct Claims {
    first: HashMap<PathBuf, (String, Output)>,
    shared: HashSet<PathBuf>,
}

impl Claims {
    fn add(&mut self, declaration: &mut Declaration) -> Result<()> {
        for output in &mut declaration.outputs {
            let Place::File(path) = &output.place else { continue };
            let Some((other, first)) = self.first.get(path) else {
                self.first.insert(path.clone(), (declaration.name.clone(), output.clone()));
                continue;
            };
            let shown = path.display();
            ensure!(
                *other != declaration.name,
                "it names {shown} twice; for one file use `all_file`"
            );
            if first.format != output.format || !may_agree(&first.sources, &output.sources) {
                bail!("[{other}] writes {shown} too, with other content; give each its own file");
            }
            // Everyone can read such a file, so its owner matters to neither.
            let is_public = |output: &Output| {
                output.ownership.mode_without_key & 0o004 != 0 && !output.has_key()
            };
            if first.ownership != output.ownership && !(is_public(first) && is_public(output)) {
                bail!("[{other}] writes {shown} too, with another owner, group or mode");
            }
            output.ownership = first.ownership.clone();
            self.shared.insert(path.clone());
        }
        Ok(())
    }
}

/// Which CA signs a certificate is known only later, so the pass compares such files again.
fn may_agree(first: &[Source], second: &[Source]) -> bool {
    let [first, second] = [first, second].map(|sources| sources.iter().collect::<BTreeSet<_>>());
    let differing: Vec<_> = first.symmetric_difference(&second).collect();
    !differing.iter().any(|source| source.is_of_pair())
        && (differing.is_empty()
            || differing
                .iter()
                .any(|source| matches!(source, Source::Anchors(_) | Source::Chain(_))))
}

#[cfg(test)]
mod tests {
    use certmine_common::text::list;

    use super::super::example;

    #[test]
    fn another_output_stands_for_its_sources() {
        let config = example(
            "cert.web.cert_file = '/web.crt'
             bundle.a = { file = '/a', from = ['file:/b', 'file:/local', 'mine:x'] }
             bundle.b = { file = '/b', from = ['file://web.crt', 'mine:x'] }",
        );
        assert_eq!(
            list(config.unwrap().declarations[1].sources()),
            "cert:web, mine:x, file:/local"
        );
    }

    #[test]
    fn certificates_may_share_their_anchors() {
        let config = example("cert.a.ca_file = '/ca'\ncert.b = { ca_file = '/ca', owner = 'b' }");
        let [a, b] = &config.unwrap().declarations[..] else { panic!() };
        assert!(a.outputs[0].is_shared && b.outputs[0].is_shared);
        assert_eq!(a.outputs[0].ownership, b.outputs[0].ownership);
    }

    #[test]
    fn contradictions_are_refused() {
        for (text, cause) in [
            (
                "bundle.a = {file='/a', from=['file:/b']}\nbundle.b = {file='/b', from=['file:/a']}",
                "cycle",
            ),
            (
                "bundle.a = {file='/a', from=['mine:x']}\nbundle.b = {file='/a', from=['mine:y']}",
                "other content",
            ),
            ("cert.a.key_file = '/k'\ncert.b.key_file = '/k'", "other content"),
            ("cert.a = { key_file = '/k', cert_file = '/k' }", "all_file"),
            ("bundle.a = { file = '/a', from = ['key:web'] }", "needs a [cert.web]"),
        ] {
            let error = example(text).unwrap_err().0;
            assert!(error.contains(cause), "{error}");
        }
    }
}
