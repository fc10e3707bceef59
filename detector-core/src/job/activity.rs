//! What a job is doing: whether its I/O is new, and whether it is working.

use std::time::Duration;

use detector_client::protocol::Activity;

use crate::{MonotonicTime, Reading, Stamps, Vote, Work};

/// When each sign of life was last seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct LastSeen {
    pub io: MonotonicTime,
    pub new_io: MonotonicTime,
    /// Work, or an activity that was unknown.
    pub work: MonotonicTime,
    /// Text that was not matched against the job's patterns.
    pub unread_text: MonotonicTime,
}

#[derive(Clone, Debug, Default)]
pub struct ActivityLog {
    here: LastSeen,
    /// On the job's other nodes, as far as they have been asked.
    elsewhere: LastSeen,
    /// The newest stamp of new I/O. `here` also has pings and mapped pages.
    new_stamp: MonotonicTime,
    /// When the job last had new I/O, or with a `progress` pattern a match. Its work is measured only after that.
    quiet_since: MonotonicTime,
    /// What has been measured since.
    work: Option<Reading<Work>>,
    /// The last measurement found work, which is taken to go on until another shows that it has ended.
    was_busy: bool,
    /// When one last found it waiting.
    last_wait: MonotonicTime,
    /// When it was last found to have made calls to write that the probes saw and did not count.
    last_uncounted_write: MonotonicTime,
    /// The owner has been told of the present repeats.
    told_of_repeats: bool,
}

/// Work on any node counts for the job.
pub fn most_active(activities: impl IntoIterator<Item = Activity>) -> Activity {
    use Activity::{Asleep, Computing, Delegating, Progressing, Repeating, Spinning, Transferring, Unknown, Waiting};
    const ORDER: [Activity; 9] =
        [Asleep, Spinning, Repeating, Progressing, Unknown, Waiting, Delegating, Transferring, Computing];
    activities.into_iter().max_by_key(|activity| ORDER.iter().position(|it| it == activity)).unwrap_or(Asleep)
}

impl ActivityLog {
    pub fn starting_at(now: MonotonicTime) -> Self {
        Self { quiet_since: now, ..Self::default() }
    }

    pub fn here(&self) -> LastSeen {
        self.here
    }

    pub fn elsewhere(&self) -> LastSeen {
        self.elsewhere
    }

    pub fn anywhere(&self) -> LastSeen {
        let (here, there) = (self.here, self.elsewhere);
        LastSeen {
            io: here.io.max(there.io),
            new_io: here.new_io.max(there.new_io),
            work: here.work.max(there.work),
            unread_text: here.unread_text.max(there.unread_text),
        }
    }

    pub fn new_stamp(&self) -> MonotonicTime {
        self.new_stamp
    }

    pub fn quiet_since(&self) -> MonotonicTime {
        self.quiet_since
    }

    pub fn is_measured(&self) -> bool {
        self.work.is_some()
    }

    /// An unmeasured job counts as busy.
    pub fn is_busy(&self) -> bool {
        !matches!(self.work, Some(Reading::Known(Work::Asleep | Work::Spinning)))
    }

    pub fn is_computing(&self) -> bool {
        self.work == Some(Reading::Known(Work::Computing))
    }

    /// In its present silence it has written all the same, as to a pipe between its own processes.
    pub fn writes_without_progress(&self) -> bool {
        self.last_uncounted_write > self.here.io
    }

    pub fn note_uncounted_write(&mut self, at: MonotonicTime) {
        self.last_uncounted_write = at;
    }

    pub fn was_busy(&self) -> bool {
        self.was_busy
    }

    /// Whether it has been found waiting since its last new I/O, and after this time.
    pub fn has_waited_after(&self, time: MonotonicTime) -> bool {
        self.last_wait > time.max(self.quiet_since)
    }

    pub fn why_unknown(&self) -> Option<&str> {
        self.work.as_ref()?.why_unknown()
    }

    pub fn told_of_repeats(&self) -> bool {
        self.told_of_repeats
    }

    /// On this node. Work is measured in periods of this length.
    pub fn activity(&self, timeout: Duration, period: Duration, now: MonotonicTime) -> Activity {
        let LastSeen { io, new_io, .. } = self.here;
        let repeats = io > new_io + period && now < io + timeout;
        let made_progress = new_io > MonotonicTime::default() && now < self.quiet_since + timeout;
        match self.work {
            Some(Reading::Known(Work::Computing)) => Activity::Computing,
            Some(Reading::Known(Work::Transferring)) => Activity::Transferring,
            Some(Reading::Known(Work::Delegating)) => Activity::Delegating,
            Some(Reading::Known(Work::Waiting)) => Activity::Waiting,
            Some(Reading::Known(_)) if repeats => Activity::Repeating,
            Some(Reading::Known(Work::Spinning)) => Activity::Spinning,
            Some(Reading::Known(Work::Asleep)) => Activity::Asleep,
            None if made_progress => Activity::Progressing,
            Some(Reading::Unknown(_)) | None => Activity::Unknown,
        }
    }

    /// Takes all but the new I/O, which is for `note_new_io`.
    pub fn take_stamps(&mut self, stamps: &Stamps) {
        self.here.io = self.here.io.max(stamps.last_progress.unwrap_or_default());
        self.here.unread_text = stamps.last_unread.unwrap_or_default();
        self.new_stamp = stamps.last_new.unwrap_or_default();
    }

    pub fn note_new_io(&mut self, at: MonotonicTime) {
        self.here.io = self.here.io.max(at);
        self.here.new_io = at;
        self.told_of_repeats = false;
    }

    pub fn measure_afresh(&mut self, at: MonotonicTime) {
        self.quiet_since = self.quiet_since.max(at);
        self.work = None;
    }

    pub fn note_work(&mut self, work: Option<Reading<Work>>, now: MonotonicTime) {
        if work == Some(Reading::Known(Work::Waiting)) {
            self.last_wait = now;
        }
        self.work = work;
        if self.is_measured() {
            self.was_busy = self.is_busy();
        }
        if self.was_busy {
            self.here.work = now;
        }
    }

    pub fn note_told_of_repeats(&mut self) {
        self.told_of_repeats = true;
    }

    /// The times in the vote are late by up to `delay`, and never early.
    pub fn take_vote(&mut self, others: &Vote, delay: Duration, now: MonotonicTime) {
        let known_new_io = self.anywhere().new_io;
        self.elsewhere = LastSeen {
            io: self.elsewhere.io.max(now - others.since_io),
            new_io: self.elsewhere.new_io.max(now - others.since_new_io),
            work: self.elsewhere.work.max(now - others.since_work),
            unread_text: now - others.since_unread_text,
        };
        if self.elsewhere.new_io > known_new_io + delay {
            self.told_of_repeats = false;
        }
    }
}
