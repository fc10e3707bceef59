//! One job's state, and how each piece of news changes it. `judge` draws the conclusions.

use std::time::Duration;

use detector_client::policy::{Outcome, Policy, Scope, Source};
use detector_client::protocol::{Reason, State};
use serde::{Deserialize, Serialize};

use super::{Consultation, Finding, Moment, Node, Observation, Others, Presence, Restraint, Role, Sample, Verdict};

/// A task must be seen waiting in storage this many times in a row, so that a passing call does not excuse a hang.
pub(super) const SIGHTINGS_FOR_BLOCKED: u32 = 3;

/// What is still true after the daemon has restarted. The clock is not: that time was not observed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub first_process: Option<Moment>,
    pub paused_until: Option<Moment>,
    pub launched: bool,
    pub target_seen: bool,
    pub delegates: bool,
    pub longest_gap: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Phase {
    Watching,
    Acting { verdict: Verdict, done: bool },
    Reported(Verdict),
    Grace { verdict: Verdict, until: Moment },
    Killing,
    Killed { at: Moment },
    Unkillable,
}

/// A question to the outside, and when the last one was put and answered.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Enquiry {
    pub open: bool,
    pub asked: Moment,
    pub answered: Moment,
}

#[derive(Clone, Debug)]
pub struct Watch {
    pub(super) policy: Policy,
    pub(super) role: Role,
    pub(super) memory: Memory,
    pub(super) phase: Phase,
    pub(super) announced: State,

    /// When the observed silence began.
    pub(super) clock: Moment,
    /// When the observed wait for the first output began.
    pub(super) launch_clock: Moment,
    /// The first output may have come unseen before this time.
    pub(super) launch_in_doubt: Option<Moment>,
    pub(super) last_progress: Moment,
    pub(super) last_stamp: Moment,
    pub(super) progressed: bool,
    pub(super) blind: bool,
    /// The deadline that the owner has been warned of.
    pub(super) warned_of: Option<Moment>,
    /// Whether a stall, and a block, would have ended the job at the last step.
    pub(super) was_lethal: Option<[bool; 2]>,

    pub(super) presence: Presence,
    pub(super) sightings: u32,
    pub(super) first_sighting: Moment,
    pub(super) sample: Enquiry,
    pub(super) sample_cost: Duration,
    pub(super) wants_sample: bool,

    pub(super) consultation: Enquiry,
    /// `None` unless the last consultation got an answer from everyone who is not lost.
    pub(super) others: Option<Others>,
    pub(super) others_timeout: Duration,
    others_had_processes: bool,
    target_overflows: bool,
}

impl Watch {
    pub fn new(policy: Policy, role: Role, memory: Memory, presence: Presence, now: Moment) -> Self {
        let mut watch = Self {
            policy,
            role,
            memory,
            phase: Phase::Watching,
            announced: State::Pending,
            clock: now,
            launch_clock: now,
            launch_in_doubt: Some(now),
            last_progress: Moment::default(),
            last_stamp: Moment::default(),
            progressed: false,
            blind: false,
            warned_of: None,
            was_lethal: None,
            presence: Presence::Empty,
            sightings: 0,
            first_sighting: now,
            sample: Enquiry::default(),
            sample_cost: Duration::ZERO,
            wants_sample: true,
            consultation: Enquiry::default(),
            others: None,
            others_timeout: Duration::ZERO,
            others_had_processes: false,
            target_overflows: false,
        };
        watch.find(presence, now);
        watch.announced = watch.state();
        watch
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn state(&self) -> State {
        match self.phase {
            Phase::Acting { .. } | Phase::Reported(_) => State::Stalled,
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

    pub fn idle(&self, now: Moment) -> Duration {
        now.since(self.clock)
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
            Phase::Acting { verdict, .. } => verdict.outcome != Outcome::Report,
            Phase::Grace { .. } | Phase::Killing => true,
            _ => false,
        }
    }

    /// SIGKILL has been sent, and the kill has not reported back.
    pub fn is_being_killed(&self) -> bool {
        self.phase == Phase::Killing
    }

    pub fn awaits_output(&self) -> bool {
        self.policy.launch_timeout.is_some() && !self.memory.launched
    }

    /// Whether the job's silence on this node says nothing about the job. Its first node must then not kill it.
    pub fn holds_off_others(&self, now: Moment) -> bool {
        self.is_excused() || self.sightings > 0 || self.startup_ends().is_some_and(|end| now < end)
    }

    /// Why a verdict for `reason` would only be reported.
    pub fn restraint(&self, reason: Reason, node: &Node) -> Option<Restraint> {
        let sees_part = matches!(self.role, Role::Isolated | Role::Follower)
            || (self.memory.delegates && self.policy.scope == Scope::Job);
        if self.outcome_asked(reason) == Outcome::Report {
            Some(Restraint::Policy)
        } else if node.restraint.is_some() {
            node.restraint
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

    /// A new policy. If it could bring a verdict sooner, or counts other things, the clock restarts.
    pub fn set_policy(&mut self, policy: Policy, now: Moment) {
        let old = &self.policy;
        let counts_other_things = (policy.count, &policy.ignore, &policy.target, policy.default_ignore, policy.scope)
            != (old.count, &old.ignore, &old.target, old.default_ignore, old.scope);
        let sooner = policy.timeout < old.timeout
            || policy.blocked_limit() < old.blocked_limit()
            || policy.startup < old.startup
            || policy.launch_timeout.unwrap_or(Duration::MAX) < old.launch_timeout.unwrap_or(Duration::MAX);
        let changed = policy != *old;
        if policy.target != old.target {
            (self.memory.target_seen, self.target_overflows) = (false, false);
        }
        self.policy = policy;
        if counts_other_things || sooner {
            self.missed_something(now);
        }
        if changed && matches!(self.phase, Phase::Reported(_)) {
            self.watch_afresh(now);
        }
    }

    pub fn set_role(&mut self, role: Role, now: Moment) {
        if std::mem::replace(&mut self.role, role) != role {
            self.restart(now);
        }
    }

    /// Returns whether the ping counted.
    pub fn ping(&mut self, now: Moment) -> bool {
        let counts = self.policy.count.contains(Source::Ping);
        if counts {
            self.memory.launched = true;
            self.progress(now, now);
        }
        counts
    }

    pub fn pause(&mut self, until: Moment, now: Moment) {
        self.memory.paused_until = Some(until);
        self.watch_afresh(now);
    }

    pub fn resume(&mut self, now: Moment) {
        if self.memory.paused_until.take().is_some() {
            self.restart(now);
        }
    }

    /// Progress may have gone unseen until now: the cgroup was not tracked, say.
    pub fn missed_something(&mut self, now: Moment) {
        self.restart(now);
        self.launch_in_doubt = Some(now);
        self.wants_sample = true;
    }

    /// The verdict that is being carried out no longer applies, or cannot be. The job is judged anew.
    pub fn drop_verdict(&mut self, now: Moment) {
        if matches!(self.phase, Phase::Acting { .. } | Phase::Grace { .. } | Phase::Killing) {
            self.phase = Phase::Watching;
        }
        self.watch_afresh(now);
    }

    /// More processes match the target than the kernel side can be told of, so some of their I/O goes unseen.
    pub fn target_overflows(&mut self) {
        self.target_overflows = true;
    }

    /// The job has had its signal, and is to be requeued when it has finished its checkpoint.
    pub fn awaits_requeue(&self) -> bool {
        matches!(self.phase, Phase::Grace { verdict: Verdict { outcome: Outcome::Requeue, .. }, .. })
    }

    pub fn request_sample(&mut self) {
        self.wants_sample = true;
    }

    pub fn sampled(&mut self, sample: &Sample, now: Moment) {
        // Growth since a sample from before the last stamp may be older than that stamp.
        let growth_is_news = sample.mapped_more && self.sample.asked >= self.last_stamp;
        self.sample = Enquiry { open: false, asked: sample.started, answered: now };
        self.sample_cost = sample.cost;
        self.memory.target_seen |= sample.target_seen;
        self.memory.delegates |= sample.delegates;
        if self.launch_in_doubt.take_if(|until| sample.started >= *until).is_some() {
            self.memory.launched |= sample.has_written;
        }
        // A debugger that an action attached is no suspension.
        if sample.started < self.last_stamp || matches!(self.phase, Phase::Acting { .. }) {
            return;
        }
        self.find(sample.presence, now);
        if growth_is_news {
            self.progress(now, now);
        } else if sample.in_storage && sample.presence == Presence::Active {
            if self.sightings == 0 {
                self.first_sighting = now;
            }
            self.sightings = self.sightings.saturating_add(1);
        } else if std::mem::take(&mut self.sightings) >= SIGHTINGS_FOR_BLOCKED {
            self.watch_afresh(now);
        }
    }

    pub fn consulted(&mut self, consultation: &Consultation, now: Moment) {
        self.consultation = Enquiry { open: false, asked: consultation.asked, answered: now };
        self.others = None;
        match consultation.finding {
            Finding::Unanswered => {}
            Finding::Excused => self.restart(now),
            Finding::Heard(others) => {
                self.others = Some(others);
                self.others_timeout = others.timeout;
                self.memory.launched |= others.launched;
                self.memory.target_seen |= others.target_seen;
                // They measured before now, so this errs towards a later time.
                let their_progress = now - others.silence;
                if their_progress > self.clock + now.since(consultation.asked) {
                    self.progressed = true;
                }
                self.clock = self.clock.max(their_progress);
                let was_held_by_others = matches!(
                    self.phase,
                    Phase::Reported(Verdict { restraint: Some(Restraint::NodeLost | Restraint::NodeRestrained), .. })
                );
                let found_again = was_held_by_others && others.restraint.is_none();
                // With no process here, the job's time only counts once it is known to have had some elsewhere.
                let had_processes = std::mem::replace(&mut self.others_had_processes, others.have_processes);
                let was_running = self.has_processes() || (had_processes && others.have_processes);
                if found_again || !was_running {
                    self.watch_afresh(now);
                }
            }
        }
    }

    pub fn actions_done(&mut self, any_ran: bool, now: Moment) {
        if let Phase::Acting { done, .. } = &mut self.phase {
            *done = true;
            // What the actions did inside the job is not the job's progress.
            if any_ran {
                self.last_stamp = now;
                self.progressed = false;
            }
        }
    }

    pub fn kill_done(&mut self, survivors: bool, now: Moment) {
        if self.phase == Phase::Killing {
            self.phase = if survivors { Phase::Unkillable } else { Phase::Killed { at: now } };
            self.presence = if survivors { Presence::Active } else { Presence::Empty };
            self.last_stamp = now;
            self.sightings = 0;
        }
    }

    /// The job is over.
    pub fn finish(&mut self, observation: &Observation, now: Moment) {
        self.observe(observation);
        self.close_gap(now);
    }

    /// A last silence that drew no verdict is one that the job's timeout has to allow.
    fn close_gap(&mut self, now: Moment) {
        if self.phase == Phase::Watching && self.presence == Presence::Active {
            self.note_gap(now);
        }
    }

    pub(super) fn observe(&mut self, observation: &Observation) {
        self.memory.launched |= observation.has_output;
        self.memory.target_seen |= observation.target_seen;
        if let Some(stamp) = observation.last_progress.filter(|&stamp| stamp > self.last_stamp) {
            self.last_stamp = stamp;
            if self.presence != Presence::Active {
                self.find(Presence::Active, stamp);
            }
            self.progress(observation.first_progress.unwrap_or(stamp), stamp);
        }
        if let Some(resumed) = observation.resumed {
            self.restart(resumed);
        }
    }

    fn progress(&mut self, first: Moment, last: Moment) {
        self.note_gap(first);
        if std::mem::take(&mut self.sightings) >= SIGHTINGS_FOR_BLOCKED {
            self.launch_clock = self.launch_clock.max(last);
        }
        self.clock = self.clock.max(last);
        self.last_progress = self.last_progress.max(last);
        self.progressed = true;
    }

    fn note_gap(&mut self, end: Moment) {
        if matches!(self.phase, Phase::Watching | Phase::Reported(_) | Phase::Acting { .. }) {
            self.memory.longest_gap = self.memory.longest_gap.max(end.since(self.clock));
        }
    }

    fn find(&mut self, presence: Presence, now: Moment) {
        if presence == self.presence {
            return;
        }
        if presence == Presence::Empty {
            self.close_gap(now);
        } else {
            self.memory.first_process.get_or_insert(now);
        }
        self.presence = presence;
        match self.phase {
            // The cgroup is in use again, and must not go unwatched.
            Phase::Killed { at } if now > at => self.phase = Phase::Watching,
            Phase::Unkillable if presence == Presence::Empty => self.phase = Phase::Killed { at: now },
            _ => {}
        }
        self.watch_afresh(now);
    }

    /// Restarts the clock, and forgets a verdict that was only reported.
    pub(super) fn watch_afresh(&mut self, now: Moment) {
        if matches!(self.phase, Phase::Reported(_)) {
            self.phase = Phase::Watching;
        }
        self.restart(now);
    }

    /// A reported stall goes on until there is real progress, so its clock keeps running.
    pub(super) fn restart(&mut self, at: Moment) {
        if self.phase == Phase::Watching {
            self.clock = self.clock.max(at);
            self.launch_clock = self.launch_clock.max(at);
        }
    }

    pub(super) fn is_excused(&self) -> bool {
        // A job on several nodes may well have no process on this one.
        let spans_nodes = matches!(self.role, Role::Lead | Role::Follower);
        self.blind
            || self.memory.paused_until.is_some()
            || self.presence == Presence::Suspended
            || (self.presence == Presence::Empty && !spans_nodes)
    }

    pub(super) fn startup_ends(&self) -> Option<Moment> {
        Some(self.memory.first_process? + self.policy.startup?)
    }

    pub(super) fn outcome_asked(&self, reason: Reason) -> Outcome {
        if reason == Reason::BlockedInStorage { self.policy.on_blocked } else { self.policy.on_stall }
    }
}
