//! Makes signals, job control and the exit status behave as they would without the guard in between.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgid, getpgrp, tcgetpgrp};
use rustix::process::{WaitOptions, waitpid};

use super::link::Ticket;
use super::signal_probe::SignalProbe;
use crate::cgroup::Cgroup;
use crate::os;

/// What the guard was started with, and the command is to start with.
#[derive(Clone, Copy)]
pub struct Inherited {
    mask: SigSet,
    on_child: SigHandler,
}

impl Inherited {
    /// A guard that ignored SIGCHLD would never learn how its command ended.
    pub fn take_over() -> Result<Self> {
        // SAFETY: the default action runs no code of ours.
        Ok(Self { mask: SigSet::thread_get_mask()?, on_child: unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }? })
    }

    pub fn restore(self) -> io::Result<()> {
        // SAFETY: an action inherited across exec is to ignore or the default, and neither runs code of ours.
        unsafe { signal(Signal::SIGCHLD, self.on_child) }?;
        Ok(self.mask.thread_set_mask()?)
    }
}

pub enum Ending {
    Exited(u8),
    Signalled(i32),
}

impl Ending {
    /// Ends the guard in the same way, so that its parent sees what it would have seen.
    pub fn imitate(self) -> ExitCode {
        match self {
            Self::Exited(code) => ExitCode::from(code),
            Self::Signalled(number) => {
                // The command has dumped its own core, if it was to.
                let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
                let _ = nix::sys::prctl::set_dumpable(false);
                suffer(number);
                ExitCode::from(128 + number as u8)
            }
        }
    }
}

/// Lets a signal have its default effect on this process, though all are blocked.
fn suffer(number: i32) {
    // SAFETY: the set is initialised before use, and the default action runs no code of ours.
    unsafe {
        let mut only = *SigSet::empty().as_ref();
        libc::sigaddset(&raw mut only, number);
        libc::signal(number, libc::SIG_DFL);
        libc::raise(number);
        libc::sigprocmask(libc::SIG_UNBLOCK, &raw const only, std::ptr::null_mut());
        libc::sigprocmask(libc::SIG_BLOCK, &raw const only, std::ptr::null_mut());
    }
}

/// Blocks every signal, and returns a descriptor from which they can be read instead.
pub fn divert_all() -> nix::Result<SignalFd> {
    SigSet::all().thread_block()?;
    SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
}

/// The next signal that someone sent. Those that the guard's own children and writes cause are not for the command.
pub fn next_sent(signals: &SignalFd) -> nix::Result<Option<i32>> {
    while let Some(info) = signals.read_signal()? {
        if info.ssi_signo != libc::SIGCHLD as u32 && info.ssi_pid != std::process::id() {
            return Ok(Some(info.ssi_signo as i32));
        }
    }
    Ok(None)
}

pub struct Relay {
    signals: SignalFd,
    beside_command: SignalProbe,
    beside_guard: SignalProbe,
    asked_to_stop: bool,
    /// The signal that the command is stopped by.
    stopped_by: Option<i32>,
    /// The last signal that was sent to the guard and to no other process.
    sent_to_guard_alone: Option<i32>,
}

impl Relay {
    pub fn new(ticket: &Ticket) -> Result<Self> {
        let (beside_command, beside_guard) = (SignalProbe::start(Some(ticket))?, SignalProbe::start(None)?);
        Ok(Self {
            signals: divert_all()?,
            beside_command,
            beside_guard,
            asked_to_stop: false,
            stopped_by: None,
            sent_to_guard_alone: None,
        })
    }

    pub fn cgroup(&self) -> Option<Arc<Cgroup>> {
        self.beside_command.cgroup().cloned()
    }

    /// Whether the command died of a signal that the guard passed on, and that its other processes have not had.
    pub fn has_caused(&self, ending: &Ending) -> bool {
        matches!(ending, Ending::Signalled(number) if self.sent_to_guard_alone == Some(*number))
    }

    /// Handles the signals that have come since the command ended. Returns whether one asks the guard to end.
    pub fn pass_on_to_leftovers(&mut self) -> Result<bool> {
        while let Some(number) = next_sent(&self.signals)? {
            let (inside, outside) = (self.beside_command.also_got(number), self.beside_guard.also_got(number));
            if outside && !inside {
                let _ = self.beside_command.signal_neighbours(number);
            }
            match number {
                _ if is_ignored(number) => {}
                libc::SIGTERM | libc::SIGINT | libc::SIGHUP | libc::SIGQUIT => return Ok(true),
                libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => suffer(number),
                _ => {}
            }
        }
        Ok(false)
    }

    /// Handles the signals that have come. Returns how the command ended, if it has.
    pub fn pass_on_to(&mut self, child: Pid) -> Result<Option<Ending>> {
        while let Some(number) = next_sent(&self.signals)? {
            match number {
                libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => self.asked_to_stop = true,
                libc::SIGCONT => self.asked_to_stop = false,
                _ => {}
            }
            let (inside, outside) = (self.beside_command.also_got(number), self.beside_guard.also_got(number));
            self.sent_to_guard_alone = (!inside && !outside).then_some(number);
            let has_arrived = if inside {
                getpgid(Some(child)) == Ok(getpgrp())
            } else {
                outside && self.beside_command.signal_neighbours(number).is_ok()
            };
            if !has_arrived {
                // The child is not yet reaped, so the PID is still its own.
                os::send_signal(child.as_raw() as u32, number);
            }
        }
        let ending = self.collect(child)?;
        // A shell learns that its job has stopped only when the guard does. Otherwise the guard stays awake: someone
        // who stops the command by its PID continues it by its PID.
        let by_job_control = |number: &mut i32| self.asked_to_stop || (*number != libc::SIGSTOP && is_in_foreground());
        if let Some(number) = self.stopped_by.take_if(by_job_control).filter(|_| ending.is_none()) {
            self.asked_to_stop = false;
            suffer(number);
        }
        Ok(ending)
    }

    fn collect(&mut self, child: Pid) -> Result<Option<Ending>> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        // Not nix's `waitpid`, which fails for a death by a real-time signal.
        while let Some((_, status)) = waitpid(rustix::process::Pid::from_raw(child.as_raw()), options)? {
            if let Some(code) = status.exit_status() {
                return Ok(Some(Ending::Exited(code as u8)));
            }
            if let Some(number) = status.terminating_signal() {
                return Ok(Some(Ending::Signalled(number)));
            }
            self.stopped_by = status.stopping_signal();
        }
        Ok(None)
    }
}

/// As SIGHUP is under `nohup`. The guard blocks every signal, and so reads even those.
fn is_ignored(number: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

fn is_in_foreground() -> bool {
    std::fs::File::open("/dev/tty").is_ok_and(|terminal| tcgetpgrp(terminal) == Ok(getpgrp()))
}

impl AsFd for Relay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signals.as_fd()
    }
}
