//! What the daemon can ask of an inspector.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::code::Samples;
use super::state::ThreadId;
use crate::evidence::RasListener;
use crate::frameworks::Frameworks;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub task: Task,
    /// The inspector becomes this user, and reads only their processes.
    pub user: u32,
    pub within: Duration,
    pub frameworks: Frameworks,
}

/// An answer that is a list has an item for each item of the task, in the same order.
#[derive(Serialize, Deserialize)]
pub enum Task {
    /// The stacks of these processes, as `Inspected`.
    Stacks(Vec<u32>),
    /// What kind of code each process's threads were sampled in, as `Vec<ProcessCode>`.
    Code(Vec<Samples>),
    /// Where these processes hold back their output, as `Vec<Buffers>`.
    Buffers(Vec<u32>),
    /// The memory of these processes, as `Vec<MemoryHashes>`.
    Memory(Vec<u32>),
    /// The states that these threads are found in, as `Vec<BTreeSet<u64>>`. It stops each of them briefly.
    Registers(Vec<ThreadId>),
    /// Which ranks NCCL says are behind, as `Vec<RankBehind>`. These are the job's processes. Asking can crash them.
    Collectives(RasListener, Vec<u32>),
    /// The threads of these JVMs, as `Vec<Result<JvmThreads, String>>`. Asking signals them, and makes them do I/O.
    Jvms(Vec<u32>),
}
