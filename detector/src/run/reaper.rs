//! Root's helper for one run. When the guard dies, however that happens, it empties and removes the run's cgroup.
//! It needs nothing from the daemon, and stands outside both the daemon's and the job's cgroups to outlive them.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::signal::SigSet;

use super::signal_probe::SignalProbe;
use crate::cgroup::{Cgroup, Hierarchies};
use crate::os;
use crate::scheduler::standalone::ReaperArgs;

const LOOK_EVERY: Duration = Duration::from_secs(5);
/// A scheduler kills a cgroup's processes one after another, so the guard and the sentinel die up to this far apart.
const STRAGGLE: Duration = Duration::from_secs(1);

pub fn keep(charge: &ReaperArgs) -> Result<()> {
    SigSet::all().thread_block()?;
    let _ = nix::unistd::setsid();
    let cgroup = Cgroup::open(&charge.cgroup)?;
    ensure!(cgroup.identity().id == charge.id, "the cgroup is not the run's");
    let (guard, command) = (os::open_process(charge.guard), charge.command.map(os::open_process).transpose());
    for (_, root) in Hierarchies::find()?.mount_points() {
        // Refused in some containers. The keeper then lasts as long as the cgroup that it was started in.
        let _ = Cgroup::open(root).and_then(|root| root.adopt(std::process::id()));
    }

    let release = match (&guard, &command) {
        (Ok(guard), Ok(command)) if charge.release => !scheduler_ends_run(&cgroup, guard, command.as_ref()),
        (Ok(guard), _) if !charge.release => {
            while cgroup.exists() && !ends_within(guard, LOOK_EVERY) {}
            false
        }
        _ => charge.release,
    };
    while !cgroup.dispose(release, LOOK_EVERY) {}
    Ok(())
}

fn ends_within(process: &OwnedFd, time: Duration) -> bool {
    os::readable(&[Some(process)], Some(time))[0]
}

/// Waits for the run to end, and returns whether that was the scheduler's doing.
///
/// Slurm before 25.05 ends a step by killing the processes in the step's own cgroup, and misses the run's. The guard's
/// death alone does not show that: its user or the OOM killer may have killed it. So a sentinel waits beside the guard.
/// It is root's and blocks every signal, so only a SIGKILL from the scheduler takes both.
fn scheduler_ends_run(cgroup: &Cgroup, guard: &OwnedFd, command: Option<&OwnedFd>) -> bool {
    let mut sentinel = None;
    while cgroup.exists() {
        sentinel = sentinel.or_else(|| start_sentinel(cgroup).ok());
        let sentinel_process = sentinel.as_ref().map(|(_, process)| process);
        let watched = [Some(guard), sentinel_process, command].map(|it| it.map(|it| it as &dyn AsFd));
        match os::readable(&watched, Some(LOOK_EVERY))[..] {
            [true, ..] => return sentinel_process.is_some_and(|process| ends_within(process, STRAGGLE)),
            [_, true, _] if ends_within(guard, STRAGGLE) => return true,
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
