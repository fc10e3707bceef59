//! Whose work is on a GPU. CUDA opens every GPU that it can see, so holding one says little.

use std::fs;

use super::history::Interval;
use super::{NVIDIA, begins_with};

/// The short name of the server that runs kernels on behalf of other processes.
const MPS_SERVER: &str = "nvidia-cuda-mps";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    /// Perhaps together with others. NVML's figures for single processes are too unreliable to divide the work.
    Job,
    Others,
    Unclear,
}

/// `job` are its processes at both ends of the interval, and `has_only_clients` is from `are_clients`.
pub fn owner(interval: &Interval, job: &[u32], has_only_clients: bool) -> Owner {
    if interval.pids.iter().chain(&interval.pids_before).any(|pid| job.contains(pid)) {
        Owner::Job
    } else if has_only_clients && !interval.has_gap {
        Owner::Others
    } else {
        Owner::Unclear
    }
}

/// Whether there are processes, and each uses a GPU for itself. Inside a PID namespace, NVML's number can be that of
/// any process.
pub fn are_clients(pids: &[u32]) -> bool {
    !pids.is_empty() && pids.iter().all(|&pid| is_client(pid))
}

fn is_client(pid: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| !name.starts_with(MPS_SERVER))
        && descriptors.filter_map(|it| fs::read_link(it.path()).ok()).any(|path| begins_with(&path, NVIDIA))
}
