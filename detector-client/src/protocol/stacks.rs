//! Where a job's processes are in their code. This is its owner's, and so is in no event, log or metric.

use serde::{Deserialize, Serialize};

use super::WaitLink;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stacks {
    /// The suspects come first, and then the largest.
    pub groups: Vec<StackGroup>,
    /// Ranks that the job should have, and that have no process.
    pub missing_ranks: Vec<u32>,
    /// What could not be read or did not fit, for a person to read.
    pub left_out: Vec<String>,
    /// What NCCL said just before the job was killed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub behind: Vec<RankBehind>,
    /// Who waits for whom, from the user's own line to where that ends.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waits: Vec<WaitLink>,
    /// What its JVMs said of their threads as the job was killed. Each has the thread's name as `comm`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub jvm_threads: Vec<StackGroup>,
}

/// A rank that has launched fewer collectives of some kind than another of its communicator, or does not answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RankBehind {
    /// Its number in that communicator, which has `size` ranks.
    pub rank: u32,
    pub size: u32,
    pub host: String,
    pub pid: u32,
    /// Such as `AllReduce`. `None` if the rank does not answer.
    pub collective: Option<String>,
    pub launched: u64,
    pub most_launched: u64,
}

/// Ranks that are at the same place. In a job without ranks they are processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StackGroup {
    pub count: u32,
    pub ranks: Vec<u32>,
    pub nodes: Vec<String>,
    /// One of its processes, on the first of `nodes`.
    pub pid: u32,
    pub comm: String,
    /// The script or module that it runs, if it is an interpreter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub script: Option<String>,
    #[serde(flatten)]
    pub stack: Stack,
    pub suspect: bool,
    /// Its other processes and threads that are in the user's own code.
    pub helpers: Vec<StackGroup>,
    /// Those that are not, such as data-loader workers that wait for a task.
    pub idle_helpers: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stack {
    /// Those in the user's own code, innermost first.
    pub frames: Vec<Frame>,
    /// The library function that they have called.
    pub call: Option<String>,
    /// The frames inside that call, innermost first.
    pub library_frames: Vec<Frame>,
    /// It is in MPI, a collective or a wait for a GPU, and so may only be waiting for another rank.
    pub communicates: bool,
    /// It waits for its own GPU. That can be at any line after the collective that holds the GPU up.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub waits_for_gpu: bool,
    /// It is running, and the frames are one of the places that it passes.
    pub moving: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    /// `?` if the program has no symbol for it.
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// For native code without line numbers, such as `solver+0x11a9`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<String>,
}

impl Frame {
    /// With its number after it, the `file` of the notebook's cell that is running.
    pub const CELL: &str = "cell";
    /// The `file` of any other cell.
    pub const EARLIER_CELL: &str = "an earlier cell";
}
