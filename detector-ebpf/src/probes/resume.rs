//! Probes: the raw tracepoints `signal_generate` and `cgroup_notify_frozen`. They catch the end of a suspension that
//! was too short for the daemon's samples, so that its time is not taken for silence.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::jobs::{stamp_cgroup, stamp_task};
use crate::kernel::{at, pointer};
use crate::stamp::RESUMED;

const SIGCONT: u32 = 18;

#[raw_tracepoint]
fn continued(context: RawTracePointContext) {
    if context.arg::<u32>(0) == SIGCONT {
        stamp_task(pointer(at!(context.arg::<u64>(2), task_cgroups)), RESUMED, 0);
    }
}

#[raw_tracepoint]
fn thawed(context: RawTracePointContext) {
    if context.arg::<u32>(2) == 0 {
        stamp_cgroup(context.arg(0), 0, RESUMED, 0, 0);
    }
}
