//! The helper process, which reads all of the node's GPUs once through NVML.

use std::io::{self, Write};

use anyhow::Result;
use detector_client::protocol::Gpu;
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

/// Ends a hung helper whose daemon has died.
const LIFETIME_SECONDS: u32 = 15;

/// What the helper prints, as one line of JSON.
pub type Answer = Result<Vec<Snapshot>, String>;

/// All that the driver knows of one GPU at one time.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// The present figures.
    pub gpu: Gpu,
    /// The number in `/dev/nvidia0`, which need not be the GPU's index.
    pub minor: u32,
    /// The processes that have a context on it. Empty if they could not be listed.
    pub pids: Vec<u32>,
    /// Why its use could not be read.
    pub problem: Option<String>,
    /// The driver's whole buffer. Empty if it has none.
    pub use_samples: Vec<Sample>,
    pub memory_traffic_samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    /// From 1970 on some drivers and from boot on others, so it can be compared only with other samples.
    pub microseconds: u64,
    pub percent: u32,
}

/// The helper process's main function.
pub fn print_readings() -> Result<()> {
    nix::unistd::alarm::set(LIFETIME_SECONDS);
    // A library that crashes at every sample must not fill the disk with core dumps.
    nix::sys::prctl::set_dumpable(false)?;
    let nvml = Nvml::init();
    let answer: Answer = match &nvml {
        Ok(nvml) => read_all(nvml).map_err(|cause| format!("NVML cannot list the GPUs: {cause}")),
        Err(NvmlError::LibloadingError(cause)) => Err(format!("NVML cannot be loaded: {cause}")),
        Err(cause) => Err(format!("NVML does not start: {cause}")),
    };
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&answer)?)?)
}

/// Leaves out a GPU that does not answer at all, so that it affects only the jobs that hold it.
fn read_all(nvml: &Nvml) -> Result<Vec<Snapshot>, NvmlError> {
    Ok((0..nvml.device_count()?).filter_map(|index| read(nvml, index).ok()).collect())
}

fn read(nvml: &Nvml, index: u32) -> Result<Snapshot, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let rates = if device.mig_mode().is_ok_and(|mode| mode.current != 0) {
        Err("it is in MIG mode".to_owned())
    } else {
        device.utilization_rates().map_err(|cause| cause.to_string())
    };
    Ok(Snapshot {
        gpu: Gpu {
            index,
            use_percent: rates.as_ref().ok().map(|rates| rates.gpu),
            memory_traffic_percent: rates.as_ref().ok().map(|rates| rates.memory),
            power_watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1000.0),
        },
        minor: device.minor_number()?,
        pids: processes(&device).unwrap_or_default(),
        problem: rates.err(),
        use_samples: samples(&device, Sampling::GpuUtilization),
        memory_traffic_samples: samples(&device, Sampling::MemoryUtilization),
    })
}

fn samples(device: &Device, kind: Sampling) -> Vec<Sample> {
    let mut samples = Vec::new();
    for sample in device.samples(kind, None).unwrap_or_default() {
        if let SampleValue::U32(percent @ ..=100) = sample.value {
            samples.push(Sample { microseconds: sample.timestamp, percent });
        }
    }
    samples
}

fn processes(device: &Device) -> Result<Vec<u32>, NvmlError> {
    let compute = device.running_compute_processes()?;
    let graphics = device.running_graphics_processes()?;
    Ok(compute.iter().chain(&graphics).map(|process| process.pid).collect())
}
