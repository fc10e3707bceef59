//! Measures processes' CPU time and writes between samples, from the `/proc` files that their own user can read.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use procfs_core::process::{Io, Stat};

use crate::process::parse;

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

/// Each process's CPU ticks and written bytes at the last sample. Both include the children that it has reaped.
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

fn cpu_ticks(pid: u32) -> u64 {
    let total = |stat: Stat| stat.utime + stat.stime + u64::try_from(stat.cutime + stat.cstime).unwrap_or(0);
    parse(format!("/proc/{pid}/stat")).map_or(0, total)
}

fn bytes_written(pid: u32) -> Option<u64> {
    Some(parse::<Io>(format!("/proc/{pid}/io"))?.wchar)
}

fn is_active(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads
        .filter_map(|thread| parse::<Stat>(format!("{}/stat", thread.path().display())))
        .any(|stat| matches!(stat.state, 'R' | 'D' | 'I'))
}
