//! What a rotation would touch, for `--dry-run`.

use std::collections::HashSet;

use certmine_common::mine::MineName;
use certmine_common::name::Handle;
use certmine_proto::PlannedChange;

use super::driver;
use crate::agents::reports::{self, Host};
use crate::authority::Ca;
use crate::context::Master;
use crate::error::Result;

pub async fn plan(master: &Master, name: &Handle) -> Result<Vec<PlannedChange>> {
    let mut tx = master.db.begin("");
    master.config().ensure_local(name)?;
    let ca = Ca::get(&mut tx, name).await?;
    let key = master.keyring.signer(&mut tx, &ca.active).await?.keys[0].clone();
    // An intermediate's anchors are its root's, and stay as they are.
    let is_root = ca.parent.is_none();
    let mut entries = Vec::new();
    for member in ca.family(&mut tx).await? {
        entries.push(MineName::crls(&member.name));
        entries.extend(is_root.then(|| MineName::anchors(&member.name)));
    }
    let certificates = driver::under(&master.db, &key, tx.now).await?;
    let serials: HashSet<_> = certificates.iter().map(|issued| issued.serial.as_str()).collect();

    let gets = |trust: bool, certificate: bool| -> Vec<String> {
        [(trust, "trust"), (certificate, "certificate")]
            .into_iter()
            .filter(|what| what.0)
            .map(|what| what.1.into())
            .collect()
    };
    let mut changes = Vec::new();
    for (id, host) in Host::all(&master.db).await? {
        let change = |declaration: &str, gets| PlannedChange {
            id: id.to_string(),
            declaration: declaration.into(),
            gets,
            ..Default::default()
        };
        changes.push(change("identity", gets(name.is_fleet(), name.is_fleet())));
        for declaration in host.declarations() {
            let trust = entries.iter().any(|entry| reports::uses(declaration, entry));
            let certificate =
                declaration.serials.iter().any(|serial| serials.contains(serial.as_str()));
            let (files, reload) = (declaration.files.clone(), declaration.reload.clone());
            changes.push(PlannedChange {
                files,
                reload,
                ..change(&declaration.name, gets(trust, certificate))
            });
        }
    }
    changes.retain(|change| !change.gets.is_empty());
    for issued in
        certificates.iter().filter(|issued| issued.owner.is_none() && issued.revoked.is_none())
    {
        let declaration = format!("cert sign: {}", issued.names.join(", "));
        changes.push(PlannedChange {
            id: issued.holder(),
            declaration,
            gets: gets(false, true),
            ..Default::default()
        });
    }
    Ok(changes)
}
