//! The syntax of globs for names: `*`, `?`, `[a-z]`, `[!a-z]` and `\` before a literal.

use serde::{Deserialize, Serialize};

use crate::text::quoted;

pub const MAX_GLOB_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    Star,
    /// One byte that is in these inclusive ranges or, if negated, in none of them.
    Byte {
        ranges: Vec<(u8, u8)>,
        negated: bool,
    },
}

impl Token {
    pub fn literal(byte: u8) -> Self {
        Self::Byte { ranges: vec![(byte, byte)], negated: false }
    }

    pub fn accepts(&self, byte: u8) -> bool {
        match self {
            Self::Star => true,
            Self::Byte { ranges, negated } => {
                ranges.iter().any(|&(low, high)| (low..=high).contains(&byte)) != *negated
            }
        }
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum GlobError {
    #[error("{0} has a '[' without its ']': write '\\[' for a bracket")]
    Unclosed(String),
    #[error("{0} is longer than {MAX_GLOB_BYTES} bytes, which is the limit")]
    TooLong(String),
}

pub fn parse(pattern: &str) -> Result<Vec<Token>, GlobError> {
    if pattern.len() > MAX_GLOB_BYTES {
        return Err(GlobError::TooLong(quoted(pattern)));
    }
    let mut tokens = Vec::new();
    let mut rest = pattern.as_bytes();
    loop {
        let (token, after) = match rest {
            [] => return Ok(tokens),
            [b'*', after @ ..] => (Token::Star, after),
            [b'?', after @ ..] => (Token::Byte { ranges: Vec::new(), negated: true }, after),
            [b'[', after @ ..] => class(after).ok_or_else(|| GlobError::Unclosed(quoted(pattern)))?,
            [b'\\', byte, after @ ..] | [byte, after @ ..] => (Token::literal(*byte), after),
        };
        tokens.push(token);
        rest = after;
    }
}

fn class(body: &[u8]) -> Option<(Token, &[u8])> {
    let negated = matches!(body.first(), Some(b'!' | b'^'));
    let mut rest = &body[usize::from(negated)..];
    let mut ranges = Vec::new();
    loop {
        let (range, after) = match rest {
            [] => return None,
            [b']', after @ ..] if !ranges.is_empty() => return Some((Token::Byte { ranges, negated }, after)),
            [low, b'-', high, after @ ..] if *high != b']' => ((*low, *high), after),
            [byte, after @ ..] => ((*byte, *byte), after),
        };
        ranges.push(range);
        rest = after;
    }
}

/// Whether a whole name matches. A glob that does not parse matches nothing.
pub fn matches(pattern: &str, name: &[u8]) -> bool {
    parse(pattern).is_ok_and(|tokens| accepts(&tokens, name))
}

fn accepts(tokens: &[Token], name: &[u8]) -> bool {
    let (mut token, mut byte) = (0, 0);
    // Only the last star ever has to take more.
    let mut after_star = None;
    while byte < name.len() {
        match (tokens.get(token), after_star) {
            (Some(Token::Star), _) => {
                token += 1;
                after_star = Some((token, byte));
            }
            (Some(next), _) if next.accepts(name[byte]) => (token, byte) = (token + 1, byte + 1),
            (_, Some((next, taken))) => {
                (token, byte) = (next, taken + 1);
                after_star = Some((token, byte));
            }
            (_, None) => return false,
        }
    }
    tokens[token..].iter().all(|it| *it == Token::Star)
}

/// A list of globs, parsed once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<String>", into = "Vec<String>")]
pub struct Globs(Vec<(String, Vec<Token>)>);

impl Globs {
    /// Leaves out those that do not parse. A leading `./` means nothing.
    pub fn of(patterns: &[String]) -> Self {
        let trimmed = patterns.iter().map(|pattern| pattern.trim_start_matches("./"));
        Self(trimmed.filter_map(|pattern| Some((pattern.to_owned(), parse(pattern).ok()?))).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn extend(&mut self, more: &Self) {
        self.0.extend(more.0.iter().cloned());
    }

    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|(_, tokens)| accepts(tokens, name.as_bytes()))
    }

    /// A glob with a `/` is for the whole path, and any other for its last part. So `*mon*` spares `/home/simon/solver`.
    pub fn matches_path(&self, path: &str) -> bool {
        let last_part = path.rsplit('/').next().unwrap_or(path);
        let subject = |pattern: &str| if pattern.contains('/') { path } else { last_part };
        self.0.iter().any(|(pattern, tokens)| accepts(tokens, subject(pattern).as_bytes()))
    }

    /// For a name of which only the first `room` bytes are kept. If it fills them, a glob that begins with it matches too.
    pub fn matches_kept(&self, name: &str, room: usize) -> bool {
        let begins_with_it = |tokens: &[Token]| {
            tokens
                .get(..name.len())
                .is_some_and(|start| !start.contains(&Token::Star) && accepts(start, name.as_bytes()))
        };
        self.matches(name) || (name.len() >= room && self.0.iter().any(|(_, tokens)| begins_with_it(tokens)))
    }
}

impl TryFrom<Vec<String>> for Globs {
    type Error = GlobError;

    fn try_from(patterns: Vec<String>) -> Result<Self, GlobError> {
        patterns.iter().try_for_each(|pattern| parse(pattern).map(drop))?;
        Ok(Self::of(&patterns))
    }
}

impl From<Globs> for Vec<String> {
    fn from(globs: Globs) -> Self {
        globs.0.into_iter().map(|(pattern, _)| pattern).collect()
    }
}

/// False for one like `*mon*`, which is meant for a few programs and would match many a script or result.
pub fn is_specific(pattern: &str) -> bool {
    !pattern.starts_with('*') || pattern.contains(['.', '/'])
}

/// The glob that matches only `name`.
pub fn escape(name: &str) -> String {
    name.chars().flat_map(|c| "*?[\\".contains(c).then_some('\\').into_iter().chain([c])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs_match_as_in_the_shell() {
        let cases = [
            ("py*", "python3", true),
            ("py*", "mypy", false),
            ("*mon*r", "gpu-monitor", true),
            ("a?c", "ac", false),
            ("rank[0-9]", "rank7", true),
            ("rank[!0-9]", "rank7", false),
            ("[]x]", "]", true),
            ("a\\*", "ab", false),
            (&escape("[a]*"), "[a]*", true),
        ];
        for (pattern, name, expected) in cases {
            assert_eq!(matches(pattern, name.as_bytes()), expected, "{pattern} {name}");
        }
        assert!(matches!(parse("a[b"), Err(GlobError::Unclosed(_))));
    }

    #[test]
    fn only_a_glob_with_a_slash_sees_the_folders() {
        let globs = Globs::of(&["*mon*".into(), "*/ray/agent.py".into(), "./run.sh".into()]);
        let paths = ["/home/simon/solver", "bin/monitor", "/env/ray/agent.py", "agent.py", "/home/ann/run.sh"];
        assert_eq!(paths.map(|path| globs.matches_path(path)), [false, true, true, false, true]);
    }

    #[test]
    fn a_name_that_was_cut_short_matches_a_glob_that_begins_with_it() {
        let globs = Globs::of(&["heartbeat".into(), "*.log".into()]);
        let names = [("heart", 5), ("heart", 6), ("train", 5)];
        assert_eq!(names.map(|(name, room)| globs.matches_kept(name, room)), [true, false, false]);
    }
}
