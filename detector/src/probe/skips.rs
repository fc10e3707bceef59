//! Counts the writes that the probes have missed. A kernel that preempts its own code does not run a program
//! on a core where a preempted task is still inside it.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use aya::Ebpf;

use crate::os::lock;
use crate::process::read_text;

/// These copy a job's text, and so run for long enough to be preempted often.
const WRITE_PROGRAMS: [&str; 3] = ["vfs_write", "typed_sys_exit", "sys_exit"];

#[derive(Clone, Default)]
pub struct Skips(Arc<Mutex<Vec<OwnedFd>>>);

impl Skips {
    /// Counts for those programs that are loaded now.
    pub(super) fn follow(&self, ebpf: &Ebpf) {
        let descriptor = |name| ebpf.program(name)?.fd().ok()?.as_fd().try_clone_to_owned().ok();
        *lock(&self.0) = WRITE_PROGRAMS.into_iter().filter_map(descriptor).collect();
    }

    /// Linux before 5.12 neither skips nor counts.
    pub fn total(&self) -> u64 {
        let count = |program: &OwnedFd| {
            let info = read_text(format!("/proc/self/fdinfo/{}", program.as_raw_fd()))?;
            info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse::<u64>().ok())
        };
        lock(&self.0).iter().filter_map(count).sum()
    }
}
