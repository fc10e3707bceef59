//! Lines that match `fatal`, on this node and on the job's others.

use crate::MonotonicTime;
use crate::mutation::Safeguard;

#[derive(Clone, Debug)]
pub struct FatalLines {
    /// The line that awaits its verdict.
    pending: Option<MonotonicTime>,
    /// The newest line on this node that counted.
    last_here: Option<MonotonicTime>,
    /// Lines up to this time have been dealt with. While one is pending, this is the time of the newest.
    settled_until: MonotonicTime,
}

impl FatalLines {
    pub fn heeded_after(at: MonotonicTime) -> Self {
        Self { pending: None, last_here: None, settled_until: at }
    }

    pub fn pending(&self) -> Option<MonotonicTime> {
        self.pending
    }

    pub fn last_here(&self) -> Option<MonotonicTime> {
        self.last_here
    }

    /// A line is too old if it came before a pause ended, before the watch began, or before the last report of one.
    pub fn is_news(&self, at: MonotonicTime, is_paused: bool) -> bool {
        !Safeguard::OldFatalLine.when(is_paused || at <= self.settled_until) && Some(at) != self.last_here
    }

    /// A follower only passes the line on.
    pub fn take(&mut self, at: MonotonicTime, is_here: bool, awaits_verdict: bool) {
        self.settled_until = at;
        if is_here {
            self.last_here = Some(at);
        }
        if awaits_verdict {
            self.pending.get_or_insert(at);
        }
    }

    /// Forgets the lines so far, and heeds none until then.
    pub fn settle(&mut self, until: MonotonicTime) {
        *self = Self::heeded_after(self.settled_until.max(until));
    }

    /// A pause on any node covers the lines of all. Returns whether it covers the newest.
    pub fn take_pause_elsewhere(&mut self, ended: MonotonicTime) -> bool {
        let covers_all = ended >= self.settled_until;
        if covers_all {
            self.settle(ended);
        }
        covers_all
    }
}
