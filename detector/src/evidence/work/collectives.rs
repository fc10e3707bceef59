//! Signs that a job has a live library for collectives on GPUs, such as NCCL. That one is loaded says nothing, since
//! PyTorch always loads it.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::cpu::Usage;
use crate::evidence::interface::Listing;
use crate::frameworks;
use crate::mapping::mappings;
use crate::process::{descriptors, lines};

const RAS_PORT: u16 = 28028;
const RAS_VARIABLE: &[u8] = b"NCCL_RAS_ADDR=";
const MAX_ENVIRONMENT_BYTES: u64 = 256 << 10;
/// The state of a listening socket in `/proc/net/tcp`. Those come first there.
const LISTENING: &str = "0A";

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
        let owners: HashMap<u64, u32> = pids.iter().flat_map(|&pid| sockets_of(pid).map(move |it| (it, pid))).collect();
        let mut holders: Vec<u32> = owners.values().copied().collect();
        holders.sort_unstable();
        holders.dedup();
        let mut networks = HashSet::new();
        holders.retain(|pid| fs::read_link(format!("/proc/{pid}/ns/net")).is_ok_and(|it| networks.insert(it)));
        holders.into_iter().find_map(|holder| {
            let listeners = listeners_beside(holder);
            let mut own = listeners.iter().filter_map(|(inode, address)| Some((*owners.get(inode)?, *address)));
            let (pid, address) = own.find(|&(pid, address)| address.port() == ras_port_of(pid))?;
            let is_shared =
                listeners.iter().any(|(inode, it)| it.port() == address.port() && !owners.contains_key(inode));
            Some(Self { pid, address, is_shared })
        })
    }
}

/// Their inodes.
fn sockets_of(pid: u32) -> impl Iterator<Item = u64> {
    descriptors(pid).filter_map(move |descriptor| {
        let link = fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok()?;
        link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}

fn ras_port_of(pid: u32) -> u16 {
    let mut environment = Vec::new();
    let file = fs::File::open(format!("/proc/{pid}/environ"));
    let _ = file.and_then(|file| file.take(MAX_ENVIRONMENT_BYTES).read_to_end(&mut environment));
    let address = environment.split(|&byte| byte == 0).find_map(|variable| variable.strip_prefix(RAS_VARIABLE));
    address.and_then(|it| str::from_utf8(it).ok()?.rsplit(':').next()?.parse().ok()).unwrap_or(RAS_PORT)
}

/// The inode and the address of each listening socket in a process's network namespace.
fn listeners_beside(pid: u32) -> Vec<(u64, SocketAddr)> {
    let table = |name| lines(&format!("/proc/{pid}/net/{name}")).into_iter().flatten().map_while(Result::ok).skip(1);
    ["tcp", "tcp6"].into_iter().flat_map(|name| table(name).map_while(|line| parse_listener(&line))).collect()
}

fn parse_listener(line: &[u8]) -> Option<(u64, SocketAddr)> {
    let fields: Vec<&str> = str::from_utf8(line).ok()?.split_whitespace().collect();
    let [_, local, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    let (host, port) = local.split_once(':')?;
    // The kernel prints each four bytes as a number.
    let words = hex::decode(host).ok()?;
    let bytes: Vec<u8> = words.as_chunks().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let host: IpAddr = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => Ipv4Addr::from(bytes).into(),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).into(),
    };
    Some((inode.parse().ok()?, SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listener_is_found_with_its_address() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let own: Vec<u64> = sockets_of(std::process::id()).collect();
        let found = listeners_beside(std::process::id());
        assert!(found.iter().any(|(inode, address)| own.contains(inode) && *address == listener.local_addr().unwrap()));
    }
}
