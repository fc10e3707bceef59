//! Samples busy threads without stopping them: where they are in their code, and what is in their general registers.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use perf_event::data::Record;
use perf_event::events::Software;
use perf_event::{Builder, SampleFlag, Sampler};

use super::cpu::BusyThread;

const SAMPLES_WANTED: u32 = 300;
const SHORTEST_SAMPLE_SPACING: Duration = Duration::from_millis(1);
/// Each takes a descriptor.
const MAX_THREADS: usize = 1024;
/// With more, only the instruction pointer is sampled, and so no loop is found.
const MAX_THREADS_WITH_REGISTERS: usize = 128;

/// For the buffers of all jobs together. Only half of it may go to samples with registers.
const NODE_BYTES: usize = 64 << 20;
static BYTES_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// perf's bit for the instruction pointer, and its bits for all general registers. In a system call or a page fault,
/// they show where that was made.
#[cfg(target_arch = "x86_64")]
const REGISTER_BITS: (u64, u64) = (1 << 8, 0x00ff_01ff);
#[cfg(target_arch = "aarch64")]
const REGISTER_BITS: (u64, u64) = (1 << 32, (1 << 33) - 1);
const INSTRUCTION_POINTER: u64 = REGISTER_BITS.0;
const ALL_REGISTERS: u64 = REGISTER_BITS.1;
/// The bits of a record's `misc` that give the processor's mode, and their value for the user's code.
const MODE_BITS: u16 = 7;
const USER_MODE: u16 = 2;

/// A thread may be in a loop if at most this share of its later samples has a new value in some register.
const NEW_VALUES_SHARE: f64 = 0.25;
/// With fewer samples, a small share of work could be missed.
pub const FEWEST_SAMPLES: usize = 10;

pub struct Profile {
    started: Instant,
    length: Duration,
    registers: u64,
    /// No sampler for a thread that had ended.
    threads: Vec<(BusyThread, Option<Sampler>)>,
    _room: Room,
}

pub struct SampledThread {
    pub thread: BusyThread,
    pub addresses: Vec<u64>,
    /// It runs its own instructions, and its general registers hardly take a new value.
    pub may_loop: bool,
}

/// A share of `NODE_BYTES`.
struct Room(usize);

impl Room {
    fn take(bytes: usize, limit: usize) -> Option<Self> {
        let in_use = BYTES_IN_USE.fetch_add(bytes, Ordering::Relaxed) + bytes;
        Some(Self(bytes)).filter(|_| in_use <= limit)
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        BYTES_IN_USE.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// Holds the samples that are wanted. The kernel drops any more.
fn buffer_bytes(registers: u64) -> usize {
    let words_in_sample = 2 + registers.count_ones() as usize;
    (8 * words_in_sample * SAMPLES_WANTED as usize).next_power_of_two()
}

impl Profile {
    /// The samples are spread over `length`, so that a short phase of work is not missed. The error says why the
    /// activity is unknown.
    pub fn start(threads: Vec<BusyThread>, length: Duration) -> Result<Self, String> {
        if threads.len() > MAX_THREADS {
            return Err(format!("it has over {MAX_THREADS} busy threads"));
        }
        let room_for =
            |registers, limit| Some((registers, Room::take(threads.len() * buffer_bytes(registers), limit)?));
        let with_registers =
            room_for(ALL_REGISTERS, NODE_BYTES / 2).filter(|_| threads.len() <= MAX_THREADS_WITH_REGISTERS);
        let (registers, room) = with_registers
            .or_else(|| room_for(INSTRUCTION_POINTER, NODE_BYTES))
            .ok_or("the node has too many busy threads to sample them all")?;

        // The odd microseconds keep the samples out of step with a program's own timers.
        let spacing = (length / SAMPLES_WANTED).max(SHORTEST_SAMPLE_SPACING) + Duration::from_micros(101);
        let mut builder = Builder::new(Software::CPU_CLOCK);
        builder.any_cpu().include_kernel().include_hv().enabled(true).sample_period(spacing.as_nanos() as u64);
        builder.sample(SampleFlag::REGS_USER).sample_regs_user(registers);
        let mut sampled = Vec::new();
        for thread in threads {
            let counter = builder.observe_pid(thread.tid as i32).build();
            match counter.and_then(|counter| counter.sampled(buffer_bytes(registers))) {
                Err(cause) if cause.raw_os_error() != Some(libc::ESRCH) => {
                    return Err(format!("it is busy, and the kernel refuses to sample it: {cause}"));
                }
                sampler => sampled.push((thread, sampler.ok())),
            }
        }
        Ok(Self { started: Instant::now(), length, registers, threads: sampled, _room: room })
    }

    pub fn is_complete(&self, leeway: f64) -> bool {
        self.started.elapsed() >= self.length.mul_f64(leeway)
    }

    /// The threads of each process.
    pub fn finish(self) -> Vec<Vec<SampledThread>> {
        let mut by_process: BTreeMap<u32, Vec<SampledThread>> = BTreeMap::new();
        for (thread, sampler) in self.threads {
            by_process.entry(thread.pid).or_default().push(read(thread, sampler, self.registers));
        }
        by_process.into_values().collect()
    }
}

fn read(thread: BusyThread, mut sampler: Option<Sampler>, registers: u64) -> SampledThread {
    let pointer_position = (registers & (INSTRUCTION_POINTER - 1)).count_ones() as usize;
    let (mut addresses, mut others, mut runs_own_code) = (Vec::new(), Vec::new(), false);
    while let Some(record) = sampler.as_mut().and_then(Sampler::next_record) {
        let Ok(Record::Sample(sample)) = record.parse_record() else { continue };
        let mut values = sample.regs_user().map(|it| it.regs.to_vec()).unwrap_or_default();
        addresses.push(if pointer_position < values.len() { values.remove(pointer_position) } else { 0 });
        others.push(values);
        // Inside one long system call the registers stand still, while the kernel does the work.
        runs_own_code |= record.misc() & MODE_BITS == USER_MODE;
    }
    let may_loop = registers == ALL_REGISTERS && runs_own_code && has_few_new_values(&others);
    SampledThread { thread, addresses, may_loop }
}

/// The first half of the samples only shows which values are not new.
fn has_few_new_values(samples: &[Vec<u64>]) -> bool {
    let (mut seen, mut with_new_value) = (HashSet::new(), 0);
    for (position, registers) in samples.iter().enumerate() {
        let seen_before = seen.len();
        seen.extend(registers.iter().enumerate());
        if position >= samples.len() / 2 && seen.len() > seen_before {
            with_new_value += 1;
        }
    }
    samples.len() >= FEWEST_SAMPLES && f64::from(with_new_value) <= NEW_VALUES_SHARE * samples.len() as f64 / 2.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_in_any_register_keeps_taking_new_values() {
        let samples = |count, second: fn(u64) -> u64| (0..count).map(|it| vec![it % 7, second(it)]).collect::<Vec<_>>();
        assert!(has_few_new_values(&samples(100, |it| it % 3)));
        assert!(!has_few_new_values(&samples(100, |it| it)));
        assert!(!has_few_new_values(&samples(5, |_| 0)), "too few to tell");
    }
}
