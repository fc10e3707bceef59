//! Whether a job's accelerators are working. Only NVIDIA's GPUs can be read.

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
use monitor::Subscription;
pub use nvml::print_readings;
use period::Period;

use crate::cgroup::Cgroup;
use detector_core::Reading;

/// How the paths of accelerators that cannot be read begin.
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
    "/dev/kfd",      // AMD
    "/dev/neuron",
    "/dev/nvgpu",  // Jetson
    "/dev/nvhost", // Jetson, with older drivers
    "/dev/tenstorrent",
    "/dev/veslot", // NEC's vector engines
    "/dev/vfio/",  // TPUs, and any device that is driven from user space
];

/// It is followed by a GPU's minor number, or by the name of one of the driver's other devices, such as `ctl`.
const NVIDIA: &str = "/dev/nvidia";

#[derive(Debug)]
pub struct Accelerators {
    pub is_working: Reading<bool>,
    /// The NVIDIA GPUs that the job may be using.
    pub gpus: Vec<Gpu>,
}

/// One job's accelerators, for as long as its work is measured.
pub struct Gpus {
    /// The paths in `/dev` that the job held open at the start of the period.
    devices: BTreeSet<PathBuf>,
    /// Set if one of them is NVIDIA's.
    subscription: Option<Subscription>,
}

impl Gpus {
    pub fn start(cgroup: Option<Arc<Cgroup>>, devices: &BTreeSet<PathBuf>) -> Self {
        let subscription = holds_nvidia(devices).then(|| Subscription::new(cgroup));
        Self { devices: devices.clone(), subscription }
    }

    /// Answers for the whole time since the previous call, or the start. `devices` are the paths in `/dev` that the job
    /// holds open now. With an NVIDIA GPU, this can take two seconds.
    pub fn since_last(&mut self, cgroup: Option<Arc<Cgroup>>, devices: &BTreeSet<PathBuf>) -> Accelerators {
        let held = &self.devices | devices;
        self.devices.clone_from(devices);
        let (period, up_to_date) = match &self.subscription {
            Some(subscription) => subscription.end_period(cgroup),
            None if holds_nvidia(devices) => {
                self.subscription = Some(Subscription::new(cgroup));
                (Period::default(), Reading::Unknown("the job has only just opened a GPU".to_owned()))
            }
            None => (Period::default(), Reading::Known(BTreeSet::new())),
        };
        if !holds_nvidia(devices) {
            self.subscription = None;
        }
        judge(&held, &period, &up_to_date)
    }
}

/// `up_to_date` are the minor numbers of the GPUs that were read at the end of the period.
fn judge(devices: &BTreeSet<PathBuf>, period: &Period, up_to_date: &Reading<BTreeSet<u32>>) -> Accelerators {
    let mut minors: BTreeSet<u32> = devices.iter().filter_map(|path| minor_number(path)).collect();
    let mut answers = Vec::new();
    let mut gpus = Vec::new();
    for (minor, usage) in period.by_minor() {
        if usage.is_used_by_job || minors.contains(minor) {
            minors.insert(*minor);
            answers.push(usage.is_working());
            gpus.push(usage.gpu.clone());
        }
    }
    match up_to_date {
        Reading::Known(read) => {
            if let Some(minor) = minors.difference(read).next() {
                answers.push(Reading::Unknown(format!("NVML cannot read {NVIDIA}{minor}")));
            }
        }
        Reading::Unknown(why) => answers.push(Reading::Unknown(why.clone())),
    }
    if let Some(path) = devices.iter().find(|path| UNREADABLE.iter().any(|start| begins_with(path, start))) {
        answers.push(Reading::Unknown(format!("the accelerator {} cannot be read", path.display())));
    }

    let working = answers.iter().find(|answer| answer.is_true());
    let unknown = answers.iter().find(|answer| answer.why_unknown().is_some());
    Accelerators { is_working: working.or(unknown).cloned().unwrap_or(Reading::Known(false)), gpus }
}

fn holds_nvidia(devices: &BTreeSet<PathBuf>) -> bool {
    devices.iter().any(|path| begins_with(path, NVIDIA))
}

fn begins_with(path: &Path, start: &str) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(start.as_bytes())
}

fn minor_number(path: &Path) -> Option<u32> {
    path.to_str()?.strip_prefix(NVIDIA)?.trim_end_matches(" (deleted)").parse().ok()
}
