//! Reads AMD's GPUs from sysfs. Their driver keeps no samples, so a thread takes its own for as long as a job is measured.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use detector_client::protocol::Gpu;

use super::history::Interval;
use super::owners::Owner;
use super::period::Period;
use crate::os::lock;

/// It is followed by a minor number, from `FIRST_MINOR` on.
pub const RENDER_NODE: &str = "/dev/dri/renderD";
const FIRST_MINOR: u32 = 128;
const SYSFS: &str = "/sys/class/drm";
const PAUSE: Duration = Duration::from_millis(100);
/// A longer time between two readings is a gap.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Keeps these GPUs being read, until it is dropped.
pub struct Poller {
    pub minors: BTreeSet<u32>,
    polled: Arc<Mutex<Polled>>,
}

struct Polled {
    period: Period,
    last_reading: Instant,
}

/// The render nodes among these devices whose GPU says how busy it is.
pub fn readable_among(minors: impl Iterator<Item = u32>) -> BTreeSet<u32> {
    minors.filter(|&minor| folder_of(minor).join("gpu_busy_percent").exists()).collect()
}

fn folder_of(minor: u32) -> PathBuf {
    Path::new(SYSFS).join(format!("renderD{minor}/device"))
}

impl Poller {
    pub fn start(minors: BTreeSet<u32>) -> Self {
        let polled = Arc::new(Mutex::new(Polled { period: Period::default(), last_reading: Instant::now() }));
        let (to_read, to_fill) = (minors.clone(), Arc::downgrade(&polled));
        // Without the thread the readings stop, and that is a gap.
        let _ = std::thread::Builder::new().name("amd-gpus".into()).spawn(move || poll(&to_read, &to_fill));
        Self { minors, polled }
    }

    /// Returns what was read since the previous call, and whether that reaches up to now.
    pub fn end_period(&self) -> (Period, bool) {
        let mut polled = lock(&self.polled);
        (std::mem::take(&mut polled.period), polled.last_reading.elapsed() <= LONGEST_PAUSE)
    }
}

fn poll(minors: &BTreeSet<u32>, polled: &Weak<Mutex<Polled>>) {
    let mut totals = BTreeMap::new();
    loop {
        let intervals: Vec<Interval> =
            minors.iter().map(|&it| read(it, &folder_of(it), totals.entry(it).or_default())).collect();
        let Some(polled) = polled.upgrade() else { return };
        lock(&polled).add(intervals);
        drop(polled);
        std::thread::sleep(PAUSE);
    }
}

impl Polled {
    fn add(&mut self, intervals: Vec<Interval>) {
        let has_gap = std::mem::replace(&mut self.last_reading, Instant::now()).elapsed() > LONGEST_PAUSE;
        for interval in intervals {
            // The driver does not say whose work it is.
            self.period.add(&Interval { has_gap, ..interval }, Owner::Unclear);
        }
    }
}

/// `totals` are the sums of its use and of its memory traffic at the previous reading. They show what came in between.
fn read(minor: u32, folder: &Path, totals: &mut Option<[u32; 2]>) -> Interval {
    let percent = |name: &str| fs::read_to_string(folder.join(name)).ok()?.trim().parse::<u32>().ok();
    let (use_percent, traffic_percent) = (percent("gpu_busy_percent"), percent("mem_busy_percent"));
    let now = fs::read(folder.join("gpu_metrics")).ok().and_then(|table| activity_totals(&table));
    let grown = |at: usize| totals.zip(now).map(|(before, now)| u32::from(before[at] != now[at]));
    let gpu = Gpu {
        index: minor.saturating_sub(FIRST_MINOR),
        use_percent: use_percent.max(grown(0)),
        memory_traffic_percent: traffic_percent.max(grown(1)),
        power_watts: None,
    };
    *totals = now;
    Interval {
        minor,
        gpu,
        lowest_use_percent: use_percent,
        has_other_work: false,
        has_counters: false,
        has_pcie_traffic: false,
        power_share: power_share(folder),
        pids_before: Vec::new(),
        pids: Vec::new(),
        problem: use_percent.and(traffic_percent).is_none().then(|| "sysfs does not say how busy it is".into()),
        has_gap: false,
    }
}

fn power_share(folder: &Path) -> Option<f64> {
    let sensors = fs::read_dir(folder.join("hwmon")).ok()?.next()?.ok()?.path();
    let microwatts = |name: &str| fs::read_to_string(sensors.join(name)).ok()?.trim().parse::<f64>().ok();
    Some(microwatts("power1_average").or_else(|| microwatts("power1_input"))? / microwatts("power1_cap")?)
}

/// `gfx_activity_acc` and `mem_activity_acc` in the kernel's `gpu_metrics_v1_*`.
fn activity_totals(table: &[u8]) -> Option<[u32; 2]> {
    let offset = match table.get(2..4)? {
        [1, 1..=3] => 80,
        [1, 4] => 56,
        [1, 5] => 120,
        [1, 6] => 68,
        [1, 7 | 8] => 76,
        _ => return None,
    };
    let word = |at: usize| Some(u32::from_le_bytes(*table.get(at..)?.first_chunk()?));
    Some([word(offset)?, word(offset + 4)?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_between_two_readings_shows_in_the_totals() {
        let (folder, mut totals) = (tempfile::tempdir().unwrap(), None);
        for name in ["gpu_busy_percent", "mem_busy_percent"] {
            fs::write(folder.path().join(name), "0\n").unwrap();
        }
        let traffic_at = |total| {
            let mut table = [0; 120];
            (table[2], table[3], table[84]) = (1, 3, total);
            fs::write(folder.path().join("gpu_metrics"), table).unwrap();
            read(128, folder.path(), &mut totals).gpu.memory_traffic_percent
        };
        assert_eq!([7, 7, 9].map(traffic_at), [Some(0), Some(0), Some(1)]);
    }
}
