//! Matches a job's lines against `progress` and `fatal`, and keeps the last few for its report.

use std::collections::VecDeque;

use detector_client::policy::{Policy, pattern};
use detector_client::protocol::Output;
use regex::bytes::Regex;

use super::lines::Line;

const LINES_KEPT: usize = 5;
const BYTES_KEPT: usize = 300;

pub struct Patterns {
    progress: Option<Pattern>,
    fatal: Option<Pattern>,
}

struct Pattern {
    regex: Regex,
    last_match: Option<String>,
    since: VecDeque<String>,
    lines_since: u64,
}

pub struct Matched {
    pub progress: bool,
    pub fatal: bool,
}

impl Patterns {
    pub fn of(policy: &Policy) -> Self {
        let compile = |text: &String| Pattern {
            regex: pattern::compile(text).expect("settings are checked as they are made"),
            last_match: None,
            since: VecDeque::new(),
            lines_since: 0,
        };
        Self { progress: policy.progress.as_ref().map(compile), fatal: policy.fatal.as_ref().map(compile) }
    }

    pub fn texts(&self) -> (Option<&str>, Option<&str>) {
        let [progress, fatal] = [&self.progress, &self.fatal].map(|it| it.as_ref().map(|it| it.regex.as_str()));
        (progress, fatal)
    }

    /// The part of the line that matches.
    pub fn find_progress<'a>(&self, line: &'a [u8]) -> Option<&'a [u8]> {
        Some(self.progress.as_ref()?.regex.find(line)?.as_bytes())
    }

    pub fn take(&mut self, line: &Line, is_progress: bool) -> Matched {
        let progress = self.progress.as_mut().is_some_and(|it| it.note(line, is_progress));
        // A script that throws an error away has expected it.
        let fatal = self.fatal.as_mut().filter(|_| !line.header.name.starts_with(b"null\0"));
        Matched { progress, fatal: fatal.is_some_and(|it| it.note(line, it.surely_matches(line))) }
    }

    pub fn output(&self, is_for_fatal_line: bool) -> Output {
        let shown =
            if is_for_fatal_line { self.fatal.as_ref() } else { self.progress.as_ref().or(self.fatal.as_ref()) };
        shown.map_or_else(Output::default, |it| Output {
            last_match: it.last_match.clone(),
            since: it.since.iter().cloned().collect(),
            lines_since: it.lines_since,
        })
    }
}

impl Pattern {
    /// `error$` must not match a line whose `s: 0` is still in the program's buffer. So a line that may be cut short has
    /// to match whether a letter or a space stands in for the rest.
    fn surely_matches(&self, line: &Line) -> bool {
        let matches_with = |rest: &[u8]| {
            let side = |is_cut| if is_cut { rest } else { b"" };
            self.regex.is_match(&[side(line.may_lack_start), line.text, side(line.may_lack_end)].concat())
        };
        self.regex.is_match(line.text) && matches_with(b"x") && matches_with(b" ")
    }

    /// Returns `is_match`.
    fn note(&mut self, line: &Line, is_match: bool) -> bool {
        let text = String::from_utf8_lossy(&line.text[..line.text.len().min(BYTES_KEPT)]).into_owned();
        if is_match {
            (self.last_match, self.lines_since) = (Some(text), 0);
            self.since.clear();
        // A line that was judged before its end came is seen a second time.
        } else if self.since.back().or(self.last_match.as_ref()) != Some(&text) {
            self.lines_since += 1;
            self.since.push_back(text);
            self.since.drain(..self.since.len().saturating_sub(LINES_KEPT));
        }
        is_match
    }
}

#[cfg(test)]
mod tests {
    use super::super::lines::tests::header;
    use super::*;

    #[test]
    fn a_line_that_is_cut_short_is_fatal_only_if_the_whole_would_be() {
        let cases = [
            ("error$", "an error", (false, false), true),
            ("error$", "an error", (false, true), false),
            (r"error\b", "an error", (false, true), false),
            ("error", "an error", (true, true), true),
            ("^error", "error: x", (true, false), false),
            ("^error", "error: x", (false, true), true),
        ];
        for (fatal, text, (may_lack_start, may_lack_end), is_fatal) in cases {
            let mut patterns = Patterns::of(&Policy { fatal: Some(fatal.into()), ..Policy::default() });
            let line =
                Line { header: &header(1, 1), text: text.as_bytes(), earlier_pieces: 0, may_lack_start, may_lack_end };
            assert_eq!(patterns.take(&line, true).fatal, is_fatal, "{fatal} {may_lack_start} {may_lack_end}");
        }
    }
}
