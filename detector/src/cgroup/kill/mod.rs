//! Signals, kills and removes a cgroup with everything below it. These calls block, so keep them off the engine's
//! thread.

mod recipients;

use std::time::{Duration, Instant};

use nix::fcntl::AtFlags;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, UnlinkatFlags, unlinkat};
pub use recipients::Recipients;

use super::{Cgroup, CgroupError, Version};
use crate::os::wait_until;

/// A task that waits in storage never freezes, so the wait for the freezer is short.
const FREEZE_TIMEOUT: Duration = Duration::from_millis(500);

impl Cgroup {
    /// Sends SIGKILL to every process, even to ones that are being forked.
    pub fn kill(&self) {
        if self.identity().version == Version::V1Freezer || self.write("cgroup.kill", "1").is_err() {
            Self::signal_all(&[self], Signal::SIGKILL);
        }
    }

    /// Freezes a job's cgroups, signals the usual recipients, and thaws them.
    ///
    /// Frozen processes can neither fork nor exit, so none is missed and no PID is reused between listing and signal.
    pub fn signal_all<C: AsRef<Self>>(cgroups: &[C], signal: Signal) {
        let victims = || cgroups.iter().map(AsRef::as_ref);
        for victim in victims() {
            victim.set_frozen(true);
        }
        wait_until(FREEZE_TIMEOUT, || victims().all(|victim| victim.is_frozen() || !victim.exists()));
        Self::signal_chosen(cgroups, signal, &Recipients::default());
        for victim in victims() {
            if signal == Signal::SIGKILL {
                // On v1 a frozen task does not die, and the job may have frozen some of its own.
                victim.walk(&mut |cgroup| cgroup.set_frozen(false));
            } else {
                victim.set_frozen(false);
            }
        }
    }

    /// Does not freeze them, which would interrupt some calls of a job that may be healthy. Returns how many got it.
    pub fn signal_chosen<C: AsRef<Self>>(cgroups: &[C], signal: Signal, recipients: &Recipients) -> usize {
        let chosen = recipients.choose(cgroups.iter().flat_map(|it| it.as_ref().processes()).collect(), signal);
        chosen.into_iter().filter(|&pid| kill(Pid::from_raw(pid as i32), signal).is_ok()).count()
    }

    pub fn set_frozen(&self, frozen: bool) {
        // This fails for a cgroup that is gone, or on v2 before Linux 5.2. `kill_all` makes up for that by repeating.
        let _ = match self.identity().version {
            Version::V2 => self.write("cgroup.freeze", if frozen { "1" } else { "0" }),
            Version::V1Freezer => self.write("freezer.state", if frozen { "FROZEN" } else { "THAWED" }),
        };
    }

    fn is_frozen(&self) -> bool {
        match self.identity().version {
            Version::V2 => self.has_event("frozen 1"),
            Version::V1Freezer => self.read("freezer.state").is_ok_and(|state| state.trim() == "FROZEN"),
        }
    }

    /// Kills until the cgroups that `find` gives are empty. Returns false if processes outlive `timeout`.
    pub fn kill_all<C: AsRef<Self>>(find: impl Fn() -> Vec<C>, timeout: Duration) -> bool {
        let start = Instant::now();
        let is_empty = || !find().iter().any(|cgroup| cgroup.as_ref().is_populated());
        loop {
            for cgroup in find().iter() {
                cgroup.as_ref().kill();
            }
            if wait_until(Duration::from_millis(500), is_empty) {
                return true;
            }
            if start.elapsed() >= timeout {
                return false;
            }
        }
    }

    /// Moves every process to the parent cgroup.
    pub fn release(&self) -> Result<(), CgroupError> {
        let parent = self.parent()?;
        wait_until(Duration::from_secs(2), || {
            // One that has exited meanwhile cannot be moved, and need not be.
            for pid in self.processes() {
                let _ = parent.adopt(pid);
            }
            !self.is_populated()
        });
        Ok(())
    }

    /// Removes this cgroup and those below it, which must be empty. Returns whether it is gone.
    pub fn remove(&self) -> bool {
        self.walk(&mut |cgroup| {
            let (Ok(parent), Some(name)) = (cgroup.parent(), cgroup.path().file_name()) else { return };
            let named = nix::sys::stat::fstatat(&parent.dir, name, AtFlags::empty());
            if named.is_ok_and(|stat| stat.st_ino == cgroup.identity().id) {
                let _ = unlinkat(&parent.dir, name, UnlinkatFlags::RemoveDir);
            }
        });
        !self.exists()
    }

    /// Removes a cgroup that iostall made. Its processes are killed or, with `release`, moved to the parent. Returns
    /// whether it is gone.
    pub fn dispose(&self, release: bool, timeout: Duration) -> bool {
        if self.is_populated() {
            if release {
                let _ = self.release();
            } else {
                Self::kill_all(|| vec![self], timeout);
            }
        }
        // Retry: `rmdir` still fails for a moment after an exiting process has left `cgroup.procs`.
        wait_until(Duration::from_secs(1), || self.remove())
    }
}

impl AsRef<Self> for Cgroup {
    fn as_ref(&self) -> &Self {
        self
    }
}
