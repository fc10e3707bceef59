//! The evidence behind a verdict.

use serde::{Deserialize, Serialize};

use super::{Failure, LastIo};
use crate::policy::Outcome;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reason {
    NoIo,
    FailedToStart,
    BlockedInStorage,
}

impl Reason {
    pub const ALL: [Self; 3] = [Self::NoIo, Self::FailedToStart, Self::BlockedInStorage];

    pub const fn name(self) -> &'static str {
        match self {
            Self::NoIo => "no-io",
            Self::FailedToStart => "failed-to-start",
            Self::BlockedInStorage => "blocked-in-storage",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub time: String,
    pub job: String,
    pub uid: u32,
    pub cgroup: String,
    pub reason: Reason,
    pub outcome: Outcome,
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
}

/// Threads that are all doing the same thing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThreadGroup {
    pub count: usize,
    pub comm: String,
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
