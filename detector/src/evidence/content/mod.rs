//! What is in a job's I/O: whether it is the job's own, whether it is new, and whether a line matches `progress` or `fatal`.
//!
//! The probes describe events through the job's tap. `listener` reads them on a thread of its own and gives each to the
//! job's `judge`. A job with patterns also has queues for all its text, which `matcher` has the job's `text` read. This file
//! is the engine's side: it opens and closes the tap, and adds the results to the stamps.

mod cells;
mod clocks;
mod judge;
mod lines;
mod listener;
pub mod mask;
mod matcher;
mod memory;
mod noise;
mod novelty;
mod patterns;
mod temporary;
mod text;
mod volume;
mod writers;

use std::sync::Arc;
use std::time::Duration;

use detector_client::policy::{OnNoise, Policy};
use detector_client::protocol::{LastIo, Output};
use detector_common::activity::EXEC;
pub use judge::RecentIo;
use judge::{Found, SharedJudge};
pub use listener::Listener;
pub use noise::Source;
use text::JobText;

use crate::probe::{Filtering, QueueReader, StampedIo, Tap};
use crate::process_name::ProcessName;
use crate::waits::Contacts;
use detector_core::{MonotonicTime, Stamps};

/// A job that has shown more than a trickle of new I/O is left alone for this share of its timeout.
const CLOSINGS_PER_TIMEOUT: u32 = 5;
/// Close the tap after this many new events. It must exceed one turn of a polling loop, and Python makes 1,000 to start.
const ENOUGH_NEW_EVENTS: u64 = 2048;
/// The probes' caches can hide a change to a tap for a tick.
const SETTLING: Duration = Duration::from_millis(20);
const REFILL_SPACING: Duration = Duration::from_millis(250);
/// The bytes of records that the node's jobs share, and the least and the most that one gets, for each refill.
const NODE_BUDGET: usize = 16 << 20;
const JOB_BUDGET: (usize, usize) = (16 << 10, 256 << 10);

pub struct Content {
    tap: Tap,
    judge: Arc<SharedJudge>,
    listener: Listener,
    /// Once the job has had a pattern.
    text: Option<Arc<JobText>>,
    /// The activity bits that are tapped while new I/O is looked for.
    for_repeats: u32,
    closed_for: Duration,
    window: Window,
    refilled: MonotonicTime,
    last_counted: Option<MonotonicTime>,
    last_new: Option<MonotonicTime>,
    last_bulk: Option<MonotonicTime>,
}

#[derive(Clone, Copy)]
enum Window {
    /// `new_before` is the judge's count of new events at that time.
    Open {
        since: MonotonicTime,
        new_before: u64,
    },
    Closed {
        until: MonotonicTime,
    },
}

/// What reads a job's events and its text. Any thread may use it.
pub struct Readers {
    listener: Listener,
    text: Option<Arc<JobText>>,
}

impl Readers {
    /// Returns when all that the job has done so far has been judged. It waits for no other job's patterns. Its own
    /// text can take seconds, so `note_progress` is called meanwhile.
    pub fn catch_up(&self, note_progress: impl Fn()) {
        self.listener.catch_up();
        if let Some(text) = &self.text {
            text.catch_up(note_progress);
        }
    }
}

impl Content {
    pub fn new(tap: Tap, listener: &Listener, now: MonotonicTime) -> Self {
        Self {
            judge: listener.add(&tap, now),
            tap,
            listener: listener.clone(),
            text: None,
            for_repeats: 0,
            closed_for: Duration::ZERO,
            window: Window::Closed { until: now },
            refilled: now,
            last_counted: None,
            last_new: None,
            last_bulk: None,
        }
    }

    pub fn tap(&self) -> &Tap {
        &self.tap
    }

    pub fn contacts(&self) -> Contacts {
        self.judge.contacts.clone()
    }

    /// `configure` must follow.
    pub fn read_text_from(&mut self, reader: QueueReader) {
        self.text = Some(Arc::new(JobText::new(reader)));
    }

    pub fn readers(&self) -> Readers {
        Readers { listener: self.listener.clone(), text: self.text.clone() }
    }

    /// The probes must have been told what counts.
    pub fn configure(&mut self, policy: &Policy, filtering: &Filtering, now: MonotonicTime) {
        // A job that asks its scheduler again and again is working, and only the tap shows that.
        let goes_by_work = policy.busy_outcome() != policy.on_stall;
        let is_wanted =
            goes_by_work || filtering.needs_tap() || [policy.on_repeat, policy.on_idle] != [OnNoise::Ignore; 2];
        let for_repeats = if is_wanted && self.listener.finds_repeats() { self.tap.counts() | EXEC } else { 0 };
        self.judge.lock().configure(filtering, policy.timeout);
        if let Some(text) = &self.text {
            text.configure(policy, now);
            self.listener.matcher().add(self.tap.index(), text.clone());
        }
        self.closed_for = policy.timeout / CLOSINGS_PER_TIMEOUT;
        if for_repeats != self.for_repeats {
            self.for_repeats = for_repeats;
            self.open(now);
        }
    }

    /// Takes what does not count out of stamps that have just been read, and adds what is new and what has matched.
    pub fn complete(&mut self, stamps: Stamps, now: MonotonicTime) -> Stamps {
        let found = self.judge.found();
        let unexamined_until = self.advance_window(&found, now);
        if now >= self.refilled + REFILL_SPACING {
            self.tap.refill();
            self.refilled = now;
        }

        // Whatever the tap did not see counts, and is new. But a program that starts and does no counted I/O is not progress.
        let stamped = |found: MonotonicTime| stamps.last_progress.map(|last| last.min(found.max(unexamined_until)));
        let known = |time: MonotonicTime| Some(time).filter(|it| *it != MonotonicTime::default());
        let (relayed, has_uncounted) = (known(self.tap.last_relayed()), known(found.last_uncounted).is_some());
        let last_counted = if has_uncounted { stamped(found.last_counted) } else { stamps.last_progress };
        self.last_counted = self.last_counted.max(last_counted).max(relayed);
        self.last_new = self.last_new.max(stamped(found.last_new).min(last_counted)).max(relayed);
        self.last_bulk = self.last_bulk.max(stamped(found.last_bulk).min(last_counted));
        let in_text = self.text.as_ref().map(|text| text.found()).unwrap_or_default();
        Stamps {
            last_progress: self.last_counted,
            first_progress: stamps.first_progress.filter(|_| !has_uncounted),
            last_new: self.last_new,
            last_bulk: self.last_bulk,
            last_match: known(in_text.matches.last_match),
            last_timed_match: known(in_text.matches.last_timed_match),
            last_fatal: known(in_text.matches.last_fatal),
            last_unread: known(in_text.last_loss.max(self.tap.last_unread())),
            has_output: stamps.has_output || relayed.is_some(),
            ..stamps
        }
    }

    /// Opens or closes the tap. Returns the time up to which there may have been events that it did not describe.
    fn advance_window(&mut self, found: &Found, now: MonotonicTime) -> MonotonicTime {
        match self.window {
            _ if self.for_repeats == 0 => {}
            Window::Open { since, new_before } => {
                let has_seen_enough = found.last_data >= since || found.new_events - new_before >= ENOUGH_NEW_EVENTS;
                if self.tap.last_opaque() < since && !(found.last_bulk >= since && has_seen_enough) {
                    return since + SETTLING;
                }
                self.tap.set(0, 0);
                self.window = Window::Closed { until: now + self.closed_for };
            }
            Window::Closed { until } if now >= until => self.open(now),
            Window::Closed { .. } => {}
        }
        MonotonicTime::NEVER
    }

    fn open(&mut self, now: MonotonicTime) {
        self.window = Window::Open { since: now, new_before: self.judge.found().new_events };
        self.tap.set(self.for_repeats, self.budget());
    }

    fn budget(&self) -> u32 {
        (NODE_BUDGET / self.listener.job_count().max(1)).clamp(JOB_BUDGET.0, JOB_BUDGET.1) as u32
    }

    /// Takes the processes of a sample that began `at`.
    pub fn note_processes(&self, processes: Vec<(u32, ProcessName)>, at: MonotonicTime) {
        self.judge.lock().writers().note_sample(processes, at);
    }

    pub fn script_of(&self, pid: u32, short_name: &str) -> Option<String> {
        self.judge.lock().writers().find(pid, short_name.into()).name.script().map(String::from)
    }

    /// The job's own last I/O, given the last that the probes have stamped.
    pub fn last_io(&self, stamped: Option<StampedIo>, now: MonotonicTime) -> Option<LastIo> {
        let is_own = |io: &StampedIo| Some(io.at) <= self.last_counted || self.judge.found().last_uncounted < io.at;
        let io = stamped.filter(is_own).or_else(|| self.judge.lock().last_counted())?;
        let script = self.script_of(io.pid, &io.comm);
        io.describe(script, now)
    }

    pub fn recent_io(&self, since: MonotonicTime) -> RecentIo {
        let (mut io, relayed) = (self.judge.lock().recent_io(since), self.tap.last_relayed());
        io.counted.extend((relayed > since).then(|| Source::relayed(relayed)));
        io
    }

    /// For a report. `None` without patterns.
    pub fn output(&self, is_for_fatal_line: bool) -> Option<Output> {
        self.text.as_ref()?.output(is_for_fatal_line)
    }

    /// When it last asked a scheduler about other jobs, if it has done so more than once.
    pub fn last_scheduler_query(&self) -> MonotonicTime {
        self.judge.found().last_query
    }
}

impl Drop for Content {
    fn drop(&mut self) {
        self.tap.set(0, 0);
        self.listener.remove(&self.tap);
        self.listener.matcher().remove(self.tap.index());
    }
}
