//! Probes: the raw tracepoints `flock_lock_inode`, `fcntl_setlk`, `inet_sock_set_state` and `sched_process_exit`. They
//! show what a job waits for where its threads do not: a lock or a server that it keeps trying, and a worker that has died.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use detector_common::activity::{DEATH, POLL};

use crate::event::EAGAIN;
use crate::jobs::stamp_task;
use crate::kernel::{at, current_task, pointer, read};
use crate::stamp::audience_of;
use crate::tap::contacts;

const EACCES: i64 = 13;
const TCP_SYN_SENT: u32 = 2;
/// The signals of a crash and of the OOM killer: ILL, ABRT, BUS, FPE, KILL and SEGV.
const FATAL_SIGNALS: u64 = 1 << 4 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 9 | 1 << 11;

/// Calls `tell` with each job of the current task that wants to know. These events are rare, and skip the caches.
#[inline(always)]
fn for_each_job(activity: u32, tell: impl Fn(u32) -> u32) {
    for index in audience_of(stamp_task(pointer(at!(current_task(), task_cgroups)), activity, 0), activity).slots() {
        if index != 0 {
            tell(index);
        }
    }
}

#[inline(always)]
fn lock_tried(context: &RawTracePointContext) {
    let error = -i64::from(context.arg::<i32>(2));
    if error == EAGAIN || error == EACCES {
        for_each_job(POLL, |index| contacts::refused_lock(index, context.arg(0)));
    }
}

#[raw_tracepoint]
fn flock_tried(context: RawTracePointContext) {
    lock_tried(&context);
}

#[raw_tracepoint]
fn record_lock_tried(context: RawTracePointContext) {
    lock_tried(&context);
}

#[raw_tracepoint]
fn connecting(context: RawTracePointContext) {
    if context.arg::<u32>(2) == TCP_SYN_SENT {
        for_each_job(POLL, |index| contacts::connecting(index, context.arg(0)));
    }
}

#[raw_tracepoint]
fn exiting(_context: RawTracePointContext) {
    let task = current_task();
    let signal = read::<u32>(at!(task, task_exit_code)) & 0x7f;
    if signal < u64::BITS && FATAL_SIGNALS >> signal & 1 != 0 && pointer(at!(task, task_group_leader)) == task {
        for_each_job(DEATH, |index| contacts::death(index, signal));
    }
}
