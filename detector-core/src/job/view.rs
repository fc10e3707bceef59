//! What can be asked about a job without changing it.

use std::time::Duration;

use detector_client::policy::{OnNoise, Outcome, Policy};
use detector_client::protocol::{Activity, NodeSilence, Reason, State};

use super::Job;
use super::facts::Counting;
use super::restraints::{self, ANY, LASTING};
use crate::node::Demand;
use crate::{
    CgroupLifetime, MonotonicTime, Nesting, NodeView, PersistedState, Presence, Profile, Restraint, Role, Unknown,
    WorkOrder,
};

/// The shares of a rest for which the probes look at a dormant job. The longer one is for a job whose count of writes
/// always grows, and so cannot show that it has recovered.
const SHORT_GLANCE: f64 = 0.005;
const LONG_GLANCE: f64 = 0.04;

#[derive(Clone, Copy)]
pub struct JobView<'a>(pub(super) &'a Job);

impl<'a> JobView<'a> {
    pub fn policy(self) -> &'a Policy {
        &self.0.facts.policy
    }

    pub fn profile(self) -> &'a Profile {
        &self.0.facts.profile
    }

    pub fn role(self) -> Role {
        self.0.facts.role
    }

    pub fn persisted(self) -> &'a PersistedState {
        &self.0.facts.persisted
    }

    pub fn state(self) -> State {
        let Job { facts, enforcement, warnings, .. } = self.0;
        match enforcement.state() {
            Some(state) => state,
            None if facts.is_paused() => State::Paused,
            None if facts.samples.presence() == Presence::Suspended => State::Suspended,
            None if facts.is_blocked() => State::Blocked,
            None if warnings.is_open() => State::Questionable,
            None if !facts.has_processes() => State::Pending,
            None => State::Running,
        }
    }

    /// The policy's, or more while a step with a longer one runs.
    pub fn timeout(self) -> Duration {
        self.0.facts.timeout()
    }

    /// The observed silence.
    pub fn idle(self, now: MonotonicTime) -> Duration {
        now.since(self.0.facts.clock.silent_since())
    }

    /// A job is waiting between two heartbeats too.
    pub fn activity(self, now: MonotonicTime) -> Activity {
        let facts = &self.0.facts;
        match facts.activity_anywhere(now) {
            found if found.is_busy() || !facts.activity.has_waited_after(now - facts.timeout()) => found,
            _ => Activity::Waiting,
        }
    }

    /// Its work is measured in periods of this length.
    pub fn work_period(self) -> Duration {
        self.0.facts.work_period()
    }

    pub fn has_measured_work(self) -> bool {
        self.0.facts.activity.is_measured()
    }

    /// Why its activity on this node is unknown.
    pub fn why_work_is_unknown(self) -> Option<&'a str> {
        self.0.facts.activity.why_unknown()
    }

    pub fn is_blocked(self) -> bool {
        self.0.facts.is_blocked()
    }

    pub fn has_lethal_verdict(self) -> bool {
        self.0.enforcement.acting_on().is_some_and(|verdict| verdict.outcome != Outcome::Report)
    }

    /// Why a verdict for `reason` would only be reported now.
    pub fn restraint(self, reason: Reason, node: &NodeView) -> Option<Restraint> {
        restraints::for_verdict(reason, ANY, &self.0.facts, node)
    }

    /// The same, of those that are known without a new sample or round.
    pub fn lasting_restraint(self, reason: Reason, node: &NodeView) -> Option<Restraint> {
        restraints::for_verdict(reason, LASTING, &self.0.facts, node)
    }

    pub fn unknown(self, node: &NodeView) -> Option<Unknown> {
        restraints::what_is_unknown(&self.0.facts, node)
    }

    pub fn explain(self, restraint: Restraint, node: &NodeView) -> String {
        restraints::explain(restraint, &self.0.facts, node)
    }

    /// Why the job would be killed even if its policy is to requeue it. `scheduler` is the name to call that by.
    pub fn requeue_obstacle(self, scheduler: &str) -> Option<String> {
        self.0.enforcement.requeue_obstacle(&self.0.facts, scheduler)
    }

    /// The other nodes' last I/O, as the newest round found it.
    pub fn silences_elsewhere(self) -> &'a [NodeSilence] {
        self.0.facts.members.silences()
    }

    pub fn lost_nodes(self) -> impl Iterator<Item = &'a str> {
        self.0.facts.members.lost_nodes()
    }

    pub fn longest_gap(self) -> Duration {
        self.0.facts.gaps.longest(&self.persisted().totals)
    }

    /// The gap that has not ended yet, if a timeout for this job would have to allow it.
    pub fn open_gap(self) -> Duration {
        if self.state() == State::Killing { Duration::ZERO } else { self.0.facts.gaps.open() }
    }

    /// How long its start took, and its longest gap since, if the start was much slower than that.
    pub fn slow_start(self) -> Option<(Duration, Duration)> {
        self.0.facts.gaps.slow_start(self.persisted().first_process?, &self.persisted().totals)
    }

    /// What the next sample is to measure.
    pub fn work_order(self, now: MonotonicTime) -> Option<WorkOrder> {
        self.0.facts.work_order(now)
    }

    /// Whether the next sample has to find out if a process has ever written.
    pub fn doubts_launch(self) -> bool {
        let facts = &self.0.facts;
        !facts.persisted.launched && (facts.samples.doubts_launch() || facts.awaits_output())
    }

    /// Whether the job is over, given that its cgroup is not there now.
    pub fn ends_without_cgroup(self, now: MonotonicTime) -> bool {
        if !matches!(self.profile().nesting, Some(Nesting::Step(_))) {
            return self.profile().cgroup == CgroupLifetime::EndsJob;
        }
        // No hook reports a step's end. It stays for as long as it may be running elsewhere, or its lead may ask for
        // the time of its last I/O here.
        self.0.has_had_cgroup
            && match self.role() {
                Role::Lead => self.0.facts.members.found_no_process() || self.state() == State::Killed,
                Role::Follower => !self.0.has_cgroup && self.idle(now) > self.policy().timeout,
                _ => true,
            }
    }

    /// Adds what the job needs of the probes.
    pub(crate) fn add_to(self, demand: &mut Demand) {
        let (facts, policy) = (&self.0.facts, self.policy());
        let is_dormant = self.0.enforcement.is_dormant(facts);
        if is_dormant {
            demand.add_glance(if facts.activity.writes_without_progress() { LONG_GLANCE } else { SHORT_GLANCE });
        }
        let clock_runs =
            !facts.is_excused() && !is_dormant && !matches!(self.state(), State::Killed | State::Unkillable);
        // Repeats can be noticed only after a whole timeout without a rest.
        let awaits_repeats = policy.on_repeat == OnNoise::Notify
            && facts.counting() == Counting::AnyIo
            && !facts.activity.told_of_repeats();
        let last_progress = if awaits_repeats { facts.activity.here().new_io } else { facts.clock.last_progress() };
        // The same goes for idleness.
        let idle_since = facts.idleness.since_here().filter(|_| facts.watches_idleness() && !facts.idleness.is_told());
        let last_progress = idle_since.map_or(last_progress, |since| since.min(last_progress));
        // A line that began in a rest would fail to match.
        let needs_all_io = policy.has_patterns() || facts.awaits_output() || facts.profile.learns;
        demand.add(policy.timeout.min(policy.blocked_limit()), needs_all_io, clock_runs.then_some(last_progress));
    }

    /// For a step that is running here: its job's key, and the longest silence that the step is allowed.
    pub(crate) fn allowance_as_step(self) -> Option<(&'a String, Duration)> {
        let Some(Nesting::Step(key)) = &self.profile().nesting else { return None };
        self.0.has_cgroup.then(|| (key, self.policy().timeout.max(self.policy().startup.unwrap_or_default())))
    }
}
