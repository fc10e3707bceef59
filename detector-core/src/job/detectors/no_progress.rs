//! No line that matches `progress` for a whole `timeout`.

use std::time::Duration;

use detector_client::policy::Policy;
use detector_client::protocol::Reason;

use super::{Deadline, Detector, WhenBusy};
use crate::MonotonicTime;
use crate::job::facts::{Counting, Facts};
use crate::mutation::Safeguard;

pub const DETECTOR: Detector = Detector {
    reason: Reason::NoProgress,
    find,
    overrides_others: false,
    outcome: |policy| policy.on_stall,
    when_busy: WhenBusy::FollowsOnBusy,
    is_about_timeout: true,
    progress_withdraws: true,
};

fn find(facts: &Facts, _: &Policy) -> Option<Deadline> {
    let applies = facts.counting() == Counting::Matches;
    applies.then(|| Deadline::after(Reason::NoProgress, facts.clock.silent_since(), limit(facts), facts))
}

/// The first match may take as long as `launch-timeout`.
fn limit(facts: &Facts) -> Duration {
    let first_match = facts.policy.launch_timeout.filter(|_| facts.awaits_match());
    facts.timeout_on_any_node().max(first_match.unwrap_or_default())
}

/// Text that went unread on any node may have matched. That casts no doubt on a fatal line.
pub fn may_have_missed_match(facts: &Facts, now: MonotonicTime) -> bool {
    let unread = facts.activity.anywhere().unread_text;
    let matters = facts.counting() == Counting::Matches && facts.fatal.pending().is_none();
    let is_recent = || unread > MonotonicTime::default() && now < unread + limit(facts) + facts.work_period();
    Safeguard::UnreadText.when(matters && is_recent())
}
