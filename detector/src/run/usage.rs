//! What processes have used from one look to the next, as far as their own user can read that in `/proc`.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

/// `/proc` counts CPU time in hundredths of a second.
const TICK_MILLIS: u64 = 10;

#[derive(Default)]
pub struct Usage {
    pub cpu: Duration,
    /// To anything, pipes included.
    pub bytes_written: u64,
    /// A thread is runnable, or in the kind of wait that a disk or a file server causes.
    pub is_active: bool,
}

/// Each process's CPU ticks and written bytes at the last look. Both include the children that it has reaped.
#[derive(Default)]
pub struct Meter(HashMap<u32, (u64, u64)>);

impl Meter {
    pub fn read(&mut self, pids: impl Iterator<Item = u32>) -> Usage {
        let (before, mut usage) = (std::mem::take(&mut self.0), Usage::default());
        for pid in pids {
            let (ticks, bytes) = (cpu_ticks(pid), bytes_written(pid).unwrap_or(0));
            let (ticks_before, bytes_before) = before.get(&pid).copied().unwrap_or_default();
            usage.cpu += Duration::from_millis(ticks.saturating_sub(ticks_before) * TICK_MILLIS);
            usage.bytes_written += bytes.saturating_sub(bytes_before);
            usage.is_active = usage.is_active || is_active(pid);
            self.0.insert(pid, (ticks, bytes));
        }
        usage
    }
}

/// The fields after the name, which can hold anything. Empty if the task has gone.
fn stat(task: &str) -> String {
    let bytes = fs::read(format!("{task}/stat")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).rsplit(") ").next().unwrap_or_default().to_owned()
}

fn cpu_ticks(pid: u32) -> u64 {
    stat(&format!("/proc/{pid}")).split(' ').skip(11).take(4).filter_map(|ticks| ticks.parse::<u64>().ok()).sum()
}

fn bytes_written(pid: u32) -> Option<u64> {
    let io = fs::read_to_string(format!("/proc/{pid}/io")).ok()?;
    io.lines().find_map(|line| line.strip_prefix("wchar: "))?.parse().ok()
}

fn is_active(pid: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.any(|thread| stat(&thread.path().to_string_lossy()).starts_with(['R', 'D', 'I']))
}
