//! Joining a fleet.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use certmine_common::endpoint::Endpoint;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::key::{KeyType, PrivateKey};
use certmine_common::name::AgentId;
use certmine_common::tls::Trust;
use certmine_common::token::Token;

use crate::disk::Disk;
use crate::link::{Enrolment, Trouble};
use crate::state::{Identity, Mine, State};

/// Between two long polls, in case the master answers at once.
const PAUSE: Duration = Duration::from_millis(500);

/// A host that asks to join. There is no way to do so without a pin.
pub struct Applicant<'a> {
    pub disk: &'a dyn Disk,
    /// It must exist.
    pub state_dir: &'a Path,
    pub master: Endpoint,
    pub id: AgentId,
    pub pin: Fingerprint,
    pub token: Option<Token>,
}

pub enum Standing {
    Accepted,
    /// Why, and what an operator can do.
    Waiting(String),
}

impl Applicant<'_> {
    fn state(&self) -> State<'_> {
        State { disk: self.disk, dir: self.state_dir, is_read_only: false }
    }

    /// Makes this host's key, unless it has one, and returns its fingerprint. The key is on disk
    /// before the master hears of it, so a lost answer costs nothing.
    pub async fn prepare(&self) -> Result<Fingerprint> {
        let state = self.state();
        let _lock = state.lock().await?;
        if let Some(identity) = Identity::find(state)? {
            return identity.fingerprint();
        }
        let key = PrivateKey::generate(KeyType::EcdsaP256)?;
        let identity = Identity { id: self.id.clone(), key, pin: self.pin, grant: None };
        identity.save(state)?;
        identity.fingerprint()
    }

    /// Asks once.
    pub async fn ask(&self) -> Result<Standing> {
        Ok(self.enrol(false).await??)
    }

    /// Asks until an operator has decided, also across a restart of the master.
    pub async fn wait(&self) -> Result<()> {
        loop {
            match self.enrol(true).await? {
                Ok(Standing::Accepted) => return Ok(()),
                Ok(Standing::Waiting(_)) | Err(Trouble::Away(_)) => tokio::time::sleep(PAUSE).await,
                Err(refusal) => bail!(refusal),
            }
        }
    }

    /// The outer error is this host's, and the inner one the master's.
    async fn enrol(&self, should_wait: bool) -> Result<Result<Standing, Trouble>> {
        let state = self.state();
        let stored = Identity::load(state, None)?;
        // Until it is accepted, a host may correct its ID and its pin.
        let mut identity = match stored.grant {
            Some(_) => Identity::load(state, Some(&self.id))?,
            None => Identity { id: self.id.clone(), pin: self.pin, ..stored.clone() },
        };
        let (master, token, trust) =
            (&self.master, self.token.as_ref(), &Mine::load(state)?.trust(identity.pin)?);
        let enrolment = Enrolment { master, trust, identity: &identity, token, should_wait };
        if identity.pin != self.pin {
            // The pin changes when the fleet CA rotates. Both must then describe this master.
            Enrolment { trust: &Trust::Pin(self.pin), ..enrolment }.recognise().await?;
        }
        let answer = enrolment.send().await;
        let _lock = state.lock().await?;
        Ok(match answer {
            Ok(enrolled) => {
                enrolled.store(state, &mut identity, &mut Mine::load(state)?)?;
                Ok(Standing::Accepted)
            }
            Err(Trouble::Waiting(why)) => {
                if (&identity.id, identity.pin) != (&stored.id, stored.pin) {
                    identity.save(state)?;
                }
                Ok(Standing::Waiting(why))
            }
            Err(trouble) => Err(trouble),
        })
    }
}
