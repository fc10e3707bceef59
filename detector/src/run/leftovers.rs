//! Processes that outlive the command may still be finishing its output, as in `exec > >(gzip > out.gz)`. The run stays
//! open for as long as they do I/O or work.

use std::time::{Duration, Instant};

use detector_client::protocol::{JobStatus, State};
use detector_client::text::printable;

use super::usage::Usage;
use crate::cgroup::Cgroup;
use crate::process::process_name;
use crate::scheduler::CONVENTIONS;

/// The guard stops waiting for leftovers that are idle for this long, or for the job's timeout if that is shorter.
const LONGEST_QUIET: Duration = Duration::from_secs(5);
const SAMPLES_PER_QUIET: u32 = 5;
/// Leftovers count as working if they use this fraction of a core between two samples, or have written `BUSY_BYTES`
/// since they last counted as working. Anything less may be only a heartbeat.
const BUSY_CPU_FRACTION: f64 = 0.05;
const BUSY_BYTES: u64 = 64 * 1024;
const MAX_NAMED: usize = 20;

pub struct Leftover {
    pub pid: u32,
    name: String,
}

pub fn find(cgroup: &Cgroup) -> Vec<Leftover> {
    let list = || -> Vec<Leftover> {
        let named = cgroup.processes().into_iter().filter_map(|pid| Some(Leftover { pid, name: process_name(pid)? }));
        named.filter(|it| !CONVENTIONS.is_bystander(cgroup.path(), &it.name)).collect()
    };
    // List again if it is empty: when a process forks and exits during a listing, both parent and child can be missed.
    Some(list()).filter(|found| !found.is_empty()).unwrap_or_else(list)
}

pub fn describe(leftovers: &[Leftover]) -> String {
    let named = leftovers.iter().take(MAX_NAMED).map(|it| format!("{} (pid {})", printable(&it.name), it.pid));
    let more = (leftovers.len() > MAX_NAMED).then(|| format!("and {} more", leftovers.len() - MAX_NAMED));
    named.chain(more).collect::<Vec<_>>().join(", ")
}

/// Decides at each sample whether the leftovers are still making progress.
pub struct Progress {
    timeout: Duration,
    last_sample: Instant,
    last_io: Instant,
    last_work: Instant,
    bytes_since_work: u64,
    is_blocked: bool,
}

impl Progress {
    pub fn new(timeout: Duration, now: Instant) -> Self {
        Self { timeout, last_sample: now, last_io: now, last_work: now, bytes_since_work: 0, is_blocked: false }
    }

    pub fn quiet_limit(&self) -> Duration {
        self.timeout.min(LONGEST_QUIET)
    }

    pub fn next_sample(&self) -> Instant {
        self.last_sample + self.quiet_limit() / SAMPLES_PER_QUIET
    }

    /// `usage` covers the time since the last sample. `status` is `None` if the daemon does not answer.
    pub fn keep_waiting(&mut self, usage: &Usage, status: Option<&JobStatus>, now: Instant) -> bool {
        let elapsed = now - std::mem::replace(&mut self.last_sample, now);
        self.bytes_since_work += usage.bytes_written;
        if usage.is_active || usage.cpu >= elapsed.mul_f64(BUSY_CPU_FRACTION) || self.bytes_since_work >= BUSY_BYTES {
            (self.last_work, self.bytes_since_work) = (now, 0);
        }
        let state = status.map(|status| status.state);
        // A blocked job that has been reported shows as stalled.
        self.is_blocked = state == Some(State::Blocked) || (self.is_blocked && state == Some(State::Stalled));
        let is_unknown = status.is_some_and(|status| status.unknown.is_some());
        let is_excused =
            self.is_blocked || is_unknown || matches!(state, Some(State::Suspended | State::Paused | State::Killing));
        // A sample this late means that the guard was stopped or frozen, and the leftovers with it.
        if is_excused || elapsed >= self.quiet_limit() || (status.is_none() && usage.bytes_written > 0) {
            self.last_io = now;
        }
        if let Some(status) = status {
            let seconds = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
            self.timeout = seconds(status.timeout_seconds);
            self.last_io = self.last_io.max(now.checked_sub(seconds(status.idle_seconds)).unwrap_or(self.last_io));
        }
        let is_quiet = now - self.last_io.max(self.last_work) >= self.quiet_limit();
        !is_quiet && now - self.last_io < self.timeout && state != Some(State::Unkillable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which the wait ends, with a timeout of a minute and a sample each second.
    fn given_up_at(usage: Usage, state_and_idle: impl Fn(u64) -> Option<(&'static str, u64)>) -> Option<u64> {
        let start = Instant::now();
        let mut progress = Progress::new(Duration::from_secs(60), start);
        (1..200).find(|&second| {
            let status = state_and_idle(second).map(|(state, idle)| {
                let status = serde_json::json!({
                    "job": "run", "state": state, "cgroup": "", "uid": 0, "timeout_seconds": 60, "idle_seconds": idle,
                    "longest_gap_seconds": 0, "suggested_timeout_seconds": 0,
                });
                serde_json::from_value(status).unwrap()
            });
            !progress.keep_waiting(&usage, status.as_ref(), start + Duration::from_secs(second))
        })
    }

    #[test]
    fn work_holds_the_run_until_the_timeout_and_a_heartbeat_does_not() {
        let using = |millis, bytes_written, is_active| {
            let usage = Usage { cpu: Duration::from_millis(millis), bytes_written, is_active };
            given_up_at(usage, |second| Some(("running", second)))
        };
        assert_eq!([using(0, 0, false), using(10, 100, false)], [Some(5); 2]);
        assert_eq!([using(100, 0, false), using(0, 30_000, false), using(0, 0, true)], [Some(60); 3]);
    }

    #[test]
    fn io_or_an_excuse_holds_it_for_as_long_as_it_lasts() {
        assert_eq!(given_up_at(Usage::default(), |second| Some(("running", second % 4))), None);
        for state in ["blocked", "paused", "suspended", "killing"] {
            let until_100 = |second| Some((if second <= 100 { state } else { "running" }, second));
            assert_eq!(given_up_at(Usage::default(), until_100), Some(105), "{state}");
        }
        let reported = |second| Some((if second < 3 { "blocked" } else { "stalled" }, second));
        assert_eq!(given_up_at(Usage::default(), reported), None);
    }

    #[test]
    fn without_the_daemon_any_write_counts() {
        assert_eq!(given_up_at(Usage { bytes_written: 1, ..Usage::default() }, |_| None), None);
        assert_eq!(given_up_at(Usage::default(), |_| None), Some(5));
    }
}
