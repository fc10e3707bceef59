//! Follows the calls that were under way when the probes were attached. fexit never sees them end, so a read that
//! has waited since a rest would pass for silence.

use std::collections::HashMap;

use detector_core::MonotonicTime;

use super::task::Thread;

const READS_AND_WRITES: [&str; 10] =
    ["read", "readv", "pread64", "preadv", "preadv2", "write", "writev", "pwrite64", "pwritev", "pwritev2"];

#[derive(Default)]
pub struct OpenCalls {
    /// The attachment that the calls are from before.
    attached: Option<MonotonicTime>,
    /// This pass is the first since then, and finds them.
    is_finding: bool,
    /// By thread. A pass moves those that are still open to `still_open`.
    open: HashMap<u32, Call>,
    still_open: HashMap<u32, Call>,
}

#[derive(Clone, Copy)]
struct Call {
    /// How many bytes its thread had moved. That grows only when a call ends with data.
    moved: Option<u64>,
    waits_for_storage: bool,
}

impl OpenCalls {
    /// `attached` is `None` if the probes rest, or miss no call.
    pub fn begin_pass(&mut self, attached: Option<MonotonicTime>) {
        let has_changed = std::mem::replace(&mut self.attached, attached) != attached;
        self.is_finding = has_changed && attached.is_some();
        if has_changed {
            self.open.clear();
        }
    }

    pub fn see(&mut self, thread: &Thread, waits_for_storage: bool) {
        let moved = || thread.counters().map(|counters| counters.moved);
        if self.is_finding {
            // A runnable thread does not show its call.
            let may_move_data = thread.call.as_ref().is_none_or(|call| READS_AND_WRITES.contains(&call.name));
            if may_move_data || waits_for_storage {
                self.still_open.insert(thread.tid, Call { moved: moved(), waits_for_storage });
            }
        } else if let Some(&call) = self.open.get(&thread.tid)
            && call.moved == moved()
            && (waits_for_storage || !call.waits_for_storage)
        {
            self.open.remove(&thread.tid);
            self.still_open.insert(thread.tid, call);
        }
    }

    /// Returns whether a call may have ended since the pass before. Nothing is known of the time before the first.
    pub fn end_pass(&mut self) -> bool {
        let ended = std::mem::replace(&mut self.open, std::mem::take(&mut self.still_open));
        self.is_finding || !ended.is_empty()
    }
}
