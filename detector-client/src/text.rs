//! Keeps users' text as text in logs and terminals, and reads files as people save them.

use std::fmt::Write;

/// Escapes whatever could start a new line, steer a terminal or reverse the reading order.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) {
            let _ = write!(out, "{}", character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}

pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Someone's input, made safe and short enough to repeat in a message.
pub fn quoted(text: &str) -> String {
    const SHOWN: usize = 80;
    let start: String = text.chars().take(SHOWN).collect();
    format!("'{}{}'", printable(&start), if start.len() < text.len() { "..." } else { "" })
}

/// A name from a job, for a message in which backticks mark what to type.
pub fn plain(name: &str) -> String {
    printable(name).replace('`', "'")
}

/// The candidate that `word` is most likely a misspelling of. Case and punctuation count for nothing.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let letters = |text: &str| text.to_lowercase().chars().filter(|c| c.is_alphanumeric()).collect::<String>();
    let word = letters(word);
    let near = candidates.into_iter().filter_map(|candidate| {
        let wanted = letters(candidate);
        // Two edits turn one short word into another: `account` is not a misspelt `count`.
        let allowed = if wanted.len() < 8 { 1 } else { 2 };
        // This also spares the comparison of a word that is far too long.
        let may_be_near = word.chars().count().abs_diff(wanted.len()) <= allowed;
        let edits = may_be_near.then(|| strsim::osa_distance(&word, &wanted))?;
        (edits <= allowed).then_some((edits, candidate))
    });
    near.min().map(|(_, candidate)| candidate)
}

/// Decodes a text file with or without a byte-order mark, and gives every line a plain `\n`.
///
/// A line that is not UTF-8 is read as Latin-1, which keeps an accent in a comment from spoiling the file.
pub fn decode_file(bytes: &[u8]) -> String {
    let utf16 = |body: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&body.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, body @ ..] => utf16(body, u16::from_le_bytes),
        [0xfe, 0xff, body @ ..] => utf16(body, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, body @ ..] | body => body
            .split_inclusive(|&byte| byte == b'\n')
            .map(|line| {
                str::from_utf8(line).map_or_else(|_| line.iter().copied().map(char::from).collect(), String::from)
            })
            .collect(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_text() {
        assert_eq!(printable("a\n\x1b[2Jé\u{202e}"), "a\\n\\u{1b}[2Jé\\u{202e}");
        assert_eq!(quoted(&"x".repeat(81)), format!("'{}...'", "x".repeat(80)));
    }

    #[test]
    fn a_misspelling_finds_its_word_and_another_word_does_not() {
        let near = |word| nearest(word, ["count", "timeout", "on-stall", "launch-timeout"]);
        for word in ["timout", "timeuot", "Time_Out", "timeouts", "tineout"] {
            assert_eq!(near(word), Some("timeout"), "{word}");
        }
        assert_eq!((near("onstal"), near("lunchtimout")), (Some("on-stall"), Some("launch-timeout")));
        assert_eq!((near("account"), near("time"), near("")), (None, None, None));
    }

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in ["é\nb".as_bytes(), "\u{feff}é\r\nb".as_bytes(), "é\rb".as_bytes(), b"\xe9\nb", &utf16] {
            assert_eq!(decode_file(saved), "é\nb");
        }
    }
}
