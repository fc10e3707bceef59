//! What can be asked about a job without changing it.

use std::time::Duration;

use detector_client::policy::{OnRepeat, Outcome, Policy};
use detector_client::protocol::{NodeSilence, State};
use detector_client::text::printable;

use super::Job;
use super::activity::Counting;
use super::phase::{Acting, Phase};
use crate::node::Demand;
use crate::{
    CgroupLifetime, MonotonicTime, Nesting, NodeView, PersistedState, Presence, Profile, Restraint, Role, Route,
    Unknown,
};

impl Job {
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn persisted(&self) -> &PersistedState {
        &self.persisted
    }

    pub fn state(&self) -> State {
        match self.phase {
            Phase::Acting(_) | Phase::Reported(_) => State::Stalled,
            Phase::Grace { .. } | Phase::LastCheck { .. } | Phase::Killing(_) | Phase::KillingForLead => State::Killing,
            Phase::Killed { .. } => State::Killed,
            Phase::Unkillable => State::Unkillable,
            Phase::Watching if self.persisted.paused_until.is_some() => State::Paused,
            Phase::Watching if self.samples.presence == Presence::Suspended => State::Suspended,
            Phase::Watching if self.is_blocked() => State::Blocked,
            Phase::Watching if self.history.warned_of.is_some() => State::Questionable,
            Phase::Watching if self.samples.presence == Presence::Empty => State::Pending,
            Phase::Watching => State::Running,
        }
    }

    /// The observed silence.
    pub fn idle(&self, now: MonotonicTime) -> Duration {
        now.since(self.clocks.silence)
    }

    /// The gap that has not ended yet, if a timeout for this job would have to allow it.
    pub fn open_gap(&self) -> Duration {
        if self.state() == State::Killing { Duration::ZERO } else { self.gaps.open() }
    }

    pub fn longest_gap(&self) -> Duration {
        self.gaps.longest(&self.persisted.totals)
    }

    /// How long its start took, and its longest gap since, if the start was much slower than that.
    pub fn slow_start(&self) -> Option<(Duration, Duration)> {
        self.gaps.slow_start(self.persisted.first_process?, &self.persisted.totals)
    }

    pub fn has_lethal_verdict(&self) -> bool {
        matches!(self.phase, Phase::Acting(acting) if acting.verdict.outcome != Outcome::Report)
    }

    pub fn is_blocked(&self) -> bool {
        self.samples.wait.is_confirmed()
    }

    /// Whether the next sample has to find out if a process has ever written.
    pub fn doubts_launch(&self) -> bool {
        !self.persisted.launched && (self.samples.launch_in_doubt.is_some() || self.awaits_output())
    }

    /// Whether the job is over, given that its cgroup is not there now.
    pub fn ends_without_cgroup(&self, now: MonotonicTime) -> bool {
        if !matches!(self.profile.nesting, Some(Nesting::Step(_))) {
            return self.profile.cgroup == CgroupLifetime::EndsJob;
        }
        // No hook reports a step's end. It stays for as long as it may be running elsewhere, or its lead may ask for
        // the time of its last I/O here.
        self.cgroup.was_ever_present
            && match self.role {
                Role::Lead => self.consultation.found_no_process || self.state() == State::Killed,
                Role::Follower => !self.cgroup.is_present && self.idle(now) > self.policy.timeout,
                _ => true,
            }
    }

    /// The other nodes' last I/O, as the newest round found it.
    pub fn silences_elsewhere(&self) -> &[NodeSilence] {
        &self.consultation.silences
    }

    pub fn lost_nodes(&self) -> impl Iterator<Item = &str> {
        self.consultation.lost_nodes()
    }

    /// Why the job would be killed even if its policy is to requeue it. `scheduler` is the name to call that by.
    pub fn requeue_obstacle(&self, scheduler: &str) -> Option<String> {
        let failure = self.history.requeue_has_failed.then(|| format!("{scheduler} has failed to requeue it"));
        self.consultation.run.as_ref()?.requeue_obstacle.clone().or(failure)
    }

    /// The restraint's explanation, with the particulars of what is unknown.
    pub fn explain(&self, restraint: Restraint, node: &NodeView) -> String {
        let routes = Route::list(&self.unseen_routes(node).collect::<Vec<_>>());
        let detail = restraint.unknown().and_then(|unknown| match unknown {
            Unknown::Route => Some(routes.as_str()).filter(|list| !list.is_empty()),
            Unknown::Probes => node.probe_problem,
            Unknown::Mount => node.outage,
            Unknown::Processes => self.samples.problem.as_deref(),
            Unknown::Scheduler => self.consultation.scheduler_problem.as_deref(),
            Unknown::OtherNode => self.consultation.peer_problem.as_deref(),
            Unknown::Policy => self.consultation.other_policies.first().map(String::as_str),
            Unknown::NodeLost | Unknown::RemoteProcesses | Unknown::Spool | Unknown::Output => None,
        });
        restraint.explanation().to_owned() + &detail.map_or_else(String::new, |it| format!(" ({})", printable(it)))
    }

    pub(crate) fn add_to(&self, demand: &mut Demand) {
        let clock_runs = !self.is_excused() && !matches!(self.phase, Phase::Killed { .. } | Phase::Unkillable);
        let timeout = self.policy.timeout.min(self.policy.blocked_limit());
        // Repeats can be noticed only after a whole timeout without a rest.
        let awaits_repeats = self.policy.on_repeat == OnRepeat::Notify
            && self.counting() == Counting::AnyIo
            && !self.signs.told_of_repeats;
        let last_progress = if awaits_repeats { self.signs.here.new_io } else { self.clocks.last_progress };
        // A job whose only matches fell in a rest would be taken to have a mistyped pattern, and never be killed.
        let needs_all_io =
            self.awaits_match() || self.awaits_output() || self.policy.fatal.is_some() || self.profile.learns;
        demand.add(timeout, needs_all_io, clock_runs.then_some(last_progress));
    }

    /// For a step that is running here: its job's key, and the longest silence that the step is allowed.
    pub(crate) fn allowance_as_step(&self) -> Option<(&String, Duration)> {
        let Some(Nesting::Step(key)) = &self.profile.nesting else { return None };
        self.cgroup.is_present.then(|| (key, self.policy.timeout.max(self.policy.startup.unwrap_or_default())))
    }

    pub(super) fn has_processes(&self) -> bool {
        self.samples.presence != Presence::Empty
    }

    pub(super) fn awaits_match(&self) -> bool {
        self.policy.progress.is_some() && !self.persisted.pattern_matched
    }

    pub(super) fn awaits_output(&self) -> bool {
        self.policy.launch_timeout.is_some() && !self.persisted.launched
    }

    /// From its signal until the scheduler is told. A job that exits ends its grace, and its epilog can then come before
    /// the scheduler's answer.
    pub(super) fn awaits_requeue(&self, node: &NodeView) -> bool {
        let verdict = match self.phase {
            Phase::Grace { verdict, .. } => verdict,
            Phase::LastCheck { verdict, after_grace: true } if self.brake(node).is_none() => verdict,
            _ => return false,
        };
        verdict.outcome == Outcome::Requeue
    }

    pub(super) fn is_running_actions(&self) -> bool {
        matches!(self.phase, Phase::Acting(Acting { done: None, .. }))
    }

    /// From the end of the grace time until the kill has reported back.
    pub(super) fn is_being_ended(&self) -> bool {
        matches!(self.phase, Phase::LastCheck { .. } | Phase::Killing(_) | Phase::KillingForLead)
    }
}
