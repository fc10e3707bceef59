//! Counts the reads and writes that the probes have missed. A kernel that preempts its own code does not run a program
//! on a core where a preempted task is still inside it.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use aya::Ebpf;
use detector_core::Route;

use super::catalog::{LOOKUPS, ProbeSpec, SYS_EXIT};
use crate::os::lock;
use crate::process::read_text;

#[derive(Clone, Copy, PartialEq)]
enum Sees {
    Reads,
    Writes,
    Both,
}

impl Sees {
    /// `None` if a process's own counts say nothing of the probe's events. They count only plain writes, but bytes
    /// that are read by any route.
    fn of(probe: &ProbeSpec) -> Option<Self> {
        match (probe.name.as_str(), probe.route?) {
            (SYS_EXIT, _) => Some(Self::Both),
            ("vfs_write" | "vfs_writev", _) => Some(Self::Writes),
            _ if LOOKUPS.iter().any(|(program, _)| *program == probe.program) => None,
            (_, Route::Mmap) => (probe.program == "page_loaded").then_some(Self::Reads),
            (_, Route::ReadWrite | Route::Copy | Route::Listing | Route::Aio | Route::IoUring) => Some(Self::Reads),
            (_, Route::Sync | Route::Meta | Route::Net) => None,
        }
    }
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
    /// Counts for these probes from now on.
    pub(super) fn follow<'a>(&self, ebpf: &Ebpf, probes: impl Iterator<Item = &'a ProbeSpec>) {
        let descriptor = |name| ebpf.program(name)?.fd().ok()?.as_fd().try_clone_to_owned().ok();
        *lock(&self.0) = probes.filter_map(|probe| descriptor(probe.program).zip(Sees::of(probe))).collect();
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

#[cfg(test)]
mod tests {
    use super::super::btf::Btf;
    use super::super::{Backend, catalog};
    use super::*;

    #[test]
    fn every_probe_that_can_read_from_storage_is_followed() {
        let btf = Btf::of_running_kernel().unwrap();
        let programs = |backend, sees| -> Vec<&str> {
            catalog::of(backend, &btf).iter().filter(|it| Sees::of(it) == Some(sees)).map(|it| it.program).collect()
        };
        let reads = programs(Backend::Vfs, Sees::Reads);
        for program in ["vfs_read", "read_0", "sendfile_2", "copy_3", "copy_4", "list_9", "page_loaded"] {
            assert!(reads.contains(&program), "{program}");
        }
        assert_eq!(programs(Backend::Vfs, Sees::Writes), ["vfs_write", "write_1"]);
        assert_eq!(programs(Backend::Syscall, Sees::Both), ["typed_sys_exit"]);
    }
}
