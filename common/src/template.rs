//! Text with `{placeholders}`.

use crate::Invalid;
use crate::text::quoted;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Piece<'a> {
    Text(&'a str),
    /// What stood between the braces.
    Placeholder(&'a str),
}

pub fn pieces(template: &str) -> Result<Vec<Piece<'_>>, Invalid> {
    let unbalanced = || invalid!("{} has a brace without its partner", quoted(template));
    let mut pieces = Vec::new();
    for (index, part) in template.split('{').enumerate() {
        let mut text = part;
        if index > 0 {
            let (placeholder, rest) = part.split_once('}').ok_or_else(unbalanced)?;
            pieces.push(Piece::Placeholder(placeholder));
            text = rest;
        }
        if text.contains('}') {
            return Err(unbalanced());
        }
        if !text.is_empty() {
            pieces.push(Piece::Text(text));
        }
    }
    Ok(pieces)
}
