//! Finds a request such as `iostall:timeout=10m` in a job's comment, which sites use for other things too.
//!
//! What looks like a request but is not clear becomes a policy that does not parse, so that the job is told.

mod extent;
mod json;

use detector_client::duration;
use detector_client::policy::pattern::{Quoted, quote};
use detector_client::policy::{Key, Settings, resembles_program};
use extent::{policy_text, starts_with_setting};

const NAME: &str = "iostall";
const QUOTES: [char; 2] = ['"', '\''];
const FIELD_ENDS: [char; 2] = [';', '\n'];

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
    json::request_in(comment).or_else(|| request_in_text(comment)).unwrap_or(Asked::Nothing)
}

fn request_in_text(comment: &str) -> Option<Asked> {
    keeping_patterns(comment, find_request)
}

/// Spaces and `;` end a request, but not inside a pattern's quotes.
fn keeping_patterns(text: &str, find: impl FnOnce(&str) -> Option<Asked>) -> Option<Asked> {
    let (text, patterns) = Quoted::hide(text);
    Some(match find(&text)? {
        Asked::Policy(policy) => Asked::Policy(patterns.restore(&policy, quote)),
        other => other,
    })
}

fn find_request(comment: &str) -> Option<Asked> {
    let lower = comment.to_ascii_lowercase();
    let mentions = || {
        let mentions = lower.match_indices(NAME).map(|(at, _)| Mention { comment, at });
        mentions.filter(|it| !it.before().ends_with(|c: char| c.is_alphanumeric() || "-_/.".contains(c)))
    };
    (mentions().find_map(|it| it.documented_request()))
        .or_else(|| mentions().find_map(|it| it.other_request()))
        .or_else(|| request_with_misspelt_name(comment))
}

/// The word `iostall` at one place in a comment.
struct Mention<'a> {
    comment: &'a str,
    at: usize,
}

impl Mention<'_> {
    /// Without the dashes of `--iostall`, which is how the plugin's option is written.
    fn before(&self) -> &str {
        let before = &self.comment[..self.at];
        before.strip_suffix("--").unwrap_or(before)
    }

    fn after(&self) -> &str {
        &self.comment[self.at + NAME.len()..]
    }

    fn unclear(&self) -> Asked {
        Asked::Policy(self.comment[self.at..].to_owned())
    }

    fn documented_request(&self) -> Option<Asked> {
        Some(Asked::from_text(&policy_text(self.before(), self.after().strip_prefix(':')?)))
    }

    fn other_request(&self) -> Option<Asked> {
        let (before, after) = (self.before().trim_end_matches([' ', '\t']), self.after());
        // As in `tool=iostall`, the value of someone else's field.
        if before.ends_with('=') || after.starts_with(char::is_alphanumeric) {
            return None;
        }
        if let Some(value) = after.trim_start().strip_prefix(['=', ':']) {
            return Some(assigned(before, value).unwrap_or_else(|| self.unclear()));
        }
        let field = after.split(FIELD_ENDS).next().unwrap_or_default().trim();
        if before.is_empty() || before.ends_with(FIELD_ENDS) {
            let rest = after.trim_start_matches(|c: char| c.is_whitespace() || ",;".contains(c));
            let has_setting = rest.starts_with(char::is_alphabetic) && starts_with_setting(rest);
            if has_setting || Settings::is_off(field) {
                return Some(Asked::from_text(&policy_text(before, rest)));
            } else if field.is_empty() {
                return Some(Asked::Policy(policy_text(self.comment, "")));
            } else if duration::parse_lenient(field).is_ok() || field.starts_with("-t ") {
                return Some(self.unclear());
            }
        }
        let is_quoted_name = after.trim_start_matches(QUOTES).trim_start().starts_with(['=', ':']);
        let flag = after.trim_start().strip_prefix("--").and_then(|rest| rest.split([' ', '=']).next());
        let has_setting = starts_with_setting(after.trim_start_matches(|c: char| !c.is_alphanumeric()));
        (is_quoted_name || has_setting || flag.and_then(Key::named).is_some()).then(|| self.unclear())
    }
}

/// The request in `iostall=VALUE`. `None` for a bare number, since `iostall=1` does not ask for one second.
fn assigned(before: &str, value: &str) -> Option<Asked> {
    let text = policy_text(before, &value.replace(QUOTES, " "));
    let first = text.split(',').next().unwrap_or_default();
    let is_duration = duration::parse_lenient(first).is_ok() && first.parse::<f64>().is_err();
    (is_duration || first.contains('=') || Settings::is_off(&text)).then(|| Asked::from_text(&text))
}

fn request_with_misspelt_name(comment: &str) -> Option<Asked> {
    let is_request = |word: &&str| {
        word.split_once([':', '=']).is_some_and(|(name, rest)| resembles_program(name) && starts_with_setting(rest))
    };
    comment.split([' ', ';', '\n']).find(is_request).map(|word| Asked::Policy(word.to_owned()))
}

#[cfg(test)]
mod tests;
