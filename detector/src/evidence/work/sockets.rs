//! A job's TCP sockets, from the tables of the network namespaces that its processes are in.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::process::{descriptors, lines};

/// States, as `/proc/net/tcp` has them.
const ESTABLISHED: &str = "01";
const LISTENING: &str = "0A";

pub struct Sockets {
    /// A process that holds each, by its inode.
    owners: HashMap<u64, u32>,
    /// One process in each network namespace.
    viewpoints: Vec<u32>,
}

pub struct Socket {
    /// `None` if it is not the job's.
    pub owner: Option<u32>,
    pub local: SocketAddr,
    remote: SocketAddr,
    is_listening: bool,
    is_established: bool,
}

/// Whom a job is connected to.
#[derive(Default)]
pub struct Connections {
    pub has_internal: bool,
    /// The processes that are connected to something outside the job on this node, or to another node.
    pub to_outside: HashSet<u32>,
}

impl Sockets {
    pub fn of(pids: &[u32]) -> Self {
        let owners: HashMap<u64, u32> = pids.iter().flat_map(|&pid| inodes_of(pid).map(move |it| (it, pid))).collect();
        let mut viewpoints: Vec<u32> = owners.values().copied().collect();
        viewpoints.sort_unstable();
        viewpoints.dedup();
        let mut networks = HashSet::new();
        viewpoints.retain(|pid| fs::read_link(format!("/proc/{pid}/ns/net")).is_ok_and(|it| networks.insert(it)));
        Self { owners, viewpoints }
    }

    /// Anybody's, for each network namespace. They come first in each table, so the rest is not read.
    pub fn listeners(&self) -> impl Iterator<Item = Vec<Socket>> {
        let in_table = |table| self.read(table).take_while(|socket| socket.is_listening);
        self.viewpoints.iter().map(move |&pid| tables_of(pid).into_iter().flat_map(in_table).collect())
    }

    pub fn connections(&self) -> Connections {
        let mut found = Connections::default();
        for &pid in &self.viewpoints {
            let all = tables_of(pid).into_iter().flat_map(|table| self.read(table));
            let own: HashMap<_, u32> =
                all.filter(|it| it.is_established).filter_map(|it| Some(((it.local, it.remote), it.owner?))).collect();
            for (&(local, remote), &owner) in &own {
                if own.contains_key(&(remote, local)) {
                    found.has_internal = true;
                } else {
                    found.to_outside.insert(owner);
                }
            }
        }
        found
    }

    fn read(&self, table: String) -> impl Iterator<Item = Socket> {
        lines(&table).into_iter().flatten().map_while(Result::ok).filter_map(|line| self.parse(&line))
    }

    fn parse(&self, line: &[u8]) -> Option<Socket> {
        let fields: Vec<&str> = str::from_utf8(line).ok()?.split_whitespace().collect();
        let [_, local, remote, state, _, _, _, _, _, inode, ..] = fields[..] else { return None };
        Some(Socket {
            owner: self.owners.get(&inode.parse().ok()?).copied(),
            local: parse_address(local)?,
            remote: parse_address(remote)?,
            is_listening: state == LISTENING,
            is_established: state == ESTABLISHED,
        })
    }
}

fn tables_of(pid: u32) -> [String; 2] {
    ["tcp", "tcp6"].map(|name| format!("/proc/{pid}/net/{name}"))
}

fn inodes_of(pid: u32) -> impl Iterator<Item = u64> {
    descriptors(pid).filter_map(move |descriptor| {
        let link = fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).ok()?;
        link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}

fn parse_address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    // The kernel prints each four bytes as a number.
    let words = hex::decode(host).ok()?;
    let bytes: Vec<u8> = words.as_chunks().0.iter().flat_map(|word| u32::from_be_bytes(*word).to_ne_bytes()).collect();
    let host: IpAddr = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => Ipv4Addr::from(bytes).into(),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(host, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_listener_and_a_connection_to_it_are_found() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let _ends = (TcpStream::connect(address).unwrap(), listener.accept().unwrap());
        let sockets = Sockets::of(&[std::process::id()]);
        assert!(sockets.listeners().flatten().any(|it| it.owner.is_some() && it.local == address));
        assert!(sockets.connections().has_internal);
    }
}
