//! Limits the inspector, and takes away its privileges.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use crate::cgroup::directories_of;
use crate::process::status;

/// For an inspector in the daemon's cgroup. The service's own limit has room for all that run at once.
const MEMORY: u64 = 128 << 20;
/// For one in the job's cgroup, which may have to read large tables of line numbers.
const MOST_MEMORY_IN_JOB: u64 = 1 << 30;
const LEAST_MEMORY_IN_JOB: u64 = 16 << 20;
/// The inspector and its threads count against the job's `pids.max`, and must not make one of its forks fail.
const SPARE_TASKS: u64 = 32;
/// Among ranks that all spin, a usual priority would leave it too little of the job's processors.
const NICENESS: i32 = -20;

/// Comes first. Until `Account::assume`, the limit on memory can still be changed.
pub fn limit_resources() -> Result<()> {
    limit_memory(MEMORY)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    Ok(fs::write("/proc/self/oom_score_adj", "1000")?)
}

fn limit_memory(bytes: u64) -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_DATA)?;
    Ok(setrlimit(Resource::RLIMIT_DATA, bytes.min(hard), hard)?)
}

/// Moves the inspector into a process's cgroups, so that the job pays for what it uses.
pub fn join_limits_of(pid: u32) -> Result<()> {
    let cgroups = directories_of(pid)?;
    // It must run out of memory before the job does.
    let room = cgroups.iter().flat_map(|it| it.ancestors()).filter_map(free_memory).min().unwrap_or(u64::MAX);
    let memory = MOST_MEMORY_IN_JOB.min(room / 2);
    ensure!(memory >= LEAST_MEMORY_IN_JOB, "the job is too near its memory limit");
    let mut spare = cgroups.iter().flat_map(|it| it.ancestors()).filter_map(free_tasks);
    ensure!(spare.all(|tasks| tasks >= SPARE_TASKS), "the job is too near its limit on processes");
    // Without the capability it is only slower.
    let _ = rustix::process::setpriority_process(None, NICENESS);
    for cgroup in cgroups {
        fs::write(cgroup.join("cgroup.procs"), "0").context("the inspector cannot join the job's cgroup")?;
    }
    limit_memory(memory)
}

/// Whether the user could debug the process. `None` if it has exited.
pub fn belongs_to(pid: u32, user: u32) -> Option<bool> {
    Some(users_of(pid)? == [user; 4])
}

/// The user who could debug the process, if there is one beside root.
pub fn owner_of(pid: u32) -> Option<u32> {
    users_of(pid).filter(|users| *users == [users[0]; 4]).map(|users| users[0])
}

fn users_of(pid: u32) -> Option<[u32; 4]> {
    let status = status(format!("/proc/{pid}")).filter(|status| status.vmsize.is_some())?;
    // The kernel gives the files of a process that forbids debugging to root.
    let files_owner = fs::metadata(format!("/proc/{pid}/mem")).ok()?.uid();
    Some([status.ruid, status.euid, status.suid, files_owner])
}

pub struct Account {
    uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl Account {
    /// With the groups of the first of these processes that is the user's. They may be needed to read its program.
    pub fn of(user: u32, pids: impl IntoIterator<Item = u32>) -> Result<Self> {
        let mut statuses = pids.into_iter().filter_map(|pid| status(format!("/proc/{pid}")));
        let status = statuses.find(|status| status.ruid == user).context("its processes have ended")?;
        Ok(Self {
            uid: user.into(),
            gid: status.rgid.into(),
            groups: status.groups.into_iter().map(Gid::from_raw).collect(),
        })
    }

    pub fn assume(self) -> Result<()> {
        let Self { uid, gid, groups } = self;
        let (memory, _) = getrlimit(Resource::RLIMIT_DATA)?;
        setrlimit(Resource::RLIMIT_DATA, memory, memory)?;
        let change =
            || setgroups(&groups).and_then(|()| setresgid(gid, gid, gid)).and_then(|()| setresuid(uid, uid, uid));
        change().context("the inspector cannot become the job's owner")?;
        // A change of user leaves UID 0 its capabilities.
        let none = CapabilitySet::empty();
        set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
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
