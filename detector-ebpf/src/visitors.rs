//! Tells a container's own processes from those that enter it, such as a probe or `kubectl exec`. Its own descend from
//! the first process of its PID namespace.

use crate::kernel::{LAYOUT, at, current_task, pointer, read, supplied};
use crate::maps::slot_at;

/// A process with more ancestors than this is taken to be the container's own.
const MAX_ANCESTORS: u32 = 32;
/// A `struct upid` is a number, and then a pointer to its namespace.
const UPID_BYTES: u64 = 16;
const UPID_NAMESPACE: u64 = 8;

/// Returns 1 if the current process is a visitor in the job's PID namespace. In doubt it is not.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn is_visitor(index: u32) -> u32 {
    let Some(slot) = slot_at(index).filter(|_| supplied(&LAYOUT.task_pid) != 0) else { return 0 };
    let mut task = current_task();
    for _ in 0..MAX_ANCESTORS {
        match number_in(task, slot.pid_namespace) {
            0 => {}
            number => {
                if slot.namespace_seen == 0 {
                    slot.namespace_seen = 1;
                }
                if number == 1 {
                    return 0;
                }
            }
        }
        let parent = pointer(at!(task, task_parent));
        // The kernel's first task is its own parent.
        if parent == task {
            return slot.namespace_seen;
        }
        task = parent;
    }
    0
}

/// The ID of the task's process, if this is its innermost namespace. Otherwise zero.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn number_in(task: u64, namespace: u32) -> u32 {
    let pid = pointer(at!(pointer(at!(task, task_group_leader)), task_pid));
    let level: u32 = read(at!(pid, pid_level));
    let innermost = at!(pid, pid_numbers).wrapping_add(u64::from(level) * UPID_BYTES);
    let inode: u32 = read(at!(pointer(innermost.wrapping_add(UPID_NAMESPACE)), namespace_inode));
    if inode == namespace { read(innermost) } else { 0 }
}
