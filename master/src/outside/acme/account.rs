//! The master's account at an ACME CA, opened when it is first needed.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::Bytes;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::invalid;
use certmine_common::key::{PrivateKey, PublicKey};
use certmine_common::time::{Span, Timestamp};
use instant_acme::{Account, AccountBuilder, ExternalAccountKey, NewAccount};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{Acme, Fault, Noting};
use crate::error::Error;
use crate::events::{Event, MASTER};
use crate::outside::Failure;
use crate::outside::http::Client;
use crate::store::Record;

/// How long others leave the opening to whoever began it.
const OPENING: Span = Span::minutes(2);

/// Kept under `CA/DIRECTORY`, so that a staging server and the real one each have their own.
#[derive(Serialize, Deserialize)]
enum Stored {
    /// One caller opens it, since CAs limit new accounts and a binding may work only once.
    Opening {
        until: Timestamp,
    },
    Open(Open),
}

#[derive(Serialize, Deserialize)]
struct Open {
    url: String,
    contact: Option<String>,
    public_key: PublicKey,
    sealed_key: Bytes,
}

impl Record for Stored {
    const TABLE: &'static str = "account";
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Other(error.into())
    }
}

impl Acme<'_> {
    pub(super) async fn account(&mut self) -> Result<Account, Fault> {
        loop {
            if let Some(account) = &self.account {
                return Ok(account.clone());
            }
            let mut tx = self.home.db.begin(MASTER);
            match tx.get(self.key()).await? {
                Some(Stored::Open(open)) => self.account = Some(self.resume(open).await?),
                Some(Stored::Opening { until }) if tx.now < until => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                _ => {
                    tx.put(self.key(), &Stored::Opening { until: tx.now + OPENING });
                    if tx.commit().await? {
                        let opened = self.open().await;
                        self.finish_opening(opened).await?;
                    }
                }
            }
        }
    }

    /// For an account that the CA says it does not have.
    pub(super) async fn forget_account(&mut self) -> Result<(), Failure> {
        let (mut tx, gone) = (self.home.db.begin(MASTER), self.account.take());
        if let Some(Stored::Open(Open { url, .. })) = tx.get(self.key()).await?
            && gone.is_none_or(|gone| gone.id() == url)
        {
            tx.delete::<Stored>(self.key());
            Event::new("ca.account_lost", self.home.name).with("account", url).log(&mut tx);
            // Whoever got in first has done the same.
            let _ = tx.commit().await?;
        }
        Ok(())
    }

    fn key(&self) -> String {
        let directory = Fingerprint::of(self.config.directory.as_str().as_bytes());
        format!("{}/{}", self.home.name, directory.hex(8))
    }

    fn builder(&self) -> Result<AccountBuilder, Failure> {
        let client = Client::new(self.config.ca_file.as_deref())?;
        Ok(Account::builder_with_http(Box::new(Noting(client, self.last.clone()))))
    }

    async fn resume(&self, open: Open) -> Result<Account, Fault> {
        let key = self.home.seal.open(&open.sealed_key, &open.public_key).map_err(Error::from)?;
        let directory = self.config.directory.to_string();
        let account =
            self.builder()?.from_parts(open.url.clone(), key.der().into(), directory).await?;
        if open.contact != self.config.contact {
            // A certificate matters more than an address, which the next call tries again.
            match account.update_contacts(self.config.contact.as_deref().as_slice()).await {
                Err(error) => {
                    let why = self.failure(error.into());
                    tracing::warn!(ca = %self.home.name, "the contact is unchanged: {why}");
                }
                Ok(()) => {
                    let mut tx = self.home.db.begin(MASTER);
                    if matches!(tx.get(self.key()).await?, Some(Stored::Open(it)) if it.url == open.url)
                    {
                        let contact = self.config.contact.clone();
                        tx.put(self.key(), &Stored::Open(Open { contact, ..open }));
                        tx.commit().await?;
                    }
                }
            }
        }
        Ok(account)
    }

    async fn open(&self) -> Result<Open, Fault> {
        let (contact, directory) = (self.config.contact.as_deref(), &self.config.directory);
        let new = NewAccount {
            contact: contact.as_slice(),
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let binding = self.binding()?;
        let (account, credentials) =
            self.builder()?.create(&new, directory.to_string(), binding.as_ref()).await?;
        let key = PrivateKey::from_der(credentials.private_key().secret_pkcs8_der().to_vec())?;
        let public_key = key.public_key()?;
        Ok(Open {
            url: account.id().into(),
            contact: self.config.contact.clone(),
            sealed_key: self.home.seal.seal(&key, &public_key).map_err(Error::from)?,
            public_key,
        })
    }

    /// Stores the account, or leaves the opening to others. One that is there already stays.
    async fn finish_opening(&self, opened: Result<Open, Fault>) -> Result<(), Fault> {
        let url = opened.as_ref().map(|open| open.url.clone()).unwrap_or_default();
        let opened = opened.map(Stored::Open);
        loop {
            let mut tx = self.home.db.begin(MASTER);
            match (tx.get(self.key()).await?, &opened) {
                (Some(Stored::Open(_)), _) => return Ok(()),
                (_, Err(_)) => tx.delete::<Stored>(self.key()),
                (_, Ok(open)) => {
                    tx.put(self.key(), open);
                    let event = Event::new("ca.account_opened", self.home.name);
                    event.with("account", &url).log(&mut tx);
                }
            }
            if tx.commit().await? {
                return opened.map(drop);
            }
        }
    }

    fn binding(&self) -> Result<Option<ExternalAccountKey>, Failure> {
        let Some((id, secret)) = &self.config.binding else { return Ok(None) };
        let key = BASE64_URL_SAFE_NO_PAD.decode(secret.read()?.expose().trim_end_matches('='));
        let key = key.map_err(|_| invalid!("{secret} must hold the key in base64url"))?;
        Ok(Some(ExternalAccountKey::new(id.clone(), &Zeroizing::new(key))))
    }
}
