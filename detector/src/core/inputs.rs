use std::time::Duration;

use super::{MonotonicTime, Restraint, Unknown};

pub(super) const TOLERATED_LAPSE: Duration = Duration::from_secs(1);

/// What holds for every job in one scan.
#[derive(Clone, Copy, Debug)]
pub struct Node {
    /// Since when the hooks have missed nothing. `None` while they are detached.
    pub seeing_since: Option<MonotonicTime>,
    /// How much later than planned this scan is: the daemon, or the whole machine, stood still.
    pub lapse: Duration,
    pub restraint: Option<Restraint>,
    pub unknown: Option<Unknown>,
    /// When the probes and the mounts last came back from being unknown.
    pub known_since: MonotonicTime,
    /// When the newest finished check of the probes and the mounts began.
    pub checked: MonotonicTime,
    pub slowest_mount: SlowAnswer,
    /// The time between samples of a silent job, unless its timeout needs them sooner.
    pub sample_spacing: Duration,
}

/// A mount that answered the newest check, but kept it waiting.
#[derive(Clone, Copy, Debug, Default)]
pub struct SlowAnswer {
    pub took: Duration,
    pub came: MonotonicTime,
}

impl Node {
    /// What holds off every kill, even one that has begun.
    pub fn brake(&self) -> Option<Restraint> {
        self.restraint.or(self.unknown.map(Restraint::Unknown))
    }

    /// Whether the lapse restarts the clock of a job with this timeout.
    pub fn has_lapsed_for(&self, timeout: Duration) -> bool {
        self.lapse > TOLERATED_LAPSE.min(timeout / 2)
    }
}

/// What the kernel side has recorded for one job.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stamps {
    pub last_progress: Option<MonotonicTime>,
    /// The first progress since the previous observation.
    pub first_progress: Option<MonotonicTime>,
    pub resumed: Option<MonotonicTime>,
    pub has_output: bool,
    pub target_seen: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Empty,
    Active,
    Suspended,
}

/// One look at a job's processes.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub started: MonotonicTime,
    pub cost: Duration,
    pub presence: Presence,
    pub in_storage: bool,
    /// Among those that wait there is a process whose I/O would be progress.
    pub waiter_counts: bool,
    /// A process has mapped in more pages of files since the sample before.
    pub mapped_more: bool,
    /// A process has written something, at any time in its life.
    pub has_written: bool,
    pub target_seen: bool,
    /// The job hands work to processes that are outside its cgroup.
    pub delegates: bool,
    pub has_remote_shell: bool,
    /// Some processes could not be found or read, so "none waits on storage" is not known.
    pub incomplete: bool,
}

/// This node's part in a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It decides by itself.
    Alone,
    /// It is the job's only node, and asks the scheduler before it decides.
    Scheduled,
    /// It is the first of several nodes, and asks the others too.
    Lead,
    /// Another node decides, and asks this one.
    Follower,
    /// It is the first of several nodes, but has no means to ask them.
    Isolated,
}

#[derive(Clone, Copy, Debug)]
pub struct Consultation {
    pub asked: MonotonicTime,
    pub finding: Finding,
}

#[derive(Clone, Copy, Debug)]
pub enum Finding {
    /// Something excuses the silence: a pause elsewhere, or a Prolog that is still running.
    Excused,
    /// A node did not answer, and is worth asking again.
    Unanswered,
    Heard(Others),
}

/// The rest of the job, as its other nodes and the scheduler see it.
#[derive(Clone, Copy, Debug)]
pub struct Others {
    /// The shortest silence among them.
    pub silence: Duration,
    /// The longest timeout among them.
    pub timeout: Duration,
    pub have_processes: bool,
    pub one_has_no_process: bool,
    pub launched: bool,
    pub target_seen: bool,
    pub restraint: Option<Restraint>,
}

impl Others {
    pub const NONE: Self = Self {
        silence: Duration::MAX,
        timeout: Duration::ZERO,
        have_processes: false,
        one_has_no_process: false,
        launched: false,
        target_seen: false,
        restraint: None,
    };
}
