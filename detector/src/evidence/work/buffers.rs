//! Finds output that waits in a process's own buffer, where no probe sees it.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;

use super::cpu::Program;
use super::inspection::ask_about;
use crate::evidence::interface::Subject;
use crate::inspect::Task;
use crate::inspect::buffers::Buffers;

const MAX_PROCESSES: usize = 64;
/// Where a 64-bit `FILE` has `_IO_write_base`, and after it `_IO_write_ptr`. Inlined `putc` fixes that for ever.
const WRITE_POINTERS: u64 = 32;

/// Each program is inspected once.
#[derive(Default)]
pub struct OutputBuffers(HashMap<Program, Known>);

struct Known {
    buffers: Buffers,
    bytes_held: u64,
}

impl OutputBuffers {
    /// `active` are the programs that have run in this period, and `is_alive` tells which are still there.
    pub fn inspect(
        &mut self,
        subject: &Subject,
        active: &[Program],
        is_alive: impl Fn(&Program) -> bool,
    ) -> Result<()> {
        self.0.retain(|program, _| is_alive(program));
        let new: Vec<Program> =
            active.iter().filter(|it| !self.0.contains_key(it)).take(MAX_PROCESSES).copied().collect();
        let found = ask_about(subject, new.iter().map(|it| it.pid).collect(), |pid| *pid, Task::Buffers)?;
        for (program, buffers) in new.into_iter().zip(found) {
            self.0.insert(program, Known { buffers: buffers.unwrap_or_default(), bytes_held: 0 });
        }
        Ok(())
    }

    /// A process that holds other output for `stdout` than when it was last looked at.
    pub fn find_growing(&mut self, subject: &Subject, active: &[Program]) -> Option<u32> {
        let mut found = None;
        for program in active {
            subject.note_progress();
            let Some(known) = self.0.get_mut(program) else { continue };
            let held = known.buffers.stdout.and_then(|address| bytes_held(program.pid, address)).unwrap_or(0);
            if held != known.bytes_held && held > 0 {
                found = Some(program.pid);
            }
            known.bytes_held = held;
        }
        found
    }

    pub fn has_fortran_units(&self, pid: u32) -> bool {
        self.0.iter().any(|(program, known)| program.pid == pid && known.buffers.has_fortran_units)
    }
}

fn bytes_held(pid: u32, address: u64) -> Option<u64> {
    let mut pointers = [[0; 8]; 2];
    let memory = File::open(format!("/proc/{pid}/mem")).ok()?;
    memory.read_exact_at(pointers.as_flattened_mut(), address.checked_add(WRITE_POINTERS)?).ok()?;
    let [base, end] = pointers.map(u64::from_ne_bytes);
    end.checked_sub(base)
}
