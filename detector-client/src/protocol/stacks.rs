//! Where a job's processes are in their code. This is its owner's, and so is in no event, log or metric.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stacks {
    /// The suspects come first, and then the largest.
    pub groups: Vec<StackGroup>,
    /// Ranks that the job should have, and that have no process.
    pub missing_ranks: Vec<u32>,
    /// What could not be read or did not fit, for a person to read.
    pub left_out: Vec<String>,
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
