//! What the evidence shows of a job, and of the node.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use super::{MonotonicTime, Reading, Route};

/// What the probes have recorded for one job. Whether they can be trusted is a reading of the node: see `NodeCheck`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stamps {
    pub last_progress: Option<MonotonicTime>,
    /// The first progress since the stamps were last read.
    pub first_progress: Option<MonotonicTime>,
    /// The last I/O that was not known to repeat earlier I/O. It is never after `last_progress`.
    pub last_new: Option<MonotonicTime>,
    /// The last new I/O that was not known to be part of a mere trickle. It is never after `last_new`.
    pub last_bulk: Option<MonotonicTime>,
    /// The last new line that matched `progress`.
    pub last_match: Option<MonotonicTime>,
    /// The last one that matched, and was new only in a time or a duration.
    pub last_timed_match: Option<MonotonicTime>,
    /// The last line that matched `fatal`.
    pub last_fatal: Option<MonotonicTime>,
    /// The last write that may have been text, and was not matched against them.
    pub last_unread: Option<MonotonicTime>,
    /// When the job was last thawed or continued.
    pub resumed: Option<MonotonicTime>,
    pub has_output: bool,
    pub target_seen: bool,
}

/// One pass over a job's processes. Each reading comes from one kind of evidence.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// When it was ordered.
    pub started: MonotonicTime,
    pub cost: Duration,
    pub presence: Reading<Presence>,
    pub storage_wait: Reading<StorageWait>,
    /// A process matches `target`.
    pub target_seen: Reading<bool>,
    /// A process has mapped in more pages of files since the sample before.
    pub mapped_more: Reading<bool>,
    /// A process has written something, at any time in its life.
    pub has_written: Reading<bool>,
    pub launchers: Reading<Launchers>,
    pub async_io: Reading<AsyncIo>,
    /// The scheduler is still preparing this node for the job. Unknown if the job may run here outside its cgroup.
    pub is_being_prepared: Reading<bool>,
    /// Unknown if the kernel has skipped the probes so often that it may have hidden the job's progress.
    pub calls_were_seen: Reading<()>,
    /// A call that began before the probes were attached may have ended unseen since the sample before.
    pub missed_open_call: Reading<bool>,
    /// A process has made a call to write since this time, whether or not that was progress. It bears on no kill.
    pub wrote_since: Option<MonotonicTime>,
    /// `None` until a whole period has been measured. An unknown one counts as work, and casts no doubt on the rest.
    pub work: Option<Reading<Work>>,
}

/// What a job without progress is doing, from the least like work to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    Asleep,
    /// It uses the processor only to wait.
    Spinning,
    /// It hears from outside, or waits for a process outside that is active.
    Waiting,
    /// The work is done somewhere else.
    Delegating,
    Transferring,
    Computing,
}

/// Asks a sample to measure the job's work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WorkOrder {
    /// When a debugger that iostall ran last left the job's cgroup.
    pub debugger_left: MonotonicTime,
    /// A measurement that began before this time is outdated.
    pub since: MonotonicTime,
    /// Shares and rates are taken over this long, so that a burst of housekeeping does not pass for work.
    pub period: Duration,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Empty,
    Active,
    /// Frozen, stopped or held by a debugger.
    Suspended,
}

/// Whether a thread waits for storage or memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StorageWait {
    None,
    /// Only in processes whose I/O is not progress: ignored ones, or others than the `target`.
    Uncounted,
    Counted,
}

/// Programs that the job runs to start work somewhere else.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Launchers {
    /// One such as `srun`, or `mpirun` with a remote shell.
    pub task_launcher: bool,
    pub remote_shell: bool,
}

/// Which kinds of asynchronous I/O the job has set up.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AsyncIo {
    pub aio: bool,
    pub io_uring: bool,
}

impl AsyncIo {
    pub fn add(&mut self, other: Self) {
        self.aio |= other.aio;
        self.io_uring |= other.io_uring;
    }
}

impl Sample {
    /// Of a job that has no process here.
    pub fn empty(started: MonotonicTime) -> Self {
        Self {
            started,
            cost: Duration::ZERO,
            presence: Reading::Known(Presence::Empty),
            storage_wait: Reading::Known(StorageWait::None),
            target_seen: Reading::Known(false),
            mapped_more: Reading::Known(false),
            has_written: Reading::Known(false),
            launchers: Reading::Known(Launchers::default()),
            async_io: Reading::Known(AsyncIo::default()),
            is_being_prepared: Reading::Known(false),
            calls_were_seen: Reading::Known(()),
            missed_open_call: Reading::Known(false),
            wrote_since: None,
            work: Some(Reading::Known(Work::Asleep)),
        }
    }

    /// Why the first unknown reading is unknown.
    pub fn why_unknown(&self) -> Option<&str> {
        // Without `..`, a new reading cannot be forgotten here.
        let Self {
            started: _,
            cost: _,
            presence,
            storage_wait,
            target_seen,
            mapped_more,
            has_written,
            launchers,
            async_io,
            is_being_prepared,
            calls_were_seen,
            missed_open_call,
            wrote_since: _,
            work: _,
        } = self;
        let flags =
            [target_seen, mapped_more, has_written, is_being_prepared, missed_open_call].map(Reading::why_unknown);
        [presence.why_unknown(), storage_wait.why_unknown(), launchers.why_unknown(), async_io.why_unknown()]
            .into_iter()
            .chain(flags)
            .chain([calls_were_seen.why_unknown()])
            .find_map(|why| why)
    }
}

/// Whether the node can tell silence at all.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeCheck {
    pub started: MonotonicTime,
    /// How long each network mount took to answer.
    pub mounts: BTreeMap<PathBuf, Reading<Duration>>,
    /// The holders of a volume that does not answer. See `Profile::volumes`.
    pub volumes_down: BTreeSet<String>,
    /// Whether the probes saw I/O that was made for the purpose. `None` if they were detached.
    pub proof: Option<Reading<()>>,
    /// The probes had gone blind, and another back end has taken over.
    pub new_coverage: Option<ProbeCoverage>,
}

/// What the probes' back end can do on this kernel.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProbeCoverage {
    /// They can be detached and attached again.
    pub can_rest: bool,
    pub unseen_routes: Vec<Route>,
}
