//! The times from which a job's silence is measured.

use std::time::Duration;

use crate::MonotonicTime;

/// The probes stamp once a tick, so the last I/O can be a little later than its stamp. A tick is at most 10 ms, and a
/// virtual machine can deliver one late.
pub(super) const STAMP_SLACK: Duration = Duration::from_millis(40);

#[derive(Clone, Debug)]
pub struct Clocks {
    /// When the observed silence began. This is "the clock" that `timeout` limits.
    pub silence: MonotonicTime,
    /// When the observed wait for the first output began. `launch-timeout` limits it.
    pub launch: MonotonicTime,
    pub last_progress: MonotonicTime,
    /// When the clocks last had a reason to restart. They do not while a stall stands reported.
    pub last_restart: MonotonicTime,
    /// Stamps up to this time have been taken in, or are to be disregarded.
    pub last_stamp: MonotonicTime,
    /// There has been progress since the last step.
    pub progressed: bool,
    /// The probes were detached at the last step.
    pub probes_detached: bool,
    /// When the probes were last attached, or the node last recovered from a fault.
    pub trusted_since: MonotonicTime,
}

impl Clocks {
    /// Progress can set a clock to a time before the last restart, which may not have been observed.
    pub fn start_no_earlier_than_last_restart(&mut self) {
        self.restart(self.last_restart);
    }

    pub fn starting_at(now: MonotonicTime) -> Self {
        Self {
            silence: now,
            launch: now,
            last_progress: MonotonicTime::default(),
            last_restart: now,
            last_stamp: MonotonicTime::default(),
            progressed: false,
            probes_detached: false,
            trusted_since: now,
        }
    }

    pub fn restart(&mut self, at: MonotonicTime) {
        self.silence = self.silence.max(at);
        self.launch = self.launch.max(at);
    }

    /// Leaves the launch clock running, since a job that only reads has not launched.
    pub fn note_progress(&mut self, at: MonotonicTime) {
        self.silence = self.silence.max(at);
        self.last_progress = self.last_progress.max(at);
        self.progressed = true;
    }
}
