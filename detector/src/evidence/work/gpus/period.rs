//! What the GPUs did for one job in one period. Its size does not depend on the period's length.

use std::collections::BTreeMap;

use detector_client::protocol::Gpu;
use detector_core::{Reading, Work};

use super::history::Interval;
use super::owners::Owner;

/// A kernel that waits never lets go of the GPU. Short kernels do, and can work without a percent of memory traffic.
const STEADY_USE_PERCENT: u32 = 95;
/// A hung collective draws about a fifth of the limit. Arithmetic draws more.
const MOST_POWER_OF_WAIT: f64 = 0.4;

/// By minor number. It leaves out what other jobs did.
#[derive(Default)]
pub struct Period(BTreeMap<u32, Usage>);

pub struct Usage {
    /// The highest percentages, and the latest power.
    pub gpu: Gpu,
    /// One of the job's processes had a context on it.
    pub is_used_by_job: bool,
    /// Arithmetic would have shown at each reading.
    pub has_counters: bool,
    is_steady: bool,
    has_pcie_traffic: bool,
    draws_much_power: bool,
    has_other_work: bool,
    problem: Option<String>,
}

impl Period {
    pub fn add(&mut self, interval: &Interval, owner: Owner) {
        if owner == Owner::Others {
            return;
        }
        let first = || Usage {
            gpu: interval.gpu.clone(),
            is_used_by_job: false,
            has_counters: true,
            is_steady: true,
            has_pcie_traffic: false,
            draws_much_power: false,
            has_other_work: false,
            problem: None,
        };
        let usage = self.0.entry(interval.minor).or_insert_with(first);
        usage.gpu.use_percent = usage.gpu.use_percent.max(interval.gpu.use_percent);
        usage.gpu.memory_traffic_percent = usage.gpu.memory_traffic_percent.max(interval.gpu.memory_traffic_percent);
        usage.gpu.power_watts = interval.gpu.power_watts;
        usage.is_used_by_job |= owner == Owner::Job;
        usage.is_steady &= interval.lowest_use_percent >= Some(STEADY_USE_PERCENT);
        usage.has_counters &= interval.has_counters;
        usage.has_pcie_traffic |= interval.has_pcie_traffic;
        usage.draws_much_power |= interval.power_share > Some(MOST_POWER_OF_WAIT);
        usage.has_other_work |= interval.has_other_work;
        if interval.problem.is_some() {
            usage.problem.clone_from(&interval.problem);
        } else if interval.has_gap {
            usage.problem = Some("there is a gap in its samples".to_owned());
        }
    }

    /// Nothing more can change its result.
    pub fn has_jobs_work(&self) -> bool {
        self.0.values().any(|usage| usage.is_used_by_job && usage.work() == Reading::Known(Work::Computing))
    }

    pub fn by_minor(&self) -> impl Iterator<Item = (&u32, &Usage)> {
        self.0.iter()
    }
}

impl Usage {
    /// `Spinning` holds only if the job can be in a collective.
    pub fn work(&self) -> Reading<Work> {
        let Gpu { index, use_percent, memory_traffic_percent, .. } = self.gpu;
        match (use_percent, memory_traffic_percent, &self.problem) {
            _ if self.has_other_work => Reading::Known(Work::Computing),
            // A hung collective polls the host's memory, at up to gigabytes in a second.
            _ if self.has_pcie_traffic && !self.is_steady => Reading::Known(Work::Computing),
            (_, Some(1..), _) => Reading::Known(Work::Computing),
            (_, _, Some(problem)) => Reading::Unknown(format!("GPU {index} cannot be read: {problem}")),
            (Some(0), Some(0), None) => Reading::Known(Work::Asleep),
            (_, Some(0), None) if self.is_steady && !self.draws_much_power => Reading::Known(Work::Spinning),
            _ => Reading::Unknown(format!("GPU {index} is in use without memory traffic")),
        }
    }
}
