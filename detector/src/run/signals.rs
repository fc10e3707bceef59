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

use super::link::RunAddress;
use super::signal_probe::SignalProbe;
use crate::cgroup::Cgroup;
use crate::os;

/// The signal mask and SIGCHLD action that the guard inherited, saved so that the command gets them too.
#[derive(Clone, Copy)]
pub struct Inherited {
    mask: SigSet,
    on_child: SigHandler,
}

impl Inherited {
    /// Also resets SIGCHLD: while that is ignored, `waitpid` cannot report how the command ended.
    pub fn capture() -> Result<Self> {
        // SAFETY: the default action runs no code of ours.
        Ok(Self { mask: SigSet::thread_get_mask()?, on_child: unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }? })
    }

    /// Between two attempts there is no command to pass these signals to, so they end or stop the guard itself.
    pub fn allow_interrupts(self) -> nix::Result<()> {
        let interrupts = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGTSTP];
        interrupts.into_iter().filter(|&it| !self.mask.contains(it)).collect::<SigSet>().thread_unblock()
    }

    pub fn restore(self) -> io::Result<()> {
        // SAFETY: an action inherited across exec is to ignore or the default, and neither runs code of ours.
        unsafe { signal(Signal::SIGCHLD, self.on_child) }?;
        Ok(self.mask.thread_set_mask()?)
    }
}

pub enum Exit {
    Exited(u8),
    Signalled(i32),
}

impl Exit {
    /// As a shell gives it.
    pub fn status(&self) -> u8 {
        match *self {
            Self::Exited(code) => code,
            Self::Signalled(number) => 128 + number as u8,
        }
    }

    /// Ends the guard as the command ended, so that its parent sees the command's status.
    pub fn propagate(self) -> ExitCode {
        match self {
            Self::Exited(code) => ExitCode::from(code),
            Self::Signalled(number) => {
                // Dump no core of the guard, which could overwrite the command's.
                let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
                let _ = nix::sys::prctl::set_dumpable(false);
                raise_default(number);
                ExitCode::from(128 + number as u8)
            }
        }
    }
}

/// Raises a signal with its default action, unblocking it for just that moment.
fn raise_default(number: i32) {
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
pub fn redirect_to_signalfd() -> nix::Result<SignalFd> {
    SigSet::all().thread_block()?;
    SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
}

/// The next signal from outside. It skips SIGCHLD and signals that the guard caused itself, such as SIGPIPE.
pub fn next_external(signals: &SignalFd) -> nix::Result<Option<i32>> {
    while let Some(info) = signals.read_signal()? {
        if info.ssi_signo != libc::SIGCHLD as u32 && info.ssi_pid != std::process::id() {
            return Ok(Some(info.ssi_signo as i32));
        }
    }
    Ok(None)
}

pub struct Relay {
    signals: SignalFd,
    probe_in_run: SignalProbe,
    probe_outside_run: SignalProbe,
    asked_to_stop: bool,
    /// The signal that the command is stopped by.
    stopped_by: Option<i32>,
    /// The last signal that was sent to the guard and to no other process.
    sent_to_guard_alone: Option<i32>,
    /// Someone has asked the guard to end.
    pub is_interrupted: bool,
}

impl Relay {
    pub fn new(run_address: &RunAddress) -> Result<Self> {
        let (probe_in_run, probe_outside_run) = (SignalProbe::start(Some(run_address))?, SignalProbe::start(None)?);
        Ok(Self {
            signals: redirect_to_signalfd()?,
            probe_in_run,
            probe_outside_run,
            asked_to_stop: false,
            stopped_by: None,
            sent_to_guard_alone: None,
            is_interrupted: false,
        })
    }

    pub fn cgroup(&self) -> Option<Arc<Cgroup>> {
        self.probe_in_run.cgroup().cloned()
    }

    /// Whether the command died of a signal that the guard passed on, and that its other processes have not had.
    pub fn has_caused(&self, exit: &Exit) -> bool {
        matches!(exit, Exit::Signalled(number) if self.sent_to_guard_alone == Some(*number))
    }

    /// Handles the signals that have come since the command ended. Returns whether one asks the guard to end.
    pub fn forward_to_leftovers(&mut self) -> Result<bool> {
        while let Some(number) = next_external(&self.signals)? {
            let (inside, outside) = (self.probe_in_run.also_got(number), self.probe_outside_run.also_got(number));
            if outside && !inside {
                let _ = self.probe_in_run.signal_run(number);
            }
            match number {
                _ if is_ignored(number) => {}
                libc::SIGTERM | libc::SIGINT | libc::SIGHUP | libc::SIGQUIT => {
                    self.is_interrupted = true;
                    return Ok(true);
                }
                libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => raise_default(number),
                _ => {}
            }
        }
        Ok(false)
    }

    /// Handles the signals that have come. Returns how the command ended, if it has.
    pub fn forward_to(&mut self, child: Pid) -> Result<Option<Exit>> {
        while let Some(number) = next_external(&self.signals)? {
            match number {
                libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => self.asked_to_stop = true,
                libc::SIGCONT => self.asked_to_stop = false,
                libc::SIGTERM | libc::SIGINT | libc::SIGHUP | libc::SIGQUIT => {
                    self.is_interrupted |= !is_ignored(number)
                }
                _ => {}
            }
            let (inside, outside) = (self.probe_in_run.also_got(number), self.probe_outside_run.also_got(number));
            self.sent_to_guard_alone = (!inside && !outside).then_some(number);
            let has_arrived = if inside {
                getpgid(Some(child)) == Ok(getpgrp())
            } else {
                outside && self.probe_in_run.signal_run(number).is_ok()
            };
            if !has_arrived {
                // The child is not yet reaped, so the PID is still its own.
                os::send_signal(child.as_raw() as u32, number);
            }
        }
        let exit = self.reap(child)?;
        // On job control, stop the guard too, since the shell watches only the guard. On any other stop keep running:
        // whoever stopped the command by its PID will continue only that PID.
        let by_job_control = |number: &mut i32| self.asked_to_stop || (*number != libc::SIGSTOP && is_in_foreground());
        if let Some(number) = self.stopped_by.take_if(by_job_control).filter(|_| exit.is_none()) {
            self.asked_to_stop = false;
            raise_default(number);
        }
        Ok(exit)
    }

    fn reap(&mut self, child: Pid) -> Result<Option<Exit>> {
        let options = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        // Not nix's `waitpid`, which fails for a death by a real-time signal.
        while let Some((_, status)) = waitpid(rustix::process::Pid::from_raw(child.as_raw()), options)? {
            if let Some(code) = status.exit_status() {
                return Ok(Some(Exit::Exited(code as u8)));
            }
            if let Some(number) = status.terminating_signal() {
                return Ok(Some(Exit::Signalled(number)));
            }
            self.stopped_by = status.stopping_signal();
        }
        Ok(None)
    }
}

/// Whether the signal is ignored, as SIGHUP is under `nohup`. A blocked signal reaches the signalfd even then.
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
