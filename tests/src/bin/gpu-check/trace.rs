//! What NVML has said of one process's GPU.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

pub struct Trace {
    pid: u32,
    readings: String,
    /// The newest stamp in the first reading, whose buffer is from before the load.
    start: Option<u64>,
    /// By each sample's stamp: the use, the memory traffic and the milliwatts.
    samples: BTreeMap<u64, [u64; 3]>,
}

impl Trace {
    pub fn of(pid: u32) -> Self {
        Self { pid, readings: String::new(), start: None, samples: BTreeMap::new() }
    }

    /// Takes what `iostall helper gpus` has printed.
    pub fn add(&mut self, reading: &str) -> Result<()> {
        self.readings += reading;
        let answer: Value = serde_json::from_str(reading)?;
        let gpus = answer["Ok"]["gpus"].as_array().with_context(|| format!("NVML has failed: {}", answer["Err"]))?;
        let has_process = |gpu: &&Value| gpu["pids"].as_array().is_some_and(|pids| pids.contains(&self.pid.into()));
        let gpu = gpus.iter().find(has_process).or(gpus.first()).context("NVML lists no GPU")?;
        let milliwatts = (gpu["gpu"]["power_watts"].as_f64().unwrap_or(0.0) * 1000.0) as u64;
        let series = |name: &str| gpu[name].as_array().cloned().unwrap_or_default();
        let number = |value: &Value| value.as_u64().unwrap_or(0);
        let used = series("use_samples");
        let newest = used.iter().map(|sample| number(&sample["microseconds"])).max();
        let start = *self.start.get_or_insert(newest.unwrap_or(0));
        for (used, traffic) in used.iter().zip(series("memory_traffic_samples")) {
            let stamp = number(&used["microseconds"]);
            if stamp > start {
                self.samples.entry(stamp).or_insert([
                    number(&used["percent"]),
                    number(&traffic["percent"]),
                    milliwatts,
                ]);
            }
        }
        Ok(())
    }

    /// The `.jsonl` has every reading whole. The `.trace` is what `tests/fixtures/nvml.c` replays.
    pub fn save(&self, path: &Path) -> Result<()> {
        let lines = self.samples.values().map(|[used, traffic, milliwatts]| format!("{used} {traffic} {milliwatts}\n"));
        fs::write(path.with_extension("trace"), lines.collect::<String>())?;
        Ok(fs::write(path.with_extension("jsonl"), &self.readings)?)
    }
}
