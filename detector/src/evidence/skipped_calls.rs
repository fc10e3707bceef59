//! Whether the calls that the probes have missed may be the job's. The kernel does not say whose they were, but it
//! counts each process's writes, and what it has read from storage. Those counts also show writes during a rest.

use std::collections::HashMap;

use detector_core::{MonotonicTime, Reading};
use procfs_core::process::Io;

use super::interface::{Evidence, Findings, Listing, Subject};
use crate::os;
use crate::probe::Misses;
use crate::process::parse;

/// A stray miss on a busy node must not spare every job that polls. So there is doubt only if the node's misses could
/// be at least one in this many of the job's writes.
const WRITES_PER_MISS: u64 = 2;

#[derive(Default)]
pub struct SkippedCalls {
    before: Option<Counts>,
    /// When, and what the job did.
    last_doubt: Option<(MonotonicTime, &'static str)>,
}

struct Counts {
    at: MonotonicTime,
    misses: Misses,
    by_process: HashMap<u32, Done>,
}

#[derive(Clone, Copy, Default)]
struct Done {
    writes: u64,
    /// A count of calls would not do here, since a job that polls makes many reads that are not progress.
    bytes_from_storage: u64,
}

impl Evidence for SkippedCalls {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        let (Some(order), now) = (subject.work, os::now()) else { return };
        if self.before.as_ref().is_some_and(|before| before.at < order.since) {
            self.before = None;
        }
        // Writes from during a rest must not hide among the later ones, one of which may have been skipped.
        let is_due = |before: &Counts| now >= before.at + order.period || Some(before.at) < subject.seeing_since;
        if subject.for_report || self.before.as_ref().is_none_or(is_due) {
            let counts = Counts::of(subject, listing, now);
            let has_written = |before: &&Counts| counts.growth_since(before, |done| done.writes) > 0;
            findings.sample.wrote_since = self.before.as_ref().filter(has_written).map(|before| before.at);
            let doubt = self.before.as_ref().and_then(|before| counts.doubt_since(before, subject.counts_reads));
            self.last_doubt = doubt.map(|what| (now, what)).or(self.last_doubt);
            self.before = Some(counts);
        }
        if let Some((_, what)) = self.last_doubt.filter(|&(at, _)| at > order.since && now < at + order.timeout) {
            let why = format!("the kernel has skipped the probes for preempted tasks, and the job {what} meanwhile");
            findings.sample.calls_were_seen = Reading::Unknown(why);
        }
    }
}

impl Counts {
    fn of(subject: &Subject, listing: &Listing, at: MonotonicTime) -> Self {
        let done_by = |pid| {
            let io = parse::<Io>(format!("/proc/{pid}/io"))?;
            Some((pid, Done { writes: io.syscw, bytes_from_storage: io.read_bytes }))
        };
        let by_process = listing.counted().filter_map(|process| done_by(process.pid)).collect();
        Self { at, misses: subject.skips.misses(), by_process }
    }

    /// What the job has done that may have been missed.
    fn doubt_since(&self, before: &Self, counts_reads: bool) -> Option<&'static str> {
        let missed_writes = self.misses.writes.saturating_sub(before.misses.writes);
        if (1..=missed_writes * WRITES_PER_MISS).contains(&self.growth_since(before, |done| done.writes)) {
            return Some("wrote something");
        }
        let has_read = self.growth_since(before, |done| done.bytes_from_storage) > 0;
        (counts_reads && has_read && self.misses.reads > before.misses.reads).then_some("read from storage")
    }

    fn growth_since(&self, before: &Self, counter: fn(Done) -> u64) -> u64 {
        let then = |pid| counter(before.by_process.get(pid).copied().unwrap_or_default());
        self.by_process.iter().map(|(pid, &now)| counter(now).saturating_sub(then(pid))).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The doubt after a period with these misses, in which the job did this much.
    fn doubt(misses: Misses, done: Done, counts_reads: bool) -> Option<&'static str> {
        let counts = |misses: Misses, done: Done| Counts {
            at: MonotonicTime(0),
            misses: Misses { reads: 9 + misses.reads, writes: 9 + misses.writes },
            by_process: [(7, Done { writes: 100 + done.writes, bytes_from_storage: 100 + done.bytes_from_storage })]
                .into(),
        };
        counts(misses, done).doubt_since(&counts(Misses::default(), Done::default()), counts_reads)
    }

    #[test]
    fn there_is_doubt_if_the_misses_could_be_a_good_share_of_the_jobs_writes() {
        let cases = [(0, 3, false), (500, 0, false), (2, 3, true), (2, 6000, false), (5000, 6000, true)];
        for (missed, writes, casts_doubt) in cases {
            let found = doubt(Misses { reads: 800, writes: missed }, Done { writes, bytes_from_storage: 0 }, true);
            assert_eq!(found, casts_doubt.then_some("wrote something"), "{missed} {writes}");
        }
    }

    #[test]
    fn there_is_doubt_if_a_read_was_missed_while_a_job_whose_reads_count_read_from_storage() {
        let cases = [(1, 4096, true, true), (0, 4096, true, false), (500, 0, true, false), (1, 4096, false, false)];
        for (missed, bytes, counts_reads, casts_doubt) in cases {
            let done = Done { writes: 0, bytes_from_storage: bytes };
            let found = doubt(Misses { reads: missed, writes: 800 }, done, counts_reads);
            assert_eq!(found, casts_doubt.then_some("read from storage"), "{missed} {bytes} {counts_reads}");
        }
    }
}
