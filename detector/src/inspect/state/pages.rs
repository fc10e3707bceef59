//! Hashes all that a process can write, while it runs. Only resident pages are read, so that none is faulted in.

use std::collections::BTreeSet;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::hash;
use crate::inspect::confine::Account;
use crate::inspect::memory::Memory;
use crate::mapping::Mapping;
use crate::process::lines;

/// For all of the processes together. Beyond these, a job is taken to be working.
const MAX_RESIDENT_BYTES: u64 = 512 << 20;
const MAX_MAPPED_BYTES: u64 = 64 << 30;
const MAX_CHANGING_PAGES: usize = 64;

/// Small processes are read whole more than twice, to find the pages that change only now and then.
const PASSES: Range<u64> = 2..6;
const BYTES_FOR_MORE_PASSES: u64 = 32 << 20;
const SNAPSHOTS: usize = 32;
const SNAPSHOT_SPACING: Duration = Duration::from_micros(503);
const PAGES_PER_READ: usize = 64;
/// A prime, so that arrays with a round stride do not fall into a few.
const BUCKETS: usize = 509;

#[derive(Clone, Serialize, Deserialize)]
pub struct MemoryHashes {
    /// The different states that the whole memory was found in.
    pub states: BTreeSet<u64>,
    /// Most snapshots showed a state that an earlier one had shown.
    pub repeats: bool,
    pub sketch: Sketch,
    /// Of the memory that it shares with other processes.
    pub shared: u64,
}

/// The words' hashes, added up in buckets by their address.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sketch(Vec<u16>);

impl Sketch {
    /// How many words have changed. It is too low when that nears the number of buckets.
    pub fn words_changed_since(&self, before: &Self) -> usize {
        self.0.iter().zip(&before.0).filter(|(now, before)| now != before).count()
    }
}

struct Process {
    memory: Memory,
    page_table: File,
    /// The writable mappings that have resident pages.
    ranges: Vec<Range<u64>>,
    shared_ranges: Vec<Range<u64>>,
    resident_bytes: u64,
}

/// Fails as soon as one process is plainly working, or beyond a limit.
pub fn hash_memory(pids: &[u32], user: u32) -> Result<Vec<MemoryHashes>> {
    let processes: Vec<Process> = pids.iter().map(|&pid| Process::open(pid, user)).collect::<Result<_>>()?;
    Account::of(user, pids.iter().copied())?.assume()?;
    let resident: u64 = processes.iter().map(|process| process.resident_bytes).sum();
    let mapped: u64 = processes.iter().flat_map(|process| &process.ranges).map(|range| range.end - range.start).sum();
    ensure!(resident <= MAX_RESIDENT_BYTES && mapped <= MAX_MAPPED_BYTES, "it has too much memory");
    let passes = (BYTES_FOR_MORE_PASSES / resident.max(1)).clamp(PASSES.start, PASSES.end);
    processes.iter().map(|process| process.hash(passes)).collect()
}

fn page_bytes() -> usize {
    rustix::param::page_size()
}

impl Process {
    fn open(pid: u32, user: u32) -> Result<Self> {
        let page_table = File::open(format!("/proc/{pid}/pagemap"))?;
        let memory = Memory::open(pid, user).context("it may not be read")?;
        let mut process = Self { memory, page_table, ranges: Vec::new(), shared_ranges: Vec::new(), resident_bytes: 0 };
        let mut writable = None;
        for line in lines(&format!("/proc/{pid}/smaps"))? {
            let line = String::from_utf8_lossy(&line?).into_owned();
            if let Some(mapping) = Mapping::parse(&line) {
                if mapping.is_shared_data() {
                    process.shared_ranges.push(mapping.addresses.clone());
                }
                writable = mapping.is_writable.then_some(mapping.addresses);
            } else if let Some(range) = &writable {
                process.note_detail(range, &line)?;
            }
        }
        Ok(process)
    }

    /// Takes one of the lines that follow a writable mapping in `smaps`.
    fn note_detail(&mut self, range: &Range<u64>, line: &str) -> Result<()> {
        let mut words = line.split_whitespace();
        match words.next() {
            Some("Rss:" | "Shared_Hugetlb:" | "Private_Hugetlb:") => {
                let kibibytes: u64 = words.next().unwrap_or_default().parse()?;
                self.resident_bytes += kibibytes * 1024;
                if kibibytes > 0 && self.ranges.last() != Some(range) {
                    self.ranges.push(range.clone());
                }
            }
            // Reading a device's registers can have effects, and the device may be doing the work.
            Some("VmFlags:") => ensure!(!words.any(|flag| ["io", "pf", "mm"].contains(&flag)), "it maps a device"),
            _ => {}
        }
        Ok(())
    }

    fn hash(&self, passes: u64) -> Result<MemoryHashes> {
        let pages = self.resident_pages()?;
        let mut sketch = vec![0u16; BUCKETS];
        let mut first_hashes = Vec::new();
        self.read_pages(&pages, |start, bytes| {
            let mut sum = 0u64;
            for (address, hash) in hash::words(start, bytes) {
                let bucket = &mut sketch[(address / 8) as usize % BUCKETS];
                *bucket = bucket.wrapping_add(hash as u16);
                sum = sum.wrapping_add(hash);
            }
            first_hashes.push(sum);
            Ok(())
        })?;

        let shared_pages = pages.iter().zip(&first_hashes).filter(|(start, _)| self.is_shared(**start));
        let shared = shared_pages.fold(0u64, |sum, (_, hash)| sum.wrapping_add(*hash));

        let mut changing = BTreeSet::new();
        for _ in 1..passes {
            std::thread::sleep(SNAPSHOT_SPACING);
            let mut before = first_hashes.iter();
            self.read_pages(&pages, |start, bytes| {
                if before.next() != Some(&hash::sum(start, bytes)) {
                    changing.insert(start);
                }
                ensure!(changing.len() <= MAX_CHANGING_PAGES, "its memory changes");
                Ok(())
            })?;
        }

        let steady_pages = pages.iter().zip(first_hashes).filter(|(start, _)| !changing.contains(start));
        let steady = steady_pages.fold(0u64, |sum, (_, hash)| sum.wrapping_add(hash));
        let changing = Vec::from_iter(changing);
        let mut states = BTreeSet::new();
        for _ in 0..if changing.is_empty() { 1 } else { SNAPSHOTS } {
            std::thread::sleep(SNAPSHOT_SPACING);
            let mut state = steady;
            self.read_pages(&changing, |start, bytes| {
                state = state.wrapping_add(hash::sum(start, bytes));
                Ok(())
            })?;
            states.insert(state);
        }
        Ok(MemoryHashes { repeats: states.len() <= SNAPSHOTS / 2, states, sketch: Sketch(sketch), shared })
    }

    fn is_shared(&self, address: u64) -> bool {
        let index = self.shared_ranges.partition_point(|range| range.end <= address);
        self.shared_ranges.get(index).is_some_and(|range| range.contains(&address))
    }

    /// Their addresses, in order.
    fn resident_pages(&self) -> Result<Vec<u64>> {
        const PRESENT: u64 = 1 << 63;
        const ENTRIES_PER_READ: u64 = 8192;
        let page = page_bytes() as u64;
        let mut pages = Vec::new();
        for range in &self.ranges {
            let end = range.end / page;
            for first in (range.start / page..end).step_by(ENTRIES_PER_READ as usize) {
                let mut entries = vec![[0; 8]; ENTRIES_PER_READ.min(end - first) as usize];
                self.page_table.read_exact_at(entries.as_flattened_mut(), first * 8)?;
                let present = (first..).zip(entries).filter(|(_, entry)| u64::from_ne_bytes(*entry) & PRESENT != 0);
                pages.extend(present.map(|(number, _)| number * page));
                // Pages that have only been read are present, and do not count as resident.
                ensure!(pages.len() as u64 * page <= 2 * MAX_RESIDENT_BYTES, "it has too much memory");
            }
        }
        Ok(pages)
    }

    /// Gives `take` each page's address and bytes.
    fn read_pages(&self, pages: &[u64], mut take: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let page = page_bytes();
        for run in pages.chunk_by(|a, b| a + page as u64 == *b).flat_map(|run| run.chunks(PAGES_PER_READ)) {
            let bytes = self.memory.read(run[0], run.len() * page);
            ensure!(bytes.len() == run.len() * page, "its mappings change");
            run.iter().zip(bytes.chunks(page)).try_for_each(|(&start, bytes)| take(start, bytes))?;
        }
        Ok(())
    }
}
