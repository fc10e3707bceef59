//! Joins successive snapshots of the GPUs, and finds the gaps between them.

use std::collections::BTreeMap;
use std::time::Duration;

use detector_client::protocol::Gpu;

use super::nvml::{Counters, Samples, Snapshot};

/// An idle H100 moves up to 2 MB/s.
const COPYING_KILOBYTES_PER_SECOND: u32 = 50_000;
/// Of the time in which multiprocessors are active. Polling keeps the integer units busy for under a fiftieth of it.
const WORKING_INTEGER_SHARE: f64 = 0.05;
/// An idle H100 shows 0.0007.
const WORKING_MEMORY_PERCENT: f64 = 0.1;

/// What one GPU did since its previous snapshot.
#[derive(Debug)]
pub struct Interval {
    pub minor: u32,
    /// The highest percentages.
    pub gpu: Gpu,
    pub lowest_use_percent: Option<u32>,
    /// Arithmetic, or traffic on its links.
    pub has_other_work: bool,
    /// Arithmetic would have shown.
    pub has_counters: bool,
    /// It is copying, or a kernel polls the host's memory.
    pub has_pcie_traffic: bool,
    /// Of its limit.
    pub power_share: Option<f64>,
    /// The processes that had a context on it at the start, and at the end.
    pub pids_before: Vec<u32>,
    pub pids: Vec<u32>,
    /// Why the figures are missing, or are only those of the present moment.
    pub problem: Option<String>,
    /// The driver has dropped samples that were never read.
    pub has_gap: bool,
}

/// What is remembered of each GPU's previous snapshot, by minor number.
#[derive(Default)]
pub struct History(BTreeMap<u32, Previous>);

#[derive(Default)]
struct Previous {
    use_samples: Cursor,
    memory_traffic_samples: Cursor,
    pids: Vec<u32>,
    link_kibibytes: Option<u64>,
}

impl History {
    /// `age` is the time since the GPUs were first wanted, which a GPU's first snapshot has to cover.
    pub fn advance(&mut self, snapshot: Snapshot, age: Duration) -> Interval {
        let Snapshot { mut gpu, minor, pids, mut problem, power_share, .. } = snapshot;
        let previous = self.0.entry(minor).or_default();
        let in_use = previous.use_samples.advance(&snapshot.use_samples, age);
        let traffic = previous.memory_traffic_samples.advance(&snapshot.memory_traffic_samples, age);
        let lowest_use_percent = gpu.use_percent.into_iter().chain(in_use.as_ref().and_then(|it| it.lowest)).min();
        let mut has_gap = false;
        for (new, peak) in [(in_use, &mut gpu.use_percent), (traffic, &mut gpu.memory_traffic_percent)] {
            if let Some(new) = new {
                *peak = new.peak.max(*peak);
                has_gap |= new.has_gap;
            } else {
                problem.get_or_insert_with(|| "its driver keeps no samples, so short work may go unseen".to_owned());
            }
        }
        let link_before = std::mem::replace(&mut previous.link_kibibytes, snapshot.link_kibibytes);
        let has_other_work = snapshot.counters.is_some_and(shows_work)
            || link_before.zip(snapshot.link_kibibytes).is_some_and(|(a, b)| a != b);
        let pids_before = std::mem::replace(&mut previous.pids, pids.clone());
        Interval {
            minor,
            gpu,
            lowest_use_percent,
            has_other_work,
            has_counters: snapshot.counters.is_some(),
            has_pcie_traffic: snapshot.pcie_kilobytes_per_second >= Some(COPYING_KILOBYTES_PER_SECOND),
            power_share,
            pids_before,
            pids,
            problem,
            has_gap,
        }
    }
}

fn shows_work(counters: Counters) -> bool {
    counters.floating_point > 0.0
        || counters.integer > WORKING_INTEGER_SHARE * counters.multiprocessors
        || counters.memory > WORKING_MEMORY_PERCENT
}

/// The stamp of the newest sample that has been read from one buffer.
#[derive(Default)]
struct Cursor(Option<u64>);

struct NewSamples {
    /// `None` if there are none. Some drivers take no samples of an idle GPU.
    peak: Option<u32>,
    lowest: Option<u32>,
    has_gap: bool,
}

impl Cursor {
    /// `None` if the buffer is empty.
    fn advance(&mut self, buffer: &Samples, age: Duration) -> Option<NewSamples> {
        let (oldest, newest) = (*buffer.first_key_value()?.0, *buffer.last_key_value()?.0);
        let last_read = self.0.replace(newest);
        let has_gap = match last_read {
            // It is after the newest if the clock has been set back.
            Some(stamp) => !(oldest..=newest).contains(&stamp),
            None => Duration::from_micros(newest - oldest) < age,
        };
        let new = buffer.iter().filter(|&(&stamp, _)| has_gap || Some(stamp) > last_read);
        let percents = new.map(|(_, &percent)| percent);
        Some(NewSamples { peak: percents.clone().max(), lowest: percents.min(), has_gap })
    }
}
