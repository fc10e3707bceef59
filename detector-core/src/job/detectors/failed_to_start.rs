//! No output within `launch-timeout`. Reading is progress, but is not enough against this.

use detector_client::policy::Policy;
use detector_client::protocol::Reason;

use super::{Deadline, Detector, WhenBusy};
use crate::job::facts::Facts;

pub const DETECTOR: Detector = Detector {
    reason: Reason::FailedToStart,
    find,
    overrides_others: false,
    outcome: |policy| policy.on_stall,
    when_busy: WhenBusy::FollowsOnBusy,
    is_about_timeout: false,
    progress_withdraws: false,
};

fn find(facts: &Facts, policy: &Policy) -> Option<Deadline> {
    let limit = policy.launch_timeout.filter(|_| facts.awaits_output())?;
    Some(Deadline::after(Reason::FailedToStart, facts.clock.launching_since(), limit, facts))
}
