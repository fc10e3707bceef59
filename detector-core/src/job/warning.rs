//! When a warning also sends `warn-signal` and runs `on-warn`. The job may well be healthy then.

use std::time::Duration;

use detector_client::policy::Signal;
use detector_client::protocol::Reason;

use super::Job;
use super::safeguards::Deadline;
use crate::{NodeView, Restraint, Verdict};

impl Job {
    /// The checkpoint that a warning provokes is I/O, and restarts the clock. If the next warning provoked another, a
    /// hung job would live for ever. So the job must first have gone on for longer than a checkpoint would.
    pub(super) fn acts_at_warning(&self, deadline: Deadline) -> bool {
        let is_asked = self.policy.warn_signal.is_some() || !self.policy.on_warn.is_empty();
        is_asked && self.history.acted_at_warning.is_none_or(|(at, wait)| deadline.start > at + wait)
    }

    /// It doubles, so that even a checkpoint that takes longer than the timeout is not repeated for ever.
    pub(super) fn wait_after_acting(earlier: Duration, deadline: Deadline) -> Duration {
        (earlier * 2).max(deadline.limit)
    }

    /// Where a brake or a doubt would hold off the kill, nothing is signalled either. Nor can a job that waits for
    /// storage write a checkpoint.
    pub(super) fn warning_signal(&self, verdict: Verdict, node: &NodeView) -> Option<Signal> {
        let is_in_doubt = verdict.restraint.and_then(Restraint::unknown).is_some();
        let is_held = self.brake(node).is_some() || is_in_doubt || verdict.reason == Reason::BlockedInStorage;
        self.policy.warn_signal.filter(|_| !is_held)
    }
}
