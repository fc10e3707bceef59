//! Whether the job wrote anything at a time when the probes were not watching it, for `launch-timeout`.

use procfs_core::process::Io;

use super::interface::{Evidence, Findings, Listing, Subject};
use crate::process::{parse, process_name};

pub struct PastOutput;

impl Evidence for PastOutput {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        if subject.doubts_launch {
            findings.sample.has_written = listing.any(listing.counted().any(|process| has_written(process.pid)));
        }
    }
}

/// True if the counter cannot be read, because a wrong "no" could get the job killed as a failed launch.
fn has_written(pid: u32) -> bool {
    match parse::<Io>(format!("/proc/{pid}/io")) {
        Some(io) => io.wchar != 0,
        None => process_name(pid).is_some(),
    }
}
