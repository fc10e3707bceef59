//! Reads one job's queues, and passes its lines to its patterns.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use detector_client::policy::Policy;
use detector_client::protocol::Output;
use detector_common::queue::QUEUES_PER_JOB;
use detector_core::MonotonicTime;
use nix::time::{ClockId, clock_gettime};

use super::cells::Cells;
use super::lines::UNFINISHED_AFTER;
use super::patterns::{Matches, Patterns};
use crate::os::{self, lock};
use crate::probe::{Popped, QueueReader};

const TURN: Duration = Duration::from_millis(2);
/// The cells that are read between two looks at the clock.
const CELLS_AT_A_TIME: usize = 64;
/// A job may use a tenth of a processor, and save up this much for a burst. Beyond that its text waits in its queues.
const SHARE_OF_PROCESSOR: u32 = 10;
const MAX_SAVED: Duration = Duration::from_secs(5);
/// The pause of `catch_up` while the job has used up its time.
const PAUSE: Duration = Duration::from_millis(20);

/// When a job needs its next turn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    Now,
    Soon,
    WhenRung,
}

pub struct JobText {
    reader: Mutex<Reader>,
    /// Held while waiting for `reader`. A thread that takes turn after turn could otherwise keep the engine out.
    turnstile: Mutex<()>,
    /// The engine reads this at every scan, and must not wait for a pattern to be matched.
    found: Mutex<Found>,
}

/// When each thing last happened. Zero stands for never.
#[derive(Clone, Copy, Default)]
pub struct Found {
    pub matches: Matches,
    /// The first text after the last that was overwritten before it could be read.
    pub last_loss: MonotonicTime,
}

struct Reader {
    queues: QueueReader,
    cells: [Cells; QUEUES_PER_JOB],
    /// All that was queued before this time has been read.
    read_until: [MonotonicTime; QUEUES_PER_JOB],
    /// Text is known to be left, in the queues or in an unfinished line.
    has_work: bool,
    patterns: Patterns,
    last_loss: MonotonicTime,
    /// When the job's share will have paid for the processor time that it has used.
    paid_off: MonotonicTime,
}

impl JobText {
    pub fn new(queues: QueueReader) -> Self {
        let reader = Reader {
            queues,
            cells: Default::default(),
            read_until: Default::default(),
            has_work: false,
            patterns: Patterns::default(),
            last_loss: MonotonicTime::default(),
            paid_off: MonotonicTime::default(),
        };
        Self { reader: Mutex::new(reader), turnstile: Mutex::default(), found: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, Reader> {
        let _waiting = lock(&self.turnstile);
        lock(&self.reader)
    }

    fn publish(&self, reader: &Reader) {
        *lock(&self.found) = Found { matches: reader.patterns.matches(), last_loss: reader.last_loss };
    }

    pub fn found(&self) -> Found {
        *lock(&self.found)
    }

    pub fn configure(&self, policy: &Policy, now: MonotonicTime) {
        let mut reader = self.lock();
        // Nothing is queued while a job has no pattern.
        if reader.patterns.is_empty() {
            reader.cells = Default::default();
        }
        reader.patterns.configure(policy, now);
        self.publish(&reader);
    }

    /// For a report. `None` without patterns.
    pub fn output(&self, is_for_fatal_line: bool) -> Option<Output> {
        self.lock().patterns.output(is_for_fatal_line)
    }

    /// `job_count` jobs share the daemon's memory.
    pub fn take_turn(&self, job_count: usize) -> Next {
        let mut reader = self.lock();
        if !reader.queues.take_has_text() && !reader.has_work {
            return Next::WhenRung;
        }
        reader.patterns.share_memory_among(job_count);
        let next = reader.read();
        self.publish(&reader);
        next
    }

    /// Returns when all that the job has written so far has been matched or lost, even the lines that it has not finished.
    pub fn catch_up(&self, note_progress: impl Fn()) {
        let started = os::now();
        loop {
            let mut reader = self.lock();
            let next = reader.read();
            let has_caught_up = reader.read_until.iter().all(|&time| time >= started);
            if has_caught_up {
                reader.flush(started);
            }
            self.publish(&reader);
            drop(reader);
            if has_caught_up {
                return;
            }
            note_progress();
            if next != Next::Now {
                std::thread::sleep(PAUSE);
            }
        }
    }
}

impl Reader {
    /// Reads for one turn.
    fn read(&mut self) -> Next {
        let now = os::now();
        self.has_work = true;
        if self.paid_off.since(now) > MAX_SAVED * SHARE_OF_PROCESSOR {
            return Next::Soon;
        }
        let (started, used_before) = (Instant::now(), processor_time());
        let mut next = Next::Now;
        while next == Next::Now && started.elapsed() < TURN {
            next = (0..QUEUES_PER_JOB).map(|which| self.read_some(which)).min().unwrap_or(Next::WhenRung);
        }
        // While text is queued, the rest of an unfinished line may be in it.
        let read_until = self.read_until.into_iter().min().unwrap_or_default();
        if self.flush(read_until - UNFINISHED_AFTER) {
            next = next.min(Next::Soon);
        }
        self.paid_off = self.paid_off.max(now) + processor_time().saturating_sub(used_before) * SHARE_OF_PROCESSOR;
        self.has_work = next != Next::WhenRung;
        next
    }

    fn read_some(&mut self, which: usize) -> Next {
        let now = os::now();
        for _ in 0..CELLS_AT_A_TIME {
            match self.queues.pop(which) {
                Popped::Cell { cell, follows_loss } => {
                    let at = MonotonicTime(cell.ns);
                    if follows_loss {
                        self.last_loss = self.last_loss.max(at);
                    }
                    self.cells[which].add(&cell, follows_loss, &mut |line| self.patterns.take(line));
                    self.read_until[which] = self.read_until[which].max(at);
                }
                Popped::Empty => {
                    self.read_until[which] = self.read_until[which].max(now);
                    return Next::WhenRung;
                }
                Popped::Busy => return Next::Soon,
            }
        }
        Next::Now
    }

    /// Matches the unfinished lines that have waited since before this time. Returns whether others are left.
    fn flush(&mut self, before: MonotonicTime) -> bool {
        let mut are_left = false;
        for cells in &mut self.cells {
            are_left |= cells.flush(before, &mut |line| self.patterns.take(line));
        }
        are_left
    }
}

/// Of this thread. Time in which it waited for a processor is not the job's doing.
fn processor_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("Linux always has this clock").into()
}
