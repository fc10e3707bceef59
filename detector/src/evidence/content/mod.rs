//! What is in a job's I/O: whether it is new, and whether a line matches `progress` or `fatal`.
//!
//! The probes describe events through the job's tap. `listener` reads them on a thread of its own and gives each to the
//! job's `judge`. This file is the engine's side: it opens and closes the tap, and adds the results to the stamps.

mod judge;
mod lines;
mod listener;
mod mask;
mod memory;
mod noise;
mod patterns;

use std::sync::Arc;
use std::time::Duration;

use detector_client::policy::{OnRepeat, Policy};
use detector_client::protocol::Output;
use detector_common::activity::{EXEC, OUTPUT};
use judge::SharedJudge;
pub use listener::Listener;

use crate::core::{MonotonicTime, Stamps};
use crate::probe::{Filtering, Tap};

/// A job that has proved its I/O new is left alone for this share of its timeout.
const CLOSINGS_PER_TIMEOUT: u32 = 5;
/// That proof. A loop is known for one only after a whole turn, and one start of Python can make 1,000 calls.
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
    /// The activity bits that are tapped while new I/O is looked for, and those that always are.
    for_repeats: u32,
    for_patterns: u32,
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

impl Content {
    pub fn new(tap: Tap, listener: &Listener, now: MonotonicTime) -> Self {
        Self {
            judge: listener.add(tap.clone(), now),
            tap,
            listener: listener.clone(),
            for_repeats: 0,
            for_patterns: 0,
            closed_for: Duration::ZERO,
            window: Window::Closed { until: now },
            refilled: now,
            last_new: None,
        }
    }

    pub fn tap(&self) -> &Tap {
        &self.tap
    }

    /// The probes must have been told what counts.
    pub fn configure(&mut self, policy: &Policy, filtering: &Filtering, now: MonotonicTime) {
        // A job that asks its scheduler again and again is working, and only the tap shows that.
        let is_wanted = policy.on_repeat != OnRepeat::Ignore || policy.busy_outcome() != policy.on_stall;
        let for_repeats = if is_wanted && self.listener.finds_repeats() { self.tap.counts() | EXEC } else { 0 };
        let for_patterns = if policy.has_patterns() { OUTPUT } else { 0 };
        self.judge.lock().configure(policy, filtering);
        self.closed_for = policy.timeout / CLOSINGS_PER_TIMEOUT;
        if (for_repeats, for_patterns) != (self.for_repeats, self.for_patterns) {
            (self.for_repeats, self.for_patterns) = (for_repeats, for_patterns);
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
                    self.tap.set(self.for_patterns, self.budget());
                    (self.window, new) = (Window::Closed { until: now + self.closed_for }, MonotonicTime::NEVER);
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
        if std::mem::replace(&mut self.last_new, last_new) != last_new && !self.judge.has_progress_pattern() {
            self.tap.stop_metering();
        }
        let known = |time: MonotonicTime| Some(time).filter(|it| *it != MonotonicTime::default());
        let last_unread = known(found.last_unread.max(self.tap.last_unread()));
        Stamps {
            last_new,
            last_match: known(found.last_match),
            last_timed_match: known(found.last_timed_match),
            last_fatal: known(found.last_fatal),
            last_unread,
            ..stamps
        }
    }

    fn open(&mut self, now: MonotonicTime) {
        self.window = Window::Open { since: now, new_before: self.judge.found().new_events };
        self.tap.set(self.for_repeats | self.for_patterns, self.budget());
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
        self.judge.lock().output(is_for_fatal_line)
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
    }
}
