//! Whether a job's accelerators are working. Only NVIDIA's and AMD's GPUs can be read.

mod amd;
mod helper;
mod history;
mod monitor;
mod nvml;
mod owners;
mod period;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use detector_client::protocol::Gpu;
pub use helper::check_nvml;
use monitor::{Coverage, Subscription};
pub use nvml::print_readings;
use period::{Period, Usage};

use super::collectives::Collective;
use super::weight;
use crate::cgroup::Cgroup;
use detector_core::{Reading, Work};

/// How the paths of accelerators that cannot be read begin, apart from the AMD GPUs that are.
const UNREADABLE: [&str; 16] = [
    "/dev/accel", // Gaudi, TPUs and NPUs
    "/dev/apex_", // Edge TPUs
    "/dev/cambricon",
    "/dev/davinci",  // Ascend
    "/dev/dfl-port", // Intel's FPGAs
    "/dev/dri/",     // Any GPU, and Alveo FPGAs
    "/dev/dxg",      // GPUs under WSL
    "/dev/hl",       // Gaudi, with older drivers
    "/dev/ipu",      // Graphcore
    AMD_COMPUTE,
    "/dev/neuron",
    "/dev/nvgpu",  // Jetson
    "/dev/nvhost", // Jetson, with older drivers
    "/dev/tenstorrent",
    "/dev/veslot", // NEC's vector engines
    "/dev/vfio/",  // TPUs, and any device that is driven from user space
];

/// One device for all of AMD's GPUs. Each has a render node besides.
const AMD_COMPUTE: &str = "/dev/kfd";
/// It is followed by a GPU's minor number, or by the name of one of the driver's other devices, such as `ctl`.
const NVIDIA: &str = "/dev/nvidia";

#[derive(Debug)]
pub struct Accelerators {
    pub work: Reading<Work>,
    /// The GPUs that the job may be using.
    pub gpus: Vec<Gpu>,
}

/// One job's accelerators, for as long as its work is measured.
pub struct Gpus {
    /// The paths in `/dev` that the job held open at the start of the period.
    devices: BTreeSet<PathBuf>,
    /// Set if one of them is NVIDIA's.
    subscription: Option<Subscription>,
    /// Set if one of them is AMD's.
    poller: Option<amd::Poller>,
}

/// What each of a job's accelerators has done in a period.
#[derive(Default)]
struct Findings {
    answers: Vec<Reading<Work>>,
    /// How many of those that seem to spin may be doing arithmetic that cannot be seen.
    without_counters: usize,
    gpus: Vec<Gpu>,
}

impl Gpus {
    pub fn start(cgroup: Option<Arc<Cgroup>>, devices: &BTreeSet<PathBuf>) -> Self {
        let subscription = holds_nvidia(devices).then(|| Subscription::new(cgroup));
        let mut gpus = Self { devices: devices.clone(), subscription, poller: None };
        gpus.poll_amd_gpus();
        gpus
    }

    pub fn is_holding_one(&self) -> bool {
        self.subscription.is_some() || self.poller.is_some()
    }

    /// Answers for the whole time since the previous call, or the start. `devices` are the paths in `/dev` that the job
    /// holds open now. With an NVIDIA GPU, this can take two seconds.
    pub fn since_last(
        &mut self,
        cgroup: Option<Arc<Cgroup>>,
        devices: &BTreeSet<PathBuf>,
        collective: impl FnOnce() -> Collective,
    ) -> Accelerators {
        let (mut held, mut findings) = (&self.devices | devices, Findings::default());
        self.devices.clone_from(devices);
        match &self.subscription {
            Some(subscription) => {
                let (period, coverage) = subscription.end_period(cgroup);
                findings.add_nvidia(&held, &period, &coverage);
            }
            None if holds_nvidia(devices) => {
                self.subscription = Some(Subscription::new(cgroup));
                findings.add_unknown("the job has only just opened a GPU".into());
            }
            None => {}
        }
        if !holds_nvidia(devices) {
            self.subscription = None;
        }
        if let Some(poller) = &self.poller {
            findings.add_amd(poller);
            let is_polled =
                |path: &Path| minor_number(path, amd::RENDER_NODE).is_some_and(|it| poller.minors.contains(&it));
            held.retain(|path| path != AMD_COMPUTE && !is_polled(path));
        }
        self.poll_amd_gpus();
        findings.add_unreadable(&held);
        findings.conclude(collective)
    }

    fn poll_amd_gpus(&mut self) {
        let minors = amd::readable_among(self.devices.iter().filter_map(|path| minor_number(path, amd::RENDER_NODE)));
        if self.poller.as_ref().is_none_or(|poller| poller.minors != minors) {
            self.poller = (!minors.is_empty()).then(|| amd::Poller::start(minors));
        }
    }
}

impl Findings {
    fn add(&mut self, usage: &Usage) {
        self.without_counters += usize::from(usage.work() == Reading::Known(Work::Spinning) && !usage.has_counters);
        self.answers.push(usage.work());
        self.gpus.push(usage.gpu.clone());
    }

    fn add_unknown(&mut self, why: String) {
        self.answers.push(Reading::Unknown(why));
    }

    /// `coverage` is that of the reading at the end of the period.
    fn add_nvidia(&mut self, devices: &BTreeSet<PathBuf>, period: &Period, coverage: &Reading<Coverage>) {
        let mut minors: BTreeSet<u32> = devices.iter().filter_map(|path| minor_number(path, NVIDIA)).collect();
        for (minor, usage) in period.by_minor() {
            if usage.is_used_by_job || minors.contains(minor) {
                minors.insert(*minor);
                self.add(usage);
            }
        }
        match coverage {
            // A GPU that has fallen off the bus does no work.
            Reading::Known(Coverage { minors: read, lost }) => {
                if let Some(minor) = minors.difference(read).nth(*lost) {
                    self.add_unknown(format!("NVML cannot read {NVIDIA}{minor}"));
                }
            }
            Reading::Unknown(why) => self.add_unknown(why.clone()),
        }
    }

    fn add_amd(&mut self, poller: &amd::Poller) {
        let (period, is_up_to_date) = poller.end_period();
        for (_, usage) in period.by_minor() {
            self.add(usage);
        }
        if !is_up_to_date || period.by_minor().count() < poller.minors.len() {
            self.add_unknown("there is a gap in the readings of its AMD GPUs".into());
        }
    }

    fn add_unreadable(&mut self, devices: &BTreeSet<PathBuf>) {
        if let Some(path) = devices.iter().find(|path| UNREADABLE.iter().any(|start| begins_with(path, start))) {
            self.add_unknown(format!("the accelerator {} cannot be read", path.display()));
        }
    }

    fn conclude(self, collective: impl FnOnce() -> Collective) -> Accelerators {
        let doubt = |why| Reading::Unknown(format!("a GPU is in use without memory traffic, and {why}"));
        let work = match self.answers.into_iter().rev().max_by_key(weight) {
            // A kernel that computes within its caches can look the same.
            Some(Reading::Known(Work::Spinning)) => match collective() {
                Collective::Absent => doubt("no collective is known to be live"),
                Collective::Live if self.without_counters == 0 => Reading::Known(Work::Spinning),
                // With fewer, one rank may be computing while the others wait for it.
                Collective::Polled(proxies) if proxies >= self.without_counters => Reading::Known(Work::Spinning),
                Collective::Live | Collective::Polled(_) => doubt("has no counters that would show arithmetic"),
            },
            work => work.unwrap_or(Reading::Known(Work::Asleep)),
        };
        Accelerators { work, gpus: self.gpus }
    }
}

fn holds_nvidia(devices: &BTreeSet<PathBuf>) -> bool {
    devices.iter().any(|path| begins_with(path, NVIDIA))
}

fn begins_with(path: &Path, start: &str) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(start.as_bytes())
}

fn minor_number(path: &Path, start: &str) -> Option<u32> {
    path.to_str()?.strip_prefix(start)?.trim_end_matches(" (deleted)").parse().ok()
}
