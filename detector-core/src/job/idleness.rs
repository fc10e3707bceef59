//! How long a job has been idle: not working, and with at most a trickle of new I/O.
//!
//! That takes measuring the work of a job that still has new I/O, as most healthy ones do. So one that is found working
//! is left alone for a timeout.

use std::time::Duration;

use crate::{MonotonicTime, Reading, Vote, Work};

#[derive(Clone, Debug, Default)]
pub struct Idleness {
    /// When its I/O was last more than a trickle.
    light_since: MonotonicTime,
    unmeasured_until: MonotonicTime,
    /// When the first of the present run of measurements without work came in.
    since_here: Option<MonotonicTime>,
    /// The last time that another node was not idle, as far as they have been asked.
    active_elsewhere: MonotonicTime,
    /// The measurement that has yet to give a result began while the job had no new I/O.
    began_in_silence: bool,
    told_at: Option<MonotonicTime>,
    was_ever_active: bool,
}

impl Idleness {
    pub fn starting_at(now: MonotonicTime) -> Self {
        Self { light_since: now, ..Self::default() }
    }

    pub fn light_since(&self) -> MonotonicTime {
        self.light_since
    }

    /// From when its work is to be measured, in periods of this length.
    pub fn measured_from(&self, period: Duration) -> MonotonicTime {
        self.unmeasured_until.max(self.light_since + period)
    }

    /// Whether the present measurement goes on when the job falls silent. Otherwise it begins anew, since work from
    /// before a hang would delay the verdict.
    pub fn outlasts_new_io(&self) -> bool {
        self.since_here.is_some() || self.began_in_silence
    }

    pub fn since_here(&self) -> Option<MonotonicTime> {
        self.since_here
    }

    pub fn since_everywhere(&self) -> Option<MonotonicTime> {
        self.since_here.map(|here| here.max(self.active_elsewhere))
    }

    /// The owner has been told of the present idleness.
    pub fn is_told(&self) -> bool {
        self.told_at > self.since_everywhere()
    }

    pub fn was_ever_active(&self) -> bool {
        self.was_ever_active
    }

    /// Every program does some bulk I/O to start, so only that `after_start` shows an active job.
    pub fn note_bulk_io(&mut self, at: MonotonicTime, after_start: bool) {
        if at > self.light_since {
            self.light_since = at;
            self.was_ever_active |= after_start;
            self.interrupt();
        }
    }

    /// Takes a sample's result, which is `None` while the measurement has given none.
    pub fn note_work(&mut self, work: Option<&Reading<Work>>, is_silent: bool, rest: Duration, now: MonotonicTime) {
        match work {
            Some(Reading::Known(Work::Asleep | Work::Spinning)) => {
                self.since_here.get_or_insert(now);
                self.unmeasured_until = now;
            }
            Some(work) => {
                self.was_ever_active |= matches!(work, Reading::Known(Work::Computing | Work::Transferring));
                self.unmeasured_until = now + rest;
                self.interrupt();
            }
            None => {
                self.since_here = None;
                self.began_in_silence |= is_silent;
            }
        }
    }

    pub fn interrupt(&mut self) {
        self.since_here = None;
        self.began_in_silence = false;
    }

    pub fn take_vote(&mut self, others: &Vote, now: MonotonicTime) {
        self.active_elsewhere = self.active_elsewhere.max(now - others.idle_for);
        self.was_ever_active |= others.was_ever_active;
    }

    pub fn note_told(&mut self, now: MonotonicTime) {
        self.told_at = Some(now);
    }

    pub fn forget_telling(&mut self) {
        self.told_at = None;
    }
}
