//! I/O through memory mappings, which shows as growth in a process's resident pages of files and shared memory.

use std::collections::HashMap;

use detector_core::Reading;
use procfs_core::process::StatM;

use super::interface::{Evidence, Findings, Listing, Subject};
use crate::process::try_parse;

/// Reading a process's stacks, and telling its owner of the verdict, can map up to this many pages into it.
const PROVOKED_PAGES: u64 = 256;
/// That growth shows within so many samples.
const PROVOKED_SAMPLES: u8 = 2;

#[derive(Default)]
pub struct Mappings {
    /// Each process's, at the previous sample.
    pages: HashMap<u32, u64>,
    stack_readings: u64,
    provoked_samples_left: u8,
}

impl Mappings {
    /// The growth that is no progress in this sample.
    fn allowance(&mut self, stack_readings: u64) -> u64 {
        let is_provoked = std::mem::replace(&mut self.stack_readings, stack_readings) != stack_readings;
        self.provoked_samples_left =
            if is_provoked { PROVOKED_SAMPLES } else { self.provoked_samples_left.saturating_sub(1) };
        if self.provoked_samples_left > 0 { PROVOKED_PAGES } else { 0 }
    }
}

impl Evidence for Mappings {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        let (before, allowance) = (std::mem::take(&mut self.pages), self.allowance(subject.stack_readings));
        if !subject.counts_mappings {
            return;
        }
        let mut problem = None;
        for process in listing.counted() {
            match try_parse::<StatM>(format!("/proc/{}/statm", process.pid)) {
                Ok(memory) => self.pages.extend(memory.map(|memory| (process.pid, memory.shared))),
                Err(cause) => problem = Some(cause.to_string()),
            }
        }
        let has_grown =
            self.pages.iter().any(|(pid, &pages)| before.get(pid).is_some_and(|before| pages > before + allowance));
        findings.sample.mapped_more = problem.filter(|_| !has_grown).map_or(listing.any(has_grown), Reading::Unknown);
    }
}
