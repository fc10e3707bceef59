//! Only repeated I/O, and no work, for a whole `timeout`.

use std::time::Duration;

use detector_client::policy::{Outcome, Policy};
use detector_client::protocol::Reason;

use super::{Deadline, Detector, WhenBusy};
use crate::MonotonicTime;
use crate::job::facts::{Counting, Facts};
use crate::mutation::Safeguard;

pub const DETECTOR: Detector = Detector {
    reason: Reason::Repeating,
    find,
    overrides_others: false,
    outcome: |policy| policy.on_repeat.outcome(),
    when_busy: WhenBusy::Report,
    is_about_timeout: true,
    progress_withdraws: true,
};

pub(super) fn find(facts: &Facts, policy: &Policy) -> Option<Deadline> {
    // One report of repeats is enough. The job can still get a verdict by falling silent.
    let is_reported = policy.on_repeat.outcome() == Outcome::Report && facts.activity.told_of_repeats();
    if facts.counting() != Counting::NewIo || is_reported {
        return None;
    }
    let (last, timeout) = (facts.activity.anywhere(), facts.timeout_on_any_node());
    // Repeats from early in its startup say nothing of what it does when that ends.
    let mut start = facts.clock.silent_since().max(facts.startup_ends() - timeout);
    // A job that repeats itself and works has no deadline.
    if Safeguard::Working.is_on() {
        start = start.max(last.work);
    }
    repeats_since(start, last.io, timeout).then(|| Deadline::after(Reason::Repeating, start, timeout, facts))
}

/// A job whose last few calls before a hang were repeats is silent, and is not repeating.
pub fn repeats_since(start: MonotonicTime, last_io: MonotonicTime, timeout: Duration) -> bool {
    last_io >= start + timeout / 2
}
