//! The syntax of process-name globs: `*`, `?`, `[a-z]`, `[!a-z]` and `\` before a literal.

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
    let Ok(tokens) = parse(pattern) else { return false };
    // reached[i]: the tokens so far can consume exactly i bytes.
    let mut reached = vec![false; name.len() + 1];
    reached[0] = true;
    for token in &tokens {
        if *token == Token::Star {
            let first = reached.iter().position(|&reached| reached).unwrap_or(reached.len());
            reached[first..].fill(true);
        } else {
            for index in (0..name.len()).rev() {
                reached[index + 1] = reached[index] && token.accepts(name[index]);
            }
            reached[0] = false;
        }
    }
    reached[name.len()]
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
}
