//! When the probes may rest, that is detach for a while. Clocks restart after a rest, so it can only delay a verdict.
//! It is timed from the oldest of the jobs' last progress, so that no job's verdict is delayed by more than one rest.

use std::time::Duration;

use crate::core::{MonotonicTime, ProbeMode};

const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(10);
/// A rest is 2% of the shortest timeout.
const TIMEOUTS_PER_REST: u32 = 50;
const SHORTEST_REPLAN: Duration = Duration::from_millis(10);

/// What all the jobs together need of the probes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub shortest_timeout: Option<Duration>,
    someone_awaits_output: bool,
    /// When the longest silence began, among the jobs whose clocks run.
    oldest_progress: Option<MonotonicTime>,
}

impl Demand {
    /// Adds a job. `last_progress` is `None` if its clock does not run.
    pub fn add(&mut self, timeout: Duration, awaits_output: bool, last_progress: Option<MonotonicTime>) {
        self.shortest_timeout = Some(self.shortest_timeout.map_or(timeout, |shortest| shortest.min(timeout)));
        self.someone_awaits_output |= awaits_output;
        self.oldest_progress = self.oldest_progress.into_iter().chain(last_progress).min();
    }

    /// Whether any job whose clock runs has shown no progress since `time`.
    pub fn is_any_silent_since(&self, time: MonotonicTime) -> bool {
        self.oldest_progress.is_some_and(|progress| progress <= time)
    }
}

#[derive(Debug, Default)]
pub struct RestPlanner {
    resting_until: Option<MonotonicTime>,
    /// When a job was last added or changed.
    woken: MonotonicTime,
}

impl RestPlanner {
    /// Ends a rest, because a job is new or has changed.
    pub fn wake(&mut self, now: MonotonicTime) {
        self.resting_until = None;
        self.woken = now;
    }

    /// Returns the probes that are needed now, and when to ask again.
    pub fn plan(
        &mut self,
        demand: Demand,
        may_rest: bool,
        seeing_since: Option<MonotonicTime>,
        now: MonotonicTime,
    ) -> (ProbeMode, Option<MonotonicTime>) {
        let Some(shortest_timeout) = demand.shortest_timeout else {
            self.resting_until = None;
            return (ProbeMode::Off, None);
        };
        self.resting_until = self.resting_until.filter(|&until| may_rest && now < until);
        if self.resting_until.is_some() {
            return (ProbeMode::Resting, self.resting_until);
        }
        let rest = (shortest_timeout / TIMEOUTS_PER_REST).min(LONGEST_REST);
        let Some(since) = seeing_since.filter(|_| may_rest && rest >= SHORTEST_REST) else {
            return (ProbeMode::On, None);
        };
        let someone_is_silent = demand.someone_awaits_output || demand.oldest_progress.is_some_and(|it| it < since);
        let until = demand.oldest_progress.unwrap_or(now).min(now) + rest;
        // A job that was just registered is about to get its processes, and their start should be seen.
        if someone_is_silent || until < now + rest / 2 || now < self.woken + SHORTEST_REST {
            // Plan again soon at first, and less often the longer a job stays silent.
            return (ProbeMode::On, Some(now + (now.since(since) / 2).max(SHORTEST_REPLAN)));
        }
        self.resting_until = Some(until);
        (ProbeMode::Resting, self.resting_until)
    }
}
