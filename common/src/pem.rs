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
        if let Some((from_end, cause)) = commentary
            .split('\n')
            .rev()
            .enumerate()
            .filter_map(|(at, line)| Some((at, remnant(line)?)))
            .last()
        {
            return Err(invalid!("line {}: {cause}", line - from_end));
        }
    }
    Ok(blocks)
}

/// What shows that a line between blocks is left of a block, and so must not pass for commentary.
fn remnant(line: &str) -> Option<&'static str> {
    let line = line.trim();
    let has = |word: &str| {
        ["CERTIFICATE", "X509", "PKCS7", "PRIVATE", "RSA", "EC ", "PUBLIC"]
            .iter()
            .any(|label| line.contains(&format!("{word} {label}")))
    };
    if line.contains(END) {
        Some("an END line has no BEGIN line before it")
    } else if (line.contains("BEGIN") && has("BEGIN")) || (line.contains("END") && has("END")) {
        Some("the dashes of a BEGIN or END line are altered; each end needs five plain ones")
    } else if line.len() >= 60 && line.starts_with("MI") && !line.contains([' ', ':']) {
        Some("base64 stands outside any BEGIN and END lines")
    } else if line.trim_end_matches('\0').contains(['\0', '\u{2}', '\u{3}', '\u{6}']) {
        Some(
            "binary data or UTF-16 is mixed into the text; convert each part to PEM and join them again",
        )
    } else {
        None
    }
}

/// Base64 with any white space, padded or not, and with line ends as JSON writes them.
pub(crate) fn base64(text: &str) -> Result<Zeroizing<Vec<u8>>, Invalid> {
    let lines = text.split("\\n").map(|line| line.trim_end_matches("\\r"));
    let digits = Zeroizing::new(lines.flat_map(str::split_whitespace).collect::<String>());
    let der = BASE64_STANDARD_NO_PAD.decode(digits.trim_end_matches('='));
    der.map(Zeroizing::new).map_err(|_| invalid!("its base64 is damaged or truncated"))
}
