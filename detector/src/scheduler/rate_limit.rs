//! Bounds the calls to a scheduler's controller. Thousands of nodes share it, and it may not limit root.

use std::time::Duration;

use detector_core::MonotonicTime;

use crate::os;

const MINUTE: Duration = Duration::from_mins(1);
const LONGEST_PAUSE_AFTER_FAILURE: Duration = MINUTE;

const FREE_CALLS: u32 = 8;
const SHORTEST_BACK_OFF: Duration = Duration::from_secs(5);
const LONGEST_BACK_OFF: Duration = Duration::from_mins(10);

/// From half of `time` to all of it, so that nodes which began together drift apart.
pub fn jittered(time: Duration) -> Duration {
    let random = u16::from_str_radix(&os::random_hex::<2>(), 16).unwrap_or_default();
    time.mul_f64(0.5 + f64::from(random) / f64::from(u16::MAX) / 2.0)
}

/// For all of a node's jobs together: a token bucket that holds one minute's calls.
#[derive(Debug, Default)]
pub struct RateLimit {
    /// When the bucket will be full again.
    full_at: MonotonicTime,
    failures: u32,
    paused_until: MonotonicTime,
    /// Why the last query failed, until one works.
    pub problem: Option<String>,
    pub made: u64,
    pub skipped: u64,
}

impl RateLimit {
    /// Takes a turn, and returns the wait for it. `None` if that would be longer than `longest_wait`.
    pub fn reserve(&mut self, per_minute: u32, longest_wait: Duration, now: MonotonicTime) -> Option<Duration> {
        let full_at = self.full_at.max(now) + MINUTE / per_minute;
        let wait = full_at.since(now + MINUTE);
        if wait > longest_wait {
            self.skipped += 1;
            return None;
        }
        self.full_at = full_at;
        self.made += 1;
        Some(wait)
    }

    /// After a failure, queries fail at once for a while with the same cause.
    pub fn recent_failure(&self, now: MonotonicTime) -> Option<String> {
        self.problem.clone().filter(|_| now < self.paused_until)
    }

    pub fn note_query(&mut self, problem: Option<String>, now: MonotonicTime) {
        if problem.is_none() {
            self.failures = 0;
            self.paused_until = now;
        } else if now >= self.paused_until {
            let pause = Duration::from_secs(1 << self.failures.min(6)).min(LONGEST_PAUSE_AFTER_FAILURE);
            self.failures = self.failures.saturating_add(1);
            self.paused_until = now + jittered(pause);
        }
        self.problem = problem;
    }
}

/// For one job's calls that no kill depends on. A job that stalls again and again gets ever fewer.
#[derive(Debug, Default)]
pub struct BackOff {
    calls: u32,
    next: MonotonicTime,
}

impl BackOff {
    pub fn allows_call(&mut self, now: MonotonicTime) -> bool {
        if now < self.next {
            return false;
        }
        if now > self.next + LONGEST_BACK_OFF {
            self.calls = 0;
        }
        self.calls = self.calls.saturating_add(1);
        let wait = match self.calls.checked_sub(FREE_CALLS) {
            Some(over) => jittered((SHORTEST_BACK_OFF * (1 << over.min(8))).min(LONGEST_BACK_OFF)),
            None => Duration::ZERO,
        };
        self.next = now + wait;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> MonotonicTime {
        MonotonicTime::default() + Duration::from_secs(10_000 + seconds)
    }

    #[test]
    fn a_node_gets_a_minutes_calls_at_once_and_then_its_rate() {
        let mut limit = RateLimit::default();
        let waits: Vec<_> = (0..63).map(|_| limit.reserve(60, Duration::from_secs(2), at(0))).collect();
        assert!(waits[..60].iter().all(|wait| *wait == Some(Duration::ZERO)));
        assert_eq!(waits[60..], [Some(Duration::from_secs(1)), Some(Duration::from_secs(2)), None]);
        assert_eq!(limit.reserve(60, Duration::MAX, at(0)), Some(Duration::from_secs(3)));
    }

    #[test]
    fn a_controller_that_is_down_is_asked_about_once_a_minute() {
        let mut limit = RateLimit::default();
        let mut ask = |second: &u64| {
            let is_asked = limit.recent_failure(at(*second)).is_none();
            is_asked.then(|| limit.note_query(Some("down".into()), at(*second))).is_some()
        };
        assert!((60..130).contains(&(0..3600).filter(&mut ask).count()));
        limit.note_query(None, at(3600));
        assert_eq!(limit.recent_failure(at(3600)), None);
    }

    #[test]
    fn a_job_that_stalls_every_second_gets_a_few_calls_an_hour_and_one_that_rarely_does_gets_all() {
        let (mut often, mut rarely) = (BackOff::default(), BackOff::default());
        assert!((15..30).contains(&(0..3600).filter(|&second| often.allows_call(at(second))).count()));
        assert!((0..100).all(|hour| (0..4).all(|_| rarely.allows_call(at(hour * 3600)))));
    }
}
