//! Lines that match `fatal`, on this node and on the job's others.

use std::time::Duration;

use detector_client::protocol::Reason;

use super::Job;
use super::phase::Phase;
use crate::{MonotonicTime, NodeView, Restraint, Role, Verdict};

const POLLS_PER_TIMEOUT: u32 = 5;
const POLL_SPACING: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

#[derive(Clone, Debug, Default)]
pub struct FatalLines {
    /// The line that awaits its verdict.
    pub pending: Option<MonotonicTime>,
    /// The newest line on this node that counted.
    pub last_taken: Option<MonotonicTime>,
    /// Lines up to this time have been dealt with.
    pub settled_until: MonotonicTime,
}

impl Job {
    pub(super) fn take_fatal_line(&mut self, at: MonotonicTime, is_here: bool) {
        if !self.heeds_fatal_line(at) {
            return;
        }
        self.fatal.settled_until = at;
        if is_here {
            self.fatal.last_taken = Some(at);
        }
        if self.role != Role::Follower {
            self.fatal.pending.get_or_insert(at);
        }
    }

    /// Forgets the lines so far, and heeds none until then.
    pub(super) fn settle_fatal_lines(&mut self, until: MonotonicTime) {
        self.fatal = FatalLines { settled_until: self.fatal.settled_until.max(until), ..FatalLines::default() };
    }

    /// A pause on any node covers the lines of all.
    pub(super) fn take_pause_elsewhere(&mut self, ended: MonotonicTime, now: MonotonicTime) {
        // While a line is pending, `settled_until` is the time of the newest.
        if ended < self.fatal.settled_until {
            return;
        }
        self.settle_fatal_lines(ended);
        if matches!(self.phase, Phase::Acting(acting) if acting.verdict.reason == Reason::FatalOutput) {
            self.reprieve(Restraint::ClockRestarted, now);
        }
    }

    /// A line that has had its report brings no kill later. A job that goes on writing them gets one in each timeout.
    pub(super) fn close_fatal_lines(&mut self, reported: Verdict, now: MonotonicTime) {
        if reported.reason == Reason::FatalOutput {
            self.settle_fatal_lines(now + self.policy.timeout);
        }
    }

    /// No node can bring a kill nearer by itself, so the lead has to ask.
    pub(super) fn poll_for_fatal_lines(&mut self, node: &NodeView, now: MonotonicTime) {
        let spacing = (self.policy.timeout / POLLS_PER_TIMEOUT).clamp(POLL_SPACING.0, POLL_SPACING.1);
        if self.policy.fatal.is_some() && self.fatal.pending.is_none() {
            self.poll_peers(spacing, node, now);
        }
    }
}
