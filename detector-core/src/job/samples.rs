//! What the samples of a job's processes have shown so far.

use std::time::Duration;

use crate::{AsyncIo, MonotonicTime, Presence, Sample, StorageWait};

/// A wait must be seen in this many samples in a row, so that a passing call does not excuse a hang.
const SIGHTINGS_FOR_BLOCKED: u32 = 3;

#[derive(Clone, Debug)]
pub struct Samples {
    pub is_running: bool,
    /// One is to be taken even if the job is making progress.
    pub is_wanted: bool,
    /// When the newest finished one was ordered.
    pub started: MonotonicTime,
    pub finished: MonotonicTime,
    pub cost: Duration,

    pub presence: Presence,
    /// Why the newest one is incomplete.
    pub problem: Option<String>,
    pub has_remote_shell: bool,
    pub is_being_prepared: bool,
    /// From all samples so far.
    pub async_io: AsyncIo,
    pub wait: Wait,
    /// The first output may have gone unseen before this time. Only a later sample can tell.
    pub launch_in_doubt: Option<MonotonicTime>,
    /// More names match `target` than the probes can be told, so some of its I/O goes unseen.
    pub target_overflows: bool,
}

/// The job's present wait for storage or memory.
#[derive(Clone, Debug)]
pub struct Wait {
    /// In how many samples in a row it has been seen.
    sightings: u32,
    pub first_seen: MonotonicTime,
    /// When a sample last showed no wait.
    pub last_clear: MonotonicTime,
    /// The I/O that is waited for would be progress.
    pub is_counted: bool,
}

impl Samples {
    pub fn none_yet(now: MonotonicTime) -> Self {
        Self {
            is_running: false,
            is_wanted: true,
            started: MonotonicTime::default(),
            finished: MonotonicTime::default(),
            cost: Duration::ZERO,
            presence: Presence::Empty,
            problem: None,
            has_remote_shell: false,
            is_being_prepared: false,
            async_io: AsyncIo::default(),
            wait: Wait { sightings: 0, first_seen: now, last_clear: now, is_counted: false },
            launch_in_doubt: Some(now),
            target_overflows: false,
        }
    }

    /// Takes in the readings that hold even if a stamp has come since.
    pub fn record(&mut self, sample: &Sample, now: MonotonicTime) {
        (self.is_running, self.started, self.finished, self.cost) = (false, sample.started, now, sample.cost);
        self.problem = sample.why_unknown().map(String::from);
        self.has_remote_shell = sample.launchers.known().is_some_and(|it| it.remote_shell);
        self.is_being_prepared = sample.is_being_prepared.is_true();
        self.async_io.add(sample.async_io.known().copied().unwrap_or_default());
    }
}

impl Wait {
    pub fn add_sighting(&mut self, wait: StorageWait, now: MonotonicTime) {
        if self.sightings == 0 {
            (self.first_seen, self.is_counted) = (now, false);
        }
        self.sightings = self.sightings.saturating_add(1);
        self.is_counted |= wait == StorageWait::Counted;
    }

    pub fn confirm_if_seen(&mut self) {
        if self.is_seen() {
            self.sightings = self.sightings.max(SIGHTINGS_FOR_BLOCKED);
        }
    }

    /// Returns whether it had lasted long enough to make the job `blocked`.
    pub fn end(&mut self) -> bool {
        std::mem::take(&mut self.sightings) >= SIGHTINGS_FOR_BLOCKED
    }

    pub fn is_seen(&self) -> bool {
        self.sightings > 0
    }

    pub fn is_confirmed(&self) -> bool {
        self.sightings >= SIGHTINGS_FOR_BLOCKED
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.is_seen() && !self.is_confirmed()
    }
}
