//! When the probes may rest, that is detach for a while. Clocks restart after a rest, so it can only delay a verdict.
//! It is timed from the oldest of the jobs' last progress, so that no job's verdict is delayed by more than one rest.
//! After the last job they linger, since the next one usually follows soon.

use std::time::Duration;

use crate::{MonotonicTime, ProbeMode};

const SHORTEST_REST: Duration = Duration::from_secs(5);
/// A job's recorded gaps can be too long by this much.
const LONGEST_REST: Duration = Duration::from_secs(60);
/// A rest is a tenth of the shortest timeout.
const TIMEOUTS_PER_REST: u32 = 10;
/// A job that was just registered is about to get its processes, and their start should be seen.
const AWAKE_FOR_NEW_JOB: Duration = Duration::from_secs(1);
const SHORTEST_REPLAN: Duration = Duration::from_millis(10);

/// What all the jobs together need of the probes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    pub shortest_timeout: Option<Duration>,
    someone_awaits_output: bool,
    /// When the longest silence began, among the jobs whose clocks run.
    oldest_progress: Option<MonotonicTime>,
    /// For how long they are attached between two rests at least, as a share of a rest.
    awake_share: f64,
}

impl Demand {
    /// Adds a job. `last_progress` is `None` if its clock does not run.
    pub fn add(&mut self, timeout: Duration, awaits_output: bool, last_progress: Option<MonotonicTime>) {
        self.shortest_timeout = Some(self.shortest_timeout.map_or(timeout, |shortest| shortest.min(timeout)));
        self.someone_awaits_output |= awaits_output;
        self.oldest_progress = self.oldest_progress.into_iter().chain(last_progress).min();
    }

    /// For a job that needs them only to show that it has recovered.
    pub fn add_glance(&mut self, share_of_rest: f64) {
        self.awake_share = self.awake_share.max(share_of_rest);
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
    /// When the last job was found gone. `None` while there is one.
    idle_since: Option<MonotonicTime>,
}

impl RestPlanner {
    /// Ends a rest, because a job is new or has changed.
    pub fn wake(&mut self, now: MonotonicTime) {
        self.resting_until = None;
        self.woken = now;
        self.idle_since = None;
    }

    /// With no job, the probes stay as they are for `linger`. Returns the same as `plan`.
    pub fn plan_without_jobs(
        &mut self,
        present: ProbeMode,
        linger: Duration,
        now: MonotonicTime,
    ) -> (ProbeMode, Option<MonotonicTime>) {
        let until = *self.idle_since.get_or_insert(now) + linger;
        if present != ProbeMode::Off && now < until { (present, Some(until)) } else { (ProbeMode::Off, None) }
    }

    /// Returns the probes that are needed now, and when to ask again.
    pub fn plan(
        &mut self,
        demand: Demand,
        shortest_timeout: Duration,
        may_rest: bool,
        seeing_since: Option<MonotonicTime>,
        now: MonotonicTime,
    ) -> (ProbeMode, Option<MonotonicTime>) {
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
        if someone_is_silent || until < now + rest / 2 || now < self.woken + AWAKE_FOR_NEW_JOB {
            // Plan again soon at first, and less often the longer a job stays silent.
            return (ProbeMode::On, Some(now + (now.since(since) / 2).max(SHORTEST_REPLAN)));
        }
        let awake_until = since + rest.mul_f64(demand.awake_share);
        if now < awake_until {
            return (ProbeMode::On, Some(awake_until));
        }
        self.resting_until = Some(until);
        (ProbeMode::Resting, self.resting_until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probes_linger_after_each_last_job_and_not_before_the_first() {
        let (mut planner, linger) = (RestPlanner::default(), Duration::from_secs(60));
        let at = |seconds| MonotonicTime::default() + Duration::from_secs(seconds);
        assert_eq!(planner.plan_without_jobs(ProbeMode::Off, linger, at(0)), (ProbeMode::Off, None));
        for (start, mode) in [(10, ProbeMode::On), (100, ProbeMode::Resting)] {
            planner.wake(at(start));
            let plans = [5, 64, 65].map(|later| planner.plan_without_jobs(mode, linger, at(start + later)));
            let lingering = (mode, Some(at(start + 65)));
            assert_eq!(plans, [lingering, lingering, (ProbeMode::Off, None)]);
        }
    }
}
