//! One mapping of a pillar, which knows what has not been carried over from it.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::JINJA;
use super::yaml::{Node, Tree};
use crate::Invalid;
use crate::text::quoted;

/// Each key can be taken once. A value that cannot be used gives `None` and leaves a fault.
#[derive(Clone)]
pub struct Table<'a> {
    /// Such as `cert:web`.
    pub path: String,
    pub(super) faults: Vec<String>,
    pub(super) rest: BTreeMap<&'a str, usize>,
    tree: &'a Tree,
}

impl<'a> Table<'a> {
    pub(super) fn new(tree: &'a Tree, path: String, node: Option<usize>) -> Self {
        let mut table = Self { path, faults: Vec::new(), rest: BTreeMap::new(), tree };
        match node.map(|node| &tree.nodes[node]) {
            None | Some(Node::Null) => {}
            Some(Node::Map(map)) => {
                table.rest.extend(map.iter().map(|(key, node)| (&**key, *node)))
            }
            Some(Node::Text(text)) => table.fault(format!("it is {}, not a mapping", shown(text))),
            Some(Node::List(_)) => table.fault("it is a list, not a mapping"),
        }
        table
    }

    pub fn fault(&mut self, cause: impl ToString) {
        self.faults.push(cause.to_string());
    }

    /// A missing one is empty.
    pub fn table(&mut self, key: &str) -> Self {
        let path =
            if self.path.is_empty() { key.to_owned() } else { format!("{}:{key}", self.path) };
        Self::new(self.tree, path, self.rest.remove(key))
    }

    /// All that is left, each by its key.
    pub fn tables(&mut self) -> impl Iterator<Item = (&'a str, Self)> {
        std::iter::from_fn(|| self.rest.keys().next().copied().map(|key| (key, self.table(key))))
    }

    pub fn text(&mut self, key: &str) -> Option<&'a str> {
        let node = self.rest.remove(key)?;
        self.resolved(key, node)
    }

    pub fn required(&mut self, key: &str) -> Option<&'a str> {
        let faults = self.faults.len();
        let text = self.text(key);
        if text.is_none() && self.faults.len() == faults {
            self.fault(format!("it has no `{key}`"));
        }
        text
    }

    /// A list, or one value.
    pub fn texts(&mut self, key: &str) -> Vec<&'a str> {
        let nodes = self.rest.remove(key).map_or(Vec::new(), |node| match &self.tree.nodes[node] {
            Node::List(nodes) => nodes.clone(),
            _ => vec![node],
        });
        nodes.into_iter().filter_map(|node| self.resolved(key, node)).collect()
    }

    /// Whether a flag that is on by default is off, in YAML 1.1's words as Salt reads them.
    pub fn is_off(&mut self, key: &str) -> bool {
        let Some(text) = self.text(key) else { return false };
        let is_among = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
        let is_off = is_among(["false", "no", "off", "0"]);
        if !is_off && !is_among(["true", "yes", "on", "1"]) {
            self.fault(format!("`{key}` is {}, not true or false", shown(text)));
        }
        is_off
    }

    pub fn parse<T: FromStr<Err = Invalid>>(&mut self, text: &str) -> Option<T> {
        text.parse().map_err(|cause| self.fault(cause)).ok()
    }

    fn resolved(&mut self, key: &str, node: usize) -> Option<&'a str> {
        match &self.tree.nodes[node] {
            Node::Null => {}
            Node::Text(text) if !text.contains("${") && !text.contains("$[") => {
                return Some(text.trim());
            }
            Node::Text(text) => {
                self.fault(format!(
                    "`{key}` is {}, which only Salt or reclass can fill in",
                    shown(text)
                ));
            }
            _ => self.fault(format!("`{key}` is not a single value")),
        }
        None
    }
}

fn shown(text: &str) -> String {
    quoted(&text.replace(JINJA.1, JINJA.0))
}
