//! When a job's processes are sampled, and what the samples have shown so far.

use std::time::Duration;

use crate::mutation::Safeguard;
use crate::{AsyncIo, MonotonicTime, Presence, Reading, Sample, StorageWait};

/// A wait must be seen in this many samples in a row, so that a passing call does not excuse a hang.
const SAMPLES_FOR_BLOCKED: u32 = 3;

#[derive(Clone, Debug)]
pub struct Samples {
    is_running: bool,
    /// One is to be taken even if the job is making progress.
    is_wanted: bool,
    /// The newest one has left a measurement of work running.
    measures_work: bool,
    /// When the newest finished one was ordered.
    started: MonotonicTime,
    finished: MonotonicTime,
    cost: Duration,
    actions_ended: MonotonicTime,
    /// When an action's debugger last let go of the job.
    debugger_left: MonotonicTime,

    presence: Presence,
    /// Why the newest one is incomplete.
    problem: Option<String>,
    has_remote_shell: bool,
    is_being_prepared: bool,
    /// From all samples so far.
    async_io: AsyncIo,
    /// The first output may have gone unseen before this time. Only a later sample can tell.
    launch_in_doubt: Option<MonotonicTime>,
}

impl Samples {
    pub fn none_yet(now: MonotonicTime) -> Self {
        Self {
            is_running: false,
            is_wanted: true,
            measures_work: false,
            started: MonotonicTime::default(),
            finished: MonotonicTime::default(),
            cost: Duration::ZERO,
            actions_ended: MonotonicTime::default(),
            debugger_left: MonotonicTime::default(),
            presence: Presence::Empty,
            problem: None,
            has_remote_shell: false,
            is_being_prepared: false,
            async_io: AsyncIo::default(),
            launch_in_doubt: Some(now),
        }
    }

    pub fn is_running(&self) -> bool {
        self.is_running
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    pub fn measures_work(&self) -> bool {
        self.measures_work
    }

    pub fn started(&self) -> MonotonicTime {
        self.started
    }

    pub fn finished(&self) -> MonotonicTime {
        self.finished
    }

    pub fn cost(&self) -> Duration {
        self.cost
    }

    pub fn actions_ended(&self) -> MonotonicTime {
        self.actions_ended
    }

    pub fn debugger_left(&self) -> MonotonicTime {
        self.debugger_left
    }

    pub fn presence(&self) -> Presence {
        self.presence
    }

    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    pub fn has_remote_shell(&self) -> bool {
        self.has_remote_shell
    }

    pub fn is_being_prepared(&self) -> bool {
        self.is_being_prepared
    }

    pub fn async_io(&self) -> AsyncIo {
        self.async_io
    }

    pub fn doubts_launch(&self) -> bool {
        self.launch_in_doubt.is_some()
    }

    /// Whether the next sample shows I/O through a mapping after `stamp`. That makes no call for the probes to see.
    pub fn shows_mapped_io_since(&self, stamp: MonotonicTime, next: &Sample) -> bool {
        // Pages that came before the last stamp are old news, and a debugger maps pages into the job that it inspects.
        let is_new = self.started >= stamp.max(self.debugger_left);
        Safeguard::MappedPages.when(next.mapped_more.is_true() && is_new)
    }

    pub fn want_one(&mut self) {
        self.is_wanted = true;
    }

    /// Returns false if one is under way already.
    pub fn start_one(&mut self, measures_work: bool) -> bool {
        if self.is_running {
            return false;
        }
        self.is_running = true;
        self.is_wanted = false;
        self.measures_work = measures_work;
        true
    }

    /// Takes in the readings that hold even if a stamp has come since. Returns whether they show a missed first output.
    pub fn record(&mut self, sample: &Sample, now: MonotonicTime) -> bool {
        self.is_running = false;
        self.started = sample.started;
        self.finished = now;
        self.cost = sample.cost;
        self.problem = sample.why_unknown().map(String::from);
        self.has_remote_shell = sample.launchers.known().is_some_and(|it| it.remote_shell);
        self.is_being_prepared = sample.is_being_prepared.is_true();
        self.async_io.add(sample.async_io.known().copied().unwrap_or_default());
        match (&sample.has_written, self.launch_in_doubt) {
            (&Reading::Known(has_written), Some(until)) if sample.started >= until => {
                self.launch_in_doubt = None;
                has_written
            }
            _ => false,
        }
    }

    pub fn doubt_launch(&mut self, until: MonotonicTime) {
        self.launch_in_doubt = Some(until);
        self.want_one();
    }

    pub fn set_presence(&mut self, presence: Presence) {
        self.presence = presence;
    }

    pub fn note_actions(&mut self, now: MonotonicTime) {
        self.actions_ended = now;
    }

    pub fn note_debugger(&mut self, now: MonotonicTime) {
        self.debugger_left = now;
    }
}

/// Stands in for a sample that does not return. Reading `/proc` takes locks that a task holds while it waits for storage,
/// so this is taken for such a wait.
pub fn stuck_sample(now: MonotonicTime) -> Sample {
    let sample = Sample { presence: Reading::Known(Presence::Active), work: None, ..Sample::empty(now) };
    if !Safeguard::StuckSample.is_on() {
        return sample;
    }
    let why = "reading one of them in /proc does not return";
    Sample {
        presence: Reading::Unknown(why.into()),
        has_written: Reading::Unknown(why.into()),
        storage_wait: Reading::Known(StorageWait::Counted),
        ..sample
    }
}

/// The job's present wait for storage or memory.
#[derive(Clone, Debug)]
pub struct Wait {
    /// In how many samples in a row it has been seen.
    times_seen: u32,
    first_seen: MonotonicTime,
    /// When a sample last showed no wait.
    last_clear: MonotonicTime,
    /// The I/O that is waited for would be progress.
    is_counted: bool,
}

impl Wait {
    pub fn none(now: MonotonicTime) -> Self {
        Self { times_seen: 0, first_seen: now, last_clear: now, is_counted: false }
    }

    pub fn is_seen(&self) -> bool {
        self.times_seen > 0
    }

    pub fn is_confirmed(&self) -> bool {
        self.times_seen >= SAMPLES_FOR_BLOCKED
    }

    pub fn is_unconfirmed(&self) -> bool {
        self.is_seen() && !self.is_confirmed()
    }

    pub fn first_seen(&self) -> MonotonicTime {
        self.first_seen
    }

    pub fn last_clear(&self) -> MonotonicTime {
        self.last_clear
    }

    pub fn is_counted(&self) -> bool {
        self.is_counted
    }

    pub fn see(&mut self, wait: StorageWait, now: MonotonicTime) {
        if !self.is_seen() {
            self.first_seen = now;
            self.is_counted = false;
        }
        self.times_seen = self.times_seen.saturating_add(1);
        self.is_counted |= wait == StorageWait::Counted;
    }

    pub fn see_none(&mut self, now: MonotonicTime) {
        self.last_clear = now;
    }

    pub fn confirm_if_seen(&mut self) {
        if self.is_seen() {
            self.times_seen = self.times_seen.max(SAMPLES_FOR_BLOCKED);
        }
    }

    /// Returns whether it had lasted long enough to make the job `blocked`.
    pub fn end(&mut self) -> bool {
        let was_confirmed = self.is_confirmed();
        self.times_seen = 0;
        was_confirmed
    }
}
