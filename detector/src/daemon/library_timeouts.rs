//! The timeouts that a job's processes have asked for through the C library.
//!
//! They stay on their node, like a step's timeout, and the longest holds. So one rank cannot cut another's long phase short.

use std::time::Duration;

use detector_client::duration::LONGEST;
use detector_client::policy::{Key, SHORTEST_TIMEOUT};
use serde::{Deserialize, Serialize};

use crate::cluster::{ChangeTime, Changes};
use crate::process::process_name;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LibraryTimeouts {
    #[serde(rename = "library_timeout")]
    longest: Option<Duration>,
    /// By process ID. That of a process which has ended holds until another one calls.
    #[serde(rename = "library_callers")]
    callers: Vec<(u32, Duration)>,
    #[serde(rename = "library_timeout_at")]
    last_call: ChangeTime,
    /// The job's timeout on all nodes at the last call.
    #[serde(rename = "library_shared_timeout")]
    shared_at_last_call: Duration,
}

impl LibraryTimeouts {
    pub const fn last_call(&self) -> ChangeTime {
        self.last_call
    }

    /// `shared` is the job's timeout on all nodes. A `set` that lowers it takes the place of what was asked for before,
    /// and so does one that is longer than that.
    pub fn in_force(&self, shared: Duration, changes: &Changes) -> Option<Duration> {
        let longest = self.longest?;
        let was_set_since = changes.time_of(Key::Timeout) > self.last_call;
        let is_replaced = was_set_since && (shared < self.shared_at_last_call || shared > longest);
        (!is_replaced).then(|| longest.clamp(SHORTEST_TIMEOUT, LONGEST))
    }

    pub fn ask(&mut self, pid: u32, timeout: Duration, shared: Duration, changes: &Changes, now: ChangeTime) {
        if self.in_force(shared, changes).is_none() {
            self.callers.clear();
        }
        self.callers.retain(|&(other, _)| other != pid && process_name(other).is_some());
        self.callers.push((pid, timeout));
        self.longest = self.callers.iter().map(|&(_, timeout)| timeout).max();
        self.last_call = now.max(changes.time_of(Key::Timeout));
        self.shared_at_last_call = shared;
    }
}
