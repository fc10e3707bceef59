//! Decides for one job whether each event is new.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use detector_common::tap::{Header, PATH_BYTES, record_kind};
use detector_core::MonotonicTime;

use super::lines::{Line, Lines, Write, is_text};
use super::mask::strip_escapes;
use super::noise::Noise;
use super::novelty::Novelty;
use crate::conventions::Conventions;
use crate::evidence::launchers::reaches_other_jobs;
use crate::os::lock;
use crate::probe::{Filtering, name_in};

/// A job may take this much of each second of the listener's time. Beyond that its text counts as new.
const TIME_PER_SECOND: Duration = Duration::from_millis(100);

/// When each thing last happened. Zero stands for never.
#[derive(Clone, Copy, Default)]
pub struct Found {
    pub last_new: MonotonicTime,
    pub new_events: u64,
    /// A write that was not text.
    pub last_data: MonotonicTime,
    pub last_query: MonotonicTime,
}

/// The engine reads `found` at every scan, and must not wait for a line to be judged.
pub struct SharedJudge {
    judge: Mutex<Judge>,
    found: Mutex<Found>,
}

pub struct Judge {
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
    novelty: Novelty,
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
    pub fn new(conventions: Conventions, since: MonotonicTime) -> Self {
        let (filtering, lines, findings, time_used) = Default::default();
        let judge = Judge { conventions, since, filtering, lines, findings, has_queried: false, time_used };
        Self { judge: Mutex::new(judge), found: Mutex::default() }
    }

    pub fn lock(&self) -> Guard<'_> {
        Guard(lock(&self.judge), &self.found)
    }

    pub fn found(&self) -> Found {
        *lock(&self.found)
    }

    /// Returns whether it now holds an unfinished line.
    pub fn take(&self, header: &Header, payload: &[u8], job_count: usize) -> bool {
        let judge = &mut *self.lock().0;
        if MonotonicTime(header.ns) >= judge.since {
            judge.findings.novelty.share_among(job_count);
            judge.take(header, payload);
        }
        judge.lines.has_unjudged()
    }

    /// Judges the unfinished lines that have waited since before this time. Returns whether others are left.
    pub fn take_unfinished_lines(&self, before: MonotonicTime) -> bool {
        let Judge { lines, findings, .. } = &mut *self.lock().0;
        lines.flush(before, &mut |line| findings.take_line(line));
        lines.has_unjudged()
    }
}

impl Guard<'_> {
    pub fn configure(&mut self, filtering: &Filtering) {
        self.0.filtering = filtering.clone();
    }

    pub fn sources_of_noise(&self) -> Vec<String> {
        self.0.findings.noise.describe()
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
        let (at, started) = (MonotonicTime(header.ns), Instant::now());
        let Self { lines, findings, time_used, .. } = self;
        if at > time_used.0 + Duration::from_secs(1) {
            *time_used = (at, Duration::ZERO);
        }
        if time_used.1 > TIME_PER_SECOND || !is_text(text) {
            findings.note_new(at);
            findings.found.last_data = at;
            return;
        }
        lines.add(&Write { header, text, starts_line: false }, &mut |line| findings.take_line(line));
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
        if self.novelty.is_new((header.kind, identity)) {
            self.note_new(MonotonicTime(header.ns))
        } else {
            self.noise.add(header)
        }
    }

    fn take_line(&mut self, line: Line) {
        let text = strip_escapes(line.text);
        if text.trim_ascii().is_empty() {
            return;
        }
        if self.novelty.is_new_line(&Line { text: &text, ..line }, None) {
            self.note_new(MonotonicTime(line.header.ns))
        } else {
            self.noise.add(line.header)
        }
    }
}
