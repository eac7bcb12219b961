//! The master's own certificate, and the roots that it accepts from clients.

use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use certmine_common::certificate::Certificate;
use certmine_common::key::{KeyType, PrivateKey};
use certmine_common::name::{Handle, Name};
use certmine_common::time::{Span, Timestamp};
use certmine_common::tls::{self, Holder};
use rustls::ServerConfig;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio_rustls::TlsAcceptor;

use crate::authority::sign::Blueprint;
use crate::authority::{Ca, IssuerId};
use crate::context::Master;
use crate::events::MASTER;
use crate::rotation::effects::Bridge;
use crate::state_dir::StateDir;

/// The key is made anew with each certificate and is never stored.
pub(super) struct Credentials(ArcSwap<Current>);

struct Current {
    config: Arc<ServerConfig>,
    basis: Basis,
    /// From when it was made until half of its life.
    fresh: std::ops::Range<Timestamp>,
}

/// What the settings were made from: the fleet CA's issuers, the master's names and the lifetime.
type Basis = (Vec<IssuerId>, Vec<Name>, Span);

impl Credentials {
    pub(super) async fn new(master: &Master) -> Result<Self> {
        Ok(Self(ArcSwap::from_pointee(Current::make(master).await?)))
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.0.load().config.clone().into()
    }

    /// Connections that are open keep what they began with.
    pub(super) async fn refresh(&self, master: &Master) -> Result<()> {
        let current = self.0.load_full();
        let fleet = Ca::get(&mut master.db.begin(MASTER), &Handle::fleet()).await?;
        if basis(master, &fleet) != current.basis || !current.fresh.contains(&Timestamp::now()) {
            self.0.store(Arc::new(Current::make(master).await?));
        }
        Ok(())
    }
}

fn basis(master: &Master, fleet: &Ca) -> Basis {
    let config = master.config();
    (fleet.issuers().cloned().collect(), config.names.clone(), config.identity_lifetime)
}

impl Current {
    async fn make(master: &Master) -> Result<Self> {
        let mut tx = master.db.begin(MASTER);
        let fleet = Ca::get(&mut tx, &Handle::fleet()).await?;
        let signers = master.keyring.published(&mut tx, &fleet).await?;
        let roots: Vec<&Certificate> = signers.iter().map(|signer| signer.certificate()).collect();
        let basis = basis(master, &fleet);
        StateDir(&master.config().state_dir).set_pin(roots[0].fingerprint())?;

        let key = PrivateKey::generate(KeyType::EcdsaP256)?;
        let blueprint =
            Blueprint::identity(&Holder::Master, &key.public_key()?, &basis.1, basis.2)?;
        let leaf = master.keyring.sign(&signers[0], blueprint, tx.now, None).await?;
        // A host that knows only the pin finds the root that it stands for among these.
        let bridge = tx.get::<Bridge>(Handle::fleet()).await?.unwrap_or_default();
        let chain = [&leaf, roots[0]].into_iter().chain(bridge.0.iter().flatten());

        let store = Arc::new(tls::root_store(roots.iter().map(|root| root.der()))?);
        let verifier = WebPkiClientVerifier::builder_with_provider(store, tls::provider())
            .allow_unauthenticated()
            .build()?;
        let mut config = ServerConfig::builder_with_provider(tls::provider())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(
                chain.map(|certificate| certificate.der().to_vec().into()).collect(),
                key.typed().clone_key(),
            )?;
        config.alpn_protocols = vec![tls::ALPN.to_vec()];
        // A resumed session would outlive a change of roots.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let fresh = tx.now..tx.now + Span(leaf.not_after.since(tx.now).0.div_ceil(2));
        Ok(Self { config: Arc::new(config), basis, fresh })
    }
}
