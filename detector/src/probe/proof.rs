//! Proves that the attached programs still fire: `kernel.ftrace_enabled=0` silences fexit, and every link stays valid.
//!
//! The calling thread takes a random name and does known I/O. While `PROVING` is set, the kernel side stamps that
//! thread's events in slot 0, bypassing its caches and whichever cgroups the thread is in.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use detector_common::activity::{READ, WRITE};
use detector_common::slot_flag::PROVING;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;

use super::names;
use super::slots::{NODE, Slots};
use crate::os;

/// The pauses before each attempt. One miss proves nothing: the kernel skips a program on a core where a preempted task
/// is still inside it.
const PAUSES_MS: [u64; 6] = [0, 1, 4, 15, 60, 120];

pub struct Prover {
    slots: Arc<Slots>,
    name: CString,
    file: File,
}

impl Prover {
    pub fn new(slots: Arc<Slots>) -> Result<Self> {
        let name = format!("proof-{}", os::random_hex::<4>());
        slots.name_prover(names::comm(&name));
        let mut file = File::from(memfd_create("iostall-proof", MFdFlags::MFD_CLOEXEC).context("cannot make a memfd")?);
        // Allocate the page now, so that later proofs work when memory is short.
        file.write_all(b"i").context("cannot write to a memfd")?;
        Ok(Self { slots, name: CString::new(name)?, file })
    }

    pub fn prove(&mut self) -> Result<()> {
        let mut seen = 0;
        for pause in PAUSES_MS {
            std::thread::sleep(Duration::from_millis(pause));
            seen |= self.attempt().context("cannot do the known I/O")?;
            if seen == READ | WRITE {
                return Ok(());
            }
        }
        let is_ftrace_off = std::fs::read("/proc/sys/kernel/ftrace_enabled").is_ok_and(|value| value == b"0\n");
        bail!(
            "the hooks did not see a plain {}{}",
            if seen & WRITE == 0 { "write" } else { "read" },
            if is_ftrace_off { " (kernel.ftrace_enabled is 0)" } else { "" }
        )
    }

    /// Returns which of `READ` and `WRITE` were stamped.
    fn attempt(&mut self) -> io::Result<u32> {
        let own_name = prctl::get_name()?;
        prctl::set_name(&self.name)?;
        self.slots.take_activity(NODE);
        self.slots.set_node_flag(PROVING, true);
        let done = self.write_and_read();
        self.slots.set_node_flag(PROVING, false);
        prctl::set_name(&own_name)?;
        done.map(|()| self.slots.take_activity(NODE) & (READ | WRITE))
    }

    fn write_and_read(&mut self) -> io::Result<()> {
        self.file.rewind()?;
        self.file.write_all(b"i")?;
        self.file.rewind()?;
        self.file.read_exact(&mut [0])
    }
}
