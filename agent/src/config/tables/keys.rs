//! `[keypair.NAME]` and `[publish.NAME]`.

use super::*;
use crate::config::{Paired, Publication};

table!(KeypairTable {
    key_type: Option<KeyType>,
    key_file: Option<FilePath>,
    public_key_file: Option<FilePath>,
    owner: Option<Account>,
    group: Option<Account>,
    mode: Option<Mode>,
});

/// It has no files, and so no service.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct PublishTable {
    from: Vec<Source>,
    absent: bool,
}

pub(super) fn keypair(name: &Handle, mut table: KeypairTable) -> Result<Declaration> {
    let mut declaration = table.declare(format!("keypair.{name}"))?;
    let ownership = Ownership::of_pair(table.owner, table.group, table.mode);
    for (path, source) in [
        (table.key_file, Source::Key(name.clone())),
        (table.public_key_file, Source::PublicKey(name.clone())),
    ] {
        let output = |path: FilePath| output(Place::File(path.0), vec![source], ownership.clone());
        declaration.outputs.extend(path.map(output));
    }
    declaration.keypair =
        (!declaration.is_absent).then(|| Paired { name: name.clone(), key_type: table.key_type });
    Ok(declaration)
}

pub(super) fn publish(name: &Handle, table: PublishTable) -> Result<Declaration> {
    let PublishTable { from, absent } = table;
    ensure!(absent || !from.is_empty(), r#"it needs sources, as in from = ["public_key:{name}"]"#);
    let sources = if absent { Vec::new() } else { from };
    for source in &sources {
        match source {
            Source::Key(name) => bail!("a private key is never published; use public_key:{name}"),
            Source::Mine(_) | Source::System => bail!("other hosts can name {source} themselves"),
            _ => {}
        }
    }
    let mut bare = KeypairTable { absent, ..KeypairTable::default() };
    let publication = Some(Publication { name: name.clone(), sources });
    Ok(Declaration { publication, ..bare.declare(format!("publish.{name}"))? })
}
