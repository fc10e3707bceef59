//! A signal for the whole process group or cgroup reaches the command by itself, and passing it on would deliver it
//! twice. The guard cannot tell such a signal from one for it alone, but a process beside the command can. One beside
//! the guard shows a signal that was meant for every process, from a scheduler that does not look into child cgroups.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;

use super::link::Ticket;
use crate::cgroup::{Cgroup, Hierarchies};
use crate::conventions::SIGNAL_PROBE_NAME;
use crate::os;

const PATIENCE: Duration = Duration::from_secs(1);
const RELEASE_PATIENCE: Duration = Duration::from_secs(30);
/// A scheduler signals a cgroup's processes one after another, so the witness's turn may be yet to come.
const STRAGGLE: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 20_000_000 };

pub struct SignalProbe {
    process: Child,
    channel: UnixStream,
    questions: u8,
    /// The run's, held from the start: a witness that has been killed or released shows some other cgroup.
    cgroup: Option<Arc<Cgroup>>,
}

impl SignalProbe {
    /// With a ticket it joins the run, and without one it stays beside the guard.
    pub fn start(ticket: Option<&Ticket>) -> Result<Self> {
        let (mut channel, theirs) = UnixStream::pair()?;
        let mut command = os::helper("witness");
        if let Some(ticket) = ticket {
            command.arg(&ticket.socket).arg(&ticket.job);
        }
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        // SAFETY: setting the signal mask is safe between fork and exec.
        let process = unsafe { command.pre_exec(|| Ok(SigSet::all().thread_set_mask()?)) }.spawn()?;
        drop(command);
        channel.read_exact(&mut [0]).context("the run's witness did not start")?;
        channel.set_read_timeout(Some(PATIENCE))?;
        let cgroup = ticket.and_then(|ticket| cgroup_of_run(process.id(), &ticket.job)).map(Arc::new);
        Ok(Self { process, channel, questions: 0, cgroup })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// The run's cgroup, if this witness has joined it and it can be seen from here.
    pub fn cgroup(&self) -> Option<&Arc<Cgroup>> {
        self.cgroup.as_ref()
    }

    /// Whether the witness has had this signal too. Asking uses that up.
    pub fn also_got(&mut self, signal: i32) -> bool {
        // Numbered, so that a late answer to an earlier question is not taken for this one's.
        self.questions = self.questions.wrapping_add(1);
        let mut answer = [0; 2];
        let _ = self.channel.write_all(&[self.questions, signal as u8]);
        while self.channel.read_exact(&mut answer).is_ok() {
            if answer[0] == self.questions {
                return answer[1] == 1;
            }
        }
        false
    }

    /// Signals every other process of the run.
    pub fn signal_neighbours(&self, signal: i32) -> Result<()> {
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
        // A frozen one cannot die yet, and goes with the cgroup.
        os::wait_until(PATIENCE, || !matches!(self.process.try_wait(), Ok(None)));
    }
}

/// The helper's side. All of its signals are blocked, so they wait to be asked about.
pub fn testify(ticket: Option<Ticket>) -> Result<()> {
    os::set_name(SIGNAL_PROBE_NAME);
    let mut channel = UnixStream::from(std::os::fd::AsFd::as_fd(&std::io::stdin()).try_clone_to_owned()?);
    ticket.as_ref().map(|ticket| ticket.join(false)).transpose()?;
    channel.write_all(&[0])?;
    let mut question = [0; 2];
    while channel.read_exact(&mut question).is_ok() {
        // SAFETY: the set is initialised before use, and a null pointer for the signal's details is allowed.
        let taken = unsafe {
            let mut set = *SigSet::empty().as_ref();
            libc::sigaddset(&raw mut set, question[1].into());
            libc::sigtimedwait(&raw const set, std::ptr::null_mut(), &STRAGGLE)
        };
        channel.write_all(&[question[0], (taken > 0).into()])?;
    }
    // A guard that ends in good order kills its witness first.
    if let Some(ticket) = ticket {
        tell_if_released(&ticket.job);
    }
    Ok(())
}

/// After the guard has been killed, the keeper either kills this process with the run, or releases both.
fn tell_if_released(job: &str) {
    let is_in_run = || cgroup_of_run(std::process::id(), job).is_some();
    if is_in_run() && os::wait_until(RELEASE_PATIENCE, || !is_in_run()) {
        os::say("io-watchdog", "its guard process was killed, so the command goes on unwatched");
    }
}
