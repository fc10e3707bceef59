//! I/O through memory mappings, which shows as growth in a process's resident pages of files and shared memory.

use std::collections::HashMap;

use procfs_core::process::StatM;

use super::interface::{Evidence, Findings, Listing, Subject};
use crate::core::Reading;
use crate::process::try_parse;

/// Each process's pages at the previous sample.
#[derive(Default)]
pub struct Mappings(HashMap<u32, u64>);

impl Evidence for Mappings {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        let before = std::mem::take(&mut self.0);
        if !subject.counts_mappings {
            return;
        }
        let mut problem = None;
        for process in listing.counted() {
            match try_parse::<StatM>(format!("/proc/{}/statm", process.pid)) {
                Ok(memory) => self.0.extend(memory.map(|memory| (process.pid, memory.shared))),
                Err(cause) => problem = Some(cause.to_string()),
            }
        }
        let has_grown = self.0.iter().any(|(pid, pages)| before.get(pid).is_some_and(|before| pages > before));
        findings.sample.mapped_more = problem.filter(|_| !has_grown).map_or(listing.any(has_grown), Reading::Unknown);
    }
}
