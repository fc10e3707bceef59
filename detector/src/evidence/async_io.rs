//! Whether the job has set up AIO or io_uring. It matters on a kernel where the probes cannot see those.

use std::fs;
use std::path::Path;

use detector_core::{AsyncIo, Reading};

use super::interface::{Evidence, Findings, Listing, Subject};
use crate::mapping::mappings;
use crate::process::descriptors;

const RING: &str = "anon_inode:[io_uring]";

pub struct AsyncRings;

impl Evidence for AsyncRings {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        let mut found = AsyncIo::default();
        for process in listing.processes.iter().filter(|it| subject.wants_async_io && !it.is_ignored()) {
            found.add(rings_of(process.pid));
            subject.note_progress();
        }
        findings.sample.async_io = Reading::Known(found);
    }
}

/// A process that cannot be read is taken to have both, which holds off the kill.
fn rings_of(pid: u32) -> AsyncIo {
    let is_ring = |it| fs::read_link(format!("/proc/{pid}/fd/{it}")).is_ok_and(|it| it == Path::new(RING));
    match mapped_rings(pid) {
        Ok(found) => AsyncIo { io_uring: found.io_uring || descriptors(pid).any(is_ring), ..found },
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => AsyncIo::default(),
        Err(_) => AsyncIo { aio: true, io_uring: true },
    }
}

fn mapped_rings(pid: u32) -> std::io::Result<AsyncIo> {
    let mut found = AsyncIo::default();
    for mapping in mappings(pid)? {
        let path = mapping?.path;
        found.aio |= path.starts_with("/[aio]");
        found.io_uring |= path == RING;
    }
    Ok(found)
}
