//! Records a job's changes of state, and tells its owner what is about to happen.

use std::time::Duration;

use detector_client::duration;
use detector_client::policy::Outcome;
use detector_client::protocol::{Activity, Reason, State};
use detector_client::text::printable;
use detector_core::{Restraint, Role, Verdict};
use tracing::warn;

use super::JobContext;
use crate::cluster::short_host_name;
use crate::daemon::metrics::ErrorKind;
use crate::evidence::Resource;
use crate::explain;
use crate::scheduler::Notice;

/// Of processor time.
const LONGEST_START: Duration = Duration::from_secs(15);
const HOUSEKEEPING_SHARE: f64 = 0.05;

impl JobContext<'_> {
    pub(super) fn entered(&mut self, state: State) {
        let verdict = self.job.verdicts.cause_of_kill();
        let is_for_leftovers = self.job.registration.has_leftovers();
        let (reason, message) = match state {
            // These come with the warning and the verdict, which say more.
            State::Questionable | State::Stalled => return,
            State::Pending => ("no-process", "it has no process on this node".into()),
            State::Running => ("active", "its clock is running".into()),
            State::Suspended => ("frozen-or-stopped", "it is frozen, stopped or held by a debugger".into()),
            State::Paused => ("paused-by-owner", "its owner has paused the watch".into()),
            State::Blocked if self.job.details.waits_for == Some(Resource::Memory) => {
                ("blocked-in-storage", "it is waiting".into())
            }
            State::Blocked => ("blocked-in-storage", "it is waiting inside storage I/O".into()),
            State::Killing if is_for_leftovers => {
                self.kill_begins();
                let message = "its command has ended, and the processes that it left have stalled: ending them now";
                return self.record("leftovers", verdict, message.into());
            }
            State::Killed if is_for_leftovers => return self.tell(Notice::KillFinished),
            State::Killing => (verdict, self.kill_begins()),
            State::Killed => (verdict, "its processes are gone".into()),
            State::Unkillable => (verdict, "processes outlived SIGKILL".into()),
        };
        if matches!(state, State::Blocked | State::Unkillable) {
            let brief = format!("{message}{}", explain::on(self.brief_situation().waits_for));
            let message = format!("{message}{}", explain::on(self.job.details.waits_for.as_ref()));
            self.record_private(state.name(), reason, message, &brief);
        } else {
            self.record(state.name(), reason, message);
        }
        if matches!(state, State::Killed | State::Unkillable) {
            self.job.registration.kill_is_announced = false;
            self.save();
            self.tell(Notice::KillFinished);
        }
    }

    /// Returns the message for the event.
    fn kill_begins(&mut self) -> String {
        let policy = self.decided.policy();
        let grace = policy.signal.map_or(Duration::ZERO, |_| policy.grace);
        self.tell(Notice::Killing { within: grace + self.resources.config.kill_timeout.0 });
        match policy.signal {
            Some(signal) => format!("sending {signal}, and SIGKILL in {}", duration::format(grace)),
            None => "ending it now".into(),
        }
    }

    pub(super) fn warn(&mut self, verdict: &Verdict, left: Duration) {
        let text = self.warning_text(verdict, left);
        let unknown = unknown_of(verdict).map(|it| self.explain_briefly(it));
        let brief = explain::brief_warning(verdict, left, &self.brief_situation(), unknown.as_deref());
        if verdict.reason != Reason::BlockedInStorage {
            self.record_with_activity(
                State::Questionable.name(),
                verdict.reason,
                verdict.activity,
                text.clone(),
                &brief,
            );
        } else if verdict.outcome == Outcome::Report {
            return;
        }
        self.tell(Notice::Warning {
            text: format!("warning: {text}"),
            brief,
            outcome: verdict.outcome,
            is_unknown: unknown.is_some(),
        });
    }

    pub(super) fn warning_text(&self, verdict: &Verdict, left: Duration) -> String {
        let unknown = unknown_of(verdict).map(|it| self.explain(it));
        explain::warning(verdict, left, &self.situation(), unknown.as_deref())
    }

    pub(super) fn tell_of_repeats(&mut self, activity: Activity, duration: Duration) {
        let text = explain::repeats(activity, duration, &self.situation());
        self.resources.counters.repeat_notices += 1;
        let brief =
            format!("nothing but repeated I/O for {}. Activity: {}.", duration::format(duration), activity.name());
        self.record_with_activity(Reason::Repeating.name(), Reason::Repeating, activity, text.clone(), &brief);
        self.tell(Notice::Warning { text, brief, outcome: Outcome::Report, is_unknown: false });
    }

    pub(super) fn tell_of_idleness(&mut self, duration: Duration, was_ever_active: bool) {
        let (text, brief) = (explain::idleness(duration, &self.situation()), explain::brief_idleness(duration));
        self.resources.counters.idle_notices += 1;
        self.record_with_activity(
            Reason::Idle.name(),
            Reason::Idle,
            self.decided.activity(self.now),
            text.clone(),
            &brief,
        );
        // Many a healthy job only ever waits and writes a line now and then.
        if was_ever_active || self.has_used_processor() {
            self.tell(Notice::Warning { text, brief, outcome: Outcome::Report, is_unknown: false });
        }
    }

    /// For more than its start and its housekeeping. That shows work which ended before it could be measured.
    fn has_used_processor(&self) -> bool {
        let lifetime = self.now.since(self.decided.persisted().first_process.unwrap_or(self.now));
        let least = (self.decided.policy().timeout / 4).min(LONGEST_START).max(lifetime.mul_f64(HOUSEKEEPING_SHARE));
        self.job.cgroup.as_ref().and_then(|cgroup| cgroup.cpu_usage()).is_none_or(|used| used >= least)
    }

    pub(super) fn tell_of_unread_text(&mut self) {
        let text = "some of its output could not be read, so a line that its patterns look for may be missed. \
                    It came too fast, or by a route such as splice or io_uring";
        self.record("unread-output", "patterns", text.to_owned());
        let (text, brief) = (format!("warning: {text}."), format!("{text}."));
        self.tell(Notice::Warning { text, brief, outcome: Outcome::Report, is_unknown: false });
    }

    pub(super) fn cgroup_missing(&mut self) {
        // On one of several nodes, a job may well have no step.
        if self.decided.role() == Role::Follower {
            return;
        }
        let node = printable(&self.job.scheduled.describe().node_name.unwrap_or_else(short_host_name));
        let text = format!(
            "no cgroup of this job has appeared on {node}, so anything that runs there is not watched: \
             `iostall doctor` checks the node"
        );
        warn!("{} job {}: {text}", self.job.scheduled.describe().scheduler_name, printable(self.job.name()));
        self.resources.counters.error(ErrorKind::Cgroup);
        self.tell(Notice::CgroupMissing { text });
    }

    pub fn release_held_notice(&mut self) {
        if !self.output_may_be_stuck() {
            self.tell(Notice::OutputRecovered { timeout: self.decided.policy().timeout });
        }
    }

    pub(super) fn tell(&mut self, notice: Notice) {
        let output_is_stuck = self.output_may_be_stuck();
        self.job.scheduled.tell(notice, output_is_stuck);
    }

    pub(super) fn output_may_be_stuck(&self) -> bool {
        self.core.node().has_outage() || (self.decided.is_blocked() && self.job.details.output_may_be_stuck)
    }
}

fn unknown_of(verdict: &Verdict) -> Option<Restraint> {
    verdict.restraint.filter(|it| it.unknown().is_some())
}
