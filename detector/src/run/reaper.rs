//! The reaper: one root process for each run. However the guard dies, it empties and removes the run's cgroup. It needs
//! nothing from the daemon, and leaves both the daemon's and the job's cgroups so as to outlive them.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::SigSet;

use super::signal_probe::SignalProbe;
use crate::cgroup::{Cgroup, Hierarchies};
use crate::os;
use crate::scheduler::standalone::ReaperArgs;

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A scheduler kills a cgroup's processes one after another, so the guard and the sentinel die up to this far apart.
const KILL_SKEW: Duration = Duration::from_secs(1);

pub fn run(args: &ReaperArgs) -> Result<()> {
    SigSet::all().thread_block()?;
    let _ = nix::unistd::setsid();
    let cgroup = Cgroup::open(&args.cgroup)?;
    ensure!(cgroup.identity().id == args.id, "the cgroup is not the run's");
    let (guard, command) = (os::open_process(args.guard), args.command.map(os::open_process).transpose());
    for (_, root) in Hierarchies::find()?.mount_points() {
        // Refused in some containers. The reaper then lasts as long as the cgroup that it was started in.
        let _ = Cgroup::open(root).and_then(|root| root.adopt(std::process::id()));
    }

    let release = match (&guard, &command) {
        (Ok(guard), Ok(command)) if args.release => !scheduler_ends_run(&cgroup, guard, command.as_ref()),
        (Ok(guard), _) if !args.release => {
            while cgroup.exists() && !ends_within(guard, POLL_INTERVAL) {}
            false
        }
        _ => args.release,
    };
    while !cgroup.dispose(release, POLL_INTERVAL) {}
    Ok(())
}

fn ends_within(process: &OwnedFd, time: Duration) -> bool {
    os::readable(&[Some(process)], Some(time))[0]
}

/// Waits for the run to end, and returns whether the scheduler ended it.
///
/// Slurm before 25.05 ends a step by killing the processes in the step's own cgroup, and misses the run's child cgroup.
/// The guard's death alone does not prove that: its user or the OOM killer may have killed it. So a sentinel process
/// waits in the guard's cgroup. It runs as root and blocks every signal, so only the scheduler's SIGKILL ends both.
fn scheduler_ends_run(cgroup: &Cgroup, guard: &OwnedFd, command: Option<&OwnedFd>) -> bool {
    let mut sentinel = None;
    while cgroup.exists() {
        sentinel = sentinel.or_else(|| start_sentinel(cgroup).ok());
        let sentinel_process = sentinel.as_ref().map(|(_, process)| process);
        let watched = [Some(guard), sentinel_process, command].map(|it| it.map(|it| it as &dyn AsFd));
        match os::readable(&watched, Some(POLL_INTERVAL))[..] {
            [true, ..] => return sentinel_process.is_some_and(|process| ends_within(process, KILL_SKEW)),
            [_, true, _] if ends_within(guard, KILL_SKEW) => return true,
            [_, _, true] => return false,
            [_, true, _] => sentinel = None,
            _ => {}
        }
    }
    false
}

fn start_sentinel(cgroup: &Cgroup) -> Result<(SignalProbe, OwnedFd)> {
    let sentinel = SignalProbe::start(None)?;
    let process = os::open_process(sentinel.pid())?;
    cgroup.parent()?.adopt(sentinel.pid())?;
    Ok((sentinel, process))
}
