//! Tells the guard whether to forward a signal. A signal probe is a process that blocks every signal, and reports on
//! request whether one is pending.
//!
//! A signal for the whole process group or cgroup reaches the command directly, and forwarding would deliver it twice.
//! A probe in the run's cgroup detects that. A probe in the guard's cgroup detects a signal for the whole job from a
//! scheduler that skips child cgroups, which must be forwarded to every process of the run.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;

use super::link::RunAddress;
use crate::cgroup::{Cgroup, Hierarchies};
use crate::conventions::SIGNAL_PROBE_NAME;
use crate::os;

const TIMEOUT: Duration = Duration::from_secs(1);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the probe waits for a signal. A scheduler signals processes one by one, so the guard may get it first.
const SIGNAL_SKEW: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 20_000_000 };

pub struct SignalProbe {
    process: Child,
    channel: UnixStream,
    sequence: u8,
    /// The run's cgroup. It is opened at the start, because a probe that was killed or released is no longer in it.
    cgroup: Option<Arc<Cgroup>>,
}

impl SignalProbe {
    /// With an address the probe joins the run's cgroup. Without one it stays in the caller's.
    pub fn start(run_address: Option<&RunAddress>) -> Result<Self> {
        let (mut channel, theirs) = UnixStream::pair()?;
        let mut command = os::helper("signal-probe");
        if let Some(run_address) = run_address {
            command.arg(&run_address.socket).arg(&run_address.job);
        }
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        // SAFETY: setting the signal mask is safe between fork and exec.
        let process = unsafe { command.pre_exec(|| Ok(SigSet::all().thread_set_mask()?)) }.spawn()?;
        drop(command);
        channel.read_exact(&mut [0]).context("the run's signal probe did not start")?;
        channel.set_read_timeout(Some(TIMEOUT))?;
        let cgroup = run_address.and_then(|run_address| cgroup_of_run(process.id(), &run_address.job)).map(Arc::new);
        Ok(Self { process, channel, sequence: 0, cgroup })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// The run's cgroup, if this probe has joined it and it is visible from here.
    pub fn cgroup(&self) -> Option<&Arc<Cgroup>> {
        self.cgroup.as_ref()
    }

    /// Whether the probe has had this signal too. Asking clears the pending signal.
    pub fn also_got(&mut self, signal: i32) -> bool {
        // Numbered, so that a late answer to an earlier question is not taken for this one's.
        self.sequence = self.sequence.wrapping_add(1);
        let mut answer = [0; 2];
        let _ = self.channel.write_all(&[self.sequence, signal as u8]);
        while self.channel.read_exact(&mut answer).is_ok() {
            if answer[0] == self.sequence {
                return answer[1] == 1;
            }
        }
        false
    }

    /// Signals every process of the run except the probe.
    pub fn signal_run(&self, signal: i32) -> Result<()> {
        let cgroup = self.cgroup.as_ref().context("the run's cgroup cannot be seen from here")?;
        for pid in cgroup.processes().into_iter().filter(|&pid| pid != self.process.id()) {
            os::send_signal(pid, signal);
        }
        Ok(())
    }
}

fn cgroup_of_run(member: u32, job: &str) -> Option<Cgroup> {
    let paths = Hierarchies::find().ok()?.of_process(member).ok()?;
    Cgroup::open(paths.iter().find(|path| path.ends_with(crate::scheduler::standalone::cgroup_name(job)))?).ok()
}

impl Drop for SignalProbe {
    fn drop(&mut self) {
        let _ = self.process.kill();
        // A frozen probe cannot die yet. It is killed later, with the cgroup.
        os::wait_until(TIMEOUT, || !matches!(self.process.try_wait(), Ok(None)));
    }
}

/// The probe process's main loop. All of its signals are blocked, so they stay pending until the guard asks.
pub fn serve(run_address: Option<RunAddress>) -> Result<()> {
    os::set_name(SIGNAL_PROBE_NAME);
    let mut channel = UnixStream::from(std::os::fd::AsFd::as_fd(&std::io::stdin()).try_clone_to_owned()?);
    run_address.as_ref().map(|run_address| run_address.join(false)).transpose()?;
    channel.write_all(&[0])?;
    let mut question = [0; 2];
    while channel.read_exact(&mut question).is_ok() {
        // SAFETY: the set is initialised before use, and a null pointer for the signal's details is allowed.
        let taken = unsafe {
            let mut set = *SigSet::empty().as_ref();
            libc::sigaddset(&raw mut set, question[1].into());
            libc::sigtimedwait(&raw const set, std::ptr::null_mut(), &SIGNAL_SKEW)
        };
        channel.write_all(&[question[0], (taken > 0).into()])?;
    }
    // A guard that exits normally kills its probe first, so reaching this point means that the guard was killed.
    if let Some(run_address) = run_address {
        tell_if_released(&run_address.job);
    }
    Ok(())
}

/// After the guard has been killed, the reaper either kills this process with the run, or releases both.
fn tell_if_released(job: &str) {
    let is_in_run = || cgroup_of_run(std::process::id(), job).is_some();
    if is_in_run() && os::wait_until(RELEASE_TIMEOUT, || !is_in_run()) {
        os::say("io-watchdog", "its guard process was killed, so the command goes on unwatched");
    }
}
