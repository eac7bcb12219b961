//! Who this host is.

use anyhow::{Result, bail};
use certmine_common::certificate::Certificate;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::key::PrivateKey;
use certmine_common::name::AgentId;
use certmine_common::time::Timestamp;
use serde::{Deserialize, Serialize};

use super::State;
use crate::schedule::Life;

const FILE: &str = "identity.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) id: AgentId,
    /// The same for life: it is what the operator accepted.
    pub(crate) key: PrivateKey,
    /// How to know the master until the fleet's roots have arrived.
    pub(crate) pin: Fingerprint,
    pub(crate) grant: Option<Grant>,
}

/// The certificate with which an accepted host connects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) certificate: Certificate,
    pub(crate) issued_at: Timestamp,
}

impl Grant {
    pub(crate) fn renews_at(&self) -> Timestamp {
        Life::of(&self.certificate, self.issued_at).renews_at()
    }
}

impl Identity {
    pub(crate) fn find(state: State<'_>) -> Result<Option<Self>> {
        let remedy = "remove it, run `certmine agent forget` on the master, and join again";
        state.load(FILE.as_ref(), remedy)
    }

    /// The identity of a host that has joined, as `id` if that is given.
    pub(crate) fn load(state: State<'_>, id: Option<&AgentId>) -> Result<Self> {
        let dir = state.dir.display();
        match (Self::find(state)?, id) {
            (None, _) => bail!(
                "this host has not joined: {dir} holds no identity; run `certmine-agent join`"
            ),
            (Some(identity), Some(id)) if identity.id != *id => bail!(
                "this host joined as {}, not as {id}; keep that ID, or remove {dir} and join again",
                identity.id
            ),
            (Some(identity), _) => Ok(identity),
        }
    }

    pub(crate) fn save(&self, state: State<'_>) -> Result<()> {
        state.save(FILE.as_ref(), self)
    }

    pub(crate) fn fingerprint(&self) -> Result<Fingerprint> {
        Ok(self.key.public_key()?.fingerprint())
    }
}
