//! The kinds of fabric adapter, and where sysfs has their counters of packets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use anyhow::{Context, Result, bail, ensure};

const VERBS: &str = "/dev/infiniband/uverbs";
const OMNI_PATH: &str = "/dev/hfi1_";
const SLINGSHOT: &str = "/dev/cxi";
/// How the paths of adapters without known counters begin.
const UNREADABLE: [&str; 4] = [
    "/dev/bxi",   // Bull's BXI
    "/dev/hfi2",  // Later generations of Omni-Path
    "/dev/ipath", // TrueScale
    "/dev/kgni",  // Cray's Aries
];

/// The packets that a port has sent and received, under each driver's names.
const PORT_COUNTERS: [[&str; 2]; 3] = [
    ["counters/port_xmit_packets", "counters/port_rcv_packets"], // mlx4, mlx5 and hfi1
    ["hw_counters/tx_pkts", "hw_counters/rx_pkts"],              // EFA
    ["hw_counters/sent_pkts", "hw_counters/rcvd_pkts"],          // Soft RoCE
];
const SLINGSHOT_TRAFFIC_CLASSES: u32 = 8;

/// Each has the number at the end of its path in `/dev`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Adapter {
    Verbs(u32),
    OmniPath(u32),
    Slingshot(u32),
    Unreadable(&'static str),
}

impl Adapter {
    pub fn of(device: &Path) -> Option<Self> {
        let path = device.to_str()?.trim_end_matches(" (deleted)");
        let number_after = |start| path.strip_prefix(start)?.parse().ok();
        if let Some(number) = number_after(VERBS) {
            Some(Self::Verbs(number))
        } else if let Some(number) = number_after(OMNI_PATH) {
            Some(Self::OmniPath(number))
        } else if let Some(number) = number_after(SLINGSHOT) {
            Some(Self::Slingshot(number))
        } else if path == "/dev/hfi1" {
            // With older drivers it stands for any of the adapters.
            Some(Self::Unreadable("/dev/hfi1"))
        } else {
            UNREADABLE.into_iter().find(|start| path.starts_with(start)).map(Self::Unreadable)
        }
    }

    /// Only soft RoCE is known to have no traffic beside its listed queue pairs. It alone has the file `parent`.
    pub fn shows_all_in_queue_pairs(self, sysfs: &Path) -> bool {
        matches!(self, Self::Verbs(_)) && self.folder(sysfs).is_ok_and(|folder| folder.join("parent").exists())
    }

    pub fn counters(self, sysfs: &Path) -> Result<Counters> {
        let folder = self.folder(sysfs)?;
        let mut counters = Counters::default();
        if matches!(self, Self::Slingshot(_)) {
            for class in 0..SLINGSHOT_TRAFFIC_CLASSES {
                counters.read(folder.join(format!("hni_pkts_sent_by_tc_{class}")))?;
                counters.read(folder.join(format!("hni_pkts_recv_by_tc_{class}")))?;
            }
            return Ok(counters);
        }
        let ports = folder.join("ports");
        for port in fs::read_dir(&ports).with_context(|| ports.display().to_string())? {
            let port = port?.path();
            // In older kernels, EFA has its counters in the adapter's folder.
            let found = port_counters(&port).or_else(|| port_counters(&folder));
            counters.0.extend(found.with_context(|| format!("{} has no counters of packets", port.display()))?.0);
        }
        ensure!(!counters.0.is_empty(), "{} is empty", ports.display());
        Ok(counters)
    }

    fn folder(self, sysfs: &Path) -> Result<PathBuf> {
        match self {
            Self::Verbs(number) => {
                let name = read_line(&sysfs.join(format!("class/infiniband_verbs/uverbs{number}/ibdev")))?;
                Ok(sysfs.join("class/infiniband").join(name))
            }
            Self::OmniPath(number) => Ok(sysfs.join(format!("class/infiniband/hfi1_{number}"))),
            Self::Slingshot(number) => Ok(sysfs.join(format!("class/cxi/cxi{number}/device/telemetry"))),
            Self::Unreadable(_) => bail!("no counters are known for such an adapter"),
        }
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Verbs(number) => write!(formatter, "{VERBS}{number}"),
            Self::OmniPath(number) => write!(formatter, "{OMNI_PATH}{number}"),
            Self::Slingshot(number) => write!(formatter, "{SLINGSHOT}{number}"),
            Self::Unreadable(start) => write!(formatter, "{start}*"),
        }
    }
}

/// An adapter's counters of packets at one time, by file.
#[derive(Default)]
pub struct Counters(BTreeMap<PathBuf, u64>);

impl Counters {
    pub fn packets_since(&self, earlier: &Self) -> Result<u64> {
        let mut packets = 0u64;
        for (file, &count) in &self.0 {
            // InfiniBand's 32-bit counters stop at their limit.
            ensure!(count != u64::from(u32::MAX), "{} is full", file.display());
            let moved = earlier.0.get(file).and_then(|&before| count.checked_sub(before));
            packets = packets.saturating_add(moved.with_context(|| format!("{} was reset", file.display()))?);
        }
        Ok(packets)
    }

    fn read(&mut self, file: PathBuf) -> Result<()> {
        let line = read_line(&file)?;
        // Slingshot adds the time, as in `1234@1700000000.5`.
        let count = line.split('@').next().and_then(|digits| digits.parse().ok());
        let count = count.with_context(|| format!("{} holds no number", file.display()))?;
        self.0.insert(file, count);
        Ok(())
    }
}

fn port_counters(folder: &Path) -> Option<Counters> {
    PORT_COUNTERS.into_iter().find_map(|[sent, received]| {
        let mut counters = Counters::default();
        counters.read(folder.join(sent)).ok()?;
        counters.read(folder.join(received)).ok()?;
        Some(counters)
    })
}

fn read_line(file: &Path) -> Result<String> {
    Ok(fs::read_to_string(file).with_context(|| file.display().to_string())?.trim().to_owned())
}
