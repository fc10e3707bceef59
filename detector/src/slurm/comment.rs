//! Finds a request such as `iostall:timeout=10m` in a job's comment, which sites use for other things too.

use detector_client::duration;
use detector_client::policy::Key;

#[derive(Clone, Debug, PartialEq)]
pub enum Asked {
    Nothing,
    Off,
    Policy(String),
}

impl Asked {
    pub fn from_text(text: &str) -> Self {
        if text.trim().eq_ignore_ascii_case("off") { Self::Off } else { Self::Policy(text.to_owned()) }
    }
}

pub fn request_in(comment: &str) -> Asked {
    const MARK: &str = "iostall:";
    for part in comment.split([';', '\n']) {
        let lower = part.to_ascii_lowercase();
        if lower.trim() == "iostall" {
            return Asked::Policy(String::new());
        }
        let starts_a_word = |at: &usize| !lower[..*at].ends_with(|c: char| c.is_alphanumeric() || "-_/.".contains(c));
        if let Some(at) = lower.match_indices(MARK).map(|(at, _)| at).find(starts_a_word) {
            return Asked::from_text(&policy_text(&part[at + MARK.len()..]));
        }
    }
    Asked::Nothing
}

/// The policy ends at a space, unless what follows plainly belongs to it. `timeout=10 min` must not be ten seconds.
fn policy_text(rest: &str) -> String {
    let mut text = String::new();
    for word in rest.split_whitespace() {
        let last_value = text.rsplit([',', '=']).next().unwrap_or_default();
        let longer_value = format!("{last_value} {}", word.split(',').next().unwrap_or_default());
        if text.is_empty() || text.ends_with([',', ':', '=']) || word.starts_with([',', '=']) {
            text.push_str(word);
        } else if word.split_once('=').is_some_and(|(name, _)| Key::named(name).is_some()) {
            text = format!("{text},{word}");
        } else if duration::parse(&longer_value).is_ok() {
            text = format!("{text} {word}");
        } else {
            break;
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
            ("iostall:off", Asked::Off),
            ("testing iostall today", Asked::Nothing),
            ("/opt/iostall:1", Asked::Nothing),
        ];
        for (comment, expected) in cases {
            assert_eq!(request_in(comment), expected, "{comment}");
        }
    }
}
