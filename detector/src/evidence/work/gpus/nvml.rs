//! The helper process, which reads all of the node's GPUs through NVML.

use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use detector_client::protocol::Gpu;
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

/// How far back to look in the driver's buffer of samples. One sample covers as little as a sixth of a second.
const HISTORY: Duration = Duration::from_secs(10);
/// A GPU without that buffer is read this many more times instead.
const REPEATS: u32 = 3;
const REPEAT_INTERVAL: Duration = Duration::from_millis(200);
/// Ends a hung helper whose daemon has died.
const LIFETIME_SECONDS: u32 = 10;

/// What the helper prints, as JSON.
pub type Answer = Result<Vec<GpuReading>, String>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuReading {
    pub gpu: Gpu,
    /// The number in `/dev/nvidia0`, which need not be the GPU's index.
    pub minor: u32,
    /// The processes that have a context on it, if they could be listed.
    pub pids: Option<Vec<u32>>,
    /// Why its use could not be read.
    pub problem: Option<String>,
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
    // In one write, since the daemon reads only once.
    Ok(io::stdout().write_all(format!("{}\n", serde_json::to_string(&answer)?).as_bytes())?)
}

/// Leaves out a GPU that does not answer at all, so that it affects only the jobs that hold it.
fn read_all(nvml: &Nvml) -> Result<Vec<GpuReading>, NvmlError> {
    let (mut readings, mut without_history) = (Vec::new(), Vec::new());
    for index in 0..nvml.device_count()? {
        let Ok(device) = nvml.device_by_index(index) else { continue };
        let Ok(minor) = device.minor_number() else { continue };
        let gpu = Gpu {
            index,
            use_percent: recent_peak(&device, Sampling::GpuUtilization),
            memory_traffic_percent: recent_peak(&device, Sampling::MemoryUtilization),
            power_watts: device.power_usage().ok().map(|milliwatts| f64::from(milliwatts) / 1000.0),
        };
        let has_history = gpu.use_percent.is_some() && gpu.memory_traffic_percent.is_some();
        let mut reading = GpuReading { gpu, minor, pids: processes(&device).ok(), problem: None };
        reading.add_present_use(&device);
        if !has_history && reading.problem.is_none() {
            without_history.push((readings.len(), device));
        }
        readings.push(reading);
    }
    for _ in (0..REPEATS).filter(|_| !without_history.is_empty()) {
        std::thread::sleep(REPEAT_INTERVAL);
        without_history.iter().for_each(|(at, device)| readings[*at].add_present_use(device));
    }
    Ok(readings)
}

impl GpuReading {
    fn add_present_use(&mut self, device: &Device) {
        if device.mig_mode().is_ok_and(|mode| mode.current != 0) {
            self.problem = Some("it is in MIG mode".to_owned());
            return;
        }
        match device.utilization_rates() {
            Ok(rates) => {
                self.gpu.use_percent = self.gpu.use_percent.max(Some(rates.gpu));
                self.gpu.memory_traffic_percent = self.gpu.memory_traffic_percent.max(Some(rates.memory));
            }
            Err(cause) => self.problem = Some(cause.to_string()),
        }
    }
}

fn recent_peak(device: &Device, kind: Sampling) -> Option<u32> {
    let since = SystemTime::UNIX_EPOCH.elapsed().ok()?.saturating_sub(HISTORY).as_micros() as u64;
    let percent = |value| if let SampleValue::U32(percent @ ..=100) = value { Some(percent) } else { None };
    device.samples(kind, since).ok()?.into_iter().filter_map(|sample| percent(sample.value)).max()
}

fn processes(device: &Device) -> Result<Vec<u32>, NvmlError> {
    let (compute, graphics) = (device.running_compute_processes()?, device.running_graphics_processes()?);
    Ok(compute.iter().chain(&graphics).map(|process| process.pid).collect())
}
