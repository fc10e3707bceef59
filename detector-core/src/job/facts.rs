//! All that is known about a job, and what follows from it. Detectors and restraints only read this.

use std::collections::VecDeque;
use std::time::Duration;

use detector_client::policy::{OnNoise, Policy};
use detector_client::protocol::Activity;

use super::activity::{ActivityLog, most_active};
use super::clock::Clock;
use super::fatal::FatalLines;
use super::gaps::Gaps;
use super::idleness::Idleness;
use super::members::Members;
use super::samples::{Samples, Wait};
use crate::mutation::Safeguard;
use crate::{MonotonicTime, PersistedState, PolicyId, Presence, Profile, QuestionId, Role, WorkOrder};

const PERIODS_PER_TIMEOUT: u32 = 5;
const SHORTEST_PERIOD: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct Facts {
    pub policy: Policy,
    pub policy_id: PolicyId,
    pub profile: Profile,
    pub role: Role,
    /// The longest silence that one of the job's steps is allowed.
    pub step_allowance: Duration,
    pub persisted: PersistedState,

    pub clock: Clock,
    pub activity: ActivityLog,
    pub idleness: Idleness,
    pub fatal: FatalLines,
    pub samples: Samples,
    pub wait: Wait,
    pub members: Members,
    pub gaps: Gaps,
    /// The lead's questions that await this node's vote, and when they came.
    pub questions: VecDeque<(QuestionId, MonotonicTime)>,

    /// When the processes that it has here now began. A lead's order is only for those that it has judged. This is not
    /// stored, since another run may begin while the daemon is down.
    pub run_started: MonotonicTime,
    pub pause_ended: MonotonicTime,
    pub probes_detached: bool,
    /// More names match `target` than the probes can be told, so some of its I/O goes unseen.
    pub target_overflows: bool,
    /// Text that went unread is recent enough to have saved the job, had it matched `progress`.
    pub may_have_missed_match: bool,
    /// When the node check that served the last confirmation began, and when this job learnt of its result.
    pub node_check_started: MonotonicTime,
    pub node_check_finished: MonotonicTime,
}

/// Which I/O is progress, and restarts the clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counting {
    AnyIo,
    /// `on-repeat` gives a verdict.
    NewIo,
    /// The job has a `progress` pattern.
    Matches,
}

impl Facts {
    pub fn new(policy: Policy, profile: Profile, role: Role, persisted: PersistedState, now: MonotonicTime) -> Self {
        Self {
            policy_id: PolicyId::of(&policy),
            gaps: Gaps::new(profile.learns, now),
            policy,
            profile,
            role,
            step_allowance: Duration::ZERO,
            persisted,
            clock: Clock::starting_at(now),
            activity: ActivityLog::starting_at(now),
            idleness: Idleness::starting_at(now),
            fatal: FatalLines::heeded_after(now),
            samples: Samples::none_yet(now),
            wait: Wait::none(now),
            members: Members::default(),
            questions: VecDeque::new(),
            run_started: now,
            pause_ended: MonotonicTime::default(),
            probes_detached: false,
            target_overflows: false,
            may_have_missed_match: false,
            node_check_started: MonotonicTime::default(),
            node_check_finished: MonotonicTime::default(),
        }
    }

    /// A step with a longer timeout is judged first, and its job only after that.
    pub fn timeout(&self) -> Duration {
        let own = self.policy.timeout;
        if Safeguard::StepTimeout.when(self.step_allowance >= own) { self.step_allowance + own } else { own }
    }

    /// Such a step may run on another node.
    pub fn timeout_on_any_node(&self) -> Duration {
        if Safeguard::PeerTimeout.is_on() { self.timeout().max(self.members.longest_timeout()) } else { self.timeout() }
    }

    /// The start of time if there is no `startup`.
    pub fn startup_ends(&self) -> MonotonicTime {
        match (self.persisted.first_process, self.policy.startup) {
            (Some(started), Some(startup)) if Safeguard::Startup.is_on() => started + startup,
            _ => MonotonicTime::default(),
        }
    }

    /// Work is measured in periods of this length.
    pub fn work_period(&self) -> Duration {
        let launch_limit = self.policy.launch_timeout.filter(|_| self.awaits_output()).unwrap_or(Duration::MAX);
        (self.policy.timeout.min(launch_limit) / PERIODS_PER_TIMEOUT).max(SHORTEST_PERIOD)
    }

    pub fn counting(&self) -> Counting {
        match self.policy.on_repeat {
            _ if self.policy.progress.is_some() => Counting::Matches,
            OnNoise::Verdict(_) => Counting::NewIo,
            OnNoise::Ignore | OnNoise::Notify => Counting::AnyIo,
        }
    }

    /// With a `progress` pattern, the owner has said what is noise.
    pub fn watches_idleness(&self) -> bool {
        self.policy.on_idle != OnNoise::Ignore && self.counting() != Counting::Matches
    }

    /// From when the job's work is to be measured, although it has new I/O.
    pub fn light_work_measured_from(&self) -> MonotonicTime {
        if self.watches_idleness() { self.idleness.measured_from(self.work_period()) } else { MonotonicTime::NEVER }
    }

    /// Whether it has gone without new I/O for long enough to have its work measured.
    pub fn is_quiet(&self, at: MonotonicTime) -> bool {
        at >= self.activity.quiet_since() + self.work_period()
    }

    /// What a sample is to measure. `None` for a job that is plainly running, so that it costs nothing.
    pub fn work_order(&self, now: MonotonicTime) -> Option<WorkOrder> {
        let begins_anew = self.is_quiet(now) && !(self.watches_idleness() && self.idleness.outlasts_new_io());
        let (quiet_since, light_since) = (self.activity.quiet_since(), self.idleness.light_since());
        (self.is_quiet(now) || now >= self.light_work_measured_from()).then(|| WorkOrder {
            since: match self.is_quiet(now) {
                true if begins_anew => quiet_since,
                true => light_since.min(quiet_since),
                false => light_since,
            },
            period: self.work_period(),
            timeout: self.timeout(),
            debugger_left: self.samples.debugger_left(),
        })
    }

    pub fn has_processes(&self) -> bool {
        self.samples.presence() != Presence::Empty
    }

    pub fn is_paused(&self) -> bool {
        self.persisted.paused_until.is_some()
    }

    pub fn is_blocked(&self) -> bool {
        self.wait.is_confirmed()
    }

    pub fn awaits_match(&self) -> bool {
        self.policy.progress.is_some() && !self.persisted.pattern_matched
    }

    pub fn awaits_output(&self) -> bool {
        self.policy.launch_timeout.is_some() && !self.persisted.launched
    }

    /// The job cannot be expected to do I/O now.
    pub fn has_excuse(&self) -> bool {
        // A job on several nodes may well have no process on this one.
        let spans_nodes = matches!(self.role, Role::Lead | Role::Follower);
        Safeguard::Pause.when(self.is_paused())
            || Safeguard::Suspension.when(self.samples.presence() == Presence::Suspended)
            || Safeguard::NoProcess.when(!self.has_processes() && !spans_nodes)
    }

    /// The clock does not run now.
    pub fn is_excused(&self) -> bool {
        self.has_excuse() || Safeguard::DetachedProbes.when(self.probes_detached)
    }

    /// It is working on some node, or may be.
    pub fn is_busy(&self) -> bool {
        let is_busy_elsewhere = self.members.others().is_some_and(|others| others.vote.since_work.is_zero());
        Safeguard::Working.when(self.activity.is_busy() || is_busy_elsewhere)
    }

    pub fn activity_here(&self, now: MonotonicTime) -> Activity {
        self.activity.activity(self.policy.timeout, self.work_period(), now)
    }

    /// On all of its nodes, as far as they have been asked since it fell quiet here.
    pub fn activity_anywhere(&self, now: MonotonicTime) -> Activity {
        let here = self.activity_here(now);
        let is_current = here != Activity::Progressing && self.members.started() >= self.activity.quiet_since();
        match self.members.others() {
            Some(others) if is_current => most_active([others.vote.activity, here]),
            _ => here,
        }
    }
}
