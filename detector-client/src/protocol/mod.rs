//! The control socket's protocol: one JSON object on each line, in both directions.

mod gpu;
mod history;
mod job;
mod report;
mod stacks;
mod waits;

use std::path::PathBuf;

pub use gpu::Gpu;
pub use history::{JobRecord, VerdictRecord};
pub use job::{Activity, Ending, Event, Failure, HookStatus, JobStatus, LastIo, NodeStatus, Part, SlowStart, State};
pub use report::{ActionResult, NodeSilence, Output, Reason, Report, ThreadGroup};
use serde::{Deserialize, Serialize};
pub use stacks::{Frame, RankBehind, Stack, StackGroup, Stacks};
pub use waits::{Cause, WaitLink};

use crate::policy::Settings;

pub const MAX_REQUEST_BYTES: usize = 32 * 1024;

/// Where `job` is optional, leaving it out means all of the caller's jobs when reading, and the job that the caller
/// is in when changing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Request {
    Watch {
        job: String,
        cgroup: PathBuf,
        #[serde(default)]
        wait: bool,
        uid: Option<u32>,
        #[serde(default)]
        policy: Settings,
        /// The host list of a job on several nodes. The first decides.
        #[serde(skip_serializing_if = "Option::is_none")]
        nodes: Option<String>,
        /// A program that tells the owner.
        #[serde(skip_serializing_if = "Option::is_none")]
        notify: Option<String>,
        /// A program that ends the job.
        #[serde(skip_serializing_if = "Option::is_none")]
        end: Option<String>,
    },
    Unwatch {
        job: String,
    },
    Arm,
    Disarm {
        /// Without it, until `Arm`.
        #[serde(skip_serializing_if = "Option::is_none")]
        seconds: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        reason: Option<String>,
    },

    Status {
        job: Option<String>,
    },
    Events {
        job: Option<String>,
        #[serde(default)]
        follow: bool,
    },
    /// The status of the jobs that the caller is in, innermost first.
    Here,
    /// Without a job, the caller's latest.
    Report {
        job: Option<String>,
    },
    /// Without a job, the one that the caller is in, or else the caller's only one.
    Stacks {
        job: Option<String>,
    },
    /// One page of the jobs that have ended, oldest first.
    History {
        job: Option<String>,
        /// RFC 3339.
        since: Option<String>,
        /// The `next` of the page before.
        from: Option<u64>,
    },
    Metrics,
    Node,

    Ping {
        job: Option<String>,
    },
    Set {
        job: Option<String>,
        policy: Settings,
    },
    Pause {
        job: Option<String>,
        seconds: Length,
        /// Pauses with different names run side by side.
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
    },
    Resume {
        job: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
    },
    /// The C library's call: gives the timeout, after changing it if `seconds` is there.
    Timeout {
        seconds: Option<f64>,
    },

    /// Makes a child of the caller's cgroup, which dies with the caller. The connection then carries the job's notices.
    Run {
        /// A guard checks it at its start, and sends it again for each retry.
        #[serde(default, deserialize_with = "Settings::deserialize_lenient")]
        policy: Settings,
        /// The command, if it is not the caller's child. What outlives it is released instead of killed.
        command_pid: Option<u32>,
        /// A second name for the job, which its owner has chosen.
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        /// Measure its gaps exactly.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        learn: bool,
        /// Without it, the run is the whole job.
        #[serde(skip_serializing_if = "Option::is_none")]
        part: Option<Part>,
        /// The command line, for the history.
        command: Option<String>,
        /// It is the trial of `iostall doctor`, which the counts of verdicts and kills leave out. Only root's word counts.
        #[serde(default)]
        trial: bool,
    },
    /// Moves the caller, or its parent, into the cgroup that `Run` made.
    Join {
        job: String,
        #[serde(default)]
        parent: bool,
    },
    /// Subscribes to a run's notices again, after the daemon has restarted.
    Attach {
        job: String,
    },
    ActionsDone {
        job: String,
        results: Vec<ActionResult>,
    },
    /// A run's command has ended and left processes running. Has them judged, and asks what has become of them.
    Leftovers {
        job: String,
    },
    /// Ends a run. What is left in its cgroup is killed, or moved back if `release` is set.
    End {
        job: String,
        release: bool,
        /// The command's, for the history.
        exit_status: Option<u8>,
    },

    /// A prolog or epilog has written or removed this job's file in the spool.
    SlurmSync {
        job: u32,
    },
    /// The plugin sees a step start, with the text of `--iostall` if it has one.
    SlurmStep {
        job: u32,
        step: Option<u32>,
        option: Option<String>,
        nodes: String,
    },
}

/// A number of seconds, or a duration as people write it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a number of seconds, or a duration in quotes")]
pub enum Length {
    Seconds(f64),
    Text(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "kebab-case")]
pub enum Reply {
    /// It worked. The notes are for a person to read.
    Done {
        notes: Vec<String>,
    },
    Error(Refusal),
    Jobs {
        jobs: Vec<JobStatus>,
        /// From a relay: the nodes that did not answer.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        notes: Vec<String>,
    },
    History {
        records: Vec<JobRecord>,
        next: Option<u64>,
        /// Why records may be missing.
        notes: Vec<String>,
    },
    Events {
        events: Vec<Event>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        notes: Vec<String>,
    },
    Report {
        report: Box<Report>,
    },
    Stacks {
        job: String,
        /// The time since its last I/O on this node.
        idle_seconds: f64,
        #[serde(flatten)]
        stacks: Stacks,
    },
    Metrics {
        text: String,
    },
    Node(NodeStatus),
    Timeout {
        seconds: f64,
    },
    Started {
        job: String,
        notes: Vec<String>,
    },
    Step {
        watched: bool,
        notes: Vec<String>,
        /// The text of the job's own `--iostall`.
        job_option: Option<String>,
    },
    Leftovers(Leftovers),

    /// To a run: something that its user should read.
    Notice {
        text: String,
    },
    /// To a run: it is to run the actions within the deadline, then send `ActionsDone`.
    Verdict {
        report: Box<Report>,
        actions: Vec<String>,
        deadline_seconds: f64,
    },
    /// To a run: it is to run these actions for a warning, within the deadline.
    Warning {
        report: Box<Report>,
        actions: Vec<String>,
        deadline_seconds: f64,
    },
    /// To a run: the first signal is about to be sent, and the kill will be over within this time.
    Killing {
        within_seconds: f64,
    },
    /// To a run: the kill has been called off.
    Spared,
    /// To a run: its cgroup is gone, and this many processes were still in it.
    Ended {
        leftovers: usize,
    },

    /// A reply from a newer daemon.
    #[serde(other)]
    Unknown,
}

/// What has become of the processes that a run's command has left.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leftovers {
    pub state: State,
    /// The command has not ended by itself: a verdict is killing the whole run.
    pub command_was_killed: bool,
    /// They have stalled and are not working, and this is why they are not killed.
    pub spared_because: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RefusalKind {
    Invalid,
    Denied,
    NoJob,
    Limit,
    #[serde(other)]
    Failed,
}

impl RefusalKind {
    pub fn because(self, message: impl ToString) -> Refusal {
        Refusal { kind: self, message: message.to_string() }
    }
}

impl Reply {
    pub const DONE: Self = Self::Done { notes: Vec::new() };

    pub fn events(events: Vec<Event>) -> Self {
        Self::Events { events, notes: Vec::new() }
    }

    pub fn jobs(jobs: impl IntoIterator<Item = JobStatus>) -> Self {
        Self::Jobs { jobs: jobs.into_iter().collect(), notes: Vec::new() }
    }
}
