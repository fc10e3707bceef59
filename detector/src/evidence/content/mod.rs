//! What is in a job's I/O: whether it is new, and whether a line matches `progress` or `fatal`.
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
mod text;

use std::sync::Arc;
use std::time::Duration;

use detector_client::policy::{OnRepeat, Policy};
use detector_client::protocol::Output;
use detector_common::activity::EXEC;
use judge::SharedJudge;
pub use listener::Listener;
use text::JobText;

use crate::probe::{Filtering, QueueReader, Tap};
use detector_core::{MonotonicTime, Stamps};

/// A job that has proved its I/O new is left alone for this share of its timeout.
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
    has_progress_pattern: bool,
    /// The activity bits that are tapped while new I/O is looked for.
    for_repeats: u32,
    closed_for: Duration,
    window: Window,
    refilled: MonotonicTime,
    last_new: Option<MonotonicTime>,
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
            has_progress_pattern: false,
            for_repeats: 0,
            closed_for: Duration::ZERO,
            window: Window::Closed { until: now },
            refilled: now,
            last_new: None,
        }
    }

    pub fn tap(&self) -> &Tap {
        &self.tap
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
        let is_wanted = policy.on_repeat != OnRepeat::Ignore || policy.busy_outcome() != policy.on_stall;
        let for_repeats = if is_wanted && self.listener.finds_repeats() { self.tap.counts() | EXEC } else { 0 };
        self.judge.lock().configure(filtering);
        if let Some(text) = &self.text {
            text.configure(policy, now);
            self.listener.matcher().add(self.tap.index(), text.clone());
        }
        self.has_progress_pattern = policy.progress.is_some();
        self.closed_for = policy.timeout / CLOSINGS_PER_TIMEOUT;
        if for_repeats != self.for_repeats {
            self.for_repeats = for_repeats;
            self.open(now);
        }
    }

    /// Adds what is new and what has matched to stamps that have just been read.
    pub fn complete(&mut self, stamps: Stamps, now: MonotonicTime) -> Stamps {
        let (found, opaque) = (self.judge.found(), self.tap.last_opaque());
        let mut new = found.last_new.max(opaque);
        match self.window {
            _ if self.for_repeats == 0 => new = MonotonicTime::NEVER,
            Window::Open { since, new_before } => {
                new = new.max(since + SETTLING);
                if opaque >= since || found.last_data >= since || found.new_events - new_before >= ENOUGH_NEW_EVENTS {
                    self.tap.set(0, 0);
                    self.window = Window::Closed { until: now + self.closed_for };
                    new = MonotonicTime::NEVER;
                }
            }
            Window::Closed { until } => {
                new = MonotonicTime::NEVER;
                if now >= until {
                    self.open(now);
                }
            }
        }
        if now >= self.refilled + REFILL_SPACING {
            self.tap.refill();
            self.refilled = now;
        }

        // Whatever the tap did not see is new. But a program that starts and does no counted I/O is not progress.
        let last_new = stamps.last_progress.map(|last| last.min(new)).max(self.last_new);
        if std::mem::replace(&mut self.last_new, last_new) != last_new && !self.has_progress_pattern {
            self.tap.stop_metering();
        }
        let known = |time: MonotonicTime| Some(time).filter(|it| *it != MonotonicTime::default());
        let in_text = self.text.as_ref().map(|text| text.found()).unwrap_or_default();
        Stamps {
            last_new,
            last_match: known(in_text.matches.last_match),
            last_timed_match: known(in_text.matches.last_timed_match),
            last_fatal: known(in_text.matches.last_fatal),
            last_unread: known(in_text.last_loss.max(self.tap.last_unread())),
            ..stamps
        }
    }

    fn open(&mut self, now: MonotonicTime) {
        self.window = Window::Open { since: now, new_before: self.judge.found().new_events };
        self.tap.set(self.for_repeats, self.budget());
    }

    fn budget(&self) -> u32 {
        (NODE_BUDGET / self.listener.job_count().max(1)).clamp(JOB_BUDGET.0, JOB_BUDGET.1) as u32
    }

    /// What the job has repeated since its last new I/O, the most frequent first.
    pub fn sources_of_noise(&self) -> Vec<String> {
        self.judge.lock().sources_of_noise()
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
