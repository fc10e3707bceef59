//! One job's state machine.
//!
//! `transitions` applies each event. Then `judge` compares the clocks with the deadline, `confirm` and `rounds` get
//! fresh readings, and `enforce` takes a verdict to the kill. All of them ask `safeguards` what they may do.
//! `activity` follows whether the job's I/O is new and whether it is working, and `fatal` its fatal lines.

mod activity;
mod bookkeeping;
mod clocks;
mod confirm;
mod consultation;
mod enforce;
mod fatal;
mod gaps;
mod judge;
mod phase;
mod queries;
mod rounds;
mod safeguards;
mod samples;
mod slow_start;
#[cfg(test)]
mod tests;
mod transitions;
mod warning;

use std::time::Duration;

use activity::Signs;
pub use activity::most_active;
use clocks::Clocks;
use consultation::Consultation;
use detector_client::policy::Policy;
use detector_client::protocol::State;
use fatal::FatalLines;
use gaps::Gaps;
pub use gaps::{Closing, Silences, Totals};
use phase::{History, Phase};
use samples::Samples;

use super::{
    FinalState, JobEffect, JobEvent, JobSpec, MonotonicTime, NodeView, PersistedState, PolicyId, Profile, QuestionId,
    Role, Stamps,
};

/// A site's own prolog can take this long, and the job gets its cgroup only after that.
const SHORTEST_WAIT_FOR_CGROUP: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Job {
    policy: Policy,
    policy_id: PolicyId,
    profile: Profile,
    role: Role,
    /// The longest silence that one of the job's steps is allowed.
    step_allowance: Duration,
    persisted: PersistedState,
    /// As it was at the last `JobEffect::Save`.
    saved: PersistedState,

    phase: Phase,
    /// The state in the last `JobEffect::Entered`.
    announced: State,
    history: History,

    clocks: Clocks,
    gaps: Gaps,
    signs: Signs,
    fatal: FatalLines,
    cgroup: CgroupState,
    samples: Samples,
    /// When the node check that served the last confirmation began, and when this job learnt of it.
    node_check: (MonotonicTime, MonotonicTime),
    consultation: Consultation,
    /// Other nodes' questions and when they came, oldest first.
    questions: Vec<(QuestionId, MonotonicTime)>,

    /// Gathers during one call of `handle`.
    output: Output,
}

#[derive(Clone, Debug)]
struct CgroupState {
    is_present: bool,
    was_ever_present: bool,
    /// When to tell the owner if none has appeared.
    due: Option<MonotonicTime>,
}

/// What one event makes a job want of the daemon and of its node.
#[derive(Clone, Debug, Default)]
pub(super) struct Output {
    pub effects: Vec<JobEffect>,
    /// It needs a node check that begins at this time or later.
    pub check_node_after: Option<MonotonicTime>,
    pub wakes_probes: bool,
    /// It has something to do at this time, which may be before the next routine scan.
    pub next_step: Option<MonotonicTime>,
}

impl Output {
    pub fn is_empty(&self) -> bool {
        self.effects.is_empty() && self.check_node_after.is_none() && !self.wakes_probes && self.next_step.is_none()
    }
}

impl Job {
    pub(super) fn new(spec: JobSpec, node: &NodeView, now: MonotonicTime) -> Self {
        let JobSpec { policy, profile, persisted, presence, has_cgroup, had_cgroup, is_starting } = spec;
        let due = is_starting.then(|| now + policy.timeout.max(SHORTEST_WAIT_FOR_CGROUP));
        let mut job = Self {
            role: profile.role(policy.scope, node.can_ask_peers),
            policy_id: PolicyId::of(&policy),
            gaps: Gaps::new(profile.learns, now),
            policy,
            profile,
            step_allowance: Duration::ZERO,
            saved: persisted.clone(),
            persisted,
            phase: Phase::Watching,
            announced: State::Pending,
            history: History::default(),
            clocks: Clocks::starting_at(now),
            signs: Signs::none_yet(now),
            fatal: FatalLines { settled_until: now, ..FatalLines::default() },
            cgroup: CgroupState { is_present: has_cgroup, was_ever_present: had_cgroup || has_cgroup, due },
            samples: Samples::none_yet(now),
            node_check: Default::default(),
            consultation: Consultation::default(),
            questions: Vec::new(),
            output: Output::default(),
        };
        job.set_presence(presence, now);
        job.persisted.run_started = job.saved.run_started.or(job.persisted.run_started);
        job.announced = job.state();
        job.changed(now);
        if job.role == Role::Follower {
            job.emit(JobEffect::SharePolicy(None));
        }
        job
    }

    pub(super) fn handle(&mut self, event: JobEvent, stamps: &Stamps, node: &NodeView, now: MonotonicTime) -> Output {
        self.book_time(node, now);
        // The stamps come first, since I/O from while a reading was being taken outdates that reading.
        self.discount_unobserved_time(stamps, node, now);
        self.take_in(stamps);
        self.apply(event, node, now);
        if stamps.last_timed_match.is_some() {
            // Whether it counts depends on the job's work, which this event may have measured.
            self.take_in(stamps);
        }
        self.step(node, now);
        // A round that had nobody to ask is over as soon as it begins.
        while self.conclude_round(now) {
            self.step(node, now);
        }
        if self.persisted.differs_much_from(&self.saved) {
            self.save();
        }
        self.answer_questions(node, now);
        std::mem::take(&mut self.output)
    }

    pub(super) fn finish(mut self, stamps: &Stamps, node: &NodeView, now: MonotonicTime) -> FinalState {
        let (state, awaits_requeue) = (self.state(), self.awaits_requeue(node));
        self.book_time(node, now);
        self.take_in(stamps);
        let longest_gap = self.longest_gap().max(self.open_gap());
        let closing = self.close_books(state, now);
        let state = if self.persisted.command_ended { State::Running } else { state };
        FinalState { state, longest_gap, persisted: self.persisted, closing, awaits_requeue }
    }

    fn emit(&mut self, effect: JobEffect) {
        self.output.effects.push(effect);
    }

    fn save(&mut self) {
        self.saved = self.persisted.clone();
        self.emit(JobEffect::Save);
    }

    fn step_again_by(&mut self, at: MonotonicTime) {
        self.output.next_step = Some(self.output.next_step.map_or(at, |next| next.min(at)));
    }

    fn request_node_check(&mut self, after: MonotonicTime) {
        self.output.check_node_after = self.output.check_node_after.max(Some(after));
    }
}
