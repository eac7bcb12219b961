//! Lists and records, laid out for people.

use std::collections::BTreeMap;

use anyhow::Result;
use certmine_common::program::{Exit, print, write};
use certmine_common::text::list;
use certmine_common::time::Timestamp;
use comfy_table::{ColumnConstraint, Width, presets};
use serde::Serialize;

/// A table, or a JSON array, that is printed as its pages arrive.
pub(super) struct Table<T, const N: usize> {
    json: bool,
    noun: &'static str,
    header: [&'static str; N],
    row: fn(&T) -> [String; N],
    /// Each page's columns are at least as wide as the last one's.
    widths: Option<Vec<u16>>,
}

impl<T: Serialize, const N: usize> Table<T, N> {
    pub(super) fn new(
        json: bool,
        noun: &'static str,
        header: [&'static str; N],
        row: fn(&T) -> [String; N],
    ) -> Self {
        Self { json, noun, header, row, widths: None }
    }

    pub(super) fn add(&mut self, items: &[T]) -> Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        if self.json {
            let mut text = Vec::new();
            for item in items {
                text.extend(if self.widths.replace(Vec::new()).is_none() {
                    b"[\n"
                } else {
                    b",\n"
                });
                serde_json::to_writer(&mut text, item)?;
            }
            return write(&text);
        }
        let mut table = plain();
        if self.widths.is_none() {
            table.set_header(self.header);
        }
        table.add_rows(items.iter().map(self.row));
        let earlier = self.widths.take().unwrap_or_else(|| vec![0; N]);
        let widths: Vec<_> = table
            .column_max_content_widths()
            .into_iter()
            .zip(earlier)
            .map(|(now, before)| now.max(before))
            .collect();
        table.set_constraints(
            widths.iter().map(|width| {
                ColumnConstraint::LowerBoundary(Width::Fixed(width.saturating_add(2)))
            }),
        );
        self.widths = Some(widths);
        print(render(table))
    }

    pub(super) fn finish(self) -> Result<Exit> {
        match (self.json, self.widths.is_some()) {
            (true, true) => print("\n]")?,
            (true, false) => print("[]")?,
            (false, true) => {}
            (false, false) => print(format_args!("no {}", self.noun))?,
        }
        Ok(Exit::Done)
    }
}

fn plain() -> comfy_table::Table {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING);
    table
}

fn render(mut table: comfy_table::Table) -> String {
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// Aligned columns without a header.
pub(super) fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = plain();
    table.add_rows(rows);
    render(table)
}

/// One record, a field on each line. Empty fields are left out.
pub(super) fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    columns(
        fields
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| [name.into(), value]),
    )
}

pub(super) fn or_dash(value: &Option<String>) -> String {
    value.clone().unwrap_or_else(|| "-".into())
}

pub(super) fn pairs(pairs: &BTreeMap<String, String>) -> String {
    list(pairs.iter().map(|(key, value)| format!("{key}={value}")))
}

/// "in 3d" or "5m ago".
pub(super) fn relative(time: &str) -> String {
    time.parse::<Timestamp>()
        .map_or_else(|_| time.into(), |time| time.relative_to(Timestamp::now()))
}

pub(super) fn both(time: &str) -> String {
    format!("{time} ({})", relative(time))
}
