//! A command of the operator's: `COMMAND present|cleanup NAME. VALUE`.

use certmine_common::command::Command;
use certmine_common::text::printable;
use certmine_common::time::Span;
use serde::Deserialize;

use super::{Change, Place, Values};
use crate::outside::Failure;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Config {
    command: Command,
    timeout: Option<Span>,
}

impl Config {
    pub(super) async fn write(
        &self,
        change: Change,
        place: &Place,
        values: &Values,
    ) -> Result<(), Failure> {
        let action = if change == Change::Add { "present" } else { "cleanup" };
        let limit = self.timeout.unwrap_or(Span::minutes(1)).duration();
        for value in values {
            let command = self.command.with(&[action, &format!("{}.", place.name), value]);
            let ended = command.run(limit).await;
            ended.map_err(|error| Failure::new(printable(&format!("{error:#}"), 1000)))?;
        }
        Ok(())
    }
}
