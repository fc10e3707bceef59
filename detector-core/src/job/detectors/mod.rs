//! The reasons for a verdict. A detector only says when the job is due for one: `enforcement` acts on it.

mod blocked;
mod failed_to_start;
mod fatal_output;
pub mod idle;
mod no_io;
pub mod no_progress;
pub mod repeating;

use std::time::Duration;

use detector_client::policy::{Outcome, Policy};
use detector_client::protocol::Reason;

use super::clock::STAMP_SLACK;
use super::facts::Facts;
use crate::MonotonicTime;
use crate::mutation::Safeguard;

/// Of two deadlines at the same time, the one that comes first here is taken.
const DETECTORS: &[Detector] = &[
    fatal_output::DETECTOR,
    blocked::DETECTOR,
    failed_to_start::DETECTOR,
    no_progress::DETECTOR,
    repeating::DETECTOR,
    no_io::DETECTOR,
    idle::DETECTOR,
];

pub struct Detector {
    reason: Reason,
    /// `None` if the reason does not apply to the job as it is now.
    find: fn(&Facts, &Policy) -> Option<Deadline>,
    /// While it applies, the detectors after it are not asked.
    overrides_others: bool,
    outcome: fn(&Policy) -> Outcome,
    when_busy: WhenBusy,
    /// The verdict is for a whole `timeout` without progress, on all of the job's nodes.
    pub is_about_timeout: bool,
    /// Progress before the first signal calls off the kill.
    pub progress_withdraws: bool,
}

/// What becomes of the verdict if the job is working.
#[derive(Clone, Copy)]
enum WhenBusy {
    NoDifference,
    FollowsOnBusy,
    Report,
}

#[derive(Clone, Copy)]
pub struct Deadline {
    pub reason: Reason,
    pub start: MonotonicTime,
    pub limit: Duration,
    pub at: MonotonicTime,
}

/// The job's next deadline.
pub fn deadline(facts: &Facts) -> Deadline {
    let mut earliest: Option<Deadline> = None;
    for detector in DETECTORS {
        let Some(found) = (detector.find)(facts, &facts.policy) else { continue };
        if detector.overrides_others {
            return found;
        }
        if earliest.is_none_or(|other| found.at < other.at) {
            earliest = Some(found);
        }
    }
    earliest.expect("no_io applies unless no_progress or repeating does")
}

impl Deadline {
    /// `limit` after `start`, and not before the job's `startup` is over.
    fn after(reason: Reason, start: MonotonicTime, limit: Duration, facts: &Facts) -> Self {
        let slack = if Safeguard::StampSlack.is_on() { STAMP_SLACK } else { Duration::ZERO };
        let at = (start + limit + slack).max(facts.startup_ends());
        Self { reason, start, limit, at: at.max(Detector::of(reason).idle_long_enough_at(facts, limit)) }
    }
}

impl Detector {
    pub fn of(reason: Reason) -> &'static Self {
        DETECTORS.iter().find(|detector| detector.reason == reason).expect("every reason has a detector")
    }

    /// What the policy asks for, unless the job is working.
    pub fn outcome_asked(&self, policy: &Policy) -> Outcome {
        match (self.outcome)(policy) {
            Outcome::Report if !Safeguard::ReportPolicy.is_on() => Outcome::Kill,
            asked => asked,
        }
    }

    /// What the policy asks for, given what the job is doing.
    pub fn outcome(&self, facts: &Facts) -> Outcome {
        match self.when_busy {
            _ if !self.goes_by_work(&facts.policy) || !facts.is_busy() => self.outcome_asked(&facts.policy),
            WhenBusy::Report => Outcome::Report,
            WhenBusy::FollowsOnBusy | WhenBusy::NoDifference => facts.policy.busy_outcome(),
        }
    }

    /// Whether it matters to the verdict if the job is working.
    pub fn goes_by_work(&self, policy: &Policy) -> bool {
        match self.when_busy {
            WhenBusy::NoDifference => false,
            WhenBusy::FollowsOnBusy => policy.busy_outcome() != policy.on_stall,
            WhenBusy::Report => true,
        }
    }

    pub fn spares_for_work(&self, facts: &Facts) -> bool {
        self.goes_by_work(&facts.policy) && facts.is_busy() && self.outcome(facts) == Outcome::Report
    }

    /// Where work makes a difference, a job that has stopped working gets a whole `limit` from then.
    pub fn idle_long_enough_at(&self, facts: &Facts, limit: Duration) -> MonotonicTime {
        let applies = self.is_about_timeout && self.goes_by_work(&facts.policy) && !facts.is_busy();
        if Safeguard::RecentWork.when(applies) {
            facts.activity.anywhere().work + limit
        } else {
            MonotonicTime::default()
        }
    }
}

#[cfg(test)]
#[test]
fn every_reason_has_a_detector() {
    assert_eq!(Reason::ALL.map(|reason| Detector::of(reason).reason), Reason::ALL);
}
