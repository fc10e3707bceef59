//! No work, and only a trickle of new I/O, for a whole `timeout`.

use detector_client::policy::{OnNoise, Policy};
use detector_client::protocol::Reason;

use super::{Deadline, Detector, WhenBusy};
use crate::job::facts::Facts;
use crate::{MonotonicTime, Verdict};

pub const DETECTOR: Detector = Detector {
    reason: Reason::Idle,
    find,
    overrides_others: false,
    outcome: |policy| policy.on_idle.outcome(),
    // A job that works is not idle, and so has no deadline.
    when_busy: WhenBusy::NoDifference,
    is_about_timeout: false,
    progress_withdraws: false,
};

fn find(facts: &Facts, policy: &Policy) -> Option<Deadline> {
    let (start, timeout) = (start(facts)?, facts.timeout_on_any_node());
    // Without that, it is silent or repeats itself, and other keys say what becomes of it.
    let trickles = facts.activity.anywhere().new_io >= start + timeout / 2;
    let applies = matches!(policy.on_idle, OnNoise::Verdict(_)) && trickles && !facts.idleness.is_told();
    applies.then(|| Deadline::after(Reason::Idle, start, timeout, facts))
}

/// Since when the job has been seen to be idle on all of its nodes, with no excuse.
pub fn start(facts: &Facts) -> Option<MonotonicTime> {
    let since = facts.idleness.since_everywhere().filter(|_| facts.watches_idleness())?;
    Some(since.max(facts.clock.last_restart()).max(facts.startup_ends() - facts.timeout_on_any_node()))
}

/// Whether the idleness that a verdict was for is over.
pub fn has_ended(verdict: Verdict, facts: &Facts, now: MonotonicTime) -> bool {
    facts.idleness.since_everywhere().is_none_or(|since| since > verdict.given || now < since + verdict.limit)
}
