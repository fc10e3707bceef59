//! Whether a job's accelerators are working. Only NVIDIA's GPUs can be read.

mod helper;
mod nvml;
mod owners;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use detector_client::protocol::Gpu;
use nvml::GpuReading;
pub use nvml::print_readings;

use crate::core::Reading;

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
#[derive(Default)]
pub struct Gpus {}

impl Gpus {
    /// `devices` are the paths in `/dev` that the job holds open. With an NVIDIA GPU among them, this can take two
    /// seconds.
    pub fn since_last(&mut self, pids: &[u32], devices: &BTreeSet<PathBuf>) -> Accelerators {
        let holds_nvidia = devices.iter().any(|path| begins_with(path, NVIDIA));
        let readings = if holds_nvidia { helper::recent_readings() } else { Reading::Known(Vec::new()) };
        judge(devices, &readings, |gpu| owners::owner(gpu.pids.as_deref(), pids))
    }
}

fn judge(
    devices: &BTreeSet<PathBuf>,
    readings: &Reading<Vec<GpuReading>>,
    owner: impl Fn(&GpuReading) -> owners::Owner,
) -> Accelerators {
    let mut unread: BTreeSet<u32> = devices.iter().filter_map(|path| minor_number(path)).collect();
    let (mut answers, mut gpus) = (Vec::new(), Vec::new());
    for reading in readings.known().into_iter().flatten() {
        let is_held = unread.remove(&reading.minor);
        match owner(reading) {
            owners::Owner::Others => continue,
            owners::Owner::Unclear if !is_held => continue,
            _ => answers.push(is_working(reading)),
        }
        gpus.push(reading.gpu.clone());
    }
    answers.extend(readings.why_unknown().map(|why| Reading::Unknown(why.to_owned())));
    answers.extend(unread.first().map(|minor| Reading::Unknown(format!("NVML cannot read {NVIDIA}{minor}"))));
    let foreign = devices.iter().find(|path| UNREADABLE.iter().any(|start| begins_with(path, start)));
    answers.extend(foreign.map(|path| Reading::Unknown(format!("the accelerator {} cannot be read", path.display()))));

    let working = answers.iter().find(|answer| answer.is_true());
    let unknown = answers.iter().find(|answer| answer.why_unknown().is_some());
    Accelerators { is_working: working.or(unknown).cloned().unwrap_or(Reading::Known(false)), gpus }
}

fn is_working(reading: &GpuReading) -> Reading<bool> {
    let Gpu { index, use_percent, memory_traffic_percent, .. } = reading.gpu;
    match (use_percent, memory_traffic_percent, &reading.problem) {
        (_, Some(1..), _) => Reading::Known(true),
        (_, _, Some(problem)) => Reading::Unknown(format!("GPU {index} cannot be read: {problem}")),
        (Some(0), Some(0), None) => Reading::Known(false),
        // A hung collective looks like this, but so does a kernel that computes within its caches.
        _ => Reading::Unknown(format!("GPU {index} is in use without memory traffic")),
    }
}

fn begins_with(path: &Path, start: &str) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(start.as_bytes())
}

fn minor_number(path: &Path) -> Option<u32> {
    path.to_str()?.strip_prefix(NVIDIA)?.trim_end_matches(" (deleted)").parse().ok()
}
