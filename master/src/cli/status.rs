//! `certmine status`.

use anyhow::Result;
use certmine_common::program::Exit;
use certmine_common::text::list;
use certmine_proto::{Empty, Status};

use super::console::Console;
use super::table::{columns, fields};

/// Of each kind, for people. The JSON has all.
const MAX_SHOWN: usize = 20;

pub(super) async fn run(console: &mut Console) -> Result<Exit> {
    let status = console.master.get_status(Empty {}).await?.into_inner();
    console.show(&status, |status| format!("{}\n\n{}", attention(status), summary(status)))
}

fn attention(status: &Status) -> String {
    if status.attention.is_empty() {
        return "Nothing needs attention.".into();
    }
    let mut rows = Vec::new();
    for kind in status.attention.chunk_by(|a, b| a.kind == b.kind) {
        let title = format!("  {}", kind[0].kind.replace('_', " "));
        rows.extend(
            kind.iter()
                .take(MAX_SHOWN)
                .map(|item| [title.clone(), item.subject.clone(), item.message.clone()]),
        );
        if kind.len() > MAX_SHOWN {
            rows.push([
                title,
                format!("and {} more", kind.len() - MAX_SHOWN),
                "--json lists them all".into(),
            ]);
        }
    }
    format!("Needs attention:\n{}", columns(rows))
}

fn summary(status: &Status) -> String {
    let agents = ["accepted", "connected", "pending", "rejected", "revoked"]
        .into_iter()
        .filter_map(|state| {
            let number = *status.agents.get(state)?;
            (number > 0 || state == "accepted").then(|| format!("{number} {state}"))
        });
    fields([
        ("agents", list(agents)),
        (
            "certificates",
            format!(
                "{} in place, {} of them seen served",
                status.certificates_in_place, status.certificates_served
            ),
        ),
        ("requests", format!("{} pending", status.pending_requests)),
        ("CAs", list(&status.cas)),
        ("pin", status.pin.clone()),
    ])
}
