//! Whether the calls that the probes have missed may be the job's. The kernel does not say whose they were, but it
//! counts each process's writes.

use std::collections::HashMap;

use procfs_core::process::Io;

use super::interface::{Evidence, Findings, Listing, Subject};
use crate::core::{MonotonicTime, Reading};
use crate::os;
use crate::process::parse;

/// A stray miss on a busy node must not spare every job that polls. So there is doubt only if the node's misses could
/// be at least one in this many of the job's calls.
const CALLS_PER_MISS: u64 = 2;

#[derive(Default)]
pub struct SkippedCalls {
    before: Option<Counts>,
    last_doubt: Option<MonotonicTime>,
}

struct Counts {
    at: MonotonicTime,
    skips: u64,
    /// By process. `None` until the node has had a miss, so that most nodes never read them.
    calls: Option<HashMap<u32, u64>>,
}

impl Evidence for SkippedCalls {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        let (Some(order), now) = (subject.work, os::now()) else { return };
        self.before.take_if(|before| before.at < order.quiet_since);
        if subject.for_report || self.before.as_ref().is_none_or(|before| now >= before.at + order.period) {
            let counts = Counts::of(subject, listing, now);
            if self.before.as_ref().is_some_and(|before| counts.cast_doubt_since(before)) {
                self.last_doubt = Some(now);
            }
            self.before = Some(counts);
        }
        if self.last_doubt.is_some_and(|at| at > order.quiet_since && now < at + order.timeout) {
            let why = "the kernel has skipped the probes for preempted tasks, and the job wrote something meanwhile";
            findings.sample.calls_were_seen = Reading::Unknown(why.into());
        }
    }
}

impl Counts {
    fn of(subject: &Subject, listing: &Listing, at: MonotonicTime) -> Self {
        let calls_of = |pid| parse::<Io>(format!("/proc/{pid}/io")).map(|io| (pid, io.syscw));
        let skips = subject.skips.total();
        let calls = (skips > 0).then(|| listing.counted().filter_map(|process| calls_of(process.pid)).collect());
        Self { at, skips, calls }
    }

    fn cast_doubt_since(&self, before: &Self) -> bool {
        let skips = self.skips.saturating_sub(before.skips);
        let (Some(now), Some(then)) = (&self.calls, &before.calls) else { return skips > 0 };
        let made: u64 = now.iter().map(|(pid, calls)| calls.saturating_sub(*then.get(pid).unwrap_or(&0))).sum();
        (1..=skips * CALLS_PER_MISS).contains(&made)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_is_doubt_if_the_misses_could_be_a_good_share_of_the_jobs_calls() {
        let counts = |skips, calls| Counts { at: MonotonicTime(0), skips, calls: Some([(7, calls)].into()) };
        let cases = [(0, 3, false), (500, 0, false), (2, 3, true), (2, 6000, false), (5000, 6000, true)];
        for (skips, calls, casts_doubt) in cases {
            assert_eq!(
                counts(9 + skips, 100 + calls).cast_doubt_since(&counts(9, 100)),
                casts_doubt,
                "{skips} {calls}"
            );
        }
        assert!(counts(1, 100).cast_doubt_since(&Counts { at: MonotonicTime(0), skips: 0, calls: None }));
    }
}
