//! Follows the calls that were under way when the probes were attached. fexit never sees them end, so a read that
//! has waited since a rest would pass for silence.

use std::collections::HashMap;

use detector_core::MonotonicTime;

use super::task::{Counters, Thread};

const READS_AND_WRITES: [&str; 10] =
    ["read", "readv", "pread64", "preadv", "preadv2", "write", "writev", "pwrite64", "pwritev", "pwritev2"];

#[derive(Default)]
pub struct OpenCalls {
    /// The attachment that the calls are from before.
    attached: Option<MonotonicTime>,
    /// This pass is the first since then, and finds them.
    is_finding: bool,
    /// A job that has had no thread here has had no call.
    has_seen_thread: bool,
    /// The last pass may have left out a thread that has such a call, so they have to be found again.
    has_lost_track: bool,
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
        self.is_finding = (has_changed || self.has_lost_track) && attached.is_some();
        if self.is_finding || has_changed {
            self.open.clear();
        }
    }

    /// `counters` are the thread's, if this pass has read them already.
    pub fn see(&mut self, thread: &Thread, counters: Option<Counters>, waits_for_storage: bool) {
        self.has_seen_thread = true;
        let moved = || counters.or_else(|| thread.counters()).map(|counters| counters.moved);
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
    /// An incomplete pass says no: it is a doubt of its own, which must lead to a report and not restart the clock for ever.
    pub fn end_pass(&mut self, is_complete: bool) -> bool {
        let ended = std::mem::replace(&mut self.open, std::mem::take(&mut self.still_open));
        let may_have_missed = (self.is_finding && self.has_seen_thread) || !ended.is_empty();
        self.has_lost_track = (self.is_finding || may_have_missed) && !is_complete;
        may_have_missed && is_complete
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system_call::SystemCall;

    #[test]
    fn a_job_without_threads_has_missed_no_call() {
        let mut calls = OpenCalls::default();
        calls.begin_pass(Some(MonotonicTime(1)));
        assert!(!calls.end_pass(true));
    }

    #[test]
    fn the_first_complete_pass_after_each_attachment_may_have_missed_a_call() {
        let (mut calls, call) = (OpenCalls::default(), Some(SystemCall { name: "pause", arguments: [0; 6] }));
        let thread = Thread { pid: 1, tid: 1, name: String::new(), state: 'S', cpu_ticks: 0, call, stack: Vec::new() };
        let passes =
            [(Some(1), true), (Some(1), true), (None, true), (Some(9), false), (Some(9), true), (Some(9), true)];
        let found = passes.map(|(attached, is_complete)| {
            calls.begin_pass(attached.map(MonotonicTime));
            calls.see(&thread, None, false);
            calls.end_pass(is_complete)
        });
        assert_eq!(found, [true, false, false, false, true, false]);
    }
}
