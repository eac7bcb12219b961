//! PEM's framing. Unlike the usual readers, this one never passes over a block that it cannot read.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use zeroize::Zeroizing;

use crate::Invalid;
use crate::text::printable;

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";

pub fn encode(label: &str, der: &[u8]) -> String {
    // Sized once, so that no copy of a key is left behind by growth.
    let mut pem = String::with_capacity(der.len() * 7 / 5 + 2 * label.len() + 40);
    pem.extend([BEGIN, label, "-----\n"]);
    for line in der.chunks(48) {
        BASE64_STANDARD.encode_string(line, &mut pem);
        pem.push('\n');
    }
    pem.extend([END, label, "-----\n"]);
    pem
}

pub(crate) struct Block<'a> {
    pub(crate) label: &'a str,
    pub(crate) body: &'a str,
    number: usize,
    line: usize,
}

impl Block<'_> {
    /// Says where the block is and what is wrong with it, and quotes none of its content.
    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> Invalid {
        invalid!(
            "block {} ({}, line {}): {cause}",
            self.number,
            printable(self.label, 40),
            self.line
        )
    }
}

/// The blocks in a text. Whatever stands between them is commentary.
pub(crate) fn blocks(text: &str) -> Result<Vec<Block<'_>>, Invalid> {
    let mut blocks = Vec::new();
    let mut line = 1;
    for (number, part) in text.split(BEGIN).enumerate() {
        let mut commentary = part;
        if number > 0 {
            let label = part.split(['-', '\r', '\n']).next().unwrap_or_default();
            let mut block = Block { label, body: "", number, line };
            let inside = part[label.len()..].trim_start_matches('-');
            (block.body, commentary) = inside.split_once(END).ok_or_else(|| {
                block.error("it is truncated, with no END line; copy the whole of it again")
            })?;
            if !commentary.starts_with(label) {
                return Err(block.error("it is truncated: the END line belongs to another block"));
            }
            blocks.push(block);
        }
        line += part.matches('\n').count();
        if let Some((_, after)) = commentary.split_once(END) {
            return Err(invalid!(
                "line {}: an END line has no BEGIN line before it",
                line - after.matches('\n').count()
            ));
        }
    }
    Ok(blocks)
}

/// Base64 with any white space, padded or not.
pub(crate) fn base64(text: &str) -> Result<Zeroizing<Vec<u8>>, Invalid> {
    let digits = Zeroizing::new(text.split_whitespace().collect::<String>());
    let der = BASE64_STANDARD_NO_PAD.decode(digits.trim_end_matches('='));
    der.map(Zeroizing::new).map_err(|_| invalid!("its base64 is damaged or truncated"))
}
