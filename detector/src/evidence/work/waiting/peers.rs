//! Which of the bytes that a job has received came from outside it.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use detector_core::{Hearing, MonotonicTime, WorkOrder};

use super::outsiders::is_service;
use crate::evidence::interface::{Listing, OtherNodes, Subject};
use crate::process::all_processes;
use crate::sockets::LazySockets;
use crate::waits::{Holder, Holders, LONGEST_LOOK, Object, Receipt, Source, find_holders};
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
    /// Where the connections of `ssh` lead. One to the outside is work elsewhere, even while it is silent.
    shells: BTreeSet<SocketAddr>,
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
        let undecided = self.undecided.iter().map(|(peer, (at, _))| (*peer, os::now().since(*at)));
        Hearing {
            addresses: self.addresses.iter().copied().take(MAX_ADDRESSES).collect(),
            ports: self.ports.iter().copied().take(MAX_PORTS).collect(),
            peers: undecided.chain(self.shells.iter().map(|peer| (*peer, Duration::ZERO))).collect(),
        }
    }

    /// For the job's other nodes, which hear from these.
    pub fn list_own_sockets(&mut self, subject: &Subject, sockets: &LazySockets) -> Result<()> {
        if subject.has_other_nodes() {
            let own = OwnSockets::of(sockets)?;
            let all = || own.connections.iter().map(|(local, _)| local).chain(&own.listeners);
            self.addresses = all().map(SocketAddr::ip).chain(subject.contacts.local_addresses()).collect();
            self.ports = all().map(SocketAddr::port).collect();
        }
        Ok(())
    }

    pub fn list_shells(&mut self, subject: &Subject, listing: &Listing, sockets: &LazySockets) -> Result<()> {
        self.shells.clear();
        let shells: HashSet<u32> =
            listing.processes.iter().filter(|it| subject.follows_shell(it)).map(|it| it.pid).collect();
        if shells.is_empty() {
            return Ok(());
        }
        let (sockets, mut connected) = (sockets.get()?, HashSet::new());
        for (_, socket) in sockets.tcp()? {
            if let Some(&pid) = shells.get(&sockets.owners[&socket.inode]).filter(|_| socket.is_established()) {
                connected.insert(pid);
                self.shells.insert(socket.remote);
            }
        }
        if connected != shells || self.shells.len() > MAX_PEERS {
            self.shells.clear();
            bail!("it is not known where its ssh leads");
        }
        Ok(())
    }

    /// On the other nodes, the lead decides that.
    pub fn has_shell_to_outside(&self, subject: &Subject) -> bool {
        matches!(&subject.other_nodes, OtherNodes::Known(members) if self.shells.iter().any(|it| !members.contains(*it)))
    }

    /// The receipts of the present period that are known to be from outside.
    pub fn find_outside(
        &mut self,
        subject: &Subject,
        listing: &Listing,
        sockets: &LazySockets,
        order: WorkOrder,
    ) -> Result<Vec<Receipt>> {
        let (receipts, are_all) = subject.contacts.receipts();
        let own = LazyCell::new(|| OwnSockets::of(sockets));
        let pids: HashSet<u32> = listing.pids().into_iter().chain(listing.output_writers.iter().copied()).collect();
        let (mut outside, mut on_pipes, mut on_unix_sockets, now) = (Vec::new(), Vec::new(), Vec::new(), os::now());
        for receipt in receipts {
            match receipt.source {
                Source::Pipe(_) if receipt.path.is_empty() => on_pipes.push(receipt),
                Source::Pipe(_) | Source::Datagrams(_) => outside.push(receipt),
                Source::Process(pid) if pids.contains(&pid) || is_service(pid, subject) || subject.is_sibling(pid) => {}
                Source::Process(_) if frameworks::known().services.matches_path(&receipt.path) => {}
                Source::Process(_) => on_unix_sockets.push(receipt),
                Source::Ip { local, remote }
                    if subject.surroundings.probes.contains(&SocketAddr::new(remote.ip(), local.port())) => {}
                Source::Ip { local, remote } => {
                    let own = own.as_ref().map_err(|cause| anyhow!("{cause:#}"))?;
                    let is_on_this_node = remote.ip().is_loopback() || remote.ip() == local.ip();
                    if own.connections.contains(&(remote, local)) || (is_on_this_node && own.listens_at(remote)) {
                        continue;
                    }
                    if !subject.has_other_nodes() {
                        outside.push(receipt);
                        continue;
                    }
                    let port = if !is_on_this_node && own.listens_at(local) { 0 } else { remote.port() };
                    self.undecided.insert(SocketAddr::new(remote.ip(), port), (now, receipt));
                }
            }
        }
        outside.extend(from_outside_writers(on_pipes, &pids, subject)?);
        outside.extend(from_outside_sockets(on_unix_sockets, sockets)?);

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

/// The probes miss the writes of an ignored process, so the holders of an unnamed pipe decide.
fn from_outside_writers(mut receipts: Vec<Receipt>, pids: &HashSet<u32>, subject: &Subject) -> Result<Vec<Receipt>> {
    let (deadline, note_progress) = (Instant::now() + LONGEST_LOOK, &|| subject.note_progress());
    let pipe = |receipt: &Receipt| Object::Pipe(receipt.inode);
    let any = |holders: &Holders, receipt: &Receipt, is_it: fn(&Holder) -> bool| {
        holders.get(&pipe(receipt)).is_some_and(|holders| holders.iter().any(is_it))
    };
    let inside = find_holders(pids.iter().copied(), &receipts.iter().map(pipe).collect(), deadline, note_progress)?;
    receipts.retain(|it| inside.contains_key(&pipe(it)) && !any(&inside, it, |holder| holder.access.writes));
    // Standard input is not searched for: it is the usual case, and its writer may be in a PID namespace further out.
    let is_input = |it: &Receipt| any(&inside, it, |holder| holder.descriptor == 0);
    let others = receipts.iter().filter(|it| !is_input(it)).map(pipe).collect();
    let anywhere = find_holders(all_processes(), &others, deadline, note_progress)?;
    receipts.retain(|it| is_input(it) || any(&anywhere, it, |holder| holder.access.writes));
    Ok(receipts)
}

/// The process that has made a socket's other end may have left it to one of the job's, as a daemon's parent does.
fn from_outside_sockets(mut receipts: Vec<Receipt>, sockets: &LazySockets) -> Result<Vec<Receipt>> {
    if !receipts.is_empty() {
        let own = sockets.get()?;
        for network in &own.networks {
            let sockets = network.unix_sockets(&receipts.iter().map(|it| it.inode).collect())?;
            let peer = |receipt: &Receipt| sockets.get(&receipt.inode)?.peer;
            receipts.retain(|it| peer(it).is_none_or(|peer| !own.owners.contains_key(&peer)));
        }
    }
    Ok(receipts)
}

impl OwnSockets {
    fn of(sockets: &LazySockets) -> Result<Self> {
        let mut own = Self::default();
        for (_, socket) in sockets.get()?.tcp()? {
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
