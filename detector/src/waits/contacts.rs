//! What the probes have seen of a job's traffic, its vain tries and its dead processes. A connection that lasts a
//! moment, or a lock that is polled, shows nowhere else.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use detector_common::contact::{Contact, Endpoint, contact_kind};
use detector_common::tap::Header;
use detector_core::MonotonicTime;

use super::graph::Task;
use super::holders::Object;
use crate::os::{self, lock};
use crate::probe::name_in;

const MAX_RECEIPTS: usize = 1024;
const OLDEST_PIPES_KEPT: usize = 128;
/// In each of two generations.
const MAX_SENDERS: usize = 2048;
const MAX_POLLS: usize = 256;
const MAX_DEATHS: usize = 8;
const MAX_ADDRESSES: usize = 32;
const DNS_PORT: u16 = 53;

/// Where bytes have come from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Ip {
        local: SocketAddr,
        remote: SocketAddr,
    },
    /// The process that has made the other end of a Unix socket.
    Process(u32),
    Pipe(u64),
    /// Anyone who sends to a socket of this address family that has no fixed other end.
    Datagrams(u16),
}

/// Who has made a contact.
#[derive(Clone, Debug)]
pub struct Origin {
    pub task: Task,
    pub name: String,
    pub uid: u32,
}

/// Bytes that the job is not known to have sent itself.
#[derive(Clone, Debug)]
pub struct Receipt {
    pub origin: Origin,
    pub source: Source,
    /// Of the socket or the pipe.
    pub inode: u64,
    /// Of a Unix socket or a named pipe. Otherwise it is empty.
    pub path: String,
    at: MonotonicTime,
}

/// What a thread keeps trying.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Polled {
    Lock(Object),
    Read(Object),
    Connection(SocketAddr),
    Path {
        name: String,
        is_missing: bool,
    },
    /// It gets answers from this peer outside.
    Peer(String),
}

#[derive(Clone, Debug)]
pub struct Death {
    pub origin: Origin,
    pub parent: u32,
    pub signal: i32,
    pub age: Duration,
    /// It may have come after the job's last progress.
    pub is_recent: bool,
}

/// Any thread may use it.
#[derive(Clone, Default)]
pub struct Contacts(Arc<Mutex<Log>>);

#[derive(Default)]
struct Log {
    receipts: HashMap<(Source, Task), Receipt>,
    has_lost_receipts: bool,
    /// What the job's own sends look like to their receiver. The newer generation comes first.
    senders: [HashSet<Source>; 2],
    local_addresses: HashSet<IpAddr>,
    /// This period, and the one before.
    periods: [Period; 2],
    deaths: VecDeque<(Origin, Contact, MonotonicTime)>,
    deaths_recent_after: MonotonicTime,
}

/// Each entry has the time at which it was last seen.
#[derive(Clone, Default)]
struct Period {
    polls: HashMap<(Polled, Task), (Origin, MonotonicTime)>,
    /// The remote ports of the connections that have carried data.
    answering_ports: HashMap<u16, MonotonicTime>,
}

impl Period {
    fn since(&self, start: MonotonicTime) -> Self {
        let mut later = self.clone();
        later.polls.retain(|_, (_, at)| *at >= start);
        later.answering_ports.retain(|_, at| *at >= start);
        later
    }
}

impl Contacts {
    /// `counts` is false for a process whose traffic is not the job's. What it sends to the job is still inside.
    pub fn add(&self, header: &Header, payload: &[u8], process: &str, counts: bool) {
        let Some(bytes) = payload.get(..size_of::<Contact>()) else { return };
        // SAFETY: these are as many bytes as a contact has, and it holds only integers.
        let contact = unsafe { bytes.as_ptr().cast::<Contact>().read_unaligned() };
        let origin =
            Origin { task: Task { pid: header.pid, tid: contact.task }, name: process.into(), uid: contact.uid };
        let (at, name, log) = (MonotonicTime(header.ns), name_in(&header.name), &mut *lock(&self.0));
        if contact.kind == contact_kind::SENT {
            return log.note_send(&contact, header.pid, at);
        }
        if !counts {
            return;
        }
        let polled = match contact.kind {
            contact_kind::RECEIVED => return log.note_receipt(&contact, origin, name, at),
            contact_kind::DEATH => {
                log.deaths.truncate(MAX_DEATHS - 1);
                return log.deaths.push_front((origin, contact, at));
            }
            contact_kind::REFUSED_LOCK => Polled::Lock(Object::file(&name, contact.inode)),
            contact_kind::EMPTY_READ if contact.family != 0 => Polled::Read(Object::Socket(contact.inode)),
            contact_kind::EMPTY_READ => Polled::Read(Object::pipe(&name, contact.inode)),
            contact_kind::CONNECTING => Polled::Connection(address(&contact, contact.remote)),
            contact_kind::POLLED_PATH => Polled::Path { name, is_missing: contact.code as i32 == libc::ENOENT },
            _ => return,
        };
        log.note_poll(polled, origin, at);
    }

    /// Forgets all that a measurement has seen. Deaths after `recent_after` may explain the next one.
    pub fn start_afresh(&self, recent_after: MonotonicTime) {
        let log = &mut *lock(&self.0);
        *log = Log { deaths: std::mem::take(&mut log.deaths), deaths_recent_after: recent_after, ..Log::default() };
    }

    /// The next period has already begun `at`. What has come since then is kept for it, because the probes tell of each
    /// contact only once in a period.
    pub fn end_period(&self, at: MonotonicTime) {
        let log = &mut *lock(&self.0);
        log.receipts.retain(|_, receipt| receipt.at >= at);
        log.has_lost_receipts = false;
        log.periods = [log.periods[0].since(at), std::mem::take(&mut log.periods[0])];
    }

    /// Those of this period, and whether they are all.
    pub fn receipts(&self) -> (Vec<Receipt>, bool) {
        let log = &mut *lock(&self.0);
        log.drop_own_receipts();
        (log.receipts.values().cloned().collect(), !log.has_lost_receipts)
    }

    /// The job's own addresses in the connections that it has sent on.
    pub fn local_addresses(&self) -> HashSet<IpAddr> {
        lock(&self.0).local_addresses.clone()
    }

    /// For the chain: this receipt has turned out to be from outside. Returns what to call its peer.
    pub fn note_answer(&self, receipt: &Receipt) -> String {
        let peer = match &receipt.source {
            Source::Ip { remote, .. } => remote.to_string(),
            _ if !receipt.path.is_empty() => receipt.path.clone(),
            Source::Process(_) | Source::Datagrams(_) => "a socket".into(),
            Source::Pipe(_) => "a pipe".into(),
        };
        lock(&self.0).note_poll(Polled::Peer(peer.clone()), receipt.origin.clone(), receipt.at);
        peer
    }

    /// Those of this period and the one before, without the connections that have worked.
    pub(super) fn polls(&self) -> Vec<(Polled, Origin)> {
        let log = lock(&self.0);
        let answers = |port| log.periods.iter().any(|period| period.answering_ports.contains_key(&port));
        let all: HashMap<_, _> = log.periods.iter().flat_map(|period| &period.polls).collect();
        let vain = all.into_iter().filter(|((it, _), _)| !matches!(it, Polled::Connection(to) if answers(to.port())));
        vain.map(|((polled, _), (origin, _))| (polled.clone(), origin.clone())).collect()
    }

    /// The newest comes first.
    pub(super) fn deaths(&self) -> Vec<Death> {
        let log = lock(&self.0);
        let death = |(origin, contact, at): &(Origin, Contact, MonotonicTime)| Death {
            origin: origin.clone(),
            parent: contact.task,
            signal: contact.code as i32,
            age: os::now().since(*at),
            is_recent: *at > log.deaths_recent_after,
        };
        log.deaths.iter().map(death).collect()
    }
}

impl Log {
    fn note_send(&mut self, contact: &Contact, pid: u32, at: MonotonicTime) {
        let as_received = match source_of(contact) {
            Some(Source::Ip { local, remote }) => {
                self.note_answering(remote, at);
                if self.local_addresses.len() < MAX_ADDRESSES {
                    self.local_addresses.insert(local.ip());
                }
                Source::Ip { local: remote, remote: local }
            }
            Some(Source::Process(_)) => Source::Process(pid),
            Some(other) => other,
            None => return,
        };
        if self.senders[0].len() >= MAX_SENDERS {
            self.drop_own_receipts();
            self.senders = [HashSet::new(), std::mem::take(&mut self.senders[0])];
        }
        self.senders[0].insert(as_received);
    }

    fn note_receipt(&mut self, contact: &Contact, origin: Origin, path: String, at: MonotonicTime) {
        let Some(source) = source_of(contact) else { return };
        if let Source::Ip { remote, .. } = source {
            self.note_answering(remote, at);
        }
        if self.has_lost_receipts || self.senders.iter().any(|senders| senders.contains(&source)) {
            return;
        }
        // A receiver can be seen before its sender.
        if self.receipts.len() >= MAX_RECEIPTS {
            self.drop_own_receipts();
            self.drop_young_pipes();
            self.has_lost_receipts = self.receipts.len() >= MAX_RECEIPTS / 2;
        }
        self.receipts.insert((source.clone(), origin.task), Receipt { origin, source, inode: contact.inode, path, at });
    }

    fn drop_own_receipts(&mut self) {
        self.receipts.retain(|(source, _), _| !self.senders.iter().any(|senders| senders.contains(source)));
    }

    /// A shell makes a pipe for each command whose output it takes, and the probes miss the writes of an ignored one. A
    /// pipe from outside is inherited, and so is among the oldest, which have the lowest inodes.
    fn drop_young_pipes(&mut self) {
        let unnamed = |it: &Receipt| (matches!(it.source, Source::Pipe(_)) && it.path.is_empty()).then_some(it.inode);
        let inodes: BTreeSet<u64> = self.receipts.values().filter_map(unnamed).collect();
        if let Some(&limit) = inodes.iter().nth(OLDEST_PIPES_KEPT) {
            self.receipts.retain(|_, receipt| unnamed(receipt).is_none_or(|inode| inode < limit));
        }
    }

    fn note_answering(&mut self, remote: SocketAddr, at: MonotonicTime) {
        let ports = &mut self.periods[0].answering_ports;
        if ports.len() < MAX_SENDERS {
            ports.insert(remote.port(), at);
        }
    }

    fn note_poll(&mut self, polled: Polled, origin: Origin, at: MonotonicTime) {
        let polls = &mut self.periods[0].polls;
        // Only a lock or a read can spare the job, so the others must leave them room.
        let room =
            if matches!(polled, Polled::Path { .. } | Polled::Connection(_)) { MAX_POLLS / 2 } else { MAX_POLLS };
        // A shell's loop tries with a new process each time.
        if polls.len() >= room / 2
            && let Some((_, (_, seen))) =
                polls.iter_mut().find(|((known, _), (other, _))| *known == polled && other.name == origin.name)
        {
            *seen = at;
        } else if polls.len() < room {
            polls.insert((polled, origin.task), (origin, at));
        }
    }
}

/// `None` for the kernel, and for a name server: that also answers a job whose own server is dead.
fn source_of(contact: &Contact) -> Option<Source> {
    match i32::from(contact.family) {
        0 => Some(Source::Pipe(contact.inode)),
        libc::AF_UNIX if contact.code == 0 => Some(Source::Datagrams(contact.family)),
        libc::AF_UNIX => Some(Source::Process(contact.code)),
        // One socket can serve both versions.
        libc::AF_INET | libc::AF_INET6 if contact.remote.port == 0 => Some(Source::Datagrams(libc::AF_INET as u16)),
        libc::AF_INET | libc::AF_INET6 => {
            let (local, remote) = (address(contact, contact.local), address(contact, contact.remote));
            (remote.port() != DNS_PORT).then_some(Source::Ip { local, remote })
        }
        _ => None,
    }
}

fn address(contact: &Contact, end: Endpoint) -> SocketAddr {
    let host = match i32::from(contact.family) {
        libc::AF_INET => IpAddr::from((end.address[0] as u32).to_ne_bytes()),
        _ => {
            let [first, second] = end.address.map(u64::to_ne_bytes);
            IpAddr::from(std::array::from_fn::<u8, 16, _>(|at| if at < 8 { first[at] } else { second[at - 8] }))
        }
    };
    SocketAddr::new(host.to_canonical(), end.port as u16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_poll_stays_through_the_period_after_its_own_even_if_it_comes_during_a_look() {
        let (contacts, origin) = (Contacts::default(), Origin { task: Task::main_of(1), name: "job".into(), uid: 0 });
        for (inode, at) in [(1, 9), (2, 11)] {
            lock(&contacts.0).note_poll(Polled::Lock(Object::file("lock", inode)), origin.clone(), MonotonicTime(at));
        }
        let left = [10, 20, 30].map(|start| {
            contacts.end_period(MonotonicTime(start));
            contacts.polls().len()
        });
        assert_eq!(left, [2, 1, 0]);
    }
}
