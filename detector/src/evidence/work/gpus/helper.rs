//! Runs `iostall helper gpus`. NVML can hang or crash on a faulty GPU, and a process that keeps it loaded blocks the
//! GPU's reset, so the daemon never loads it.

use std::io::Read;
use std::process::{Child, Stdio};
use std::sync::Mutex;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::nvml::{Answer, GpuReading};
use crate::core::Reading;
use crate::os::{self, lock};

/// A sample that makes no progress for three seconds is taken to be stuck.
const DEADLINE: Duration = Duration::from_secs(2);
/// Jobs that waited for one run of the helper, or ask just after it, share its answer.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// A pipe's capacity, and so the most that one write delivers whole.
const MAX_ANSWER_BYTES: usize = 64 * 1024;

static HELPER: Mutex<Helper> = Mutex::new(Helper { last: None, reaper: None });

struct Helper {
    last: Option<(Instant, Reading<Vec<GpuReading>>)>,
    /// Waits for the previous process. One that is stuck in the driver survives SIGKILL.
    reaper: Option<JoinHandle<()>>,
}

pub fn recent_readings() -> Reading<Vec<GpuReading>> {
    let mut helper = lock(&HELPER);
    if let Some((_, readings)) = helper.last.as_ref().filter(|(time, _)| time.elapsed() < SHARED_FOR) {
        return readings.clone();
    }
    let readings = Reading::from(helper.run());
    helper.last = Some((Instant::now(), readings.clone()));
    readings
}

impl Helper {
    fn run(&mut self) -> Result<Vec<GpuReading>> {
        ensure!(self.reaper.as_ref().is_none_or(JoinHandle::is_finished), "NVML is stuck in the GPU's driver");
        let mut command = os::helper("gpus");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = os::unblock_signals(&mut command).spawn().context("cannot start the helper for NVML")?;
        let readings = read_answer(&mut child);
        let _ = child.kill();
        self.reaper = Some(std::thread::Builder::new().spawn(move || drop(child.wait()))?);
        readings
    }
}

/// It does not wait for the helper to exit, since closing a GPU can take seconds.
fn read_answer(child: &mut Child) -> Result<Vec<GpuReading>> {
    let mut output = child.stdout.take().context("no pipe from the helper for NVML")?;
    ensure!(os::readable(&[Some(&output)], Some(DEADLINE))[0], "NVML did not answer in {} s", DEADLINE.as_secs());
    let mut bytes = vec![0; MAX_ANSWER_BYTES];
    let length = output.read(&mut bytes)?;
    ensure!(length > 0, "NVML crashed");
    let answer: Answer = serde_json::from_slice(&bytes[..length]).context("cannot parse NVML's readings")?;
    answer.map_err(anyhow::Error::msg)
}
