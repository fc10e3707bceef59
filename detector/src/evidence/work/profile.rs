//! Samples where busy threads are in their code, and so tells computing from spinning.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use perf_event::data::Record;
use perf_event::events::Software;
use perf_event::{Builder, SampleFlag, Sampler};

use super::cpu::BusyThread;
use super::wait_code::{Code, CodeMap};
use crate::core::{Reading, Work};
use crate::evidence::interface::Subject;

const SAMPLES_WANTED: u32 = 300;
const SHORTEST_SAMPLE_SPACING: Duration = Duration::from_millis(1);
/// Holds the samples that are wanted. The kernel drops any more.
const BUFFER_BYTES: usize = 8192;
/// Each takes a descriptor.
const MAX_THREADS: usize = 1024;

/// Shares of one processor, in one thread. A deadlocked MPI rank has none in its own code, and a fiftieth in libc.
const OWN_CODE_SHARE: f64 = 0.05;
const ANY_WORK_SHARE: f64 = 0.15;
/// With fewer samples, a small share of work could be missed.
const FEWEST_SAMPLES: usize = 10;

/// The instruction pointer, among the user's registers. In a system call or a page fault it shows where that was made.
#[cfg(target_arch = "x86_64")]
const INSTRUCTION_POINTER: u64 = 1 << 8;
#[cfg(target_arch = "aarch64")]
const INSTRUCTION_POINTER: u64 = 1 << 32;

pub struct Profile {
    started: Instant,
    length: Duration,
    /// No sampler for a thread that had ended.
    threads: Vec<(BusyThread, Option<Sampler>)>,
}

impl Profile {
    /// The samples are spread over `length`, so that a short phase of work is not missed. The error says why the
    /// activity is unknown.
    pub fn start(threads: Vec<BusyThread>, length: Duration) -> Result<Self, String> {
        if threads.len() > MAX_THREADS {
            return Err(format!("it has over {MAX_THREADS} busy threads"));
        }
        // The odd microseconds keep the samples out of step with a program's own timers.
        let spacing = (length / SAMPLES_WANTED).max(SHORTEST_SAMPLE_SPACING) + Duration::from_micros(101);
        let mut builder = Builder::new(Software::CPU_CLOCK);
        builder.any_cpu().include_kernel().include_hv().enabled(true).sample_period(spacing.as_nanos() as u64);
        builder.sample(SampleFlag::REGS_USER).sample_regs_user(INSTRUCTION_POINTER);
        let mut sampled = Vec::new();
        for thread in threads {
            match builder.observe_pid(thread.tid as i32).build().and_then(|counter| counter.sampled(BUFFER_BYTES)) {
                Err(cause) if cause.raw_os_error() != Some(libc::ESRCH) => {
                    return Err(format!("{} is busy, and the kernel refuses to sample it: {cause}", thread.process));
                }
                sampler => sampled.push((thread, sampler.ok())),
            }
        }
        Ok(Self { started: Instant::now(), length, threads: sampled })
    }

    pub fn is_complete(&self, leeway: f64) -> bool {
        self.started.elapsed() >= self.length.mul_f64(leeway)
    }

    /// Returns the result, and the name of a process that it is true of.
    pub fn finish(self, subject: &Subject) -> (Reading<Work>, String) {
        let (mut processes, mut name) = (HashMap::new(), String::new());
        for (thread, sampler) in self.threads {
            subject.note_progress();
            let (map, all_places, all_shares) =
                processes.entry(thread.pid).or_insert_with(|| (CodeMap::of(thread.pid), Vec::new(), 0.0));
            let places: Vec<Code> =
                sampler.map(addresses).into_iter().flatten().map(|address| map.code_at(address)).collect();
            // Threads can take turns at the work. But many that spin must not add up to one that works.
            all_places.extend(&places);
            *all_shares = f64::min(*all_shares + thread.share, 1.0);
            if is_working(&places, thread.share) || is_working(all_places, *all_shares) {
                return (Reading::Known(Work::Computing), thread.process);
            }
            name = thread.process;
        }
        (Reading::Known(Work::Spinning), name)
    }
}

fn addresses(mut sampler: Sampler) -> Vec<u64> {
    let mut addresses = Vec::new();
    while let Some(record) = sampler.next_record() {
        if let Ok(Record::Sample(sample)) = record.parse_record() {
            addresses.push(sample.regs_user().and_then(|it| it.regs.first().copied()).unwrap_or_default());
        }
    }
    addresses
}

/// `share` is how much of the period before the thread was runnable.
fn is_working(places: &[Code], share: f64) -> bool {
    let share_of = |kind| share * places.iter().filter(|place| **place == kind).count() as f64 / places.len() as f64;
    if places.len() < FEWEST_SAMPLES {
        // It was busy and has stopped, or hardly gets to run. In doubt, that is work.
        return share >= ANY_WORK_SHARE && (places.is_empty() || places.iter().any(|place| *place != Code::Wait));
    }
    share_of(Code::Own) >= OWN_CODE_SHARE || share_of(Code::Own) + share_of(Code::System) >= ANY_WORK_SHARE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_good_share_outside_wait_code_is_work() {
        let cases = [
            ("deadlocked", [0, 2, 98], 1.0, false),
            ("bound by communication", [39, 3, 58], 1.0, true),
            ("copying memory", [1, 99, 0], 1.0, true),
            ("housekeeping beside a spinning thread", [40, 20, 40], 0.06, false),
            ("throttled", [1, 0, 2], 1.0, true),
            ("throttled and deadlocked", [0, 0, 3], 1.0, false),
            ("finished", [0, 0, 0], 1.0, true),
        ];
        for (name, counts, share, works) in cases {
            let kinds = [Code::Own, Code::System, Code::Wait].into_iter().zip(counts);
            let places: Vec<Code> = kinds.flat_map(|(kind, count)| std::iter::repeat_n(kind, count)).collect();
            assert_eq!(is_working(&places, share), works, "{name}");
        }
    }
}
