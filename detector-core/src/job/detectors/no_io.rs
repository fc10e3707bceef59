//! No I/O for a whole `timeout`.

use detector_client::policy::Policy;
use detector_client::protocol::Reason;

use super::{Deadline, Detector, WhenBusy, repeating};
use crate::job::facts::{Counting, Facts};

pub const DETECTOR: Detector = Detector {
    reason: Reason::NoIo,
    find,
    overrides_others: false,
    outcome: |policy| policy.on_stall,
    when_busy: WhenBusy::FollowsOnBusy,
    is_about_timeout: true,
    progress_withdraws: true,
};

fn find(facts: &Facts, policy: &Policy) -> Option<Deadline> {
    let start = match facts.counting() {
        Counting::AnyIo => facts.clock.silent_since(),
        // A repeat does not restart this job's clock, but it does end a silence.
        Counting::NewIo if repeating::find(facts, policy).is_none() => {
            facts.clock.silent_since().max(facts.activity.anywhere().io)
        }
        Counting::NewIo | Counting::Matches => return None,
    };
    Some(Deadline::after(Reason::NoIo, start, facts.timeout_on_any_node(), facts))
}
