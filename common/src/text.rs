//! Text from users and hosts, made safe to show.

/// Escapes whatever a terminal or a log would act on or hide, and cuts the text to `limit` characters.
pub fn printable(text: &str, limit: usize) -> String {
    let mut shown = String::with_capacity(text.len().min(limit));
    let mut characters = text.chars();
    for character in characters.by_ref().take(limit) {
        match is_printable(character) {
            true => shown.push(character),
            false => shown.extend(character.escape_default()),
        }
    }
    if characters.next().is_some() {
        shown.push('…');
    }
    shown
}

/// A value as an error message quotes it.
pub fn quoted(value: &str) -> String {
    format!("\"{}\"", printable(value, 300))
}

/// False for control characters, and for those that reorder text or take no room.
pub fn is_printable(character: char) -> bool {
    !character.is_control()
        && !matches!(
            character,
            '\u{ad}' | '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}'
                | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}'
        )
}

/// A file's text: UTF-8, or the UTF-16 that a byte order mark announces.
pub fn decode(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

pub fn texts(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    items.into_iter().map(|item| item.to_string()).collect()
}

pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    texts(items).join(", ")
}

/// "1 agent", "2 agents".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The candidate that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored = candidates
        .into_iter()
        .map(|known| (strsim::jaro_winkler(&word, &known.to_lowercase()), known));
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, known)| known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_what_a_terminal_would_act_on() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}ü", 100), "a\\u{1b}[2J\\nb\\u{202e}ü");
        assert_eq!(printable("abcdef", 3), "abc…");
    }
}
