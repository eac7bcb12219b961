//! The certificates that the master has issued, and what has become of them.

use std::collections::HashMap;
use std::fmt;

use bytes::Bytes;
use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::{AgentId, Handle};
use certmine_common::serial::Serial;
use certmine_common::text::texts;
use certmine_common::time::Timestamp;
use certmine_proto::{DeclarationReport, Report};
use serde::{Deserialize, Serialize};

use crate::agents::reports::{self, Host};
use crate::authority::publish::Reason;
use crate::authority::sign::{KeyId, Signer, serial_prefix};
use crate::authority::{Ca, IssuerId, Keyring};
use crate::error::{Error, Result};
use crate::outside::anchors::Chain;
use crate::selection::Selection;
use crate::store::{Db, Pages, Record, Txn, end_of};

/// Kept under its serial, and so in the order of expiry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Issued {
    pub der: Bytes,
    pub serial: Serial,
    pub ca: Handle,
    /// For an outside CA, the ID of its [`Chain`].
    pub issuer: IssuerId,
    /// The key that signed it, then each one above. An outside CA has none here.
    pub keys: Vec<KeyId>,
    pub policy: Handle,
    pub names: Vec<String>,
    pub issued_at: Timestamp,
    pub not_after: Timestamp,
    /// `None` for one from `cert sign`.
    pub owner: Option<Owner>,
    /// The one issued before it for the same declaration.
    pub previous: Option<Serial>,
    /// The approval that it came under.
    pub approval: Option<Fingerprint>,
    pub revoked: Option<(Timestamp, Reason)>,
    /// Its agent has reported a later one in place, or the declaration absent.
    pub superseded: bool,
    /// Its agent is to replace it now.
    pub renew: bool,
}

impl Record for Issued {
    const TABLE: &'static str = "cert";
}

/// One `[cert.NAME]` of one agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub agent: AgentId,
    pub declaration: Handle,
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.agent, self.declaration)
    }
}

/// What an owner last asked for and last got. With [`Issued::previous`] it leads to all of the
/// owner's certificates.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Slot {
    pub latest: Option<Serial>,
    /// The attempt that `latest` answered.
    pub answered: Option<Fingerprint>,
    /// The attempt that was last refused, which is logged only once.
    pub refused: Option<Fingerprint>,
    /// The request that waits for an operator or a CA, or has been denied or has failed.
    pub request: Option<String>,
}

impl Record for Slot {
    const TABLE: &'static str = "slot";
}

/// Marks a revoked certificate, so that those are found without reading all.
#[derive(Serialize, Deserialize)]
pub struct Withdrawn(pub Serial);

impl Record for Withdrawn {
    const TABLE: &'static str = "withdrawn";
}

/// Marks a certificate from `cert sign`, which no slot leads to.
#[derive(Serialize, Deserialize)]
pub struct Unowned(pub Serial);

impl Record for Unowned {
    const TABLE: &'static str = "unowned";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Issued,
    Installed,
    Served,
    Superseded,
    Revoked,
    Expired,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl State {
    /// Whether someone may be relying on the certificate.
    pub fn is_live(self) -> bool {
        matches!(self, Self::Issued | Self::Installed | Self::Served)
    }
}

impl Issued {
    pub fn new(
        certificate: &Certificate,
        signer: &Signer,
        policy: &Handle,
        issued_at: Timestamp,
    ) -> Self {
        let issued = Self::under(certificate, &signer.ca, signer.id.clone(), policy, issued_at);
        Self { keys: signer.keys.clone(), ..issued }
    }

    /// One that no key of the master's has signed.
    pub fn under(
        certificate: &Certificate,
        ca: &Handle,
        issuer: IssuerId,
        policy: &Handle,
        issued_at: Timestamp,
    ) -> Self {
        Self {
            der: certificate.der().to_vec().into(),
            serial: certificate.serial.clone(),
            ca: ca.clone(),
            issuer,
            keys: Vec::new(),
            policy: policy.clone(),
            names: texts(&certificate.names),
            issued_at,
            not_after: certificate.not_after,
            owner: None,
            previous: None,
            approval: None,
            revoked: None,
            superseded: false,
            renew: false,
        }
    }

    pub async fn get(tx: &mut Txn<'_>, serial: &Serial) -> Result<Self> {
        let missing = || {
            format!(
                "the master has no certificate with the serial {serial}; see `certmine cert list`"
            )
        };
        tx.get(serial).await?.ok_or_else(|| Error::NotFound(missing()))
    }

    pub fn save(&self, tx: &mut Txn<'_>) {
        tx.put(&self.serial, self);
        if self.revoked.is_some() {
            tx.put(&self.serial, &Withdrawn(self.serial.clone()));
        }
        if self.is_foreign() {
            tx.put(
                format_args!("{}-{}", expiry_key(self.not_after), self.serial),
                &Foreign(self.serial.clone()),
            );
        }
    }

    pub fn is_outside(&self) -> bool {
        self.keys.is_empty()
    }

    /// What stands between it and its root, unless that has been retired.
    pub async fn intermediates(
        &self,
        tx: &mut Txn<'_>,
        keyring: &Keyring,
    ) -> Result<Option<Vec<Certificate>>> {
        if self.is_outside() {
            let chain = tx.get::<Chain>(format!("{}/{}", self.ca, self.issuer)).await?;
            return Ok(chain.map(|chain| chain.intermediates));
        }
        if !Ca::get(tx, &self.ca).await?.issuers().any(|id| *id == self.issuer) {
            return Ok(None);
        }
        Ok(Some(keyring.signer(tx, &self.issuer).await?.intermediates().to_vec()))
    }

    fn is_foreign(&self) -> bool {
        !self.serial.as_str().starts_with(&expiry_key(self.not_after))
    }

    /// `host` is its owner's, if that is accepted.
    pub fn state(&self, host: Option<&Host>, now: Timestamp) -> State {
        let declarations = host.map_or(&[][..], Host::declarations);
        let holders =
            || declarations.iter().filter(|declaration| reports::holds(declaration, &self.serial));
        match self {
            _ if self.revoked.is_some() => State::Revoked,
            _ if self.not_after < now => State::Expired,
            _ if holders().any(|declaration| declaration.served) => State::Served,
            _ if holders().next().is_some() => State::Installed,
            _ if self.superseded => State::Superseded,
            _ => State::Issued,
        }
    }

    /// The declaration that would replace it on order, if its agent still has that.
    pub fn declaration<'a>(&self, host: Option<&'a Host>) -> Option<&'a DeclarationReport> {
        host?
            .certificate(&self.owner.as_ref()?.declaration)
            .filter(|declaration| !declaration.absent)
    }

    /// How it is named in a list of what is being waited for.
    pub fn holder(&self) -> String {
        self.owner.as_ref().map_or_else(|| self.serial.to_string(), |owner| owner.agent.to_string())
    }

    /// Why a live certificate has no replacement in place.
    pub fn why_not_replaced(&self, host: Option<&Host>) -> String {
        let revoke = || format!("`certmine cert revoke {}` once it is out of use", self.serial);
        match (&self.owner, self.declaration(host)) {
            (None, _) => format!(
                "{} is from `cert sign`: sign it again, and {}",
                self.names.join(", "),
                revoke()
            ),
            (Some(owner), None) => {
                format!("does not report cert.{}; {}", owner.declaration, revoke())
            }
            (Some(_), Some(declaration)) => {
                let mut holders = host
                    .iter()
                    .flat_map(|host| host.declarations())
                    .filter(|other| reports::holds(other, &self.serial));
                let trouble =
                    reports::trouble(declaration).or_else(|| holders.find_map(reports::trouble));
                trouble.unwrap_or_else(|| format!("{} has not been renewed", declaration.name))
            }
        }
    }
}

/// Stands in the order of expiry for a certificate whose serial does not start with its expiry,
/// as one that was issued before its CA was imported.
#[derive(Serialize, Deserialize)]
pub struct Foreign(pub Serial);

impl Record for Foreign {
    const TABLE: &'static str = "foreign";
}

/// The certificates that end from `from` until before `to`.
pub fn ending(db: &Db, from: Option<Timestamp>, to: Option<Timestamp>) -> Ending {
    let (from, to) =
        (from.map_or_else(String::new, expiry_key), to.map_or_else(|| end_of(""), expiry_key));
    Ending { db: db.clone(), ours: db.pages(&from, &to), foreign: db.pages(&from, &to) }
}

pub fn expiry_key(time: Timestamp) -> String {
    hex::encode(serial_prefix(time))
}

pub struct Ending {
    db: Db,
    ours: Pages<Issued>,
    foreign: Pages<Foreign>,
}

impl Ending {
    pub async fn next(&mut self) -> Result<Option<Vec<Issued>>> {
        if let Some(mut page) = self.ours.next().await? {
            page.retain(|issued| !issued.is_foreign());
            return Ok(Some(page));
        }
        let Some(page) = self.foreign.next().await? else { return Ok(None) };
        load(&self.db, page.into_iter().map(|foreign| foreign.0).collect()).await.map(Some)
    }
}

pub async fn load(db: &Db, serials: Vec<Serial>) -> Result<Vec<Issued>> {
    let mut found = Vec::new();
    for serial in serials {
        found.extend(db.get(serial).await?);
    }
    Ok(found)
}

/// The latest certificate of each declaration of the selected agents.
pub async fn latest(db: &Db, agents: &Selection) -> Result<Vec<Serial>> {
    let prefix = agents.prefix();
    let slots = db.begin("").list::<Slot>(prefix).await?;
    let is_selected = |rest: &str| {
        agents.matches(format!("{prefix}{rest}").split('/').next().unwrap_or_default())
    };
    Ok(slots
        .into_iter()
        .filter(|(rest, _)| is_selected(rest))
        .filter_map(|(_, slot)| slot.latest)
        .collect())
}

/// A declaration's certificates from `latest` back.
pub struct History(pub Option<Serial>);

impl History {
    pub async fn next(&mut self, tx: &mut Txn<'_>) -> Result<Option<Issued>> {
        let Some(serial) = self.0.take() else { return Ok(None) };
        let issued = tx.get::<Issued>(serial).await?;
        self.0 = issued.as_ref().and_then(|issued| issued.previous.clone());
        Ok(issued)
    }
}

/// Marks as superseded whatever came before a certificate that an agent now reports settled.
pub async fn supersede(
    tx: &mut Txn<'_>,
    agent: &AgentId,
    old: &Report,
    new: &Report,
) -> Result<()> {
    let before: HashMap<_, _> = old
        .declarations
        .iter()
        .map(|old| (&old.name, (&old.serials, old.settled, old.absent)))
        .collect();
    let has_changed = |new: &&DeclarationReport| {
        before.get(&new.name) != Some(&(&new.serials, new.settled, new.absent))
    };
    for declaration in
        new.declarations.iter().filter(|new| new.settled || new.absent).filter(has_changed)
    {
        let Some(Ok(name)) = reports::certificate_name(declaration).map(str::parse) else {
            continue;
        };
        let slot = tx.get::<Slot>(Owner { agent: agent.clone(), declaration: name }).await?;
        let (mut history, mut is_replaced) =
            (History(slot.and_then(|slot| slot.latest)), declaration.absent);
        while let Some(issued) = history.next(tx).await?.filter(|issued| !issued.superseded) {
            if is_replaced {
                Issued { superseded: true, ..issued }.save(tx);
            } else {
                is_replaced = reports::holds(declaration, &issued.serial);
            }
        }
    }
    Ok(())
}

/// Finds the hosts of many certificates, reading each once.
#[derive(Default)]
pub struct HostCache(HashMap<AgentId, Option<Host>>);

impl HostCache {
    pub async fn of(&mut self, db: &Db, issued: &Issued) -> Result<Option<&Host>> {
        let Some(Owner { agent, .. }) = &issued.owner else { return Ok(None) };
        if !self.0.contains_key(agent) {
            self.0.insert(agent.clone(), Host::get(db, agent).await?);
        }
        Ok(self.0[agent].as_ref())
    }
}
