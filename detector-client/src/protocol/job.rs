//! What `status`, `events` and `doctor` are told.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::WaitLink;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Pending,
    Running,
    Questionable,
    Suspended,
    Paused,
    Blocked,
    Stalled,
    Killing,
    Killed,
    Unkillable,
}

impl State {
    pub const ALL: [Self; 10] = [
        Self::Pending,
        Self::Running,
        Self::Questionable,
        Self::Suspended,
        Self::Paused,
        Self::Blocked,
        Self::Stalled,
        Self::Killing,
        Self::Killed,
        Self::Unkillable,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Questionable => "questionable",
            Self::Suspended => "suspended",
            Self::Paused => "paused",
            Self::Blocked => "blocked",
            Self::Stalled => "stalled",
            Self::Killing => "killing",
            Self::Killed => "killed",
            Self::Unkillable => "unkillable",
        }
    }
}

/// How much of a parallel job a run is. A part can be silent while the job is healthy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    #[default]
    Whole,
    /// Its first task, which stands for the job under `scope=lead`.
    First,
    Other,
}

/// What a job is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    Progressing,
    Repeating,
    Computing,
    Transferring,
    Delegating,
    Waiting,
    Spinning,
    Asleep,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Activity {
    pub const ALL: [Self; 9] = [
        Self::Progressing,
        Self::Repeating,
        Self::Computing,
        Self::Transferring,
        Self::Delegating,
        Self::Waiting,
        Self::Spinning,
        Self::Asleep,
        Self::Unknown,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Progressing => "progressing",
            Self::Repeating => "repeating",
            Self::Computing => "computing",
            Self::Transferring => "transferring",
            Self::Delegating => "delegating",
            Self::Waiting => "waiting",
            Self::Spinning => "spinning",
            Self::Asleep => "asleep",
            Self::Unknown => "unknown",
        }
    }

    /// Whether a job without progress is working, or may be.
    pub const fn is_busy(self) -> bool {
        matches!(self, Self::Computing | Self::Transferring | Self::Delegating | Self::Waiting | Self::Unknown)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: String,
    /// What its owner calls it.
    #[serde(default)]
    pub name: Option<String>,
    /// Another ID for it, such as `123_4` for the task of an array.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    #[serde(default)]
    pub partition: Option<String>,
    pub state: State,
    #[serde(default)]
    pub activity: Activity,
    pub cgroup: String,
    pub uid: u32,
    pub timeout_seconds: f64,
    pub idle_seconds: f64,
    pub longest_gap_seconds: f64,
    /// That can be too long by this much, because the probes rested.
    #[serde(default)]
    pub gap_error_seconds: f64,
    pub suggested_timeout_seconds: f64,
    pub last_io: Option<LastIo>,
    /// Why a stall would only be reported. `None` if it would end the job.
    pub report_only: Option<String>,
    /// The mount that a blocked job waits on.
    pub mount: Option<String>,
    /// A blocked job is throttled or swapping, and waits on no mount.
    #[serde(default)]
    pub waits_for_memory: bool,
    /// A stable keyword for what could not be observed, if anything.
    pub unknown: Option<String>,
    /// The node that gives the verdict, if it is another.
    pub decided_by: Option<String>,
    /// Only for `run --learn`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slow_start: Option<SlowStart>,
    /// On this node, while the job neither progresses nor works. It has no places, which take a reading of the stacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waits: Vec<WaitLink>,
}

/// The job's longest gaps were all at its start.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SlowStart {
    pub seconds: f64,
    pub longest_gap_since_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastIo {
    pub source: String,
    /// The file's name, without its directory. `None` for a pipe, a terminal or a socket.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    pub pid: u32,
    pub comm: String,
    /// The script or module that it runs, if it is an interpreter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<String>,
    pub seconds_ago: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub call: String,
    pub errno: i32,
    /// Such as `ENOSPC: No space left on device`.
    pub error: String,
    pub pid: u32,
    pub comm: String,
    /// The script or module that it runs, if it is an interpreter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<String>,
    pub seconds_ago: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// RFC 3339, in UTC.
    pub time: String,
    pub job: String,
    pub event: String,
    /// A stable keyword, for programs to match.
    pub reason: String,
    /// A sentence for people.
    pub message: String,
    pub uid: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub longest_gap_seconds: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suggested_timeout_seconds: Option<f64>,
    /// In a warning, a verdict, and a notice of repeats or of idleness.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub activity: Option<Activity>,
    /// What the job's owner calls it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// In `ended`.
    #[serde(flatten)]
    pub ending: Option<Box<Ending>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// `killed`, `unkillable`, or else the event's reason.
    pub end: String,
    pub command: Option<String>,
    pub run_seconds: Option<f64>,
    pub exit_status: Option<u8>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeStatus {
    pub version: String,
    pub backend: String,
    /// Why `auto` did not take the `vfs` back end.
    pub fallback: Option<String>,
    pub hooks: Vec<HookStatus>,
    /// I/O routes that this kernel has and the probes do not see, except those that the site waived.
    pub unseen_routes: Vec<String>,
    pub armed: bool,
    pub dry_run: bool,
    pub hooks_attached: bool,
    /// Why the probes are not attached, or how they missed known I/O.
    pub probe_problem: Option<String>,
    #[serde(default)]
    pub unresponsive_mounts: Vec<String>,
    /// Why the last query to the scheduler failed.
    pub scheduler_problem: Option<String>,
    /// Why it is not armed, in a form that is the same on all nodes that one order has disarmed.
    #[serde(default)]
    pub brake: Option<String>,
    /// Why the brake file cannot be checked.
    #[serde(default)]
    pub brake_problem: Option<String>,
    /// A hash of each top-level key or table of its configuration, without what differs from node to node.
    #[serde(default)]
    pub config: BTreeMap<String, String>,
    #[serde(default)]
    pub config_file: Option<PathBuf>,
    /// It watches nothing, and passes questions on to the nodes.
    #[serde(default)]
    pub relay: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HookStatus {
    pub name: String,
    pub route: String,
    /// Why the probe is not in use.
    pub problem: Option<String>,
}
