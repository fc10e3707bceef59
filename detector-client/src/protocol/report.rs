//! The evidence behind a verdict.

use serde::{Deserialize, Serialize};

use super::{Activity, Failure, Gpu, LastIo, Stacks};
use crate::policy::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    NoIo,
    FailedToStart,
    BlockedInStorage,
    Repeating,
    NoProgress,
    FatalOutput,
    Idle,
}

impl Reason {
    pub const ALL: [Self; 7] = [
        Self::NoIo,
        Self::FailedToStart,
        Self::BlockedInStorage,
        Self::Repeating,
        Self::NoProgress,
        Self::FatalOutput,
        Self::Idle,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::NoIo => "no-io",
            Self::FailedToStart => "failed-to-start",
            Self::BlockedInStorage => "blocked-in-storage",
            Self::Repeating => "repeating",
            Self::NoProgress => "no-progress",
            Self::FatalOutput => "fatal-output",
            Self::Idle => "idle",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub time: String,
    pub job: String,
    /// What its owner calls it.
    #[serde(default)]
    pub name: Option<String>,
    pub uid: u32,
    pub cgroup: String,
    pub reason: Reason,
    pub outcome: Outcome,
    #[serde(default)]
    pub activity: Activity,
    /// The verdict in a sentence or two.
    pub message: String,
    pub idle_seconds: f64,
    pub timeout_seconds: f64,
    pub last_io: Option<LastIo>,
    pub last_failure: Option<Failure>,
    pub mount: Option<String>,
    pub pids: Vec<u32>,
    /// The largest group comes first.
    pub threads: Vec<ThreadGroup>,
    /// The job had more threads than a report holds.
    pub truncated: bool,
    pub nodes: Vec<NodeSilence>,
    pub actions: Vec<ActionResult>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<Gpu>,
    /// For a job with `progress` or `fatal`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Output>,
    #[serde(flatten)]
    pub stacks: Stacks,
}

/// Lines that a job has written on this node. They are its owner's, and so are in no message, event or log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// The last new line that matched `progress`, or the line that matched `fatal`.
    pub last_match: Option<String>,
    /// The last few of the lines since, oldest first.
    pub since: Vec<String>,
    pub lines_since: u64,
}

/// Threads that are all doing the same thing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThreadGroup {
    pub count: usize,
    pub comm: String,
    /// The script or module that it runs, if it is an interpreter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<String>,
    /// The letter from `/proc/PID/stat`.
    pub state: char,
    pub syscall: Option<String>,
    /// The kernel stack, innermost first, or only the wait channel.
    pub stack: Vec<String>,
    /// The mean for these threads, since the sample before.
    pub cpu_percent: Option<f64>,
    pub tids: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeSilence {
    pub node: String,
    pub state: String,
    pub last_io_seconds_ago: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActionResult {
    pub action: String,
    /// `ok`, or what went wrong.
    pub result: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub output: String,
}

impl ActionResult {
    pub const OK: &str = "ok";

    pub fn has_failed(&self) -> bool {
        self.result != Self::OK
    }
}
