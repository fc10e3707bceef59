//! Finds where a process can hold back its output, so that no probe sees it.

use std::fs::File;
use std::io::{BufRead, BufReader};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::address_space::AddressSpace;
use super::confine::Account;
use super::maps::{Maps, Modules};
use super::memory::Memory;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Buffers {
    /// The address of glibc's `FILE` for standard output.
    pub stdout: Option<u64>,
    /// It writes through gfortran's units, and nothing has switched off their buffers.
    pub has_fortran_units: bool,
}

struct Process {
    maps: Maps,
    memory: Memory,
    environment: File,
}

/// A process that the user could not debug has none.
pub fn find(pids: &[u32], user: u32) -> Result<Vec<Buffers>> {
    let mut modules = Modules::default();
    let open = |&pid: &u32| {
        let environment = File::open(format!("/proc/{pid}/environ")).ok()?;
        Some(Process { maps: modules.read_maps(pid).ok()?, memory: Memory::open(pid, user)?, environment })
    };
    let processes: Vec<Option<Process>> = pids.iter().map(open).collect();
    Account::of(user, pids.iter().copied())?.assume()?;
    Ok(processes.into_iter().map(|process| process.map(Process::buffers).unwrap_or_default()).collect())
}

impl Process {
    fn buffers(self) -> Buffers {
        let stdout = AddressSpace { maps: &self.maps, memory: &self.memory }.libc_variable("_IO_2_1_stdout_");
        // A program's table of symbols can be large, so it is searched only if the library is there.
        let has_library = self.maps.code.iter().any(|code| code.module.name().starts_with("libgfortran"));
        let is_fortran =
            has_library && self.maps.program().is_some_and(|program| program.module.imports("_gfortran_st_write"));
        let mut variables = BufReader::new(self.environment).split(0).map_while(Result::ok);
        let switches_off =
            |it: Vec<u8>| matches!(it.strip_prefix(b"GFORTRAN_UNBUFFERED_ALL="), Some([b'y' | b'Y' | b'1', ..]));
        Buffers { stdout, has_fortran_units: is_fortran && !variables.any(switches_off) }
    }
}
