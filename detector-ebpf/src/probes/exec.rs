//! Probe: the raw tracepoint `sched_process_exec`. Every run of a program reads the same libraries, so only its
//! arguments show whether it is new.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use detector_common::activity::EXEC;

use crate::jobs::stamp_task;
use crate::kernel::{at, current_task, pointer};
use crate::stamp::audience_of;
use crate::tap;

#[raw_tracepoint]
fn program_started(_context: RawTracePointContext) {
    let subscribers = audience_of(stamp_task(pointer(at!(current_task(), task_cgroups)), EXEC, 0), EXEC);
    if !subscribers.is_empty() {
        tap::exec(subscribers.0);
    }
}
