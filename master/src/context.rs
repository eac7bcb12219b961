//! What every part of the master works with: the store, the configuration and the CAs' keys.

use std::sync::Arc;

use anyhow::{Context, bail};
use arc_swap::ArcSwap;
use certmine_common::fingerprint::Fingerprint;
use certmine_common::name::Handle;
use serde::{Deserialize, Serialize};

use crate::authority::create::{self, Draft, Options, Origin};
use crate::authority::{Ca, Keyring};
use crate::config::Config;
use crate::error::Result;
use crate::events::MASTER;
use crate::outside::ca::Home;
use crate::seal::SealingKey;
use crate::state_dir::StateDir;
use crate::store::sled::Sled;
use crate::store::{self, Db, Record};

/// At `meta/format`. A store without it was never initialised.
#[derive(Serialize, Deserialize)]
struct Format {
    version: u32,
}

impl Record for Format {
    const TABLE: &'static str = "meta";
}

pub struct Master {
    pub db: Db,
    pub keyring: Keyring,
    pub config: ArcSwap<Config>,
}

impl Master {
    /// Opens what `init` made. Whatever is missing or damaged is an error, and is never made anew.
    pub async fn open(config: Config) -> anyhow::Result<Self> {
        let dir = StateDir(&config.state_dir);
        let path = dir.store();
        if matches!(path.join("db").try_exists(), Ok(false)) {
            bail!("there is no store in {}; on a new master, run `certmine init`", path.display());
        }
        let master = Self::new(open_store(dir)?, config)?;
        match master.db.get::<Format>("format").await? {
            Some(Format { version: store::FORMAT }) => {}
            Some(Format { version }) => {
                bail!("the store has format {version}, which needs a newer certmine")
            }
            None => bail!(
                "the store in {} is empty or damaged; restore it from a backup",
                path.display()
            ),
        }
        for ca in master.db.list::<Ca>("").await? {
            master.keyring.published(&mut master.db.begin(MASTER), &ca).await?;
        }
        master.check(&master.config()).await?;
        Ok(master)
    }

    /// Refuses a configuration that does not fit the store.
    pub async fn check(&self, config: &Config) -> anyhow::Result<()> {
        for name in config.outside.keys() {
            if self.db.get::<Ca>(name).await?.is_some() {
                bail!("[ca.{name}] has the name of a local CA; give it another");
            }
        }
        Ok(())
    }

    pub fn home<'a>(&'a self, ca: &'a Handle) -> Home<'a> {
        Home { name: ca, db: &self.db, seal: &self.keyring.seal }
    }

    /// Makes the key file, the store, the fleet CA and the CA `main`, unless they exist. Returns
    /// the pin, and whether anything was made. It finishes a run that was cut short.
    pub async fn init(config: Config, actor: &str) -> anyhow::Result<(Fingerprint, bool)> {
        let path = config.state_dir.clone();
        let dir = StateDir(&path);
        if let Some(pin) = dir.pin()? {
            return Ok((pin, false));
        }
        dir.create().with_context(|| format!("cannot make {}", path.display()))?;
        let is_used = Sled::exists(&dir.store());
        if !is_used && !dir.key_file().try_exists()? {
            SealingKey::create(&StateDir(&path.canonicalize()?).key_file())?;
        }
        let master = Self::new(open_store(dir)?, config)?;
        let mut tx = master.db.begin(actor);
        if tx.get::<Format>("format").await?.is_none() {
            tx.put("format", &Format { version: store::FORMAT });
            for name in [Handle::fleet(), "main".parse()?] {
                let draft = Draft::new(&name, true, Options::default()).await?;
                create::create(
                    &mut tx,
                    &master.keyring,
                    &master.config(),
                    &name,
                    &Origin::Made { draft, parent: None },
                )
                .await?;
            }
        }
        anyhow::ensure!(
            tx.commit().await?,
            "another master initialised the store meanwhile; run this again"
        );
        let pin = master.pin().await?;
        dir.set_pin(pin)?;
        Ok((pin, true))
    }

    fn new(db: Db, config: Config) -> anyhow::Result<Self> {
        let keyring = Keyring::new(SealingKey::load(&StateDir(&config.state_dir).key_file())?);
        Ok(Self { db, keyring, config: ArcSwap::from_pointee(config) })
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.load_full()
    }

    pub async fn pin(&self) -> Result<Fingerprint> {
        Ok(self
            .keyring
            .active(&mut self.db.begin(MASTER), &Handle::fleet())
            .await?
            .certificate()
            .fingerprint())
    }
}

fn open_store(dir: StateDir<'_>) -> anyhow::Result<Db> {
    let path = dir.store();
    Ok(Db(Arc::new(
        Sled::open(&path)
            .with_context(|| format!("cannot open the store in {}", path.display()))?,
    )))
}
