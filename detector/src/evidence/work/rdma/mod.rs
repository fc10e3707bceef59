//! Traffic on fabrics that bypass the kernel: InfiniBand, RoCE, EFA, Omni-Path and Slingshot.
//!
//! Queue pairs show traffic that is the job's, but not all of it. The kernel does not list those that mlx5 makes
//! through DEVX, EFA's have no sequence numbers, and Omni-Path and Slingshot need none. The ports' counters show all
//! traffic, but are the whole node's.

mod adapter;
mod netlink;
mod queue_pairs;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use adapter::{Adapter, Counters};
use anyhow::{Context, Result, anyhow};
use detector_core::Reading;
use queue_pairs::QueuePairs;

/// One job's fabrics, for as long as its work is measured.
pub struct Fabrics {
    queue_pairs: QueuePairs,
    ports: Ports,
}

impl Fabrics {
    /// `devices` are the paths in `/dev` that the job holds open.
    pub fn start(pids: &[u32], devices: &BTreeSet<PathBuf>) -> Self {
        let mut fabrics = Self { queue_pairs: QueuePairs::default(), ports: Ports::start(Path::new("/sys"), devices) };
        fabrics.own_packets(pids, devices);
        fabrics
    }

    /// Answers for the time since the previous call, or the start. `is_work` says whether so many packets are enough.
    pub fn is_transferring(
        &mut self,
        pids: &[u32],
        devices: &BTreeSet<PathBuf>,
        is_work: impl Fn(u64) -> bool,
    ) -> Reading<bool> {
        let own = self.own_packets(pids, devices);
        let unattributed = self.ports.unattributed_packets(devices, own.known().is_some());
        if own.known().is_some_and(|&packets| is_work(packets)) {
            return Reading::Known(true);
        }
        match unattributed {
            Ok(packets) if is_work(packets) => {
                Reading::Unknown("the node's fabric carries traffic, which may be the job's".to_owned())
            }
            Ok(_) => Reading::Known(false),
            Err(cause) => Reading::Unknown(format!("{cause:#}")),
        }
    }

    fn own_packets(&mut self, pids: &[u32], devices: &BTreeSet<PathBuf>) -> Reading<u64> {
        if adapters(devices).any(|adapter| matches!(adapter, Adapter::Verbs(_))) {
            return self.queue_pairs.packets_since_last(pids);
        }
        self.queue_pairs = QueuePairs::default();
        Reading::Known(0)
    }
}

/// The counters of the adapters that the job held at the start of the period.
struct Ports {
    sysfs: PathBuf,
    before: BTreeMap<Adapter, Result<Counters>>,
}

impl Ports {
    fn start(sysfs: &Path, devices: &BTreeSet<PathBuf>) -> Self {
        let before = adapters(devices).map(|adapter| (adapter, adapter.counters(sysfs))).collect();
        Self { sysfs: sysfs.to_owned(), before }
    }

    /// The packets since the previous call that may or may not be the job's. An adapter that the job has closed
    /// meanwhile still counts.
    fn unattributed_packets(&mut self, devices: &BTreeSet<PathBuf>, has_queue_pairs: bool) -> Result<u64> {
        let now = Self::start(&self.sysfs, devices).before;
        let before = std::mem::replace(&mut self.before, now);
        if let Some(adapter) = self.before.keys().find(|adapter| !before.contains_key(adapter)) {
            return Err(anyhow!("the job has only just opened {adapter}"));
        }
        let mut packets = 0u64;
        for (adapter, earlier) in &before {
            let moved = match self.before.get(adapter) {
                Some(_) if has_queue_pairs && adapter.shows_all_in_queue_pairs(&self.sysfs) => Ok(0),
                Some(later) => difference(earlier, later),
                None => difference(earlier, &adapter.counters(&self.sysfs)),
            };
            let moved = moved.with_context(|| format!("the traffic on {adapter} cannot be read"))?;
            packets = packets.saturating_add(moved);
        }
        Ok(packets)
    }
}

fn difference(earlier: &Result<Counters>, later: &Result<Counters>) -> Result<u64> {
    match (earlier, later) {
        (Ok(earlier), Ok(later)) => later.packets_since(earlier),
        (_, Err(cause)) | (Err(cause), _) => Err(anyhow!("{cause:#}")),
    }
}

fn adapters(devices: &BTreeSet<PathBuf>) -> impl Iterator<Item = Adapter> {
    devices.iter().filter_map(|path| Adapter::of(path))
}
