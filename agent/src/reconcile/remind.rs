//! Telling a master that was restored from a backup what it has lost.

use certmine_proto::MineEntry;
use certmine_proto::sign_reply::Outcome;
use tonic::Status;

use super::{Item, Pass, adopt};

/// Within the size of one message.
const MAX_HELD: usize = 3 << 20;

impl Pass<'_> {
    pub(super) async fn remind(&mut self, items: &[Item<'_>]) -> Result<(), Status> {
        let Some(session) = self.link.session.as_mut().filter(|_| !self.options.is_dry) else {
            return Ok(());
        };
        let (unknown, wanted) = (
            std::mem::take(&mut session.orders.unknown),
            std::mem::take(&mut session.orders.wanted),
        );
        for item in items.iter().filter(|_| !unknown.is_empty()) {
            if let (Some(certified), Some(held)) =
                (&item.declaration.certificate, &item.record.credential)
                && unknown.iter().any(|serial| serial == held.leaf.serial.as_str())
                && let Ok(request) = adopt::request(certified, &held.wanted, &held.key, &held.leaf)
            {
                // One that the master refuses stays in use, and its renewal is on record again.
                if let Some(Outcome::Issued(issued)) = session.adopt(request).await?.outcome {
                    session
                        .orders
                        .revoked
                        .extend(issued.revoked.then(|| held.leaf.serial.to_string()));
                }
            }
        }
        for name in wanted {
            if let Some(pem) = self.mine.pem(&name).filter(|pem| pem.len() <= MAX_HELD) {
                session
                    .hand_back(vec![MineEntry {
                        name,
                        content: pem.to_owned().into(),
                        ..MineEntry::default()
                    }])
                    .await?;
            }
        }
        Ok(())
    }
}
