//! The helper process, which reads all of the node's GPUs once through NVML.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use detector_client::protocol::Gpu;
use nvml_wrapper::enum_wrappers::device::{PcieUtilCounter, Sampling};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::{
    NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX,
};
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

/// Ends a hung helper whose daemon has died.
const LIFETIME_SECONDS: u32 = 15;
/// NVML wants over 100 ms between two samples of the counters.
const COUNTING_WINDOW: Duration = Duration::from_millis(120);

/// What the helper prints, as one line of JSON.
pub type Answer = Result<Snapshots, String>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Snapshots {
    /// It leaves out a GPU that does not answer, so that this affects only the jobs that hold it.
    pub gpus: Vec<Snapshot>,
    /// How many have fallen off the bus. Zero if another fails for some other reason, since none tells its number.
    pub lost: usize,
}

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
    pub use_samples: Samples,
    pub memory_traffic_samples: Samples,
    /// What its first NVLink has carried so far.
    pub link_kibibytes: Option<u64>,
    /// In the busier direction. Read only without memory traffic.
    pub pcie_kilobytes_per_second: Option<u32>,
    /// Read only if it is in use without memory traffic. It takes Hopper or later.
    pub counters: Option<Counters>,
    /// Of its limit.
    pub power_share: Option<f64>,
}

/// Percentages by their stamps. Those are microseconds from 1970 on some drivers and from boot on others, so they can
/// be compared only with each other.
pub type Samples = BTreeMap<u64, u32>;

/// How busy each part of a GPU is, in percent.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub multiprocessors: f64,
    pub integer: f64,
    /// The sum for all precisions, and the tensor cores.
    pub floating_point: f64,
    pub memory: f64,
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

fn read_all(nvml: &Nvml) -> Result<Snapshots, NvmlError> {
    let (mut all, mut has_other_failure) = (Snapshots::default(), false);
    for index in 0..nvml.device_count()? {
        match read(nvml, index) {
            Ok(snapshot) => all.gpus.push(snapshot),
            Err(NvmlError::GpuLost) => all.lost += 1,
            Err(_) => has_other_failure = true,
        }
    }
    read_counters(nvml, &mut all.gpus);
    Ok(Snapshots { lost: if has_other_failure { 0 } else { all.lost }, ..all })
}

fn read(nvml: &Nvml, index: u32) -> Result<Snapshot, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let rates = match device.utilization_rates() {
        Err(NvmlError::GpuLost) => return Err(NvmlError::GpuLost),
        _ if device.mig_mode().is_ok_and(|mode| mode.current != 0) => Err("it is in MIG mode".to_owned()),
        rates => rates.map_err(|cause| cause.to_string()),
    };
    let (milliwatts, pids) = (device.power_usage().ok().map(f64::from), processes(&device).unwrap_or_default());
    let may_only_copy = rates.as_ref().is_ok_and(|rates| rates.memory == 0 && (rates.gpu > 0 || !pids.is_empty()));
    // Each direction takes 20 ms to read.
    let pcie = || {
        device.pcie_throughput(PcieUtilCounter::Send).ok().max(device.pcie_throughput(PcieUtilCounter::Receive).ok())
    };
    Ok(Snapshot {
        gpu: Gpu {
            index,
            use_percent: rates.as_ref().ok().map(|rates| rates.gpu),
            memory_traffic_percent: rates.as_ref().ok().map(|rates| rates.memory),
            power_watts: milliwatts.map(|milliwatts| milliwatts / 1000.0),
        },
        minor: device.minor_number()?,
        pids,
        problem: rates.err(),
        use_samples: samples(&device, Sampling::GpuUtilization),
        memory_traffic_samples: samples(&device, Sampling::MemoryUtilization),
        link_kibibytes: link_kibibytes(&device),
        pcie_kilobytes_per_second: may_only_copy.then(pcie).flatten(),
        counters: None,
        power_share: milliwatts
            .zip(device.enforced_power_limit().ok())
            .map(|(now, limit)| now / f64::from(limit.max(1))),
    })
}

fn link_kibibytes(device: &Device) -> Option<u64> {
    let fields = [NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX].map(FieldId);
    let values = device.field_values_for(&fields).ok()?.into_iter().map(|field| field.ok()?.value.ok());
    values
        .map(|value| if let SampleValue::U64(count) = value? { Some(count) } else { None })
        .try_fold(0u64, |sum, count| Some(sum.wrapping_add(count?)))
}

/// All GPUs share one window, so that a node with eight takes no longer.
fn read_counters(nvml: &Nvml, snapshots: &mut [Snapshot]) {
    let mut begun = Vec::new();
    for snapshot in
        snapshots.iter_mut().filter(|it| it.gpu.use_percent > Some(0) && it.gpu.memory_traffic_percent == Some(0))
    {
        let device = nvml.device_by_index(snapshot.gpu.index).ok().filter(|it| it.gpm_support().unwrap_or(false));
        begun.extend(device.and_then(|device| Some((device.gpm_sample().ok()?, device, snapshot))));
    }
    if !begun.is_empty() {
        std::thread::sleep(COUNTING_WINDOW);
    }
    for (first, device, snapshot) in begun {
        snapshot.counters = device.gpm_sample().ok().and_then(|second| counters_between(nvml, &first, &second));
    }
}

fn counters_between(nvml: &Nvml, first: &GpmSample, second: &GpmSample) -> Option<Counters> {
    use GpmMetricId::{AnyTensorUtil, DramBwUtil, Fp16Util, Fp32Util, Fp64Util, IntegerUtil, SmUtil};
    let wanted = [SmUtil, IntegerUtil, DramBwUtil, Fp64Util, Fp32Util, Fp16Util, AnyTensorUtil];
    let results = gpm_metrics_get(nvml, first, second, &wanted).ok()?.into_iter();
    let percents: Vec<f64> =
        results.map(|it| it.ok().map(|it| it.value).filter(|it| it.is_finite())).collect::<Option<_>>()?;
    let (&[multiprocessors, integer, memory], floating_point) = percents.split_first_chunk()?;
    Some(Counters { multiprocessors, integer, floating_point: floating_point.iter().sum(), memory })
}

fn samples(device: &Device, kind: Sampling) -> Samples {
    let mut samples = Samples::new();
    for sample in device.samples(kind, None).unwrap_or_default() {
        if let SampleValue::U32(percent @ ..=100) = sample.value {
            samples.insert(sample.timestamp, percent);
        }
    }
    samples
}

fn processes(device: &Device) -> Result<Vec<u32>, NvmlError> {
    let compute = device.running_compute_processes()?;
    let graphics = device.running_graphics_processes()?;
    Ok(compute.iter().chain(&graphics).map(|process| process.pid).collect())
}
