//! Chooses who gets a signal. USR1 asks a program to save its work, but it ends any process that does not
//! handle it, such as the `tee` that the program writes to or the shell that waits for it.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use detector_client::policy::glob::Globs;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::conventions::SIGNAL_PROBE_NAME;
use crate::mapping::mappings;
use crate::process::{credentials, process_name, status};
use crate::process_name::ProcessName;

/// iostall's processes block every signal, so they look like handlers but save no work. They still get the signal: that
/// is how they know that the job has had it, and do not forward it again.
const OWN_PROCESSES: [&str; 3] = [SIGNAL_PROBE_NAME, "iostall", "io-watchdog"];

/// Starts of the names of programs that handle a signal only to pass it on, also to processes that it would end.
const FORWARDERS: &str = "srun mpirun mpiexec orterun orted prte hydra_ aprun jsrun flux torchrun pt_elastic accelerate \
    torch.distributed. deepspeed horovodrun timeout sudo tini dumb-init catatonit starter apptainer singularity docker podman conmon";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recipients {
    /// The globs of `signal-to`.
    pub named: Vec<String>,
    /// The job may be healthy, so the signal must end nothing.
    pub is_warning: bool,
}

impl Recipients {
    pub fn choose(&self, mut pids: Vec<u32>, signal: Signal) -> Vec<u32> {
        if !self.named.is_empty() {
            let named = Globs::of(&self.named);
            pids.retain(|&pid| is_named(pid, &named));
            let matched: HashSet<u32> = pids.iter().copied().collect();
            pids.retain(|&pid| !is_fork_of(pid, &matched));
        }
        if !self.is_warning {
            return before_kill(pids, signal);
        }
        if self.would_end_job(signal) {
            return Vec::new();
        }
        let forwarders = Globs::of(&Vec::from_iter(FORWARDERS.split_whitespace().map(|start| format!("{start}*"))));
        pids.retain(|&pid| {
            let is_own = process_name(pid).is_none_or(|name| OWN_PROCESSES.contains(&name.as_str()));
            !is_own && surely_handles(pid, signal) && !(self.named.is_empty() && is_named(pid, &forwarders))
        });
        // A data-loader worker has inherited the handler that saves its parent's model.
        let handlers: HashSet<u32> = pids.iter().copied().collect();
        pids.retain(|&pid| !is_fork_of(pid, &handlers));
        pids
    }

    /// Most programs that handle TERM or INT do so only to clean up and exit.
    pub fn would_end_job(&self, signal: Signal) -> bool {
        self.is_warning && self.named.is_empty() && is_for_everyone(signal)
    }
}

fn is_named(pid: u32, globs: &Globs) -> bool {
    ProcessName::of(pid).is_some_and(|name| name.matches_loosely(globs))
}

/// A copy of its parent that has not started a program of its own.
fn is_fork_of(pid: u32, parents: &HashSet<u32>) -> bool {
    const FORKED_WITHOUT_EXEC: u32 = 0x40;
    let stat = crate::process::parse::<procfs_core::process::Stat>(format!("/proc/{pid}/stat"));
    stat.is_some_and(|it| it.flags & FORKED_WITHOUT_EXEC != 0 && parents.contains(&(it.ppid as u32)))
}

/// That a signal is blocked is not enough: a shell blocks all for a moment, and would die just after.
fn surely_handles(pid: u32, signal: Signal) -> bool {
    let is_caught = status(format!("/proc/{pid}")).is_some_and(|status| has_signal(status.sigcgt, signal));
    // A JVM keeps USR2 to suspend its own threads, and can crash at one from outside.
    let is_jvm = || mappings(pid).is_ok_and(|all| all.map_while(Result::ok).any(|it| it.path.contains("/libjvm.so")));
    let is_reserved = || signal == Signal::SIGUSR2 && is_jvm();
    is_caught && !(is_shell(pid) && catches_every_fatal_signal(pid)) && !is_reserved()
}

fn before_kill(mut pids: Vec<u32>, signal: Signal) -> Vec<u32> {
    if is_for_everyone(signal) {
        return pids;
    }
    let is_named = |pid: u32, names: &[&str]| process_name(pid).is_some_and(|name| names.contains(&name.as_str()));
    let (own, mut handlers): (HashSet<u32>, HashSet<u32>) =
        pids.iter().filter(|&&pid| handles(pid, signal)).partition(|&&pid| is_named(pid, &OWN_PROCESSES));
    let has_only_exit_trap = |pid: u32| is_shell(pid) && catches_every_fatal_signal(pid);
    if !handlers.iter().all(|&pid| has_only_exit_trap(pid)) {
        handlers.retain(|&pid| !has_only_exit_trap(pid));
    }
    // A shell runs its trap only after its current command has ended, so its `sleep` gets the signal too.
    let has_trap = |pid: u32| handlers.contains(&pid) && is_shell(pid);
    let delays_a_trap = |pid: u32| is_named(pid, &["sleep"]) && credentials(pid).is_some_and(|it| has_trap(it.parent));
    if !handlers.is_empty() {
        pids.retain(|pid| handlers.contains(pid) || own.contains(pid) || delays_a_trap(*pid));
    }
    pids
}

/// Whether the signal's usual meaning is to end, to dump core, to stop or to continue.
fn is_for_everyone(signal: Signal) -> bool {
    use Signal::*;
    matches!(signal, SIGTERM | SIGINT | SIGHUP | SIGKILL | SIGPIPE)
        || matches!(signal, SIGQUIT | SIGABRT | SIGSEGV | SIGBUS | SIGILL | SIGFPE | SIGTRAP | SIGSYS)
        || matches!(signal, SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU | SIGCONT)
}

/// Whether the process has a handler, or takes the signal through `sigwait` or a signalfd. The last two need every
/// thread to block it: many libraries block all signals in their own threads, and the main thread would still die.
fn handles(pid: u32, signal: Signal) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut is_blocked = false;
    for thread in threads.map(|entry| entry.path()) {
        let Some(status) = status(&thread) else { continue };
        if has_signal(status.sigcgt, signal) {
            return true;
        }
        if status.state.starts_with('Z') {
            continue;
        }
        if !has_signal(status.sigblk, signal) && !is_in_sigwait(&thread) {
            return false;
        }
        is_blocked = true;
    }
    is_blocked
}

/// Checks the executable, because a shell that runs a script is named after the script.
fn is_shell(pid: u32) -> bool {
    fs::read_link(format!("/proc/{pid}/exe"))
        .is_ok_and(|program| program.as_os_str().as_encoded_bytes().ends_with(b"sh"))
}

/// True of bash with an EXIT trap. Those handlers only run the trap and exit, so they save no work.
fn catches_every_fatal_signal(pid: u32) -> bool {
    let caught = status(format!("/proc/{pid}")).map_or(0, |status| status.sigcgt);
    [
        Signal::SIGILL,
        Signal::SIGSYS,
        Signal::SIGXCPU,
        Signal::SIGXFSZ,
        Signal::SIGVTALRM,
        Signal::SIGUSR1,
        Signal::SIGUSR2,
    ]
    .into_iter()
    .all(|signal| has_signal(caught, signal))
}

/// While a thread waits in `sigwait`, the awaited signals are missing from its `SigBlk`.
fn is_in_sigwait(thread: &Path) -> bool {
    let shows_sigwait = |file| fs::read_to_string(thread.join(file)).is_ok_and(|text| text.contains("sigtimedwait"));
    ["wchan", "stack"].into_iter().any(shows_sigwait)
}

fn has_signal(mask: u64, signal: Signal) -> bool {
    (mask >> (signal as i32 - 1)) & 1 == 1
}
