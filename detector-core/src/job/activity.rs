//! What a job is doing: whether its I/O is new, and whether it is working.

use std::time::Duration;

use detector_client::policy::OnRepeat;
use detector_client::protocol::{Activity, Reason};

use super::Job;
use super::clocks::STAMP_SLACK;
use super::phase::{Acting, Phase};
use crate::{JobEffect, MonotonicTime, NodeView, Reading, Restraint, Role, Stamps, Work, WorkOrder};

const PERIODS_PER_TIMEOUT: u32 = 5;
const SHORTEST_PERIOD: Duration = Duration::from_millis(200);

/// Which I/O is progress, and restarts the clock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counting {
    AnyIo,
    /// `on-repeat` gives a verdict.
    NewIo,
    /// The job has a `progress` pattern.
    Matches,
}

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

#[derive(Clone, Debug)]
pub struct Signs {
    pub here: LastSeen,
    /// On the job's other nodes, as far as they have been asked.
    pub elsewhere: LastSeen,
    /// The newest stamp of new I/O. `here` also has pings and mapped pages.
    pub new_stamp: MonotonicTime,
    /// When the job last had new I/O, or with a `progress` pattern a match. Its work is measured only after that.
    pub quiet_since: MonotonicTime,
    /// What that has shown.
    pub work: Option<Reading<Work>>,
    /// The last measurement found work, which is taken to go on until another shows that it has ended.
    pub was_busy: bool,
    /// Unread text is recent enough to have saved the job.
    pub has_unread_text: bool,
    /// The owner has been told of the present repeats.
    pub told_of_repeats: bool,
    pub told_of_unread_text: bool,
}

impl Signs {
    pub fn none_yet(now: MonotonicTime) -> Self {
        let never = LastSeen::default();
        Self {
            here: never,
            elsewhere: never,
            new_stamp: MonotonicTime::default(),
            quiet_since: now,
            work: None,
            was_busy: false,
            has_unread_text: false,
            told_of_repeats: false,
            told_of_unread_text: false,
        }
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

    pub fn measure_afresh(&mut self, at: MonotonicTime) {
        (self.quiet_since, self.work) = (self.quiet_since.max(at), None);
    }
}

/// Work on any node counts for the job.
pub fn most_active(activities: impl IntoIterator<Item = Activity>) -> Activity {
    use Activity::{Asleep, Computing, Delegating, Progressing, Repeating, Spinning, Transferring, Unknown};
    const ORDER: [Activity; 8] =
        [Asleep, Spinning, Repeating, Progressing, Unknown, Delegating, Transferring, Computing];
    activities.into_iter().max_by_key(|activity| ORDER.iter().position(|it| it == activity)).unwrap_or(Asleep)
}

impl Job {
    /// On all of its nodes, as far as they have been asked since it fell quiet here.
    pub fn activity(&self, now: MonotonicTime) -> Activity {
        let here = self.activity_here(now);
        let is_current = here != Activity::Progressing && self.consultation.started >= self.signs.quiet_since;
        let elsewhere = self.consultation.others.as_ref().filter(|_| is_current).map(|others| others.vote.activity);
        most_active(elsewhere.into_iter().chain([here]))
    }

    /// Why its activity on this node is unknown.
    pub fn why_work_is_unknown(&self) -> Option<&str> {
        self.signs.work.as_ref()?.why_unknown()
    }

    /// `None` while the job has new I/O, so that it costs nothing.
    pub fn work_order(&self, now: MonotonicTime) -> Option<WorkOrder> {
        let (quiet_since, period) = (self.signs.quiet_since, self.work_period());
        let debugger_left = self.history.debugger_left;
        (now >= quiet_since + period).then(|| WorkOrder { quiet_since, period, timeout: self.timeout(), debugger_left })
    }

    pub(super) fn work_period(&self) -> Duration {
        let launch_limit = self.policy.launch_timeout.filter(|_| self.awaits_output()).unwrap_or(Duration::MAX);
        (self.policy.timeout.min(launch_limit) / PERIODS_PER_TIMEOUT).max(SHORTEST_PERIOD)
    }

    pub(super) fn counting(&self) -> Counting {
        match self.policy.on_repeat {
            _ if self.policy.progress.is_some() => Counting::Matches,
            OnRepeat::Verdict(_) => Counting::NewIo,
            OnRepeat::Ignore | OnRepeat::Notify => Counting::AnyIo,
        }
    }

    pub(super) fn activity_here(&self, now: MonotonicTime) -> Activity {
        let LastSeen { io, new_io, .. } = self.signs.here;
        let repeats = io > new_io + self.work_period() && now < io + self.policy.timeout;
        let made_progress = new_io > MonotonicTime::default() && now < self.signs.quiet_since + self.policy.timeout;
        match self.signs.work {
            Some(Reading::Known(Work::Computing)) => Activity::Computing,
            Some(Reading::Known(Work::Transferring)) => Activity::Transferring,
            Some(Reading::Known(Work::Delegating)) => Activity::Delegating,
            Some(Reading::Known(_)) if repeats => Activity::Repeating,
            Some(Reading::Known(Work::Spinning)) => Activity::Spinning,
            Some(Reading::Known(Work::Asleep)) => Activity::Asleep,
            None if made_progress => Activity::Progressing,
            Some(Reading::Unknown(_)) | None => Activity::Unknown,
        }
    }

    /// Until a period has been measured, it may be.
    pub(super) fn is_busy_here(&self) -> bool {
        !matches!(self.signs.work, Some(Reading::Known(Work::Asleep | Work::Spinning)))
    }

    /// Returns the first and the last progress that the stamps show, by what the policy counts.
    pub(super) fn take_in_signs(&mut self, stamps: &Stamps) -> Option<(MonotonicTime, MonotonicTime)> {
        if let Some(at) = stamps.last_progress.filter(|&at| at > self.signs.here.io) {
            self.signs.here.io = at;
            if at > self.clocks.last_stamp {
                self.end_silent_verdict(at);
            }
        }
        stamps.last_new.filter(|&at| at > self.signs.here.new_io).inspect(|&at| self.note_new_io(at));
        self.signs.new_stamp = stamps.last_new.unwrap_or_default();
        self.signs.here.unread_text = stamps.last_unread.unwrap_or_default();
        match self.counting() {
            Counting::AnyIo => stamps.last_progress.map(|last| (stamps.first_progress.unwrap_or(last), last)),
            Counting::NewIo => stamps.last_new.map(|last| (last, last)),
            Counting::Matches => {
                // In a job that works, `Time = 0.5 s` is a step counter. In one that does not, it is a clock.
                let is_overdue = self.samples.finished >= self.clocks.silence + self.policy.timeout;
                let is_working = self.is_busy_here() && (self.signs.work.is_some() || is_overdue);
                stamps.last_match.max(stamps.last_timed_match.filter(|_| is_working)).map(|last| (last, last))
            }
        }
    }

    pub(super) fn note_new_io(&mut self, at: MonotonicTime) {
        let here = &mut self.signs.here;
        (here.io, here.new_io, self.signs.told_of_repeats) = (here.io.max(at), at, false);
        if self.counting() != Counting::Matches {
            self.signs.measure_afresh(at);
        }
    }

    /// A repeat is no progress, but a job that makes one is not silent.
    pub(super) fn end_silent_verdict(&mut self, at: MonotonicTime) {
        match self.phase {
            _ if self.counting() != Counting::NewIo => {}
            Phase::Acting(acting) if acting.verdict.reason == Reason::NoIo && acting.verdict.restraint.is_none() => {
                self.reprieve(Restraint::Recovered, MonotonicTime::NEVER)
            }
            Phase::Acting(Acting { verdict, .. }) | Phase::Reported(verdict) if verdict.reason == Reason::NoIo => {
                self.clocks.progressed = true;
                if Self::end_of_silence_restarts_clock() {
                    self.restart_clock(at);
                }
            }
            _ => {}
        }
    }

    pub(super) fn note_work(&mut self, work: Option<&Reading<Work>>, now: MonotonicTime) {
        self.signs.work = work.cloned();
        if work.is_some() {
            self.signs.was_busy = self.is_busy_here();
            self.book_work(now);
        }
        if self.signs.was_busy {
            self.signs.here.work = now;
        }
    }

    /// Only once, since a job that floods would be told without end. The lead speaks for all nodes.
    pub(super) fn tell_of_unread_text(&mut self) {
        let has_unread_text = self.signs.anywhere().unread_text > MonotonicTime::default();
        let can_tell = self.policy.has_patterns() && self.role != Role::Follower;
        if has_unread_text && can_tell && !self.signs.told_of_unread_text {
            self.signs.told_of_unread_text = true;
            self.emit(JobEffect::UnreadText);
        }
    }

    /// Tells the owner of repeats that get no verdict: under `on-repeat=notify`, and where nothing shows whether the job
    /// is working.
    pub(super) fn tell_of_repeats(&mut self, node: &NodeView, now: MonotonicTime) {
        let (last, timeout) = (self.signs.anywhere(), self.timeout());
        let start = last.new_io.max(self.clocks.last_restart);
        let is_wanted = self.policy.on_repeat != OnRepeat::Ignore && self.counting() != Counting::Matches;
        let can_tell = !matches!(self.role, Role::Isolated | Role::Follower) && node.probe_problem.is_none();
        if !is_wanted || !can_tell || now < start + timeout || !Self::repeats(last.io, start, timeout) {
            return;
        }
        // Only asking shows new I/O elsewhere, after which the owner is told again, or that work there has ended.
        self.poll_peers(timeout, node, now);
        if self.signs.told_of_repeats {
            return;
        }
        let activity = self.activity(now);
        let is_in_doubt = matches!(activity, Activity::Delegating | Activity::Unknown);
        let due = (if is_in_doubt { start } else { start.max(last.work) } + timeout + STAMP_SLACK)
            .max(self.startup_ends().unwrap_or_default());
        if now < due || self.signs.work.is_none() || !(is_in_doubt || self.counting() == Counting::AnyIo) {
            return;
        }
        if self.role == Role::Lead && (self.consultation.started < due || self.consultation.others.is_none()) {
            return self.poll_peers(timeout / 2, node, now);
        }
        self.signs.told_of_repeats = true;
        let activity = if is_in_doubt { activity } else { Activity::Repeating };
        self.emit(JobEffect::Repeating { activity, duration: now.since(start) });
    }
}
