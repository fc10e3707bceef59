//! When a job's long gaps were, so that a slow start can be told from its usual pace.

use std::time::Duration;

use crate::MonotonicTime;

const MAX_KEPT: usize = 16;
/// A gap at the start is slow if it is this long, and this many times any later one.
const SLOW: (Duration, u32) = (Duration::from_secs(1), 3);

/// Each gap that is longer than all after it, oldest first.
#[derive(Clone, Debug, Default)]
pub struct LongGaps(Vec<Gap>);

#[derive(Clone, Copy, Debug)]
struct Gap {
    end: MonotonicTime,
    length: Duration,
}

impl LongGaps {
    pub fn add(&mut self, end: MonotonicTime, length: Duration) {
        while self.0.pop_if(|last| last.length <= length).is_some() {}
        if self.0.len() < MAX_KEPT {
            self.0.push(Gap { end, length });
        }
    }

    pub fn longest(&self) -> Duration {
        self.0.first().map_or(Duration::ZERO, |gap| gap.length)
    }

    /// How long the start took, and the longest gap since. `None` unless the start was mostly silent, and the job has
    /// then run for long enough to show its pace.
    pub fn slow_start(&self, started: MonotonicTime, now: MonotonicTime) -> Option<(Duration, Duration)> {
        let mut silent = Duration::ZERO;
        self.0.windows(2).find_map(|pair| {
            let (gap, later) = (pair[0], pair[1].length);
            let (start, rest) = (gap.end.since(started), now.since(gap.end));
            silent += gap.length;
            let is_slow = gap.length >= SLOW.0.max(later * SLOW.1) && silent * 2 >= start;
            (is_slow && rest >= (start / 4).max(later * 2)).then_some((start, later))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slow_start(gaps: &[(u64, usize)]) -> Option<(u64, u64)> {
        let (mut all, mut now) = (LongGaps::default(), MonotonicTime::default());
        for length in gaps.iter().flat_map(|&(seconds, count)| std::iter::repeat_n(Duration::from_secs(seconds), count))
        {
            now = now + length;
            all.add(now, length);
        }
        all.slow_start(MonotonicTime::default(), now).map(|(start, later)| (start.as_secs(), later.as_secs()))
    }

    #[test]
    fn only_long_gaps_before_a_steady_pace_are_a_slow_start() {
        assert_eq!(slow_start(&[(1, 2), (300, 1), (10, 100)]), Some((302, 10)));
        assert_eq!(slow_start(&[(300, 1), (240, 1), (10, 100)]), Some((540, 10)));
        assert_eq!(slow_start(&[(10, 100), (300, 1), (10, 100)]), None, "a checkpoint in the middle");
        assert_eq!(slow_start(&[(300, 1), (10, 100), (200, 1), (10, 100)]), None, "it happens again");
        assert_eq!(slow_start(&[(300, 1), (1, 2)]), None, "it has shown no pace");
        assert_eq!(slow_start(&[(10, 100)]), None);
    }
}
