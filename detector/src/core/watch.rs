//! One job's state. `news` changes it, and `judge` draws the conclusions.

use std::time::Duration;

use detector_client::policy::{Outcome, Policy, Scope};
use detector_client::protocol::{Reason, State};
use serde::{Deserialize, Serialize};

use super::{MonotonicTime, Node, Others, Presence, Restraint, Role, Unknown, Verdict};

/// A task must be seen waiting in storage this many times in a row, so that a passing call does not excuse a hang.
pub(super) const SIGHTINGS_FOR_BLOCKED: u32 = 3;

/// What is still true after the daemon has restarted. The clock is not: that time was not observed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PersistedState {
    pub first_process: Option<MonotonicTime>,
    pub paused_until: Option<MonotonicTime>,
    pub launched: bool,
    pub target_seen: bool,
    pub delegates: bool,
    pub longest_gap: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Watching,
    Acting(Acting),
    Reported(Verdict),
    Grace { verdict: Verdict, until: MonotonicTime },
    Killing,
    Killed { at: MonotonicTime },
    Unkillable,
}

/// From a verdict to its first signal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Acting {
    pub verdict: Verdict,
    pub since: MonotonicTime,
    /// When the actions finished, and the owner had been told.
    pub done: Option<MonotonicTime>,
    pub any_ran: bool,
    pub reprieve: Option<Restraint>,
}

/// A question to the outside, and when the last one was put and answered.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Enquiry {
    pub open: bool,
    pub asked: MonotonicTime,
    pub answered: MonotonicTime,
}

#[derive(Clone, Debug)]
pub struct Watch {
    pub(super) policy: Policy,
    pub(super) role: Role,
    pub(super) memory: PersistedState,
    pub(super) phase: Phase,
    pub(super) announced: State,

    /// When the observed silence began.
    pub(super) clock: MonotonicTime,
    /// When the observed wait for the first output began.
    pub(super) launch_clock: MonotonicTime,
    /// The first output may have come unseen before this time.
    pub(super) launch_in_doubt: Option<MonotonicTime>,
    /// When the present gap began. Unobserved time does not move it, and so rounds a gap up.
    pub(super) gap_start: MonotonicTime,
    pub(super) last_progress: MonotonicTime,
    pub(super) last_stamp: MonotonicTime,
    pub(super) progressed: bool,
    pub(super) blind: bool,
    /// The deadline that the owner has been warned of.
    pub(super) warned_of: Option<MonotonicTime>,
    /// Whether a stall, and a block, would have ended the job at the last step.
    pub(super) was_lethal: Option<[bool; 2]>,
    pub(super) actions_ended: MonotonicTime,
    pub(super) debugger_left: MonotonicTime,
    /// When a kill was withdrawn after its actions had run, if the job has not clearly recovered since.
    pub(super) withdrawn_after_actions: Option<MonotonicTime>,
    pub(super) node_check: Enquiry,

    pub(super) presence: Presence,
    pub(super) sightings: u32,
    pub(super) first_sighting: MonotonicTime,
    pub(super) waiter_counts: bool,
    pub(super) seen_outside_storage: MonotonicTime,
    pub(super) sample: Enquiry,
    pub(super) sample_cost: Duration,
    pub(super) wants_sample: bool,
    pub(super) sample_incomplete: bool,
    pub(super) has_remote_shell: bool,

    pub(super) consultation: Enquiry,
    /// `None` unless the last consultation got an answer from everyone who is not lost.
    pub(super) others: Option<Others>,
    pub(super) others_timeout: Duration,
    pub(super) others_had_processes: bool,
    pub(super) target_overflows: bool,
    /// The longest silence that a step of the job has been granted.
    pub(super) step_allowance: Duration,
}

impl Watch {
    pub fn new(policy: Policy, role: Role, memory: PersistedState, presence: Presence, now: MonotonicTime) -> Self {
        let mut watch = Self {
            policy,
            role,
            memory,
            phase: Phase::Watching,
            announced: State::Pending,
            clock: now,
            launch_clock: now,
            launch_in_doubt: Some(now),
            gap_start: now,
            last_progress: MonotonicTime::default(),
            last_stamp: MonotonicTime::default(),
            progressed: false,
            blind: false,
            warned_of: None,
            was_lethal: None,
            actions_ended: MonotonicTime::default(),
            debugger_left: MonotonicTime::default(),
            withdrawn_after_actions: None,
            node_check: Enquiry::default(),
            presence: Presence::Empty,
            sightings: 0,
            first_sighting: now,
            waiter_counts: false,
            seen_outside_storage: now,
            sample: Enquiry::default(),
            sample_cost: Duration::ZERO,
            wants_sample: true,
            sample_incomplete: false,
            has_remote_shell: false,
            consultation: Enquiry::default(),
            others: None,
            others_timeout: Duration::ZERO,
            others_had_processes: false,
            target_overflows: false,
            step_allowance: Duration::ZERO,
        };
        watch.find(presence, now);
        watch.announced = watch.state();
        watch
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// A step with a longer timeout is judged first, and the job only after that.
    pub fn timeout(&self) -> Duration {
        let own = self.policy.timeout;
        if self.step_allowance >= own { self.step_allowance + own } else { own }
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn memory(&self) -> &PersistedState {
        &self.memory
    }

    pub fn state(&self) -> State {
        match self.phase {
            Phase::Acting(_) | Phase::Reported(_) => State::Stalled,
            Phase::Grace { .. } | Phase::Killing => State::Killing,
            Phase::Killed { .. } => State::Killed,
            Phase::Unkillable => State::Unkillable,
            Phase::Watching if self.memory.paused_until.is_some() => State::Paused,
            Phase::Watching if self.presence == Presence::Suspended => State::Suspended,
            Phase::Watching if self.is_blocked() => State::Blocked,
            Phase::Watching if self.warned_of.is_some() => State::Questionable,
            Phase::Watching if self.presence == Presence::Empty => State::Pending,
            Phase::Watching => State::Running,
        }
    }

    pub fn idle(&self, now: MonotonicTime) -> Duration {
        now.since(self.clock)
    }

    /// The silence that has not ended yet, if the job's timeout has to allow it.
    pub fn open_gap(&self, now: MonotonicTime) -> Duration {
        let is_judged = matches!(self.phase, Phase::Watching | Phase::Reported(_) | Phase::Acting(_));
        let counts = is_judged && self.presence == Presence::Active && self.memory.paused_until.is_none();
        if counts { now.since(self.gap_start) } else { Duration::ZERO }
    }

    pub fn has_processes(&self) -> bool {
        self.presence != Presence::Empty
    }

    pub fn is_blocked(&self) -> bool {
        self.sightings >= SIGHTINGS_FOR_BLOCKED
    }

    /// A verdict that ends the job is being carried out.
    pub fn is_condemned(&self) -> bool {
        match self.phase {
            Phase::Acting(acting) => acting.verdict.outcome != Outcome::Report,
            Phase::Grace { .. } | Phase::Killing => true,
            _ => false,
        }
    }

    /// From the first signal on, nothing that the job or its owner does can save it.
    pub fn is_signalled(&self) -> bool {
        matches!(self.phase, Phase::Grace { .. } | Phase::Killing)
    }

    /// From SIGKILL until the kill has reported back.
    pub fn sigkill_is_sent(&self) -> bool {
        self.phase == Phase::Killing
    }

    pub fn awaits_output(&self) -> bool {
        self.policy.launch_timeout.is_some() && !self.memory.launched
    }

    /// Whether the job's silence on this node says nothing about the job. Its lead must then not kill it.
    pub fn holds_off_others(&self, now: MonotonicTime) -> bool {
        self.is_excused() || self.sightings > 0 || self.startup_ends().is_some_and(|end| now < end)
    }

    /// Whether the job's lead must report it at most, on this node's account.
    pub fn restrains_others(&self, node: &Node) -> bool {
        node.restraint.is_some()
            || self.unknown_here(node).is_some()
            || self.policy.on_stall == Outcome::Report
            || self.target_overflows
    }

    pub fn unknown_here(&self, node: &Node) -> Option<Unknown> {
        node.unknown.or(self.sample_incomplete.then_some(Unknown::Processes))
    }

    /// What is unknown about the job, here or at the last consultation.
    pub fn unknown(&self, node: &Node) -> Option<Unknown> {
        let may_run_elsewhere = self.has_remote_shell && self.others.is_some_and(|others| others.one_has_no_process);
        self.unknown_here(node)
            .or(self.restraint_of_others().and_then(Restraint::unknown))
            .or(may_run_elsewhere.then_some(Unknown::RemoteProcesses))
    }

    /// When the last look at the processes began.
    pub fn sampled_at(&self) -> MonotonicTime {
        self.sample.asked
    }

    pub(super) fn restraint_of_others(&self) -> Option<Restraint> {
        self.others.and_then(|others| others.restraint)
    }

    /// Like `restraint`, with the latest readings too. What is unknown comes first, since it casts doubt on the verdict.
    pub fn restraint_of_verdict(&self, reason: Reason, node: &Node) -> Option<Restraint> {
        self.unknown(node).map(Restraint::Unknown).or(self.restraint(reason, node)).or(self.restraint_of_others())
    }

    /// Why a verdict for `reason` would only be reported.
    pub fn restraint(&self, reason: Reason, node: &Node) -> Option<Restraint> {
        let sees_part = matches!(self.role, Role::Isolated | Role::Follower)
            || (self.memory.delegates && self.policy.scope == Scope::Job);
        if self.outcome_asked(reason) == Outcome::Report {
            Some(Restraint::Policy)
        } else if node.brake().is_some() {
            node.brake()
        } else if !self.policy.target.is_empty() && !self.memory.target_seen {
            Some(Restraint::TargetUnmatched)
        } else if self.target_overflows {
            Some(Restraint::TargetOverflows)
        } else if sees_part {
            Some(Restraint::PartOfJob)
        } else {
            None
        }
    }

    pub(super) fn is_excused(&self) -> bool {
        self.blind || self.is_idle_by_right()
    }

    pub(super) fn is_idle_by_right(&self) -> bool {
        // A job on several nodes may well have no process on this one.
        let spans_nodes = matches!(self.role, Role::Lead | Role::Follower);
        self.memory.paused_until.is_some()
            || self.presence == Presence::Suspended
            || (self.presence == Presence::Empty && !spans_nodes)
    }

    pub(super) fn startup_ends(&self) -> Option<MonotonicTime> {
        Some(self.memory.first_process? + self.policy.startup?)
    }

    pub(super) fn outcome_asked(&self, reason: Reason) -> Outcome {
        if reason == Reason::BlockedInStorage { self.policy.on_blocked } else { self.policy.on_stall }
    }
}
