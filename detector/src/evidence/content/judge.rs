//! Decides for one job whether each event is new, and passes its lines to its patterns.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use detector_client::policy::Policy;
use detector_client::protocol::Output;
use detector_common::tap::{Header, PATH_BYTES, record_kind};

use super::lines::{Line, Lines, Write, is_text};
use super::mask::{mask_clocks, measurements, other_days, strip_escapes};
use super::memory::Memory;
use super::noise::Noise;
use super::patterns::Patterns;
use crate::conventions::Conventions;
use crate::core::MonotonicTime;
use crate::evidence::launchers::reaches_other_jobs;
use crate::os::lock;
use crate::probe::{Filtering, Tap, name_in};

/// A job may take this much of each second of the listener's time. Beyond that its text goes unread.
const TIME_PER_SECOND: Duration = Duration::from_millis(100);

/// When each thing last happened. Zero stands for never.
#[derive(Clone, Copy, Default)]
pub struct Found {
    pub last_new: MonotonicTime,
    pub new_events: u64,
    /// A write that was not text.
    pub last_data: MonotonicTime,
    pub last_match: MonotonicTime,
    pub last_timed_match: MonotonicTime,
    pub last_fatal: MonotonicTime,
    pub last_unread: MonotonicTime,
    pub last_query: MonotonicTime,
    has_progress_pattern: bool,
}

/// The engine reads `found` at every scan, and must not wait for a pattern to be matched.
pub struct SharedJudge {
    judge: Mutex<Judge>,
    found: Mutex<Found>,
}

pub struct Judge {
    tap: Tap,
    conventions: Conventions,
    /// Older records are for the job that had the slot before.
    since: MonotonicTime,
    filtering: Filtering,
    lines: Lines,
    findings: Findings,
    has_queried: bool,
    /// When the present second began, and how much of it has gone into this job's text.
    time_used: (MonotonicTime, Duration),
}

#[derive(Default)]
struct Findings {
    memory: Memory,
    patterns: Option<Box<Patterns>>,
    noise: Noise,
    found: Found,
}

/// Gives access to the judge, and publishes what it has found when it is dropped.
pub struct Guard<'a>(MutexGuard<'a, Judge>, &'a Mutex<Found>);

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        *lock(self.1) = self.0.findings.found;
    }
}

impl SharedJudge {
    pub fn new(tap: Tap, conventions: Conventions, since: MonotonicTime) -> Self {
        let (filtering, lines, findings, time_used) = Default::default();
        let judge = Judge { tap, conventions, since, filtering, lines, findings, has_queried: false, time_used };
        Self { judge: Mutex::new(judge), found: Mutex::default() }
    }

    pub fn lock(&self) -> Guard<'_> {
        Guard(lock(&self.judge), &self.found)
    }

    pub fn found(&self) -> Found {
        *lock(&self.found)
    }

    pub fn has_progress_pattern(&self) -> bool {
        self.found().has_progress_pattern
    }

    /// Returns whether it now holds an unfinished line.
    pub fn take(&self, header: &Header, payload: &[u8], job_count: usize) -> bool {
        let judge = &mut *self.lock().0;
        if MonotonicTime(header.ns) >= judge.since {
            judge.findings.memory.share_among(job_count);
            judge.take(header, payload);
        }
        judge.lines.has_unjudged()
    }

    /// Judges the unfinished lines that have waited since before this time. Returns whether others are left.
    pub fn take_unfinished_lines(&self, before: MonotonicTime) -> bool {
        let Judge { lines, findings, tap, .. } = &mut *self.lock().0;
        lines.flush(before, &mut |line| findings.take_line(line, tap.counts()));
        lines.has_unjudged()
    }
}

impl Guard<'_> {
    pub fn configure(&mut self, policy: &Policy, filtering: &Filtering) {
        self.0.filtering = filtering.clone();
        let Findings { patterns, found, .. } = &mut self.0.findings;
        let (progress, fatal) = patterns.as_ref().map_or((None, None), |it| it.texts());
        let (keeps_progress, keeps_fatal) = (progress == policy.progress.as_deref(), fatal == policy.fatal.as_deref());
        if !keeps_progress {
            (found.last_match, found.last_timed_match) = Default::default();
            found.has_progress_pattern = policy.progress.is_some();
        }
        if !keeps_progress || !keeps_fatal {
            *patterns = policy.has_patterns().then(|| Box::new(Patterns::of(policy)));
        }
    }

    pub fn sources_of_noise(&self) -> Vec<String> {
        self.0.findings.noise.describe()
    }

    pub fn output(&self, is_for_fatal_line: bool) -> Option<Output> {
        Some(self.0.findings.patterns.as_ref()?.output(is_for_fatal_line))
    }
}

impl Judge {
    fn take(&mut self, header: &Header, payload: &[u8]) {
        match header.kind {
            record_kind::TEXT | record_kind::MORE_TEXT | record_kind::FRESH_TEXT => self.take_text(header, payload),
            record_kind::EXEC => self.take_exec(header, payload),
            record_kind::PATHS => {
                let paths: Vec<&[u8]> =
                    payload.chunks(PATH_BYTES).filter_map(|it| it.split(|&byte| byte == 0).next()).collect();
                self.findings.take_event(header, (header.identity, paths));
            }
            _ => self.findings.take_event(header, header.identity),
        }
    }

    fn take_exec(&mut self, header: &Header, arguments: &[u8]) {
        let name = name_in(&header.comm);
        // A script that asks only once, as for its host list, is not waiting for other jobs.
        if reaches_other_jobs(&name, self.conventions) && std::mem::replace(&mut self.has_queried, true) {
            self.findings.found.last_query = MonotonicTime(header.ns);
        }
        if self.filtering.counts(&name) {
            self.findings.take_event(header, (header.identity, &name, arguments));
        }
    }

    fn take_text(&mut self, header: &Header, text: &[u8]) {
        let (at, started, counts) = (MonotonicTime(header.ns), Instant::now(), self.tap.counts());
        let Self { lines, findings, time_used, .. } = self;
        if at > time_used.0 + Duration::from_secs(1) {
            *time_used = (at, Duration::ZERO);
        }
        let is_over_time = time_used.1 > TIME_PER_SECOND;
        if (is_over_time || !is_text(text)) && header.audience.activity() & counts != 0 {
            findings.note_new(at);
            findings.found.last_data = at;
            if findings.patterns.is_none() {
                return;
            }
        }
        if is_over_time {
            findings.found.last_unread = at;
            return;
        }
        let write = Write { header, text, last_unread: self.tap.last_unread().max(findings.found.last_unread) };
        lines.add(&write, &mut |line| findings.take_line(line, counts));
        time_used.1 += started.elapsed();
    }
}

impl Findings {
    fn note_new(&mut self, at: MonotonicTime) {
        self.found.last_new = self.found.last_new.max(at);
        self.found.new_events += 1;
        self.noise.clear();
    }

    fn take_event(&mut self, header: &Header, identity: impl std::hash::Hash) {
        if self.memory.is_new((header.kind, identity)) {
            self.note_new(MonotonicTime(header.ns))
        } else {
            self.noise.add(header)
        }
    }

    /// `counts` are the activity bits that are the job's progress. Patterns are matched against other output too.
    fn take_line(&mut self, line: Line, counts: u32) {
        let (text, at) = (strip_escapes(line.text), MonotonicTime(line.header.ns));
        if text.trim_ascii().is_empty() {
            return;
        }
        let today = jiff::tz::Offset::UTC.to_datetime(jiff::Timestamp::now()).date();
        // A time that the owner's pattern spells out is the job's step counter.
        let matched = self.patterns.as_ref().and_then(|patterns| patterns.find_progress(&text));
        let content = (line.earlier_pieces, mask_clocks(&text), other_days(&text, today), measurements(&text), matched);
        let is_new = self.memory.is_new((line.header.identity, content));
        if matched.is_some() && self.memory.is_new((line.header.identity, &text)) {
            self.found.last_timed_match = self.found.last_timed_match.max(at);
        }
        match (line.header.audience.activity() & counts != 0, is_new) {
            (true, true) => self.note_new(at),
            (true, false) => self.noise.add(line.header),
            (false, _) => {}
        }
        if let Some(patterns) = &mut self.patterns {
            let matched = patterns.take(&Line { text: &text, ..line }, is_new && matched.is_some());
            self.found.last_match =
                self.found.last_match.max(if matched.progress { at } else { MonotonicTime::default() });
            self.found.last_fatal =
                self.found.last_fatal.max(if matched.fatal { at } else { MonotonicTime::default() });
        }
    }
}
