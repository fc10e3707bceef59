//! Whether a job's traffic on sockets and pipes is work, and whether it serves others.

use std::time::Instant;

use detector_core::WorkOrder;

use crate::evidence::interface::{Listing, Subject};
use crate::frameworks;
use crate::sockets::{Connections, Sockets};
use crate::waits::LONGEST_LOOK;

/// Well above the heartbeats of a small idle cluster, and well below a slow download.
const WORK_BYTES_PER_SECOND: f64 = 32_000.0;
/// Where any doubt should spare the job.
const LIGHT_BYTES_PER_SECOND: f64 = 8000.0;
/// Each process beyond the first few may add this in heartbeats. An idle worker of Ray or dask has under half of it.
const HEARTBEAT_BYTES_PER_SECOND: f64 = 4000.0;
const PROCESSES_OF_SMALL_JOB: usize = 8;

/// The probes may stop counting at this. It is enough for a period that takes twice as long as it should.
pub fn limit(order: WorkOrder, listing: &Listing) -> u64 {
    ((WORK_BYTES_PER_SECOND + heartbeats(listing.processes.len())) * 2.0 * order.period.as_secs_f64()) as u64 + 1
}

pub fn is_work(bytes: [u64; 2], seconds: f64, subject: &Subject, listing: &Listing) -> bool {
    let [sent, received] = bytes.map(|bytes| bytes as f64 / seconds);
    if subject.counts_light_work {
        return sent.max(received) >= LIGHT_BYTES_PER_SECOND;
    }
    if sent.max(received) < WORK_BYTES_PER_SECOND {
        return false;
    }
    // Calls to a server go both ways too, so nothing is left out for a job that may be making some.
    let talks_only_to_itself = || connections(listing).is_ok_and(|it| it.has_internal && it.to_outside.is_empty());
    beyond_heartbeats(sent, received, listing.processes.len()) >= WORK_BYTES_PER_SECOND || !talks_only_to_itself()
}

/// Whether the job is a part of a cluster whose other parts are not in it, as Ray's head can be.
pub fn serves_others(subject: &Subject, listing: &Listing) -> bool {
    let servers = listing.processes.iter().filter(|process| process.name.matches(&frameworks::known().servers));
    let servers: Vec<u32> = servers.map(|process| process.pid).collect();
    if servers.is_empty() || !subject.is_whole_job {
        return false;
    }
    connections(listing).map_or(true, |it| servers.iter().any(|pid| it.to_outside.contains(pid)))
}

fn connections(listing: &Listing) -> anyhow::Result<Connections> {
    Sockets::of(&listing.pids(), Instant::now() + LONGEST_LOOK)?.connections()
}

fn heartbeats(processes: usize) -> f64 {
    HEARTBEAT_BYTES_PER_SECOND * processes.saturating_sub(PROCESSES_OF_SMALL_JOB) as f64
}

/// What the job says to itself is both sent and received.
fn beyond_heartbeats(sent: f64, received: f64, processes: usize) -> f64 {
    sent.max(received) - sent.min(received).min(heartbeats(processes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_job_may_say_more_to_itself_and_its_download_still_counts() {
        let is_work = |sent, received, processes| beyond_heartbeats(sent, received, processes) >= WORK_BYTES_PER_SECOND;
        assert_eq!(
            [is_work(100e3, 100e3, 4), is_work(100e3, 100e3, 64), is_work(400e3, 400e3, 64)],
            [true, false, true]
        );
        assert!(is_work(100e3, 140e3, 64));
    }
}
