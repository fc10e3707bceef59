//! Finds processes that print into glibc's buffer for standard output, where no probe sees it.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use super::symbols::Symbols;
use crate::evidence::interface::{Buffer, Listing, Subject, Unflushed};
use crate::process::read_maps;

const MAX_PROCESSES: usize = 64;
/// Where a 64-bit `FILE` has `_IO_write_base`, and after it `_IO_write_ptr`. Inlined `putc` fixes that for ever.
const WRITE_POINTERS: u64 = 32;

#[derive(Default)]
pub struct StdoutBuffers(HashMap<u32, Stdout>);

struct Stdout {
    address: Option<u64>,
    bytes_held: u64,
}

impl StdoutBuffers {
    /// A process that holds other output than when it was last looked at.
    pub fn find_growing(
        &mut self,
        subject: &Subject,
        listing: &Listing,
        has_run: impl Fn(u32) -> bool,
    ) -> Option<Unflushed> {
        let mut found = None;
        for process in listing.counted().filter(|process| has_run(process.pid)).take(MAX_PROCESSES) {
            subject.note_progress();
            let stdout =
                self.0.entry(process.pid).or_insert_with(|| Stdout { address: find(process.pid), bytes_held: 0 });
            let held = stdout.address.and_then(|address| bytes_held(process.pid, address)).unwrap_or(0);
            if std::mem::replace(&mut stdout.bytes_held, held) != held && held > 0 {
                found = Some(Unflushed {
                    process: process.name.clone(),
                    file: "stdout".into(),
                    buffer: Some(Buffer::Stdio),
                });
            }
        }
        let pids = listing.pids();
        self.0.retain(|pid, _| pids.contains(pid));
        found
    }
}

fn find(pid: u32) -> Option<u64> {
    let maps = read_maps(pid).ok()?;
    let first = maps.lines().find(|line| line.contains("/libc.so.6") || line.contains("/libc-2."))?;
    let (start, end) = first.split(' ').next()?.split_once('-')?;
    let [start, end] = [start, end].map(|text| u64::from_str_radix(text, 16).ok());
    let symbols = Symbols::read(&format!("/proc/{pid}/map_files/{:x}-{:x}", start?, end?));
    start?.checked_add(symbols.address_of("_IO_2_1_stdout_")?)
}

fn bytes_held(pid: u32, address: u64) -> Option<u64> {
    let mut pointers = [[0; 8]; 2];
    let memory = File::open(format!("/proc/{pid}/mem")).ok()?;
    memory.read_exact_at(pointers.as_flattened_mut(), address.checked_add(WRITE_POINTERS)?).ok()?;
    let [base, end] = pointers.map(u64::from_ne_bytes);
    end.checked_sub(base)
}
