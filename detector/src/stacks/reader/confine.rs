//! Puts the reader inside the job's limits, so that it cannot harm the job, and then makes it the job's owner.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};

use crate::cgroup::directories_of;
use crate::process::status;

const MOST_MEMORY: u64 = 1 << 30;
const LEAST_MEMORY: u64 = 16 << 20;
/// The reader and its threads count against the job's `pids.max`, and must not make one of its forks fail.
const SPARE_TASKS: u64 = 32;
/// Among ranks that all spin, a usual priority would leave it too little of the job's processors.
const NICENESS: i32 = -20;

pub struct Account {
    gid: Gid,
    groups: Vec<Gid>,
}

/// Returns that process's groups, which may be needed to read its program.
pub fn join_limits_of(pid: u32) -> Result<Account> {
    let status = status(format!("/proc/{pid}")).context("the job is ending")?;
    let cgroups = directories_of(pid)?;
    // It must run out of memory before the job does.
    let room = cgroups.iter().flat_map(|it| it.ancestors()).filter_map(free_memory).min().unwrap_or(u64::MAX);
    let memory = MOST_MEMORY.min(room / 2);
    ensure!(memory >= LEAST_MEMORY, "the job is too near its memory limit");
    let mut spare = cgroups.iter().flat_map(|it| it.ancestors()).filter_map(free_tasks);
    ensure!(spare.all(|tasks| tasks >= SPARE_TASKS), "the job is too near its limit on processes");
    setrlimit(Resource::RLIMIT_DATA, memory, memory)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    fs::write("/proc/self/oom_score_adj", "1000")?;
    // Without the capability it is only slower.
    let _ = rustix::process::setpriority_process(None, NICENESS);
    for cgroup in cgroups {
        fs::write(cgroup.join("cgroup.procs"), "0").context("their reader cannot join the job's cgroup")?;
    }
    Ok(Account { gid: status.rgid.into(), groups: status.groups.into_iter().map(Gid::from_raw).collect() })
}

impl Account {
    pub fn assume(self, user: u32) -> Result<()> {
        let (Self { gid, groups }, uid) = (self, Uid::from_raw(user));
        let change =
            || setgroups(&groups).and_then(|()| setresgid(gid, gid, gid)).and_then(|()| setresuid(uid, uid, uid));
        change().context("their reader cannot become the job's owner")?;
        nix::sys::prctl::set_no_new_privs()?;
        Ok(nix::sys::prctl::set_dumpable(false)?)
    }
}

/// `None` if the cgroup has no limit.
fn free_tasks(cgroup: &Path) -> Option<u64> {
    let read = |name: &str| fs::read_to_string(cgroup.join(name)).ok()?.trim().parse::<u64>().ok();
    Some(read("pids.max")?.saturating_sub(read("pids.current")?))
}

/// The cgroup's limit, less what the kernel cannot reclaim. `None` if it has no limit.
fn free_memory(cgroup: &Path) -> Option<u64> {
    let read = |name: &str| fs::read_to_string(cgroup.join(name)).ok();
    let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"].into_iter().filter_map(read);
    let limit = limits.filter_map(|text| text.trim().parse::<u64>().ok()).min()?;
    let stat = read("memory.stat")?;
    let figure = |name: &str| stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
    let cached = |v1: &str, v2: &str| figure(v1).or_else(|| figure(v2)).unwrap_or(0u64);
    let cache = cached("total_active_file", "active_file") + cached("total_inactive_file", "inactive_file");
    let used: u64 = read("memory.current").or_else(|| read("memory.usage_in_bytes"))?.trim().parse().ok()?;
    Some(limit.saturating_sub(used.saturating_sub(cache)))
}
