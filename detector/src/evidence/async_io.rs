//! Whether the job has set up AIO or io_uring. It matters on a kernel where the probes cannot see those.

use std::fs;
use std::path::Path;

use detector_core::{AsyncIo, Reading};

use super::interface::{Evidence, Findings, Listing, Subject};
use crate::process::{descriptors, maps_contain};

pub struct AsyncRings;

impl Evidence for AsyncRings {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        let mut found = AsyncIo::default();
        for process in listing.processes.iter().filter(|it| subject.wants_async_io && !it.is_ignored) {
            found.add(rings_of(process.pid));
            subject.note_progress();
        }
        findings.sample.async_io = Reading::Known(found);
    }
}

/// A process that cannot be read is taken to have both, which holds off the kill.
fn rings_of(pid: u32) -> AsyncIo {
    const RING: &str = "anon_inode:[io_uring]";
    let is_ring = |it| fs::read_link(format!("/proc/{pid}/fd/{it}")).is_ok_and(|it| it == Path::new(RING));
    match maps_contain(pid, &["/[aio]", RING]) {
        Ok(found) => AsyncIo { aio: found[0], io_uring: found[1] || descriptors(pid).any(is_ring) },
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => AsyncIo::default(),
        Err(_) => AsyncIo { aio: true, io_uring: true },
    }
}
