//! A line that matches `fatal`. It is due at once.

use std::time::Duration;

use detector_client::policy::Policy;
use detector_client::protocol::Reason;

use super::{Deadline, Detector, WhenBusy};
use crate::job::facts::Facts;

const LONGEST_RETRY: Duration = Duration::from_secs(10);

pub const DETECTOR: Detector = Detector {
    reason: Reason::FatalOutput,
    find,
    overrides_others: true,
    outcome: |policy| policy.on_stall,
    when_busy: WhenBusy::NoDifference,
    is_about_timeout: false,
    progress_withdraws: false,
};

fn find(facts: &Facts, _: &Policy) -> Option<Deadline> {
    let (line, restart) = (facts.fatal.pending()?, facts.clock.last_restart());
    // After an excuse, as from a node that is still blocked, the others are asked again, but not at once.
    let at = if restart > line { restart + facts.work_period().min(LONGEST_RETRY) } else { line };
    Some(Deadline { reason: Reason::FatalOutput, start: line, limit: Duration::ZERO, at })
}
