//! The verdict on the processes that a run's command has left, and their kill. The command has not stalled, so there is
//! no report, no action runs and nothing is counted. The guard tells the user.

use std::time::Duration;

use detector_client::protocol::State;

use super::JobContext;
use crate::core::{EndResult, JobEvent, Verdict};
use crate::scheduler::Notice;

impl JobContext<'_> {
    pub(super) fn has_leftovers(&self) -> bool {
        self.job.registration.has_leftovers()
    }

    pub(super) fn verdict_on_leftovers(&mut self, verdict: &Verdict) -> JobEvent {
        self.job.verdicts.last_reason = Some(verdict.reason);
        JobEvent::ActionsDone { any_ran: false, debugger_ran: false }
    }

    pub(super) fn leftovers_entered(&mut self, state: State) {
        match state {
            State::Killing => {
                let policy = self.decided.policy();
                let grace = policy.signal.map_or(Duration::ZERO, |_| policy.grace);
                self.tell(Notice::Killing { within: grace + self.resources.config.kill_timeout.0 });
                let message = "its command has ended, and the processes that it left have stalled: ending them now";
                self.record("leftovers", self.job.verdicts.last_reason().name(), message.into());
            }
            State::Killed => self.tell(Notice::KillFinished),
            _ => self.entered(state),
        }
    }

    pub(super) fn leftovers_ended(&mut self, result: EndResult) -> JobEvent {
        self.job.registration.may_be_frozen = false;
        self.save();
        JobEvent::Ended(result)
    }
}
