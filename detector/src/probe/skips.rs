//! Counts the reads and writes that the probes have missed. A kernel that preempts its own code does not run a program
//! on a core where a preempted task is still inside it.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use aya::Ebpf;

use crate::os::lock;
use crate::process::read_text;

/// These run so often, or for so long, that tasks are preempted inside them.
const PROGRAMS: [(&str, Sees); 5] = [
    ("vfs_write", Sees::Writes),
    ("vfs_read", Sees::Reads),
    ("page_loaded", Sees::Reads),
    ("typed_sys_exit", Sees::Both),
    ("sys_exit", Sees::Both),
];

#[derive(Clone, Copy, PartialEq)]
enum Sees {
    Reads,
    Writes,
    Both,
}

/// How many events the node has missed that may have been of each kind.
#[derive(Clone, Copy, Default)]
pub struct Misses {
    pub reads: u64,
    pub writes: u64,
}

#[derive(Clone, Default)]
pub struct Skips(Arc<Mutex<Vec<(OwnedFd, Sees)>>>);

impl Skips {
    /// Counts for those programs that are loaded now.
    pub(super) fn follow(&self, ebpf: &Ebpf) {
        let descriptor = |name| ebpf.program(name)?.fd().ok()?.as_fd().try_clone_to_owned().ok();
        *lock(&self.0) = PROGRAMS.into_iter().filter_map(|(name, sees)| Some((descriptor(name)?, sees))).collect();
    }

    pub fn misses(&self) -> Misses {
        let mut misses = Misses::default();
        for (program, sees) in lock(&self.0).iter() {
            let count = misses_of(program).unwrap_or(0);
            misses.reads += if *sees == Sees::Writes { 0 } else { count };
            misses.writes += if *sees == Sees::Reads { 0 } else { count };
        }
        misses
    }
}

/// Linux before 5.12 neither skips nor counts.
fn misses_of(program: &OwnedFd) -> Option<u64> {
    let info = read_text(format!("/proc/self/fdinfo/{}", program.as_raw_fd()))?;
    info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse().ok())
}
