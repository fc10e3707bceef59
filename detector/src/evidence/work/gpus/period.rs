//! What the GPUs did for one job in one period. Its size does not depend on the period's length.

use std::collections::BTreeMap;

use detector_client::protocol::Gpu;
use detector_core::Reading;

use super::history::Interval;
use super::owners::Owner;

/// By minor number. It leaves out what other jobs did.
#[derive(Default)]
pub struct Period(BTreeMap<u32, Usage>);

pub struct Usage {
    /// The highest percentages, and the latest power.
    pub gpu: Gpu,
    /// One of the job's processes had a context on it.
    pub is_used_by_job: bool,
    problem: Option<String>,
}

impl Period {
    pub fn add(&mut self, interval: &Interval, owner: Owner) {
        if owner == Owner::Others {
            return;
        }
        let first = || Usage { gpu: interval.gpu.clone(), is_used_by_job: false, problem: None };
        let usage = self.0.entry(interval.minor).or_insert_with(first);
        usage.gpu.use_percent = usage.gpu.use_percent.max(interval.gpu.use_percent);
        usage.gpu.memory_traffic_percent = usage.gpu.memory_traffic_percent.max(interval.gpu.memory_traffic_percent);
        usage.gpu.power_watts = interval.gpu.power_watts;
        usage.is_used_by_job |= owner == Owner::Job;
        if interval.problem.is_some() {
            usage.problem.clone_from(&interval.problem);
        } else if interval.has_gap {
            usage.problem = Some("there is a gap in its samples".to_owned());
        }
    }

    pub fn by_minor(&self) -> impl Iterator<Item = (&u32, &Usage)> {
        self.0.iter()
    }
}

impl Usage {
    pub fn is_working(&self) -> Reading<bool> {
        let Gpu { index, use_percent, memory_traffic_percent, .. } = self.gpu;
        match (use_percent, memory_traffic_percent, &self.problem) {
            (_, Some(1..), _) => Reading::Known(true),
            (_, _, Some(problem)) => Reading::Unknown(format!("GPU {index} cannot be read: {problem}")),
            (Some(0), Some(0), None) => Reading::Known(false),
            // A hung collective looks like this, but so does a kernel that computes within its caches.
            _ => Reading::Unknown(format!("GPU {index} is in use without memory traffic")),
        }
    }
}
