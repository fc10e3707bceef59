//! The clock that `timeout` limits. It measures only silence that was observed and had no excuse.

use std::time::Duration;

use crate::MonotonicTime;
use crate::mutation::Safeguard;

/// The probes stamp once a tick, so the last I/O can be a little later than its stamp. A tick is at most 10 ms, and a
/// virtual machine can deliver one late.
pub const STAMP_SLACK: Duration = Duration::from_millis(40);

/// Everything besides progress that restarts the clock.
#[derive(Clone, Copy, Debug)]
pub enum Restart {
    /// The job is paused, suspended or without a process, here or on another node. Or the probes are detached.
    Excused,
    /// It has been thawed or continued.
    Resumed,
    ProbesAttached,
    /// The daemon stood still.
    Lapse,
    /// An outage or a fault of the probes is over.
    NodeRecovered,
    /// A mount was slow enough to have caused the silence.
    SlowMount,
    /// As on `arm`. Otherwise silence from the restrained time would kill at once.
    BecameLethal,
    /// What was unknown is known, or another node no longer holds off the kill.
    DoubtEnded,
    /// The new policy could bring a verdict sooner, or counts other I/O.
    PolicyChanged,
    /// This node begins to decide, or decides by other nodes than before.
    RoleChanged,
    /// Nodes that are gone cannot say when the job last made progress there.
    NodesReplaced,
    /// The probes have only just been told of the job's cgroup, or of a name that matches its target. Or a call has
    /// ended that began before they were attached.
    MissedProgress,
    /// Repeats have ended a reported silence, and have to last a whole timeout of their own.
    RepeatsBegan,
    /// A step that was allowed a longer silence has begun or ended.
    StepChanged,
    /// A wait for storage is over.
    Unblocked,
    /// The verdict was dropped or has given way to another, and the job is judged anew.
    VerdictDropped,
}

impl Restart {
    /// Always true, except where the simulation does without a safeguard.
    pub fn is_heeded(self) -> bool {
        let safeguard = match self {
            Self::Resumed => Safeguard::Suspension,
            Self::ProbesAttached => Safeguard::DetachedProbes,
            Self::Lapse => Safeguard::Lapse,
            Self::NodeRecovered => Safeguard::NodeRecovery,
            Self::SlowMount => Safeguard::SlowMount,
            Self::BecameLethal => Safeguard::RestraintEnd,
            Self::PolicyChanged => Safeguard::PolicyChange,
            Self::RoleChanged => Safeguard::RoleChange,
            Self::NodesReplaced => Safeguard::Replacement,
            Self::MissedProgress => Safeguard::MissedProgress,
            Self::RepeatsBegan => Safeguard::SilenceEnd,
            Self::StepChanged => Safeguard::StepEnd,
            Self::Excused | Self::DoubtEnded | Self::Unblocked | Self::VerdictDropped => return true,
        };
        safeguard.is_on()
    }
}

/// Tells one silence from the next, so that the owner hears of each only once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SilenceId(u64);

#[derive(Clone, Debug)]
pub struct Clock {
    silent_since: MonotonicTime,
    /// When the observed wait for the first output began. `launch-timeout` limits it.
    launching_since: MonotonicTime,
    last_progress: MonotonicTime,
    /// It is later than `silent_since` while a restart waits for a verdict to end.
    last_restart: MonotonicTime,
    /// Stamps up to this time have been taken in, or are to be disregarded.
    last_stamp: MonotonicTime,
    has_recovered: bool,
    silence: SilenceId,
}

impl Clock {
    pub fn starting_at(now: MonotonicTime) -> Self {
        Self {
            silent_since: now,
            launching_since: now,
            last_progress: MonotonicTime::default(),
            last_restart: now,
            last_stamp: MonotonicTime::default(),
            has_recovered: false,
            silence: SilenceId::default(),
        }
    }

    pub fn silent_since(&self) -> MonotonicTime {
        self.silent_since
    }

    pub fn launching_since(&self) -> MonotonicTime {
        self.launching_since
    }

    /// On this node.
    pub fn last_progress(&self) -> MonotonicTime {
        self.last_progress
    }

    pub fn last_restart(&self) -> MonotonicTime {
        self.last_restart
    }

    pub fn last_stamp(&self) -> MonotonicTime {
        self.last_stamp
    }

    pub fn silence(&self) -> SilenceId {
        self.silence
    }

    /// Leaves the wait for the first output running, since a job that only reads has not launched.
    pub fn progress(&mut self, at: MonotonicTime) {
        self.progress_elsewhere(at);
        self.last_progress = self.last_progress.max(at);
        self.note_recovery();
    }

    pub fn progress_elsewhere(&mut self, at: MonotonicTime) {
        self.silent_since = self.silent_since.max(at);
    }

    pub fn restart(&mut self, at: MonotonicTime) {
        if at > self.silent_since {
            self.begin_new_silence();
        }
        self.restart_later(at);
        self.move_to(at);
    }

    /// For while the job has a verdict. A reported stall lasts until real progress, so its clock runs on.
    pub fn restart_later(&mut self, at: MonotonicTime) {
        self.last_restart = self.last_restart.max(at);
    }

    /// Makes the restarts that were put off.
    pub fn catch_up(&mut self) {
        self.move_to(self.last_restart);
    }

    fn move_to(&mut self, at: MonotonicTime) {
        self.silent_since = self.silent_since.max(at);
        self.restart_launch(at);
    }

    pub fn restart_launch(&mut self, at: MonotonicTime) {
        self.launching_since = self.launching_since.max(at);
    }

    /// Leaves the time from `since` until now out of the silence.
    pub fn skip(&mut self, since: MonotonicTime, now: MonotonicTime) {
        self.silent_since = self.silent_since + now.since(self.silent_since.max(since));
        self.launching_since = now;
        self.restart_later(self.silent_since);
    }

    pub fn set_last_stamp(&mut self, at: MonotonicTime) {
        self.last_stamp = at;
    }

    /// The I/O so far is not the job's own doing.
    pub fn disregard_io_until(&mut self, now: MonotonicTime) {
        self.last_stamp = now;
        self.has_recovered = false;
    }

    /// Something has happened that ends a warning or a report.
    pub fn note_recovery(&mut self) {
        self.has_recovered = true;
    }

    /// Whether that was noted since the last call.
    pub fn take_recovery(&mut self) -> bool {
        if self.has_recovered {
            self.begin_new_silence();
        }
        std::mem::take(&mut self.has_recovered)
    }

    pub fn begin_new_silence(&mut self) {
        self.silence.0 += 1;
    }
}
