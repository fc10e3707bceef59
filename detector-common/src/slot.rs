use crate::Comm;
use crate::queue::Queues;
use crate::tap::Tap;

/// One job's entry in the shared array. Times are `CLOCK_MONOTONIC` nanoseconds, and zero means never.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Slot {
    /// Set by the daemon: the activity bits that count.
    pub counts: u32,
    /// Set by the daemon: `slot_flag` bits.
    pub flags: u32,
    /// Set by the daemon: the index of the job's name filter, or zero for none.
    pub filter: u32,
    /// Non-zero once a process that matches `target` has done I/O.
    pub target_seen: u32,
    /// The tick of `last`, so that all cores together store about once a tick.
    pub tick: u64,
    /// The first of the present run of ticks that all saw progress.
    pub burst_tick: u64,
    /// The first progress since the daemon cleared this field: the end of a gap.
    pub first_ns: u64,
    /// The first write or output.
    pub output_ns: u64,
    /// When the job was last thawed or continued.
    pub resumed_ns: u64,
    pub last: Stamp,
    pub failure: Failure,
    /// Set by the daemon: the inode of a PID namespace. Only its first process and that one's descendants count.
    pub pid_namespace: u32,
    /// Non-zero once a process has been found in it, which shows that the kernel's namespaces are read correctly.
    pub namespace_seen: u32,
    pub tap: Tap,
    pub queues: Queues,
}

// Whole cache lines, so that jobs share none.
const _: () = assert!(size_of::<Slot>() == 320);

pub mod slot_flag {
    pub const USE_DEFAULT_IGNORE: u32 = 1 << 0;
    pub const HAS_TARGET: u32 = 1 << 1;
    /// A `launch-timeout` is running, so a read must not hide a write in the same tick.
    pub const AWAITS_OUTPUT: u32 = 1 << 2;
    /// Marks the self-test's slot: every event is stamped, whoever caused it.
    pub const SELF_TEST: u32 = 1 << 3;
    /// In slot 0: a cgroup of the v1 freezer has been watched.
    pub const WATCHES_FREEZER: u32 = 1 << 4;
    /// In slot 0: the thread named in `last.comm` is proving the probes. Its events are stamped there and nowhere else.
    pub const PROVING: u32 = 1 << 5;
    /// The job has patterns to match, so all its output goes to its queues.
    pub const MATCHES_LINES: u32 = 1 << 6;
    /// The site does not let the daemon read what jobs write.
    pub const HIDES_TEXT: u32 = 1 << 7;
    /// Some of the job's output goes over a socket: from a Jupyter kernel, or to wandb's service.
    pub const HAS_RELAY: u32 = 1 << 8;
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Stamp {
    pub ns: u64,
    pub pid: u32,
    pub activity: u32,
    pub comm: Comm,
}

/// The last I/O call that failed.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Failure {
    pub ns: u64,
    pub pid: u32,
    pub errno: u16,
    /// A `Verb`.
    pub verb: u16,
    pub comm: Comm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Verb {
    Read,
    Write,
    Copy,
    Sync,
}
