//! Join tokens, of which the store holds only hashes.

use certmine_common::Invalid;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::AgentId;
use certmine_common::text::quoted;
use certmine_common::time::{Span, Timestamp};
use certmine_common::token::Token;
use serde::{Deserialize, Serialize};

use crate::context::Master;
use crate::error::{Error, Result};
use crate::events::Event;
use crate::outcome::Outcome;
use crate::policy::Labels;
use crate::policy::pattern::IdPattern;
use crate::store::{Record, Txn};

const ID_BYTES: usize = 8;

/// What a token allows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    hash: Fingerprint,
    pub pattern: IdPattern,
    pub uses_left: u32,
    pub expires: Timestamp,
    pub labels: Labels,
}

impl Record for Grant {
    const TABLE: &'static str = "token";
}

impl Grant {
    /// Safe to show, as it comes from the hash.
    pub fn id(&self) -> String {
        id_of(self.hash)
    }

    pub fn state(&self, now: Timestamp) -> &'static str {
        match self {
            _ if self.uses_left == 0 => "used",
            _ if self.expires < now => "expired",
            _ => "active",
        }
    }
}

fn id_of(hash: Fingerprint) -> String {
    hash.hex(ID_BYTES)
}

/// The ID that an operator means by an ID or by a whole token, which no message may repeat.
pub fn id(typed: &str) -> Result<String, Invalid> {
    match typed.len() > 2 * ID_BYTES {
        true => typed.parse().map(|token: Token| id_of(token.hash())),
        false => Ok(typed.to_ascii_lowercase()),
    }
}

pub async fn create(
    master: &Master,
    actor: &str,
    pattern: IdPattern,
    uses: u32,
    ttl: Span,
    labels: Labels,
) -> Result<(Token, Grant)> {
    let pin = master.pin().await?;
    loop {
        let mut tx = master.db.begin(actor);
        let token = Token::generate(pin);
        let grant = Grant {
            hash: token.hash(),
            pattern: pattern.clone(),
            uses_left: uses,
            expires: tx.now + ttl,
            labels: labels.clone(),
        };
        let is_new = tx.get::<Grant>(grant.id()).await?.is_none();
        tx.put(grant.id(), &grant);
        Event::new("token.created", grant.id())
            .with("pattern", &pattern)
            .with("uses", uses)
            .with("expires", grant.expires)
            .log(&mut tx);
        if is_new && tx.commit().await? {
            return Ok((token, grant));
        }
    }
}

pub async fn revoke(tx: &mut Txn<'_>, id: &str) -> Result<Outcome> {
    if tx.get::<Grant>(id).await?.is_none() {
        return Err(Error::NotFound(format!(
            "there is no token {}; see `certmine token list`",
            quoted(id)
        )));
    }
    tx.delete::<Grant>(id);
    Event::new("token.revoked", id).log(tx);
    Outcome::changed("revoked")
}

/// The grant behind a token, if it admits `id` now.
pub(super) async fn check(tx: &mut Txn<'_>, token: &Token, id: &AgentId) -> Result<Grant> {
    let why = match tx
        .get::<Grant>(id_of(token.hash()))
        .await?
        .filter(|grant| grant.hash == token.hash())
    {
        None => "is unknown to the master, or was revoked".into(),
        Some(grant) if grant.uses_left == 0 => "is used up".into(),
        Some(grant) if grant.expires < tx.now => format!("expired at {}", grant.expires),
        Some(grant) if !grant.pattern.0.matches(id.as_str(), None) => {
            format!("is for {}, not for {id}", grant.pattern)
        }
        Some(grant) => return Ok(grant),
    };
    Err(Error::Denied(format!("the token {why}; make another with `certmine token create`")))
}

/// Commits together with the acceptance, and only if nobody else has used the token meanwhile.
pub(super) fn spend(tx: &mut Txn<'_>, grant: &Grant) {
    tx.put(grant.id(), &Grant { uses_left: grant.uses_left - 1, ..grant.clone() });
}
