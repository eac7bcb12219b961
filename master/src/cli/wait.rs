//! `--wait`.

use anyhow::{Context, Result};
use certmine_common::program::{Exit, note};
use certmine_common::text::count;
use certmine_common::time::Span;
use certmine_proto::goal::What;
use certmine_proto::{Goal, Progress, Waiter};
use indicatif::{ProgressBar, ProgressStyle};

use super::console::Console;
use super::table::columns;

#[derive(clap::Args)]
pub(super) struct Wait {
    /// Return only when every agent concerned has reported the change in place
    #[arg(long)]
    wait: bool,
    /// How long to wait before naming those that have not, and exiting with 3
    #[arg(long, default_value = "5m", requires = "wait", value_name = "D")]
    timeout: Span,
}

impl Wait {
    /// The last word on the goal, if `--wait` was given. A terminal shows a bar meanwhile.
    pub(super) async fn until(
        &self,
        console: &mut Console,
        what: What,
    ) -> Result<Option<Progress>> {
        if !self.wait {
            return Ok(None);
        }
        let mut updates = console
            .master
            .wait(Goal { what: Some(what), timeout_seconds: self.timeout.0 })
            .await?
            .into_inner();
        let bar = ProgressBar::new(0).with_style(ProgressStyle::with_template(
            "{wide_bar} {pos}/{len} in place, {elapsed}",
        )?);
        loop {
            let progress = updates.message().await?.context("the master ended the wait early")?;
            bar.set_length(progress.total);
            bar.set_position(progress.done);
            if progress.last {
                bar.finish_and_clear();
                return Ok(Some(progress));
            }
        }
    }
}

/// Says how a wait ended. `noun` is what was counted.
pub(super) fn conclude(progress: Option<&Progress>, noun: &str) -> Exit {
    let Some(Progress { total, done, waiting, .. }) = progress else { return Exit::Done };
    if waiting.is_empty() {
        note(format_args!("in place: {}", count(*total as usize, noun)));
        return Exit::Done;
    }
    note(format_args!(
        "in place: {done} of {}; still waiting for:\n{}",
        count(*total as usize, noun),
        waiters(waiting)
    ));
    Exit::Waiting
}

pub(super) fn waiters(waiting: &[Waiter]) -> String {
    columns(waiting.iter().map(|waiter| [format!("  {}", waiter.id), waiter.reason.clone()]))
}
