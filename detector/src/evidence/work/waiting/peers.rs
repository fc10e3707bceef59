//! Which of the bytes that a job has received came from outside it.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use detector_core::{Hearing, MonotonicTime, WorkOrder};

use super::outsiders::is_service;
use crate::evidence::interface::{Listing, OtherNodes, Subject};
use crate::sockets::Sockets;
use crate::waits::{LONGEST_LOOK, Object, Receipt, Source, find_holders};
use crate::{frameworks, os};

/// A vote must fit in one message.
const MAX_PEERS: usize = 512;
const MAX_PORTS: usize = 2048;
const MAX_ADDRESSES: usize = 64;

/// It holds something only for a job on several nodes.
#[derive(Default)]
pub struct Peers {
    /// Those that may be the job's on another node, each with its last receipt.
    undecided: HashMap<SocketAddr, (MonotonicTime, Receipt)>,
    addresses: BTreeSet<IpAddr>,
    ports: BTreeSet<u16>,
}

/// The job's TCP sockets on this node.
#[derive(Default)]
struct OwnSockets {
    connections: HashSet<(SocketAddr, SocketAddr)>,
    listeners: HashSet<SocketAddr>,
}

impl Peers {
    pub fn hearing(&self) -> Hearing {
        Hearing {
            addresses: self.addresses.iter().copied().take(MAX_ADDRESSES).collect(),
            ports: self.ports.iter().copied().take(MAX_PORTS).collect(),
            peers: self.undecided.iter().map(|(peer, (at, _))| (*peer, os::now().since(*at))).collect(),
        }
    }

    /// For the job's other nodes, which hear from these.
    pub fn list_own_sockets(&mut self, subject: &Subject, listing: &Listing) -> Result<()> {
        if !matches!(subject.other_nodes, OtherNodes::None) {
            let own = OwnSockets::of(listing)?;
            let all = || own.connections.iter().map(|(local, _)| local).chain(&own.listeners);
            self.addresses = all().map(SocketAddr::ip).chain(subject.contacts.local_addresses()).collect();
            self.ports = all().map(SocketAddr::port).collect();
        }
        Ok(())
    }

    /// The receipts of the present period that are known to be from outside.
    pub fn find_outside(&mut self, subject: &Subject, listing: &Listing, order: WorkOrder) -> Result<Vec<Receipt>> {
        let (receipts, are_all) = subject.contacts.receipts();
        let own = LazyCell::new(|| OwnSockets::of(listing));
        let pids: HashSet<u32> = listing.pids().into_iter().chain(listing.output_writers.iter().copied()).collect();
        let (mut outside, mut on_pipes, now) = (Vec::new(), Vec::new(), os::now());
        for receipt in receipts {
            match receipt.source {
                Source::Pipe(inode) => on_pipes.push((Object::pipe(&receipt.path, inode), receipt)),
                Source::Process(pid) if pids.contains(&pid) || is_service(pid, subject) => {}
                Source::Process(_) if frameworks::known().services.matches_path(&receipt.path) => {}
                Source::Process(_) => outside.push(receipt),
                Source::Ip { local, remote } => {
                    let own = own.as_ref().map_err(|cause| anyhow!("{cause:#}"))?;
                    let is_on_this_node = remote.ip().is_loopback() || remote.ip() == local.ip();
                    if own.connections.contains(&(remote, local)) || (is_on_this_node && own.listens_at(remote)) {
                        continue;
                    }
                    if matches!(subject.other_nodes, OtherNodes::None) {
                        outside.push(receipt);
                        continue;
                    }
                    let port = if !is_on_this_node && own.listens_at(local) { 0 } else { remote.port() };
                    self.undecided.insert(SocketAddr::new(remote.ip(), port), (now, receipt));
                }
            }
        }
        outside.extend(from_outside_writers(on_pipes, &pids, subject)?);

        self.undecided.retain(|_, (at, _)| now < *at + order.timeout);
        if let OtherNodes::Known(members) = &subject.other_nodes {
            let decided = self.undecided.drain().filter(|(peer, _)| !members.contains(*peer));
            outside.extend(decided.map(|(_, (_, receipt))| receipt));
        }
        let has_room = self.undecided.len() <= MAX_PEERS;
        if !has_room {
            self.undecided.clear();
        }
        let has_seen_all = !subject.tap.has_lost_contact() && are_all && has_room;
        ensure!(has_seen_all || !outside.is_empty(), "it has too many connections to follow");
        Ok(outside)
    }
}

/// A program writes to its standard output without the probes' telling of it, so the pipe's holders decide.
fn from_outside_writers(
    receipts: Vec<(Object, Receipt)>,
    pids: &HashSet<u32>,
    subject: &Subject,
) -> Result<Vec<Receipt>> {
    let pipes = receipts.iter().map(|(pipe, _)| pipe.clone()).collect();
    let holders =
        find_holders(pids.iter().copied(), &pipes, Instant::now() + LONGEST_LOOK, &|| subject.note_progress())?;
    let is_outside = |(pipe, receipt): &(Object, Receipt)| {
        let holders = holders.get(pipe).map_or(&[][..], Vec::as_slice);
        let mut writers = holders.iter().filter(|holder| holder.access.writes);
        match pipe.name() {
            // A reader often opens a named pipe both ways, so that it sees no end of file.
            Some(_) => writers.all(|writer| writer.pid == receipt.origin.task.pid || writer.access.reads),
            // One that has gone was made for a command of the job's.
            None => !holders.is_empty() && writers.next().is_none(),
        }
    };
    Ok(receipts.into_iter().filter(is_outside).map(|(_, receipt)| receipt).collect())
}

impl OwnSockets {
    fn of(listing: &Listing) -> Result<Self> {
        let pids = [listing.pids(), listing.output_writers.clone()].concat();
        let mut own = Self::default();
        for (_, socket) in Sockets::of(&pids, Instant::now() + LONGEST_LOOK)?.tcp()? {
            if socket.is_listening() {
                own.listeners.insert(socket.local);
            } else {
                own.connections.insert((socket.local, socket.remote));
            }
        }
        Ok(own)
    }

    /// `address` must be on this node.
    fn listens_at(&self, address: SocketAddr) -> bool {
        let anywhere = [IpAddr::from([0; 4]), IpAddr::from([0; 16])];
        anywhere
            .into_iter()
            .chain([address.ip()])
            .any(|host| self.listeners.contains(&SocketAddr::new(host, address.port())))
    }
}
