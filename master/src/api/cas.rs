//! The operators' calls that bring a CA's key into being.

use certmine_common::crl::Crl;
use certmine_common::key::PrivateKey;
use certmine_common::material::Material;
use certmine_common::name::Handle;
use certmine_proto as proto;

use super::{Api, parse_all, parse_optional};
use crate::authority::create::{self, Draft, Options, Origin};
use crate::authority::import::{self, Import};
use crate::authority::limits::Limits;
use crate::error::{Result, refused};
use crate::revocation;

impl Api {
    pub(super) async fn add_ca(
        &self,
        actor: &str,
        name: &Handle,
        origin: &Origin,
        crls: &[Crl],
    ) -> Result<proto::Ca> {
        let (master, config) = (&self.master, self.master.config());
        loop {
            let mut tx = master.db.begin(actor);
            let ca = create::create(&mut tx, &master.keyring, &config, name, origin).await?;
            if revocation::commit_import(master, tx, name, crls).await? {
                // Hosts may have been refused for the lack of it.
                if config.policies.values().any(|policy| policy.ca == *name) {
                    self.hub.wake_all();
                }
                return self.ca_view(ca).await;
            }
        }
    }

    pub(super) async fn request_key(
        &self,
        actor: &str,
        name: &Handle,
        options: Options,
        is_successor: bool,
    ) -> Result<Vec<u8>> {
        self.master.config().ensure_local(name)?;
        let (keyring, mut tx) = (&self.master.keyring, self.master.db.begin(actor));
        let draft = if name.is_fleet() {
            return Err(refused!(
                "the fleet CA is the master's own, and takes no certificate from elsewhere"
            ));
        } else if is_successor {
            Draft::successor(keyring.active(&mut tx, name).await?.certificate(), options).await?
        } else {
            create::ensure_new(&mut tx, name).await?;
            Draft::new(name, false, options).await?
        };
        let request = import::request(&mut tx, keyring, name, &draft)?;
        tx.commit_unconditionally().await?;
        Ok(request)
    }
}

pub(super) fn options(options: Option<proto::CaOptions>) -> Result<Options> {
    let proto::CaOptions { subject, key_type, lifetime, permit, exclude } =
        options.unwrap_or_default();
    let limits = Limits::new(parse_all(&permit)?, parse_all(&exclude)?);
    Ok(Options {
        subject: parse_optional(&subject)?,
        key_type: parse_optional(&key_type)?,
        lifetime: parse_optional(&lifetime)?,
        limits: Some(limits).filter(|limits| limits.extension.is_some()),
    })
}

pub(super) fn files(files: proto::CaFiles) -> Result<(Import, Vec<Crl>)> {
    let Material { certificates, crls, .. } = Material::read(files.public_pem.as_bytes())?;
    let key = Some(files.key)
        .filter(|key| !key.is_empty())
        .map(|key| PrivateKey::from_der(key.into()))
        .transpose()?;
    Ok((Import { certificates, key }, crls))
}
