//! Loading `NAME.toml` and the `NAME.d/*.toml` beside it.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, Read};
use std::marker::PhantomData;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::de::{self, DeserializeOwned};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::Invalid;
use crate::text::{self, closest, printable};

const MAX_SIZE: u64 = 16 * 1024 * 1024;

/// The files of one configuration. Spans, as in `toml::Spanned`, count through all of them.
#[derive(Clone, Debug)]
pub struct Sources(Vec<Source>);

#[derive(Clone, Debug)]
struct Source {
    path: PathBuf,
    text: String,
    start: usize,
}

impl Source {
    fn line(&self, at: usize) -> usize {
        1 + self.text.bytes().take(at - self.start).filter(|&byte| byte == b'\n').count()
    }
}

/// `/etc/certmine/agent.d` for `/etc/certmine/agent.toml`.
pub fn drop_in_dir(path: &Path) -> PathBuf {
    path.with_extension("d")
}

/// Reads a file that a user named, whatever it is, without taking more than `limit` bytes of it.
pub fn read_file(path: &Path, limit: u64) -> Result<Vec<u8>, Invalid> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes)) {
        Ok(size) if size as u64 > limit => {
            Err(invalid!("{} is larger than the limit of {} KiB", path.display(), limit >> 10))
        }
        Ok(_) => Ok(bytes),
        Err(error) => Err(invalid!("cannot read {}: {error}", path.display())),
    }
}

impl Sources {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let dir = drop_in_dir(path);
        let listing =
            dir.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut drop_ins: Vec<PathBuf> = match listing {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            listing => {
                listing.map_err(|error| invalid!("cannot read {}: {error}", dir.display()))?
            }
        };
        // Editors keep their locks and swap files under names that start with a dot.
        drop_ins.retain(|path| {
            path.file_name().is_some_and(|name| name.as_encoded_bytes()[0] != b'.')
                && path.extension().is_some_and(|extension| extension == "toml")
        });
        drop_ins.sort();
        let read =
            |path: PathBuf| Ok((text::decode(&read_file(&path, MAX_SIZE)?).into_owned(), path));
        [path.to_owned()]
            .into_iter()
            .chain(drop_ins)
            .map(read)
            .collect::<Result<Vec<_>, _>>()
            .map(Self::from_texts)
    }

    pub fn from_texts(texts: impl IntoIterator<Item = (String, PathBuf)>) -> Self {
        let mut next = 0;
        let source = |(text, path): (String, PathBuf)| {
            let start = next;
            next += text.len() + 1;
            Source { path, text, start }
        };
        Self(texts.into_iter().map(source).collect())
    }

    /// Each file's path and text, the main file first.
    pub fn texts(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.0.iter().map(|source| (&*source.path, &*source.text))
    }

    /// Merges the files and reads them as one. A setting or a `[KIND.NAME]` stands in one file only.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Invalid> {
        let mut merged = DeTable::new();
        for source in &self.0 {
            let table = DeTable::parse(&source.text).map_err(|error| {
                let at = error.span().unwrap_or_default().start + source.start;
                let line = source.text.split('\n').nth(source.line(at) - 1).unwrap_or_default();
                self.error(at..at, mistyped(line).unwrap_or_else(|| explain(error.message())))
            })?;
            self.merge(&mut merged, shift_table(table.into_inner(), source.start), None)?;
        }
        T::deserialize(toml::de::Deserializer::from(Spanned::new(0..0, merged)))
            .map_err(|error| self.error(error.span().unwrap_or_default(), explain(error.message())))
    }

    /// An error that names the file and the line where `span` starts.
    pub fn error(&self, span: Range<usize>, cause: impl Display) -> Invalid {
        invalid!("{}: {cause}", self.locate(span))
    }

    /// `FILE:LINE`.
    pub fn locate(&self, span: Range<usize>) -> String {
        let source = &self.0[self.0.partition_point(|source| source.start <= span.start) - 1];
        format!("{}:{}", source.path.display(), source.line(span.start))
    }

    fn merge<'a>(
        &self,
        into: &mut DeTable<'a>,
        from: DeTable<'a>,
        kind: Option<&str>,
    ) -> Result<(), Invalid> {
        for (key, value) in from {
            let Some(earlier) = into.get_mut(&key) else {
                into.insert(key, value);
                continue;
            };
            let first = earlier.span();
            match (earlier.get_mut(), value.into_inner(), kind) {
                (DeValue::Table(earlier), DeValue::Table(later), None) => {
                    self.merge(earlier, later, Some(key.get_ref()))?
                }
                _ => {
                    let name = printable(
                        &format!(
                            "{}{key}",
                            kind.map(|kind| format!("{kind}.")).unwrap_or_default()
                        ),
                        200,
                    );
                    return Err(self.error(
                        key.span(),
                        format!("{name} is already set at {}; keep one", self.locate(first)),
                    ));
                }
            }
        }
        Ok(())
    }
}

fn shift_table(table: DeTable<'_>, by: usize) -> DeTable<'_> {
    let shift_key = |key: Spanned<_>| {
        Spanned::new(key.span().start + by..key.span().end + by, key.into_inner())
    };
    table.into_iter().map(|(key, value)| (shift_key(key), shift_value(value, by))).collect()
}

fn shift_value(value: Spanned<DeValue<'_>>, by: usize) -> Spanned<DeValue<'_>> {
    let span = value.span().start + by..value.span().end + by;
    Spanned::new(
        span,
        match value.into_inner() {
            DeValue::Table(table) => DeValue::Table(shift_table(table, by)),
            DeValue::Array(array) => {
                DeValue::Array(array.into_iter().map(|item| shift_value(item, by)).collect())
            }
            other => other,
        },
    )
}

/// What word processors, web pages and habits from YAML do to a line that then does not parse.
fn mistyped(line: &str) -> Option<String> {
    let code = line.split('#').next().unwrap_or_default().trim_matches([' ', '\t', '\r']);
    let invisible =
        code.chars().find(|&c| !c.is_ascii() && (c.is_whitespace() || !text::is_printable(c)));
    Some(if let Some(invisible) = invisible {
        format!(
            "this line has the invisible character U+{:04X}; type it again with plain spaces",
            u32::from(invisible)
        )
    } else if code.contains(['“', '”', '‘', '’', '„']) {
        "this line has curly quotes; type them again as plain \"".into()
    } else if line.trim_end().contains('\r') {
        "lines end in a carriage return alone; save the file with Unix or Windows line ends".into()
    } else if code.starts_with("```") {
        "this is a Markdown fence; take it out".into()
    } else if !code.contains('=')
        && code
            .split_once(':')
            .is_some_and(|(key, _)| key.chars().all(|c| c.is_alphanumeric() || c == '_'))
    {
        "this is TOML, not YAML; write key = \"value\"".into()
    } else {
        return None;
    })
}

/// Adds the likely fix to the parser's message.
fn explain(message: &str) -> String {
    let mut words = message.split('`').skip(1).step_by(2);
    let fix = if message.starts_with("unknown ") {
        words
            .next()
            .and_then(|typed| closest(typed, words))
            .map(|known| format!("did you mean `{known}`?"))
    } else if message.ends_with("expected a sequence") {
        Some("write a list, as in [\"one\", \"two\"]".into())
    } else {
        None
    };
    let message = printable(message, 1000);
    match fix {
        Some(fix) => {
            format!("{}; {fix}", message.split(", expected one of").next().unwrap_or_default())
        }
        None => message,
    }
}

/// Tables such as `[policy.NAME]`, each with its place for later errors.
pub type Tables<K, T> = BTreeMap<K, Spanned<T>>;

/// Reads a value through its `FromStr`; see [`serde_as_text`].
pub struct Parsed<T>(PhantomData<T>);

impl<T> Default for Parsed<T> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: FromStr<Err: Display>> de::Visitor<'_> for Parsed<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text in quotes")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::Span;

    #[derive(Debug, serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Example {
        policy: Tables<String, Policy>,
    }

    #[derive(Debug, serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Policy {
        lifetime: Span,
    }

    fn parse(drop_in: &str) -> Result<Example, Invalid> {
        let main = "[policy.a]\nlifetime = '1d'\n";
        Sources::from_texts([
            (main.into(), "main.toml".into()),
            (drop_in.into(), "more.toml".into()),
        ])
        .parse()
    }

    #[test]
    fn files_merge() {
        let example = parse("[policy.b]\nlifetime = '2d'").unwrap();
        let lifetimes: Vec<_> =
            example.policy.values().map(|policy| policy.get_ref().lifetime).collect();
        assert_eq!(lifetimes, [Span::days(1), Span::days(2)]);
    }

    #[test]
    fn errors_name_the_file_the_line_and_the_fix() {
        for (drop_in, expected) in [
            ("\n[policy.a]", "more.toml:2: policy.a is already set at main.toml:1"),
            ("[policy.b]\nlifetme = '2d'", "more.toml:2: unknown field `lifetme`"),
            ("[policy.b]\nlifetme = '2d'", "did you mean `lifetime`?"),
            ("[policy.b]\n\nlifetime = '2'", "more.toml:3: \"2\" is not a duration"),
            ("\n\n[policy.b", "more.toml:3:"),
            (
                "[policy.b]\nlifetime\u{a0}= '2d'",
                "more.toml:2: this line has the invisible character U+00A0",
            ),
            ("[policy.b]\nlifetime = “2d”", "curly quotes"),
            ("[policy.b]\nlifetime: 2d", "not YAML"),
        ] {
            let error = parse(drop_in).unwrap_err().0;
            assert!(error.contains(expected), "{error}");
        }
    }
}
