//! A wait for storage or memory, which gets `blocked-timeout` and `on-blocked` in place of `timeout` and `on-stall`.

use detector_client::policy::Policy;
use detector_client::protocol::Reason;

use super::{Deadline, Detector, WhenBusy};
use crate::job::facts::Facts;

pub const DETECTOR: Detector = Detector {
    reason: Reason::BlockedInStorage,
    find,
    overrides_others: true,
    outcome: |policy| policy.on_blocked,
    when_busy: WhenBusy::NoDifference,
    is_about_timeout: false,
    progress_withdraws: true,
};

fn find(facts: &Facts, policy: &Policy) -> Option<Deadline> {
    let start = facts.clock.silent_since().max(facts.wait.first_seen());
    facts.is_blocked().then(|| Deadline::after(Reason::BlockedInStorage, start, policy.blocked_limit(), facts))
}
