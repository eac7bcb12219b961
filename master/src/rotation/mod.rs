//! Replacing a CA's key without a failed handshake.

pub mod driver;
pub mod effects;
pub mod phases;
pub mod plan;

use certmine_common::crl::Crl;
use certmine_common::name::{AgentId, Handle};
use certmine_common::serial::Serial;
use certmine_common::text::{list, quoted};

use self::phases::{DEFAULT_RATE, Phase, Rotation};
use crate::agents::Agent;
use crate::authority::Ca;
use crate::authority::create::{Draft, Options};
use crate::authority::import::Import;
use crate::authority::sign::Blueprint;
use crate::context::Master;
use crate::error::{Error, Result, refused};
use crate::events::{Event, Wake};
use crate::issuance::inventory::{Issued, Slot};
use crate::revocation;
use crate::store::Txn;

/// What an operator asks of a CA's rotation.
#[derive(Clone, Debug, Default)]
pub struct Command {
    /// Start one, unless one is under way.
    pub start: Option<Options>,
    /// The successor to start it with, if it was certified elsewhere, and what that has revoked.
    pub successor: Option<(Import, Vec<Crl>)>,
    pub confirm: bool,
    pub abort: bool,
    pub compromised: bool,
    pub skip: Vec<String>,
    pub rate: Option<u32>,
}

pub async fn command(master: &Master, actor: &str, name: &Handle, command: &Command) -> Result<()> {
    let (successor, crls) =
        command.successor.as_ref().map_or((None, &[][..]), |(import, crls)| (Some(import), crls));
    loop {
        let mut tx = master.db.begin(actor);
        master.config().ensure_local(name)?;
        let ca = Ca::get(&mut tx, name).await?;
        let (rotation, is_new) = match (tx.get::<Rotation>(name).await?, &command.start) {
            (None, None) => return Ok(()),
            (None, Some(options)) => (start(&mut tx, master, ca, options, successor).await?, true),
            (Some(_), Some(options)) if *options != Options::default() || successor.is_some() => {
                return Err(refused!(
                    "{name} is already rotating, and its new key is made; --abort first to choose another"
                ));
            }
            (Some(rotation), _) => (rotation, false),
        };
        amend(&mut tx, master, rotation, is_new, command).await?;
        if revocation::commit_import(master, tx, name, crls).await? {
            return Ok(());
        }
    }
}

async fn start(
    tx: &mut Txn<'_>,
    master: &Master,
    mut ca: Ca,
    options: &Options,
    successor: Option<&Import>,
) -> Result<Rotation> {
    for relative in [ca.clone().lineage(tx).await?, ca.clone().family(tx).await?].concat() {
        if tx.get::<Rotation>(&relative.name).await?.is_some() {
            return Err(refused!(
                "{} is rotating, and is in one chain with {}; let that end first",
                relative.name,
                ca.name
            ));
        }
    }
    let old = master.keyring.signer(tx, &ca.active).await?;
    let name = &ca.name;
    let standby = match (successor, &ca.parent) {
        (Some(_), Some(parent)) => {
            return Err(refused!(
                "{name} is signed by the master's own {parent}, which signs its successor too"
            ));
        }
        (Some(import), None) => import.add(tx, &master.keyring, name).await?.0,
        (None, None) if old.path.len() > 1 => {
            return Err(refused!(
                "{name} is signed by a CA elsewhere, which must sign its successor; start with `certmine ca rotate {name} --csr`"
            ));
        }
        (None, parent) => {
            let draft = Draft::successor(old.certificate(), options.clone()).await?;
            draft.certify(tx, &master.keyring, &master.config(), name, parent.as_ref()).await?
        }
    };
    // Found out at reissue, this would leave the rotation unable to go on.
    let new = master.keyring.signer(tx, &standby).await?;
    let family = ca.clone().family(tx).await?;
    for other in tx.list::<Ca>("").await?.values() {
        let keys = &master.keyring.signer(tx, &other.active).await?.keys;
        if ca.parent.is_none() && new.keys.contains(&keys[0]) {
            return Err(refused!(
                "the master's own {} has signed this successor; bring it in under a new name with `certmine ca import`, and move the policies to that",
                other.name
            ));
        }
        if keys.contains(&old.keys[0]) && family.iter().all(|member| member.name != other.name) {
            return Err(refused!(
                "{} chains to {name} through a CA that the master lacks; rotate it to another issuer first",
                other.name
            ));
        }
    }
    for child in family.iter().skip(1) {
        new.allows(&Blueprint::same_ca(
            master.keyring.signer(tx, &child.active).await?.certificate(),
        ))?;
    }
    ca.standby = Some(standby);
    tx.put(&ca.name, &ca);
    let mut rotation = Rotation {
        ca: ca.name,
        phase: Phase::Publish,
        leaving: old.keys[0].clone(),
        awaited: Default::default(),
        confirmed: false,
        aborted: false,
        compromised: false,
        skipped: Default::default(),
        rate: DEFAULT_RATE,
    };
    effects::enter(tx, master, &mut rotation, Phase::Publish).await?;
    Ok(rotation)
}

async fn amend(
    tx: &mut Txn<'_>,
    master: &Master,
    old: Rotation,
    is_new: bool,
    command: &Command,
) -> Result<()> {
    let (mut rotation, name) = (old.clone(), &old.ca);
    let event = |kind| Event::new(kind, name).waking(Wake::Cas);
    for typed in &command.skip {
        rotation.skipped.insert(holder(tx, typed).await?);
    }
    if rotation.skipped != old.skipped {
        event("rotation.skipped")
            .with("waived", list(rotation.skipped.difference(&old.skipped)))
            .log(tx);
    }
    rotation.rate = command.rate.unwrap_or(old.rate);
    if rotation.rate != old.rate && !is_new {
        event("rotation.paced").with("rate", rotation.rate).log(tx);
    }
    if command.confirm && !old.confirmed {
        rotation.confirmed = true;
        event("rotation.confirmed").log(tx);
    }
    if command.compromised && !old.compromised {
        if old.aborted {
            return Err(refused!(
                "the rotation of {name} is going back to its old key; --skip what it waits for, then start anew"
            ));
        }
        rotation.compromised = true;
        event("rotation.forced").log(tx);
        let phase = if old.phase == Phase::Publish { Phase::Reissue } else { old.phase };
        effects::enter(tx, master, &mut rotation, phase).await?;
    }
    if command.abort && !old.aborted {
        let phase = old.way_back().ok_or_else(|| {
            refused!("the old key of {name} is already retired, so there is no way back")
        })?;
        let ca = Ca::get(tx, name).await?;
        let keys = master.keyring.published(tx, &ca).await?;
        rotation.leaving = keys
            .iter()
            .map(|signer| signer.keys[0].clone())
            .find(|key| *key != old.leaving)
            .unwrap_or_default();
        rotation.aborted = true;
        event("rotation.aborted").log(tx);
        effects::enter(tx, master, &mut rotation, phase).await?;
    }
    if rotation != old {
        tx.put(name, &rotation);
    }
    Ok(())
}

/// The canonical form of a known agent's ID or a known certificate's serial.
async fn holder(tx: &mut Txn<'_>, typed: &str) -> Result<String> {
    if let Ok(id) = typed.parse::<AgentId>()
        && (tx.db.get::<Agent>(&id).await?.is_some()
            || !tx.list::<Slot>(format!("{id}/")).await?.is_empty())
    {
        return Ok(id.to_string());
    }
    match typed.parse::<Serial>() {
        Ok(serial) if tx.db.get::<Issued>(&serial).await?.is_some() => Ok(serial.to_string()),
        _ => Err(Error::NotFound(format!(
            "{} is neither an agent nor a certificate's serial",
            quoted(typed)
        ))),
    }
}
