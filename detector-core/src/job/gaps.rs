//! Measures a job's silences, for its status, its record and `--learn`. It decides nothing.
//!
//! The clock that a verdict goes by restarts in doubt, and so understates a silence. This one only skips the time in
//! which the job had an excuse, so that a timeout that is chosen from it errs on the long side.

use std::time::Duration;

use detector_client::protocol::{Activity, Reason, VerdictRecord};
use serde::{Deserialize, Serialize};

use super::slow_start::LongGaps;
use crate::MonotonicTime;

/// A hung job often prints something when it is cancelled or times out. So it has come back from a silence only once it
/// has lived for this much longer, or for half of that silence.
const TIME_TO_RECOVER: Duration = Duration::from_mins(2);
/// The earliest ones, and the latest.
const MAX_VERDICTS: usize = 16;

/// What outlasts a restart of the daemon.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// The longest time without progress that the job has come back from.
    pub longest_gap: Duration,
    /// The same, without work either.
    pub longest_idle: Duration,
    /// The longest that the probes have rested within one silence. Each can seem too long by that much.
    pub gap_error: Duration,
    pub verdicts: Vec<VerdictRecord>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Silences {
    pub totals: Totals,
    pub final_silence: Duration,
    pub final_idle: Duration,
}

/// A job's figures at its end. Only how it ended tells whether its last I/O was progress, or a message about being ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Closing {
    pub if_hung: Silences,
    pub if_healthy: Silences,
    pub activity: Activity,
    pub timeout: Duration,
    /// What its policy took for progress.
    pub counted: &'static str,
}

#[derive(Clone, Debug)]
pub struct Gaps {
    advanced: MonotonicTime,
    gap_start: MonotonicTime,
    idle_start: MonotonicTime,
    /// For how long the probes have rested in the present gap.
    rested: Duration,
    /// While the latest measurement shows work: the longest that the job can have been idle all the same.
    idle_limit: Option<Duration>,
    comeback: Option<Comeback>,
    /// Whatever makes progress next is another program.
    is_killed: bool,
    activity: Activity,
    /// Kept only for `--learn`.
    long_gaps: Option<LongGaps>,
}

/// The end of a silence, which may yet turn out to have been only a message about being ended.
#[derive(Clone, Copy, Debug)]
struct Comeback {
    at: MonotonicTime,
    gap: Duration,
    idle: Duration,
}

impl Gaps {
    pub fn new(finds_slow_start: bool, now: MonotonicTime) -> Self {
        Self {
            advanced: now,
            gap_start: now,
            idle_start: now,
            rested: Duration::ZERO,
            idle_limit: None,
            comeback: None,
            is_killed: false,
            activity: Activity::Unknown,
            long_gaps: finds_slow_start.then(LongGaps::default),
        }
    }

    /// The probes have rested since the last `advance`.
    pub fn note_rest(&mut self, totals: &mut Totals, now: MonotonicTime) {
        self.rested += now.since(self.advanced);
        totals.gap_error = totals.gap_error.max(self.rested);
    }

    /// `was_excused`: the time since the last call does not count.
    pub fn advance(&mut self, was_excused: bool, totals: &mut Totals, now: MonotonicTime) {
        let elapsed = now.since(std::mem::replace(&mut self.advanced, now));
        if was_excused || self.is_killed {
            let comeback = self.comeback.as_mut().map(|it| &mut it.at);
            for start in [&mut self.gap_start, &mut self.idle_start].into_iter().chain(comeback) {
                *start = (*start + elapsed).min(now);
            }
        }
        if self.comeback.is_some_and(|it| now.since(it.at) >= TIME_TO_RECOVER.min(it.gap / 2)) {
            self.settle(totals);
        }
    }

    /// The job has made progress from `first` to `last`.
    pub fn progress(&mut self, first: MonotonicTime, last: MonotonicTime, totals: &mut Totals) {
        let (gap, idle) = (first.since(self.gap_start), self.idle_at(first));
        if let Some(long_gaps) = &mut self.long_gaps {
            long_gaps.add(first, gap);
        }
        if self.comeback.is_some_and(|earlier| gap <= earlier.gap) {
            totals.longest_idle = totals.longest_idle.max(idle);
        } else if !std::mem::take(&mut self.is_killed) {
            self.settle(totals);
            self.comeback = Some(Comeback { at: first, gap, idle });
        }
        self.gap_start = self.gap_start.max(last);
        self.idle_start = self.idle_start.max(last);
        self.rested = Duration::ZERO;
        self.idle_limit = None;
    }

    /// A measurement does not say when in its `period` the job worked, so an idle time takes in the busy periods at
    /// both of its ends.
    pub fn work(&mut self, is_busy: bool, period: Duration, totals: &mut Totals, now: MonotonicTime) {
        if is_busy {
            totals.longest_idle = totals.longest_idle.max(self.idle_at(now));
        }
        if is_busy || self.idle_limit.is_some() {
            self.idle_start = self.gap_start.max(now - 2 * period);
        }
        self.idle_limit = is_busy.then_some(2 * period);
    }

    fn idle_at(&self, time: MonotonicTime) -> Duration {
        time.since(self.idle_start).min(self.idle_limit.unwrap_or(Duration::MAX))
    }

    pub fn verdict(&mut self, verdict: VerdictRecord, totals: &mut Totals) {
        self.settle(totals);
        totals.verdicts.truncate(MAX_VERDICTS - 1);
        totals.verdicts.push(verdict);
    }

    /// `by_last_verdict` is false if another node has ordered the kill.
    pub fn killed(&mut self, by_last_verdict: bool, totals: &mut Totals) {
        self.is_killed = true;
        self.comeback = None;
        if let Some(verdict) = totals.verdicts.last_mut().filter(|_| by_last_verdict) {
            verdict.killed = true;
        }
    }

    /// An idle job has gone back to work.
    pub fn idleness_ended(totals: &mut Totals) {
        if let Some(verdict) = totals.verdicts.last_mut().filter(|it| it.reason == Reason::Idle) {
            verdict.recovered = true;
        }
    }

    pub fn note_activity(&mut self, activity: Activity) {
        self.activity = activity;
    }

    /// The last that was noted.
    pub fn activity(&self) -> Activity {
        self.activity
    }

    /// The longest gap that has ended.
    pub fn longest(&self, totals: &Totals) -> Duration {
        totals.longest_gap.max(self.comeback.map_or(Duration::ZERO, |it| it.gap))
    }

    /// The gap that has not ended yet, as of the last `advance`.
    pub fn open(&self) -> Duration {
        if self.is_killed { Duration::ZERO } else { self.advanced.since(self.gap_start) }
    }

    /// How long the start took, and the longest gap since, if the start was much slower than that.
    pub fn slow_start(&self, started: MonotonicTime, totals: &Totals) -> Option<(Duration, Duration)> {
        // Gaps from before a restart of the daemon are known only by their length.
        let mut long_gaps = self.long_gaps.clone().filter(|it| it.longest() >= totals.longest_gap)?;
        long_gaps.add(self.advanced, self.open());
        long_gaps.slow_start(started, self.advanced)
    }

    /// If the job was hung, and if it was healthy.
    pub fn close(mut self, totals: &Totals, now: MonotonicTime) -> [Silences; 2] {
        let (final_silence, final_idle) = (now.since(self.gap_start), self.idle_at(now));
        let mut if_healthy = Silences { totals: totals.clone(), final_silence, final_idle };
        let if_hung = self.comeback.map_or(if_healthy.clone(), |it| Silences {
            totals: totals.clone(),
            final_silence: it.gap + now.since(it.at),
            final_idle: it.idle + now.since(it.at),
        });
        self.settle(&mut if_healthy.totals);
        [if_hung, if_healthy]
    }

    fn settle(&mut self, totals: &mut Totals) {
        let Some(Comeback { gap, idle, .. }) = self.comeback.take() else { return };
        totals.longest_gap = totals.longest_gap.max(gap);
        totals.longest_idle = totals.longest_idle.max(idle);
        // A job that has printed a fatal line may well print more, and an idle one never stopped.
        let since_last_kill = totals.verdicts.iter_mut().rev().take_while(|verdict| !verdict.killed);
        for verdict in since_last_kill.filter(|verdict| !matches!(verdict.reason, Reason::FatalOutput | Reason::Idle)) {
            verdict.recovered = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use detector_client::policy::Outcome;

    use super::*;

    /// Each letter is a minute: `w`rites, `c`omputes, `.` sleeps, is `p`aused, gets a `v`erdict, or is `k`illed.
    /// Returns the longest gap, the final silence, the same two without work, and whether each verdict was wrong.
    fn figures(minutes: &str) -> [([u64; 4], Vec<bool>); 2] {
        let (mut now, minute) = (MonotonicTime::default(), Duration::from_mins(1));
        let (mut gaps, mut totals) = (Gaps::new(false, now), Totals::default());
        let verdict = VerdictRecord {
            reason: Reason::NoIo,
            outcome: Outcome::Report,
            activity: Activity::Asleep,
            after_seconds: 0.0,
            silence_seconds: 0.0,
            unknown: None,
            killed: false,
            recovered: false,
        };
        for letter in minutes.chars() {
            now = now + minute;
            gaps.advance(letter == 'p', &mut totals, now);
            match letter {
                'w' => gaps.progress(now, now, &mut totals),
                'c' | '.' => gaps.work(letter == 'c', minute, &mut totals, now),
                'v' => gaps.verdict(verdict.clone(), &mut totals),
                'k' => gaps.killed(true, &mut totals),
                _ => {}
            }
        }
        gaps.close(&totals, now).map(|Silences { totals, final_silence, final_idle }| {
            let times = [totals.longest_gap, final_silence, totals.longest_idle, final_idle];
            (times.map(|time| time.as_secs() / 60), totals.verdicts.iter().map(|it| it.recovered).collect())
        })
    }

    #[test]
    fn a_hang_and_a_gap_of_the_same_length_differ() {
        assert_eq!(figures("www....v....")[0], ([1, 9, 1, 9], vec![false]));
        assert_eq!(figures("w....v...wwwww")[0], ([9, 1, 9, 1], vec![true]));
    }

    #[test]
    fn a_last_message_ends_a_hang_only_if_the_job_was_healthy() {
        assert_eq!(figures("w....v...w."), [([1, 10, 1, 10], vec![false]), ([9, 1, 9, 1], vec![true])]);
    }

    #[test]
    fn work_ends_an_idle_time_but_no_gap_and_a_pause_is_neither() {
        assert_eq!(figures("wccccccccwwww")[1].0, [9, 0, 2, 0]);
        // From the start of the last busy minute to the end of the next.
        assert_eq!(figures("wcccc..ccwwww")[1].0, [9, 0, 4, 0]);
        assert_eq!(figures("w..ppppp..wwww")[1].0, [5, 0, 5, 0]);
    }

    #[test]
    fn a_program_that_follows_a_kill_is_no_recovery() {
        assert_eq!(figures("w...vk.....")[0], ([1, 5, 1, 5], vec![false]));
        assert_eq!(figures("w...vk..wwww")[1], ([1, 0, 1, 0], vec![false]));
    }
}
