//! Hooks: the raw tracepoints `signal_generate` and `cgroup_notify_frozen`. They catch the end of a suspension that
//! was too short for the daemon's samples, so that its time is not taken for silence.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;

use crate::jobs::Jobs;
use crate::kernel::{at, now_ns, pointer};

const SIGCONT: u32 = 18;

#[raw_tracepoint]
fn continued(context: RawTracePointContext) {
    if context.arg::<u32>(0) == SIGCONT {
        let mut jobs = Jobs::default();
        jobs.add_task(pointer(at!(context.arg::<u64>(2), task_cgroups)));
        mark_resumed(&mut jobs);
    }
}

#[raw_tracepoint]
fn thawed(context: RawTracePointContext) {
    if context.arg::<u32>(2) == 0 {
        let mut jobs = Jobs::default();
        jobs.add_cgroup(context.arg(0), 0);
        mark_resumed(&mut jobs);
    }
}

#[inline(always)]
fn mark_resumed(jobs: &mut Jobs) {
    let now = now_ns();
    jobs.for_each(|slot| slot.resumed_ns = now);
}
