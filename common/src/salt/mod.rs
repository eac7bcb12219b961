//! Reading the pillars of salt-formula-salt, and saying what could not be carried over.

mod table;
mod yaml;

use std::collections::HashSet;
use std::io::{IsTerminal, stdout};
use std::path::Path;

use serde::Serialize;
pub use table::Table;
use yaml::Tree;

use crate::Invalid;
use crate::config::read_file;
use crate::name::Handle;
use crate::program::{note, print_json, write};
use crate::text::{decode, list, printable};

const MAX_SIZE: u64 = 4 << 20;
const MAX_TABLES: usize = 10_000;
const MAX_NOTE: usize = 2000;
/// A Jinja expression is read as a reclass reference, since YAML would take its braces for mappings.
const JINJA: (&str, &str) = ("{{", "${{");
const RENDER: &str = "import the output of `salt-call pillar.item salt --out yaml`";

/// The `type` of a signing policy under which a host gets a CA of its own.
pub const CA_TYPES: [&str; 2] = ["v3_edge_ca", "v3_intermediate_ca"];

/// What Salt calls a CA's signing policy, and so do we.
pub fn policy_name(authority: &str, policy: &str) -> String {
    format!("{authority}_{policy}")
}

/// A pillar's translation.
#[derive(Default, Serialize)]
pub struct Import {
    pub toml: String,
    /// What was not carried over, and what is left to do.
    pub notes: Vec<String>,
    #[serde(skip)]
    headers: HashSet<String>,
}

/// A table's keys in their order. Those without a value are left out.
pub type Keys = Vec<(&'static str, Option<toml::Value>)>;

impl Import {
    /// `translate` gets `salt:minion`, and takes the keys that it has dealt with.
    pub fn of(
        file: &Path,
        translate: impl FnOnce(&mut Self, &mut Table<'_>) -> Result<(), Invalid>,
    ) -> Result<Self, Invalid> {
        let (bytes, shown) = (read_file(file, MAX_SIZE)?, file.display());
        let text = decode(&bytes);
        let lines = (1..).zip(text.lines());
        let jinja = lines.filter(|(_, line)| line.contains("{%") || line.contains("{#"));
        if let lines @ [_, ..] = &jinja.map(|(number, _)| number).take(50).collect::<Vec<u32>>()[..]
        {
            return Err(invalid!(
                "{shown} has Jinja statements, which only Salt can run (lines: {}); {RENDER}",
                list(lines)
            ));
        }
        let tree = Tree::parse(&text.replace(JINJA.0, JINJA.1)).map_err(|cause| {
            let hint = text.lines().position(|line| line.contains('\u{a0}')).map(|index| {
                format!("; line {} has a no-break space, which YAML takes for text", index + 1)
            });
            invalid!("{shown}:{cause}{}", hint.unwrap_or_default())
        })?;
        let mut import = Self::default();
        let mut minion = import.find_minion(&tree).map_err(|cause| invalid!("{shown} {cause}"))?;
        if minion.is_off("enabled") {
            return Err(invalid!(
                "{shown} turns `salt:minion:enabled` off, so Salt uses none of it"
            ));
        }
        translate(&mut import, &mut minion).map_err(|cause| invalid!("{shown}: {cause}"))?;
        minion.path = "salt:minion".into();
        import.leave(minion);
        if import.notes.iter().any(|note| note.contains("${") || note.contains(JINJA.0)) {
            import.note("references", format!("to have them filled in, {RENDER}"));
        }
        Ok(import)
    }

    /// It is at the top, or under reclass's `parameters` or the minion's ID that Salt prints.
    fn find_minion<'a>(&mut self, tree: &'a Tree) -> Result<Table<'a>, &'static str> {
        let mut found = Vec::new();
        for document in &tree.documents {
            let mut top = Table::new(tree, String::new(), Some(*document));
            for key in ["classes", "include"].into_iter().filter(|key| top.rest.contains_key(key)) {
                self.note(key, format!("the files that it names were not read; {RENDER}"));
            }
            let mut look = |mut table: Table<'a>| {
                let minion = table.table("salt").table("minion");
                found.extend((found.len() < 2 && !minion.rest.is_empty()).then_some(minion));
            };
            look(top.clone());
            top.tables().for_each(|(_, table)| look(table));
        }
        match (found.pop(), found.is_empty()) {
            (Some(mut minion), true) => {
                minion.path.clear();
                Ok(minion)
            }
            (Some(_), false) => Err("has the pillars of several minions; import one at a time"),
            (None, _) => {
                Err("has nothing under `salt:minion`; is it a pillar of salt-formula-salt?")
            }
        }
    }

    pub fn note(&mut self, path: &str, text: impl AsRef<str>) {
        self.notes.push(printable(&format!("{path}: {}", text.as_ref()), MAX_NOTE));
    }

    /// Notes a table's faults, and the keys that nothing has taken.
    pub fn leave(&mut self, table: Table<'_>) {
        table.faults.iter().for_each(|fault| self.note(&table.path, fault));
        if !table.rest.is_empty() {
            self.note(&table.path, format!("not carried over: {}", list(table.rest.keys())));
        }
    }

    /// Adds `[KIND.NAME]`, unless its source has a fault or `check` refuses its TOML. A table is
    /// left out whole, since half of one would get another certificate than the pillar asks for.
    pub fn add(
        &mut self,
        mut source: Table<'_>,
        (kind, name): (&str, &str),
        keys: Keys,
        check: impl FnOnce(&str) -> Result<(), Invalid>,
    ) -> Result<(), Invalid> {
        if self.headers.len() + self.notes.len() > 2 * MAX_TABLES {
            return Err(invalid!("it has more than {MAX_TABLES} certificates or policies"));
        }
        source.parse::<Handle>(name);
        let quote = if name.contains('.') { "\"" } else { "" };
        let header = format!("[{kind}.{quote}{name}{quote}]");
        let lines =
            keys.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", value?)));
        let toml = format!("{header}\n{}", lines.collect::<String>());
        if source.faults.is_empty() {
            match check(&toml) {
                Err(cause) => source.fault(cause),
                Ok(()) if self.headers.insert(header.clone()) => self.toml += &format!("\n{toml}"),
                Ok(()) => source.fault(format!("another one is {header} already")),
            }
        }
        if !source.faults.is_empty() {
            let faults = std::mem::take(&mut source.faults);
            source.fault(format!("left out: {}", faults.join("; ")));
        }
        self.leave(source);
        Ok(())
    }

    /// The notes head the TOML as comments, and go to standard error too if that is redirected.
    pub fn print(&self, json: bool) -> anyhow::Result<()> {
        if json {
            print_json(self)?;
        } else {
            let comments: String = self.notes.iter().map(|note| format!("# {note}\n")).collect();
            write((comments + &self.toml).trim_start().as_bytes())?;
            self.notes.iter().filter(|_| !stdout().is_terminal()).for_each(note);
        }
        anyhow::ensure!(!self.toml.is_empty(), "nothing in the pillar could be carried over");
        Ok(())
    }
}
