//! `apply` and `status`, which are each one pass.

use anyhow::Result;
use certmine_common::program::{Exit, note, print, print_json};
use certmine_common::text::list;
use certmine_common::time::{Span, Timestamp};
use certmine_proto::Report;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use crate::config::Config;
use crate::disk::HostDisk;
use crate::link::Link;
use crate::reconcile::{self, Options, Outcome, Summary};

/// It waits up to `patience` for orders that are under way at outside CAs.
pub(super) async fn apply(
    config: &Config,
    is_dry: bool,
    patience: Span,
    json: bool,
) -> Result<Exit> {
    let (disk, deadline) = (HostDisk::default(), Instant::now() + patience.duration());
    let mut link = Link::from(reconcile::prepare_dial(config, &disk)?.open().await);
    let mut summary = pass(config, &disk, &mut link, Options { is_dry, is_eager: true }).await?;
    while !is_dry
        && link.session.is_some()
        && summary.declarations.iter().any(|outcome| outcome.is_ordering)
        && Instant::now() < deadline
        && timeout_at(deadline, link.await_retry()).await.is_ok()
    {
        summary = pass(config, &disk, &mut link, Options::default()).await?.after(summary);
    }
    summary.note(&link);

    if json {
        print_json(&summary)?;
    } else {
        let now = Timestamp::now();
        let lines = summary.declarations.iter().map(|outcome| outcome.describe(is_dry, now));
        print_declarations(lines.collect())?;
        summary.waiting.iter().try_for_each(|why| print(format!("waiting: {why}")))?;
        summary.error.iter().for_each(|error| note(format!("error: {error}")));
    }
    Ok(exit(&summary))
}

/// One pass, and its report.
async fn pass(
    config: &Config,
    disk: &HostDisk,
    link: &mut Link,
    options: Options,
) -> Result<Summary> {
    let (summary, report) = match reconcile::run(config, disk, link, options).await {
        Ok((summary, report)) => {
            (Ok(summary), Report { error: link.skew_error().unwrap_or_default(), ..report })
        }
        Err(error) => {
            let report = reconcile::failed_report(config, disk, &error);
            (Err(error), report)
        }
    };
    if let (Some(session), false) = (&mut link.session, options.is_dry) {
        let result = session.report_and_wait(report).await;
        link.check(result);
    }
    summary
}

fn exit(summary: &Summary) -> Exit {
    let mut outcomes = summary.declarations.iter();
    if summary.error.is_some() || outcomes.clone().any(|outcome| outcome.error.is_some()) {
        Exit::Failed
    } else if summary.waiting.is_some() || outcomes.any(|outcome| outcome.waiting.is_some()) {
        Exit::Waiting
    } else {
        Exit::Done
    }
}

pub(super) async fn status(config: &Config, json: bool) -> Result<Exit> {
    let disk = HostDisk::default();
    let identity = reconcile::prepare_dial(config, &disk)?.identity;
    let options = Options { is_dry: true, is_eager: false };
    let (summary, _) = reconcile::run(config, &disk, &mut Link::default(), options).await?;
    let (fingerprint, now) = (identity.fingerprint()?, Timestamp::now());
    let not_after = identity.grant.map(|grant| grant.certificate.not_after);
    let state = if not_after.is_some() { "accepted" } else { "pending" };
    if json {
        let mut object = serde_json::to_value(&summary)?;
        object["state"] = json!(state);
        object["fingerprint"] = json!(fingerprint);
        object["master"] = json!(config.masters);
        object["identity_not_after"] = json!(not_after.map(|time| time.to_string()));
        print_json(&object)?;
        return Ok(Exit::Done);
    }
    print(format!(
        "{}: {state} at {}, with the key {fingerprint}",
        identity.id,
        list(&config.masters)
    ))?;
    if let Some(end) = not_after.filter(|end| *end < now) {
        print(format!(
            "its identity expired {}; `run` or `apply` renews it",
            end.relative_to(now)
        ))?;
    }
    let mut outcomes = summary.declarations;
    outcomes.sort_by_key(|outcome| {
        (outcome.error.is_none(), outcome.waiting.is_none(), !outcome.changed)
    });
    print_declarations(outcomes.iter().map(|outcome| standing(outcome, now)).collect())?;
    Ok(Exit::Done)
}

/// What a declaration has, or else what the next pass would do about it.
fn standing(outcome: &Outcome, now: Timestamp) -> String {
    let mut line = match outcome.changed || outcome.error.is_some() || outcome.waiting.is_some() {
        true => outcome.describe(true, now),
        false if outcome.absent => format!("{}: absent", outcome.name),
        false if outcome.served == Some(true) => format!("{}: served", outcome.name),
        false => format!("{}: installed", outcome.name),
    };
    if let (Some(serial), Some(end)) = (&outcome.serial, outcome.not_after) {
        line += &format!("\n  serial {serial}; expiry {}", end.relative_to(now));
        line.extend(outcome.renews_at.map(|time| format!(", renewal {}", time.relative_to(now))));
    }
    line
}

fn print_declarations(lines: Vec<String>) -> Result<()> {
    match lines.is_empty() {
        true => print(
            "nothing is declared; add a [cert.NAME], [bundle.NAME] or [trust.system] to the configuration",
        ),
        false => print(lines.join("\n")),
    }
}
