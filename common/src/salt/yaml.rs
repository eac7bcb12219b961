//! A pillar's YAML, with every scalar as it was written: `0640` and `NO` are no number and no flag.

use std::collections::{BTreeMap, HashMap};

use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use crate::Invalid;
use crate::text::quoted;

const MAX_DEPTH: usize = 64;
/// Of the keys that `<<` copies, in all.
const MAX_MERGED: usize = 1_000_000;

/// Children are indexes into [`Tree::nodes`], so an alias costs nothing.
pub(super) enum Node {
    Null,
    Text(String),
    List(Vec<usize>),
    Map(BTreeMap<String, usize>),
}

#[derive(Default)]
pub(super) struct Tree {
    pub(super) nodes: Vec<Node>,
    pub(super) documents: Vec<usize>,
    anchors: HashMap<usize, usize>,
    merged: usize,
    line: usize,
}

type Events<'a> = Parser<std::str::Chars<'a>>;

impl Tree {
    /// An error starts with its line.
    pub(super) fn parse(text: &str) -> Result<Self, Invalid> {
        let (mut tree, mut events) = (Self::default(), Parser::new_from_str(text));
        loop {
            match tree.next(&mut events, 0) {
                Ok(Some(document)) => tree.documents.push(document),
                Ok(None) => return Ok(tree),
                Err(cause) => return Err(invalid!("{}: {cause}", tree.line)),
            }
        }
    }

    /// The next node, or `None` at the end of what holds it.
    fn next(&mut self, events: &mut Events<'_>, depth: usize) -> Result<Option<usize>, Invalid> {
        if depth > MAX_DEPTH {
            return Err(invalid!("it is nested more than {MAX_DEPTH} deep"));
        }
        let (node, anchor) = loop {
            let (event, mark) = events.next_token().map_err(|error| {
                self.line = error.marker().line();
                invalid!("this is not valid YAML: {}", error.info())
            })?;
            self.line = mark.line();
            match event {
                Event::StreamEnd | Event::SequenceEnd | Event::MappingEnd => return Ok(None),
                Event::Alias(anchor) => {
                    let node = self.anchors.get(&anchor).copied();
                    return node.map(Some).ok_or_else(|| invalid!("an alias is inside its anchor"));
                }
                Event::Scalar(text, TScalarStyle::Plain, anchor, _)
                    if matches!(&*text, "" | "~" | "null" | "Null" | "NULL") =>
                {
                    break (Node::Null, anchor);
                }
                Event::Scalar(text, _, anchor, _) => break (Node::Text(text), anchor),
                Event::SequenceStart(anchor, _) => {
                    let items = std::iter::from_fn(|| self.next(events, depth + 1).transpose());
                    break (Node::List(items.collect::<Result<_, _>>()?), anchor);
                }
                Event::MappingStart(anchor, _) => break (self.map(events, depth + 1)?, anchor),
                _ => {}
            }
        };
        self.anchors.insert(anchor, self.nodes.len());
        self.nodes.push(node);
        Ok(Some(self.nodes.len() - 1))
    }

    fn map(&mut self, events: &mut Events<'_>, depth: usize) -> Result<Node, Invalid> {
        let mut map = BTreeMap::new();
        while let Some(key) = self.next(events, depth)? {
            let key = match &self.nodes[key] {
                Node::Text(key) if map.contains_key(key) => {
                    return Err(invalid!("{} is given twice; remove one", quoted(key)));
                }
                Node::Text(key) => key.clone(),
                _ => return Err(invalid!("a key must be plain text")),
            };
            map.extend(self.next(events, depth)?.map(|value| (key, value)));
        }
        let merged = map.remove("<<").map_or(Vec::new(), |node| match &self.nodes[node] {
            Node::List(nodes) => nodes.clone(),
            _ => vec![node],
        });
        for node in merged {
            let Node::Map(more) = &self.nodes[node] else {
                return Err(invalid!("`<<` takes a mapping or a list of them"));
            };
            self.merged += more.len();
            if self.merged > MAX_MERGED {
                return Err(invalid!("`<<` copies more than {MAX_MERGED} keys"));
            }
            for (key, value) in more {
                map.entry(key.clone()).or_insert(*value);
            }
        }
        Ok(Node::Map(map))
    }
}
