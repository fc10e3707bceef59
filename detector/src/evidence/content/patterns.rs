//! Matches a job's lines against `progress` and `fatal`, and keeps the last few for its report.

use std::collections::VecDeque;

use detector_client::policy::{Policy, pattern};
use detector_client::protocol::Output;
use detector_core::MonotonicTime;
use regex::bytes::Regex;

use super::lines::Line;
use super::mask::strip_escapes;
use super::novelty::Novelty;

const LINES_KEPT: usize = 5;
const BYTES_KEPT: usize = 300;

#[derive(Default)]
pub struct Patterns {
    progress: Option<Pattern>,
    fatal: Option<Pattern>,
    /// Of the lines that match `progress`.
    novelty: Novelty,
    matches: Matches,
}

struct Pattern {
    regex: Regex,
    /// Older lines may still be queued, and were not written under this pattern.
    applies_from: MonotonicTime,
    last_match: Option<String>,
    since: VecDeque<String>,
    lines_since: u64,
}

/// When each kind of line was last written. Zero stands for never.
#[derive(Clone, Copy, Default)]
pub struct Matches {
    /// A new line that matches `progress`.
    pub last_match: MonotonicTime,
    /// One that is new if its clocks count too.
    pub last_timed_match: MonotonicTime,
    pub last_fatal: MonotonicTime,
}

impl Patterns {
    pub fn configure(&mut self, policy: &Policy, now: MonotonicTime) {
        if !Pattern::is_of(&self.progress, &policy.progress) {
            self.progress = policy.progress.as_ref().map(|text| Pattern::new(text, now));
            self.matches = Matches { last_fatal: self.matches.last_fatal, ..Matches::default() };
        }
        if !Pattern::is_of(&self.fatal, &policy.fatal) {
            self.fatal = policy.fatal.as_ref().map(|text| Pattern::new(text, now));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.progress.is_none() && self.fatal.is_none()
    }

    pub fn share_memory_among(&mut self, job_count: usize) {
        self.novelty.share_among(job_count);
    }

    pub fn matches(&self) -> Matches {
        self.matches
    }

    pub fn take(&mut self, line: Line) {
        let (text, at) = (strip_escapes(line.text), MonotonicTime(line.header.ns));
        if text.trim_ascii().is_empty() {
            return;
        }
        let line = Line { text: &text, ..line };
        if let Some(progress) = self.progress.as_mut().filter(|it| at >= it.applies_from) {
            // A time that the owner's pattern spells out is the job's step counter.
            let matched = progress.regex.find(&text).map(|found| found.as_bytes());
            if matched.is_some() && self.novelty.is_new((line.header.identity, &text)) {
                self.matches.last_timed_match = self.matches.last_timed_match.max(at);
            }
            if progress.note(&line, matched.is_some() && self.novelty.is_new_line(&line, matched)) {
                self.matches.last_match = self.matches.last_match.max(at);
            }
        }
        // A script that throws an error away has expected it.
        let is_discarded = line.header.name.starts_with(b"null\0");
        if let Some(fatal) = self.fatal.as_mut().filter(|it| at >= it.applies_from && !is_discarded)
            && fatal.note(&line, fatal.surely_matches(&line))
        {
            self.matches.last_fatal = self.matches.last_fatal.max(at);
        }
    }

    /// `None` without patterns.
    pub fn output(&self, is_for_fatal_line: bool) -> Option<Output> {
        if self.is_empty() {
            return None;
        }
        let shown =
            if is_for_fatal_line { self.fatal.as_ref() } else { self.progress.as_ref().or(self.fatal.as_ref()) };
        Some(shown.map_or_else(Output::default, |it| Output {
            last_match: it.last_match.clone(),
            since: it.since.iter().cloned().collect(),
            lines_since: it.lines_since,
        }))
    }
}

impl Pattern {
    fn new(text: &str, applies_from: MonotonicTime) -> Self {
        let regex = pattern::compile(text).expect("settings are checked as they are made");
        Self { regex, applies_from, last_match: None, since: VecDeque::new(), lines_since: 0 }
    }

    fn is_of(pattern: &Option<Self>, text: &Option<String>) -> bool {
        pattern.as_ref().map(|it| it.regex.as_str()) == text.as_deref()
    }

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
            self.last_match = Some(text);
            self.lines_since = 0;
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
            let (mut patterns, header) = (Patterns::default(), header(2, 1));
            patterns.configure(&Policy { fatal: Some(fatal.into()), ..Policy::default() }, MonotonicTime(1));
            patterns.take(Line { may_lack_start, may_lack_end, ..Line::whole(&header, text.as_bytes()) });
            assert_eq!(patterns.matches().last_fatal.0 == 2, is_fatal, "{fatal} {may_lack_start} {may_lack_end}");
        }
    }

    #[test]
    fn a_line_that_was_queued_before_the_pattern_was_set_is_not_matched() {
        let mut patterns = Patterns::default();
        patterns.configure(&Policy { fatal: Some("error".into()), ..Policy::default() }, MonotonicTime(5));
        for (written, last_fatal) in [(4, 0), (6, 6)] {
            patterns.take(Line::whole(&header(written, 1), b"error"));
            assert_eq!(patterns.matches().last_fatal.0, last_fatal);
        }
    }
}
