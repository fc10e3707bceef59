//! Stops running threads for a moment, to hash their registers. Nothing else shows the vector registers.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;
use procfs_core::process::Stat;
use serde::{Deserialize, Serialize};

use super::hash;
use crate::inspect::confine::{Account, belongs_to};
use crate::inspect::memory::Memory;
use crate::process::parse;

const STOPS: usize = 48;
const STOP_SPACING: Duration = Duration::from_micros(211);
/// The innermost frames hold the registers that callers have saved. A leaf function also uses the bytes below them.
const STACK_BYTES: usize = 2048;
const RED_ZONE_BYTES: u64 = 128;
/// Has room for the largest set, with AMX's tiles or the longest SVE vectors.
const REGISTER_SET_BYTES: usize = 16 * 1024;

/// The kernel's numbers for the sets of registers beside the general ones, and the word of those that is the stack pointer.
#[cfg(target_arch = "x86_64")]
const LAYOUT: ([usize; 2], usize) = ([libc::NT_PRFPREG as usize, 0x202], 19);
#[cfg(target_arch = "aarch64")]
const LAYOUT: ([usize; 2], usize) = ([libc::NT_PRFPREG as usize, 0x405], 31);
const FLOATING_POINT: usize = LAYOUT.0[0];
/// XSAVE's area, or SVE's. An older processor has none.
const WIDE_VECTORS: usize = LAYOUT.0[1];
const STACK_POINTER: usize = LAYOUT.1;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ThreadId {
    pub pid: u32,
    pub tid: u32,
}

/// The kernel lets go of every traced thread when the inspector ends, however it ends.
struct Tracee {
    tid: Pid,
    memory: Memory,
}

/// For each thread, the different states that it was stopped in.
pub fn hash_registers(threads: &[ThreadId], user: u32) -> Result<Vec<BTreeSet<u64>>> {
    let tracees: Vec<Tracee> = threads.iter().map(|thread| Tracee::seize(thread.tid, user)).collect::<Result<_>>()?;
    Account::of(user, threads.iter().map(|thread| thread.pid))?.assume()?;

    let mut states = vec![BTreeSet::new(); tracees.len()];
    for _ in 0..STOPS {
        // All are interrupted first, so that those which wait for a processor do so side by side.
        tracees.iter().try_for_each(Tracee::interrupt)?;
        for (tracee, states) in tracees.iter().zip(&mut states) {
            let signal = tracee.wait_for_stop()?;
            states.insert(tracee.hash_state()?);
            tracee.resume(signal)?;
        }
        std::thread::sleep(STOP_SPACING);
    }
    Ok(states)
}

impl Tracee {
    fn seize(tid: u32, user: u32) -> Result<Self> {
        let memory = Memory::open(tid, user).context("it may not be read")?;
        let tracee = Self { tid: Pid::from_raw(tid as i32), memory };
        ptrace::seize(tracee.tid, ptrace::Options::empty()).context("it cannot be traced")?;
        ensure!(belongs_to(tid, user) == Some(true) && tracee.memory.is_current(), "it has started another program");
        Ok(tracee)
    }

    /// A thread that has gone to sleep is left alone, since its call could fail with `EINTR`.
    fn interrupt(&self) -> Result<()> {
        let stat: Stat = parse(format!("/proc/{0}/task/{0}/stat", self.tid)).context("it has ended")?;
        ensure!(stat.state == 'R', "it has gone to sleep");
        Ok(ptrace::interrupt(self.tid)?)
    }

    /// Returns the signal that the thread was about to get, or 0. Neither nix nor rustix can tell a real-time signal
    /// from an event.
    fn wait_for_stop(&self) -> Result<i32> {
        const INTERRUPTED: i32 = libc::SIGTRAP | libc::PTRACE_EVENT_STOP << 8;
        // With WNOWAIT the kernel keeps the signal, so it is delivered even if the inspector is killed now.
        let flags = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT | libc::__WALL;
        // SAFETY: zeros are a valid `siginfo_t`, and the call fills in the fields that are read.
        let (code, status) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            Errno::result(libc::waitid(libc::P_PID, self.tid.as_raw() as u32, &raw mut info, flags))?;
            (info.si_code, info.si_status())
        };
        ensure!(code == libc::CLD_TRAPPED && (status == INTERRUPTED || status >> 8 == 0), "it has stopped or ended");
        Ok(if status == INTERRUPTED { 0 } else { status })
    }

    fn resume(&self, signal: i32) -> Result<()> {
        // SAFETY: this request takes no pointer.
        Errno::result(unsafe { libc::ptrace(libc::PTRACE_CONT, self.tid.as_raw(), 0usize, signal as usize) })?;
        Ok(())
    }

    fn hash_state(&self) -> Result<u64> {
        let general = self.register_set(libc::NT_PRSTATUS as usize)?;
        let stack_pointer = general.as_chunks::<8>().0.get(STACK_POINTER).context("it is a 32-bit program")?;
        let start = u64::from_ne_bytes(*stack_pointer).saturating_sub(RED_ZONE_BYTES) & !7;
        let stack = hash::sum(start, &self.memory.read(start, STACK_BYTES));

        let mut hasher = DefaultHasher::new();
        (&general, self.register_set(FLOATING_POINT)?, self.register_set(WIDE_VECTORS).ok(), stack).hash(&mut hasher);
        Ok(hasher.finish())
    }

    fn register_set(&self, number: usize) -> nix::Result<Vec<u8>> {
        let mut bytes = vec![0u8; REGISTER_SET_BYTES];
        let mut room = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: the kernel writes at most `iov_len` bytes to the buffer, and then sets that to how many it wrote.
        Errno::result(unsafe { libc::ptrace(libc::PTRACE_GETREGSET, self.tid.as_raw(), number, &raw mut room) })?;
        bytes.truncate(room.iov_len);
        Ok(bytes)
    }
}
