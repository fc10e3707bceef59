//! Whose work is on a GPU. CUDA opens every GPU that it can see, so holding one says little.

use std::fs;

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

/// `users` are the processes that NVML lists on the GPU, if it could.
pub fn owner(users: Option<&[u32]>, job: &[u32]) -> Owner {
    let users = users.unwrap_or_default();
    if users.iter().any(|pid| job.contains(pid)) {
        return Owner::Job;
    }
    let cgroups: Option<Vec<String>> = users.iter().map(|&pid| cgroups_of(pid).filter(|_| is_client(pid))).collect();
    match cgroups.filter(|cgroups| !cgroups.is_empty()) {
        None => Owner::Unclear,
        // The job may have started the process after its own were listed.
        Some(cgroups) if job.iter().filter_map(|&pid| cgroups_of(pid)).any(|own| cgroups.contains(&own)) => Owner::Job,
        Some(_) => Owner::Others,
    }
}

/// Whether the process uses a GPU for itself. Inside a PID namespace, NVML's number can be that of any process.
fn is_client(pid: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| !name.starts_with(MPS_SERVER))
        && descriptors.filter_map(|it| fs::read_link(it.path()).ok()).any(|path| begins_with(&path, NVIDIA))
}

fn cgroups_of(pid: u32) -> Option<String> {
    fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()
}
