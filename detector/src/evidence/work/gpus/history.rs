//! Joins successive snapshots of the GPUs, and finds the gaps between them.

use std::collections::BTreeMap;
use std::time::Duration;

use detector_client::protocol::Gpu;

use super::nvml::{Sample, Snapshot};

/// What one GPU did since its previous snapshot.
#[derive(Debug)]
pub struct Interval {
    pub minor: u32,
    /// The highest percentages.
    pub gpu: Gpu,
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
}

impl History {
    /// `age` is the time since the GPUs were first wanted, which a GPU's first snapshot has to cover.
    pub fn advance(&mut self, snapshot: Snapshot, age: Duration) -> Interval {
        let Snapshot { mut gpu, minor, pids, mut problem, use_samples, memory_traffic_samples } = snapshot;
        let previous = self.0.entry(minor).or_default();
        let mut has_gap = false;
        for (cursor, samples, peak) in [
            (&mut previous.use_samples, use_samples, &mut gpu.use_percent),
            (&mut previous.memory_traffic_samples, memory_traffic_samples, &mut gpu.memory_traffic_percent),
        ] {
            if let Some(new) = cursor.advance(&samples, age) {
                *peak = new.peak.max(*peak);
                has_gap |= new.has_gap;
            } else {
                problem.get_or_insert_with(|| "its driver keeps no samples, so short work may go unseen".to_owned());
            }
        }
        let pids_before = std::mem::replace(&mut previous.pids, pids.clone());
        Interval { minor, gpu, pids_before, pids, problem, has_gap }
    }
}

/// The stamp of the newest sample that has been read from one buffer.
#[derive(Default)]
struct Cursor(Option<u64>);

struct NewSamples {
    /// `None` if there are none. Some drivers take no samples of an idle GPU.
    peak: Option<u32>,
    has_gap: bool,
}

impl Cursor {
    /// `None` if the buffer is empty.
    fn advance(&mut self, buffer: &[Sample], age: Duration) -> Option<NewSamples> {
        let stamps = buffer.iter().map(|sample| sample.microseconds);
        let oldest = stamps.clone().min()?;
        let newest = stamps.max()?;
        let last_read = self.0.replace(newest);
        let has_gap = match last_read {
            // It is after the newest if the clock has been set back.
            Some(stamp) => !(oldest..=newest).contains(&stamp),
            None => Duration::from_micros(newest - oldest) < age,
        };
        let new = buffer.iter().filter(|sample| has_gap || Some(sample.microseconds) > last_read);
        Some(NewSamples { peak: new.map(|sample| sample.percent).max(), has_gap })
    }
}
