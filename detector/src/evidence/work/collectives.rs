//! Signs that a job has a live library for collectives on GPUs, such as NCCL. That one is loaded says nothing, since
//! PyTorch always loads it.

use std::fs;
use std::io::Read;
use std::net::SocketAddr;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::cpu::Usage;
use crate::evidence::interface::Listing;
use crate::frameworks;
use crate::mapping::mappings;
use crate::sockets::Sockets;
use crate::waits::LONGEST_LOOK;

const RAS_PORT: u16 = 28028;
const RAS_VARIABLE: &[u8] = b"NCCL_RAS_ADDR=";
const MAX_ENVIRONMENT_BYTES: u64 = 256 << 10;

/// How much speaks for a job's being in a collective.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Collective {
    Absent,
    /// It has a communicator, which may be idle.
    Live,
    /// In this many processes the library's proxy thread polls. NCCL's does that only during a collective over the network.
    Polled(usize),
}

impl Collective {
    pub fn of(usage: &Usage, listing: &Listing, polling_proxies: usize) -> Self {
        if polling_proxies > 0 {
            Self::Polled(polling_proxies)
        } else if is_live(usage, listing) {
            Self::Live
        } else {
            Self::Absent
        }
    }
}

pub fn is_live(usage: &Usage, listing: &Listing) -> bool {
    let maps_its_file = |pid| {
        let mut paths = mappings(pid).into_iter().flatten().map_while(Result::ok).map(|mapping| mapping.path);
        paths.any(|path| frameworks::known().collective_mappings.matches_path(&path))
    };
    usage.has_collective_thread
        || listing.pids().into_iter().any(maps_its_file)
        || RasListener::among(&listing.pids()).is_some()
}

/// The socket at which NCCL answers questions about its communicators.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RasListener {
    pub pid: u32,
    pub address: SocketAddr,
    /// A process of another job listens at the same port, and might get the question.
    pub is_shared: bool,
}

impl RasListener {
    pub fn among(pids: &[u32]) -> Option<Self> {
        let Sockets { owners, networks, .. } = Sockets::of(pids, Instant::now() + LONGEST_LOOK).ok()?;
        networks.iter().find_map(|network| {
            let listeners = network.listeners().ok()?;
            let mut own = listeners.iter().filter_map(|it| Some((*owners.get(&it.inode)?, it.local)));
            let (pid, address) = own.find(|&(pid, address)| address.port() == ras_port_of(pid))?;
            let is_shared =
                listeners.iter().any(|it| it.local.port() == address.port() && !owners.contains_key(&it.inode));
            Some(Self { pid, address, is_shared })
        })
    }
}

fn ras_port_of(pid: u32) -> u16 {
    let mut environment = Vec::new();
    let file = fs::File::open(format!("/proc/{pid}/environ"));
    let _ = file.and_then(|file| file.take(MAX_ENVIRONMENT_BYTES).read_to_end(&mut environment));
    let address = environment.split(|&byte| byte == 0).find_map(|variable| variable.strip_prefix(RAS_VARIABLE));
    address.and_then(|it| str::from_utf8(it).ok()?.rsplit(':').next()?.parse().ok()).unwrap_or(RAS_PORT)
}
