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
    fn every_way_of_saving_gives_the_same_text() {
        let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in ["é\nb".as_bytes(), "\u{feff}é\r\nb".as_bytes(), "é\rb".as_bytes(), b"\xe9\nb", &utf16] {
            assert_eq!(decode_file(saved), "é\nb");
        }
    }
}
