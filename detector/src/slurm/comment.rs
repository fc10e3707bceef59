//! Finds a request such as `iostall:timeout=10m` in a job's comment, which sites use for other things too.

use detector_client::duration;
use detector_client::policy::{Key, Settings};

#[derive(Clone, Debug, PartialEq)]
pub enum Asked {
    Nothing,
    Off,
    Policy(String),
}

impl Asked {
    pub fn from_text(text: &str) -> Self {
        if Settings::is_off(text) { Self::Off } else { Self::Policy(text.to_owned()) }
    }
}

pub fn request_in(comment: &str) -> Asked {
    const MARK: &str = "iostall:";
    let lower = comment.to_ascii_lowercase();
    let starts_a_word = |at: &usize| !lower[..*at].ends_with(|c: char| c.is_alphanumeric() || "-_/.".contains(c));
    match lower.match_indices(MARK).map(|(at, _)| at).find(starts_a_word) {
        Some(at) => Asked::from_text(&policy_text(&comment[at + MARK.len()..])),
        None if lower.split([';', '\n']).any(|part| part.trim() == "iostall") => Asked::Policy(String::new()),
        None => Asked::Nothing,
    }
}

/// The policy ends at a space or `;`, unless what follows may belong to it. To take too much gets the request refused,
/// while to take too little could turn `10 min` into ten seconds.
fn policy_text(rest: &str) -> String {
    let mut text = String::new();
    for (index, part) in rest.split(';').enumerate() {
        for (position, word) in part.split_whitespace().enumerate() {
            let last_value = text.rsplit([',', '=']).next().unwrap_or_default();
            let goes_on_a_duration = duration::parse(last_value).is_ok()
                && (last_value.ends_with(|c: char| c.is_ascii_digit())
                    || word.starts_with(|c: char| c.is_ascii_digit()));
            let is_open = text.is_empty() || text.ends_with([',', ':', '=']);
            if word.split_once('=').is_some_and(|(name, _)| Key::named(name).is_some()) {
                text = if is_open { text + word } else { format!("{text},{word}") };
            } else if index > 0 && position == 0 {
                return text;
            } else if is_open || word.starts_with([',', '=']) {
                text.push_str(word);
            } else if goes_on_a_duration {
                text = format!("{text} {word}");
            } else {
                return text;
            }
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_request_is_found_among_other_text() {
        let policy = |text: &str| Asked::Policy(text.into());
        let cases = [
            ("iostall", policy("")),
            ("iostall:timeout=10m", policy("timeout=10m")),
            ("project x iostall:timeout=10m for Ann", policy("timeout=10m")),
            (
                "a=b;IOSTALL: timeout=10 min, count=net on-stall=report;c",
                policy("timeout=10 min,count=net,on-stall=report"),
            ),
            ("iostall:timeout = 1h 30m $(reboot)", policy("timeout=1h 30m")),
            ("iostall:timeout=2 huors", policy("timeout=2 huors")),
            ("iostall:600;on-stall=report;x y", policy("600,on-stall=report")),
            ("iostall:off", Asked::Off),
            ("testing iostall today", Asked::Nothing),
            ("/opt/iostall:1", Asked::Nothing),
        ];
        for (comment, expected) in cases {
            assert_eq!(request_in(comment), expected, "{comment}");
        }
    }
}
