//! The regular expressions of `progress` and `fatal`, and how they are quoted in a scheduler's option.

use std::sync::LazyLock;

use regex::bytes::{Regex, RegexBuilder, RegexSet, RegexSetBuilder};

use crate::text::quoted;

const MAX_PATTERN_BYTES: usize = 1024;
/// Matching takes time in proportion to the text times this.
const MAX_COMPILED_BYTES: usize = 64 * 1024;
const MAX_NESTING: u32 = 32;
/// Stands around the number of a hidden pattern. It is in Unicode's private area, so nobody types it.
const MARK: char = '\u{e000}';

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PatternError {
    #[error("the pattern is longer than {MAX_PATTERN_BYTES} bytes, which is the limit")]
    TooLong,
    #[error("{0} is too large once its repetitions are written out: use * or + in place of a large count")]
    TooLarge(String),
    #[error("{pattern} is not a regular expression: {cause}")]
    Invalid { pattern: String, cause: String },
    #[error("{0} matches nearly every line: give text that only a fatal one has")]
    MatchesAll(String),
    #[error("{pattern} is probably not what you mean: {cure}")]
    Mistaken { pattern: String, cure: &'static str },
    #[error("the pattern is empty: write none to remove it")]
    Empty,
}

/// A job's output need not be UTF-8, so this matches bytes, and `\w`, `\d` and `(?i)` mean ASCII.
pub fn compile(pattern: &str) -> Result<Regex, PatternError> {
    match pattern.len() {
        0 => return Err(PatternError::Empty),
        1..=MAX_PATTERN_BYTES => {}
        _ => return Err(PatternError::TooLong),
    }
    let mut builder = RegexBuilder::new(pattern);
    builder
        .unicode(false)
        .size_limit(MAX_COMPILED_BYTES)
        .dfa_size_limit(2 * MAX_COMPILED_BYTES)
        .nest_limit(MAX_NESTING);
    builder.build().map_err(|error| match error {
        // The crate's message draws the pattern on several lines, and has the cause on the last.
        regex::Error::Syntax(text) => {
            let cause = text.lines().last().unwrap_or_default().trim_start_matches("error: ");
            let cause = cause.replace("Unicode not allowed here", "classes hold only ASCII, so write (ä|ö) for [äö]");
            PatternError::Invalid { pattern: quoted(pattern), cause }
        }
        _ => PatternError::TooLarge(quoted(pattern)),
    })
}

/// Valid patterns that people type for something else, each with its cure. They would never match, or nearly always.
const MISTAKES: [(&str, &str); 8] = [
    (r"(?i)^(?:true|false|yes|no|on|off)$", "write none to have no pattern"),
    (r"[\x00-\x08\n\r]", r"it holds a control character. In TOML, write it on one line and in single quotes"),
    (r"(?:^|[^\\])\\[nr]\$?$", "lines are matched without their ends"),
    (r"^r?'.*'$|^\xE2\x80[\x98\x9C]", "leave out the quotes around it"),
    (
        r"(?:^|[^\\])\[[A-Za-z]{4,}\](?:$|[^+*?{])",
        r"brackets match any one of their letters. For the text, write \[ and \]",
    ),
    (r"(?:^|[^\\])\([A-Za-z]+ [A-Za-z ]+\)(?:$|[^+*?{])", r"parentheses only group. For the text, write \( and \)"),
    (r"\w\\\|\w|\]\\[+{]", r"|, + and { take no backslash, unlike in grep. For the character, write [|]"),
    (r"(?:^|[^\[])\[:[a-z]+:\]", "a named class stands in two brackets, as in [[:digit:]]"),
];

/// Also refuses the usual mistakes.
pub fn check(pattern: &str) -> Result<Regex, PatternError> {
    static SIGNS: LazyLock<RegexSet> = LazyLock::new(|| {
        RegexSetBuilder::new(MISTAKES.map(|(sign, _)| sign)).unicode(false).build().expect("they are valid")
    });
    let regex = compile(pattern)?;
    let mistake = SIGNS.matches(pattern.as_bytes()).into_iter().next();
    mistake.map_or(Ok(regex), |index| Err(PatternError::Mistaken { pattern: quoted(pattern), cure: MISTAKES[index].1 }))
}

/// A stray `|` or `*` makes a pattern match the empty text, and so would get the job killed by its first line.
pub fn check_fatal(pattern: &str) -> Result<(), PatternError> {
    let regex = check(pattern)?;
    let is_enough = |byte: u8| (byte.is_ascii_alphanumeric() || byte == b' ') && regex.is_match(&[byte]);
    let matches_all = regex.is_match(b"") || (0..128).any(is_enough);
    if matches_all { Err(PatternError::MatchesAll(quoted(pattern))) } else { Ok(()) }
}

/// The text for a pattern in an option, from which `Quoted` gives back one that means the same.
pub fn quote(pattern: &str) -> String {
    let pieces: Vec<String> =
        pattern.split(r"\\").map(|piece| piece.replace(r"\'", "'").replace('\'', r"\x27")).collect();
    format!("'{}'", pieces.join(r"\\"))
}

/// The patterns that stood in quotes in an option. They are taken out while it is split at commas and spaces.
pub struct Quoted(Vec<String>);

impl Quoted {
    /// Returns the text with a plain word in place of each. Quotes that are never closed stay as they are.
    pub fn hide(text: &str) -> (String, Self) {
        // A quote closes the pattern only where a value can end, so one inside it mostly needs no escape.
        static SETTING: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"(?is-u)\b(?:progress|fatal)\s*=\s*('.*?'|".*?")(?:[,;\s]|["']?$)"#).expect("it is valid")
        });
        let (mut hidden, mut patterns, mut done) = (String::new(), Vec::new(), 0);
        for found in SETTING.captures_iter(text.as_bytes()).filter_map(|setting| setting.get(1)) {
            hidden += &format!("{}{MARK}{}{MARK}", &text[done..found.start()], patterns.len());
            patterns.push(text[found.start() + 1..found.end() - 1].to_owned());
            done = found.end();
        }
        (hidden + &text[done..], Self(patterns))
    }

    pub fn is_stand_in(value: &str) -> bool {
        value.starts_with(MARK)
    }

    /// Puts the patterns back, each as `write` gives it.
    pub fn restore(&self, text: &str, write: fn(&str) -> String) -> String {
        let pattern =
            |(position, piece): (usize, &str)| self.0.get(piece.parse::<usize>().ok().filter(|_| position % 2 == 1)?);
        text.split(MARK)
            .enumerate()
            .map(|piece| pattern(piece).map_or_else(|| piece.1.to_owned(), |it| write(it)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_or_oversized_pattern_is_refused_with_its_cause() {
        let refused = [
            ("step (", "unclosed group"),
            (r"(a)\1", "backreferences are not supported"),
            ("(a{1000}){1000}", "too large"),
            (&"a".repeat(2000), "longer than 1024 bytes"),
            (&format!("{}a{}", "(".repeat(100), ")".repeat(100)), "nested"),
            ("error|", "nearly every line"),
            ("[EW]", "nearly every line"),
            ("false", "write none"),
            ("\x08nan\x08", "in single quotes"),
            (r"error\r$", "without their ends"),
            ("'CUDA error'", "leave out the quotes"),
            ("“CUDA error”", "leave out the quotes"),
            ("[ERROR] rank", r"write \[ and \]"),
            ("Traceback (most recent call last)", r"write \( and \)"),
            (r"NaN\|Inf", "unlike in grep"),
            (r"Xid [0-9]\+", "unlike in grep"),
            ("[:digit:]+ errors", "two brackets"),
            ("[äö]x", "(ä|ö)"),
            ("", "empty"),
        ];
        for (pattern, cause) in refused {
            let error = check_fatal(pattern).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        for fine in [r"\[ERROR\]", "[ACGT]+ read", "(bus error|Xid)", r"\d+%\|", "[[:digit:]]+ left", r#""loss": nan"#]
        {
            assert!(check_fatal(fine).is_ok(), "{fine}");
        }
        assert!(compile("Schritt \\d+ ✓").unwrap().is_match("Schritt 7 ✓".as_bytes()));
    }

    #[test]
    fn a_quoted_pattern_matches_what_it_did() {
        for (pattern, line) in [("can't, won't", "can't, won't"), (r"a\' b", "a' b"), (r"a\\' b", r"a\' b")] {
            let (hidden, quoted) = Quoted::hide(&format!("fatal={},grace=1", quote(pattern)));
            let value = hidden.split(['=', ',']).nth(1).unwrap();
            assert!(compile(&quoted.restore(value, str::to_owned)).unwrap().is_match(line.as_bytes()), "{pattern}");
        }
    }
}
