//! Runs `iostall helper gpus`. NVML can hang or crash on a faulty GPU, and a process that keeps it loaded blocks the
//! GPU's reset. So the daemon never loads it, and each reading has a process of its own.

use std::io::Read;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::nvml::{Answer, Snapshots};
use crate::os;

/// By then the driver's buffer of samples has run over.
const DEADLINE: Duration = Duration::from_secs(10);
/// One GPU takes about 7 KB.
const MAX_ANSWER_BYTES: usize = 4 << 20;

/// Dropping it kills the process and waits for it. That takes seconds if it closes a GPU, and for ever if it is stuck
/// in the driver.
pub struct Helper(Child);

impl Helper {
    pub fn start() -> Result<Self> {
        let mut command = os::helper("gpus");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        os::unblock_signals(&mut command).spawn().map(Self).context("cannot start the helper for NVML")
    }

    pub fn answer(&mut self) -> Result<Snapshots> {
        let output = self.0.stdout.as_mut().context("no pipe from the helper for NVML")?;
        let deadline = Instant::now() + DEADLINE;
        let mut line = Vec::new();
        let mut chunk = [0; 4096];
        while !line.ends_with(b"\n") {
            let left = deadline.saturating_duration_since(Instant::now());
            ensure!(os::readable(&[Some(&*output)], Some(left))[0], "NVML did not answer in {} s", DEADLINE.as_secs());
            let length = output.read(&mut chunk)?;
            ensure!(length > 0, "NVML crashed");
            line.extend_from_slice(&chunk[..length]);
            ensure!(line.len() <= MAX_ANSWER_BYTES, "NVML's readings are over {} MiB", MAX_ANSWER_BYTES >> 20);
        }
        let answer: Answer = serde_json::from_slice(&line).context("cannot parse NVML's readings")?;
        answer.map_err(anyhow::Error::msg)
    }
}

/// How many GPUs can be read. `None` on a node without NVIDIA's driver.
pub fn check_nvml() -> Option<Result<usize>> {
    std::path::Path::new("/proc/driver/nvidia/version").exists().then(|| Ok(Helper::start()?.answer()?.gpus.len()))
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
