//! Who is at the other end of the pipes, sockets and locks that a job waits on.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::holders::{Holder, Holders, MAX_HOLDERS, Object, find_holders};
use crate::process::all_processes;
use crate::sockets::{LazySockets, Network, Sockets, Tcp};

/// The processes at the other end of one wait.
#[derive(Clone, Debug, Default)]
pub struct Ends {
    /// The job's own. The waiter is among them only if no other process is.
    pub inside: Vec<u32>,
    pub outside: Vec<u32>,
    /// There may be more.
    pub is_partial: bool,
}

impl Ends {
    pub fn is_empty(&self) -> bool {
        self.inside.is_empty() && self.outside.is_empty()
    }
}

/// What a socket is connected to.
#[derive(Clone, Debug)]
pub enum Peer {
    /// It waits for connections, at this address if it has one.
    Listener(Option<SocketAddr>),
    Tcp(Connection),
    Unix {
        path: Option<String>,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Connection {
    pub remote: SocketAddr,
    /// `None` until the connection is made.
    pub silent_for: Option<Duration>,
    /// The job has sent the last data, and so may be waiting for an answer.
    pub has_asked: bool,
}

/// What a thread wants of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Want {
    Read,
    Write,
    Lock,
}

/// The result of one search for all the objects that a job waits on.
pub struct Search {
    members: HashSet<u32>,
    /// With each socket, the inode of its other end if that is on this node.
    sockets: HashMap<u64, (Peer, Option<u64>)>,
    holders: Holders,
}

impl Search {
    /// `members` are the job's processes. Those of `scheduler` are searched before the rest of the node.
    pub fn run(
        wanted: &HashSet<(Object, Want)>,
        members: &[u32],
        scheduler: &[u32],
        own_sockets: &LazySockets,
        deadline: Instant,
        note_progress: &dyn Fn(),
    ) -> Result<Self> {
        let mut search =
            Self { members: members.iter().copied().collect(), sockets: HashMap::new(), holders: Holders::new() };
        let inode_of =
            |(object, _): &(Object, Want)| if let Object::Socket(inode) = object { Some(*inode) } else { None };
        let sockets: HashSet<u64> = wanted.iter().filter_map(inode_of).collect();
        if !sockets.is_empty() {
            search.find_peers(sockets, own_sockets.get()?, deadline, note_progress)?;
        }

        let nearby = || members.iter().chain(scheduler).copied();
        let all = wanted.iter().filter_map(|(object, _)| search.other_end(object)).collect();
        search.holders = find_holders(nearby(), &all, deadline, note_progress)?;
        // Anybody can open a file, whoever else has it open.
        let is_open = |(object, want): &&(Object, Want)| {
            object.name().is_some() || search.matching(object, *want).next().is_none()
        };
        let rest = wanted.iter().filter(is_open).filter_map(|(object, _)| search.other_end(object)).collect();
        let searched: HashSet<u32> = nearby().collect();
        let others = all_processes().filter(|pid| !searched.contains(pid));
        for (object, holders) in find_holders(others, &rest, deadline, note_progress)? {
            search.holders.entry(object).or_default().extend(holders);
        }
        Ok(search)
    }

    fn find_peers(
        &mut self,
        mut wanted: HashSet<u64>,
        own: &Sockets,
        deadline: Instant,
        note_progress: &dyn Fn(),
    ) -> Result<()> {
        let mut all_networks = None;
        for &(index, ref socket) in own.tcp()?.iter().filter(|(_, socket)| wanted.remove(&socket.inode)) {
            note_progress();
            if socket.is_listening() {
                self.sockets.insert(socket.inode, (Peer::Listener(Some(socket.local)), None));
                continue;
            }
            let mut other_end = other_end_in(&own.networks[index], socket)?;
            // A server on this node can be in a container, or outside the job's.
            if other_end.is_none() && !socket.remote.ip().is_loopback() {
                if all_networks.is_none() {
                    all_networks = Some(Network::all_of(all_processes(), deadline)?);
                }
                for network in all_networks.iter().flatten() {
                    let found = network.find_tcp(socket.remote, socket.local)?.filter(Tcp::is_established);
                    other_end = other_end.or(found.map(|it| it.inode));
                }
            }
            let times = own.networks[index].find_tcp(socket.local, socket.remote)?.filter(Tcp::is_established);
            let connection = Connection {
                remote: socket.remote,
                silent_for: times.as_ref().map(|it| it.since_received),
                has_asked: times.is_none_or(|it| it.since_sent <= it.since_received),
            };
            self.sockets.insert(socket.inode, (Peer::Tcp(connection), other_end));
        }
        for network in own.networks.iter().filter(|_| !wanted.is_empty()) {
            note_progress();
            for (inode, socket) in network.unix_sockets(&wanted)? {
                let peer = if socket.is_listening { Peer::Listener(None) } else { Peer::Unix { path: socket.path } };
                self.sockets.insert(inode, (peer, socket.peer));
            }
        }
        Ok(())
    }

    fn other_end(&self, object: &Object) -> Option<Object> {
        match object {
            Object::Socket(inode) => self.sockets.get(inode)?.1.map(Object::Socket),
            other => Some(other.clone()),
        }
    }

    /// `None` for a socket of another kind, or one that has been closed meanwhile.
    pub fn peer(&self, inode: u64) -> Option<Peer> {
        Some(self.sockets.get(&inode)?.0.clone())
    }

    /// The holders that could give a waiter what it wants.
    pub fn matching(&self, object: &Object, want: Want) -> impl Iterator<Item = &Holder> {
        let holders = self.other_end(object).and_then(|end| self.holders.get(&end));
        holders.into_iter().flatten().filter(move |holder| match want {
            Want::Read => holder.access.writes,
            Want::Write => holder.access.reads,
            Want::Lock => holder.lock.is_some(),
        })
    }

    /// `descriptor` is the one that the waiter is blocked on.
    pub fn ends(&self, object: &Object, want: Want, waiter: u32, descriptor: Option<u64>) -> Ends {
        let holds_itself_up = |it: &&Holder| {
            let is_own_lock = it.lock.is_some_and(|lock| lock.is_posix || Some(it.descriptor) == descriptor);
            it.pid != waiter || want != Want::Lock || !is_own_lock
        };
        let mut pids: Vec<u32> = self.matching(object, want).filter(holds_itself_up).map(|it| it.pid).collect();
        let is_partial = pids.len() >= MAX_HOLDERS;
        pids.sort_unstable();
        pids.dedup();
        if pids.len() > 1 {
            pids.retain(|&pid| pid != waiter);
        }
        let (inside, outside) = pids.into_iter().partition(|pid| self.members.contains(pid));
        Ends { inside, outside, is_partial }
    }
}

/// The inode of the connection's other end, or of the listener that has yet to accept it.
fn other_end_in(network: &Network, socket: &Tcp) -> Result<Option<u64>> {
    Ok(match network.find_tcp(socket.remote, socket.local)?.filter(Tcp::is_established) {
        Some(end) if end.inode == 0 => {
            let nobody = SocketAddr::new(socket.local.ip(), 0);
            network.find_tcp(socket.remote, nobody)?.map(|listener| listener.inode)
        }
        end => end.map(|end| end.inode),
    })
}
