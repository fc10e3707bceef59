//! Whether the processes outside a job that it waits for use the processor or do I/O.

use std::collections::{HashMap, HashSet};
use std::iter::successors;
use std::time::{Duration, Instant};

use anyhow::Result;
use detector_core::MonotonicTime;
use procfs_core::process::{Io, Stat};

use crate::evidence::interface::{Listing, Subject};
use crate::process::{all_processes, parse, thread_ids};
use crate::process_name::ProcessName;
use crate::sockets::{LazySockets, Sockets, Tcp};
use crate::waits::{LONGEST_LOOK, Outsider, Task};
use crate::{frameworks, os};

/// Of one processor. A loop around `sleep`, or an idle JVM, takes less.
const ACTIVE_SHARE: f64 = 0.02;
/// `/proc` counts in hundredths of a second, and rounds each of four figures down.
const TICKS_PER_SECOND: f64 = 100.0;
const ROUNDING_TICKS: f64 = 2.0;
/// Of one outsider, with its descendants.
const MAX_FAMILY: usize = 1024;
const MAX_GENERATIONS: usize = 4;
const MAX_CONNECTIONS: usize = 16_384;
/// In bytes a second. An idle Redis reads a tenth of this from `/proc`.
const SERVERS_IDLE_READS: f64 = 32_768.0;

#[derive(Default)]
pub struct Outsiders {
    /// From the last look that found any.
    before: HashMap<u32, Effort>,
    looked: MonotonicTime,
}

/// Since the process started. Its children count once it has waited for them.
#[derive(Clone, Copy, Default)]
struct Effort {
    ticks: u64,
    /// Changes whenever it has waited for a child.
    faults_of_children: u64,
    read: u64,
    /// All that it has written, and what it has read from storage.
    moved: u64,
    /// A thread wants a processor, or is inside I/O.
    is_awake: bool,
}

/// Whether the process serves the whole node, and is busy whatever becomes of the job.
pub fn is_service(pid: u32, subject: &Subject) -> bool {
    ProcessName::of(pid).is_some_and(|name| {
        name.matches(&frameworks::known().services) || subject.conventions.daemons().any(|it| it == name.short)
    })
}

impl Outsiders {
    /// Takes each outsider with a thread that waits for it, and returns the threads whose outsider is active. `None` if
    /// that takes a second look.
    pub fn find_active(
        &mut self,
        awaited: &HashSet<(Outsider, Task)>,
        subject: &Subject,
        listing: &Listing,
        jobs_sockets: &LazySockets,
    ) -> Result<Option<Vec<Task>>> {
        let mut outsiders: HashSet<Outsider> = awaited.iter().map(|(outsider, _)| *outsider).collect();
        outsiders.retain(|it| !is_service(it.pid, subject) && !subject.is_sibling(it.pid));
        if outsiders.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let (tree, members) = (Tree::read(subject), HashSet::from_iter(listing.pids()));
        let families: HashMap<Outsider, Vec<u32>> =
            outsiders.iter().map(|&it| (it, tree.family(it, &members))).collect();
        let pids: HashSet<u32> = families.values().flatten().copied().collect();
        let efforts = pids.iter().inspect(|_| subject.note_progress()).map(|&pid| (pid, Effort::of(pid))).collect();
        let before = std::mem::replace(&mut self.before, efforts);
        let elapsed = os::now().since(std::mem::replace(&mut self.looked, os::now()));
        if before.is_empty() {
            return Ok(None);
        }

        let talkers = talkers(elapsed, &pids, jobs_sockets.get()?, subject)?;
        outsiders.retain(|outsider| {
            // One that was not there before has just been served by another, as in a queue for a lock.
            let is_newcomer = ![Some(&outsider.pid), tree.parents.get(&outsider.pid)]
                .into_iter()
                .flatten()
                .any(|it| before.contains_key(it));
            let family = &families[outsider];
            let changes = family.iter().map(|pid| (self.before[pid], before.get(pid)));
            let ticks: u64 =
                changes.clone().map(|(now, then)| now.ticks.saturating_sub(then.map_or(0, |it| it.ticks))).sum();
            // What a server reads may be no more than the job's own questions.
            let idle_reads = if outsider.is_server { SERVERS_IDLE_READS * elapsed.as_secs_f64() } else { 0.0 };
            is_newcomer
                || ticks as f64 > ACTIVE_SHARE * elapsed.as_secs_f64() * TICKS_PER_SECOND + ROUNDING_TICKS
                || changes.into_iter().any(|(now, then)| now.shows_activity_since(then, idle_reads as u64))
                || family.iter().any(|pid| talkers.contains(pid))
        });
        Ok(Some(awaited.iter().filter(|(it, _)| outsiders.contains(it)).map(|(_, task)| *task).collect()))
    }
}

/// The processes that have moved data over TCP within this time, other than with the job. `/proc/PID/io` leaves
/// out `send` and `recv`.
fn talkers(time: Duration, pids: &HashSet<u32>, jobs_sockets: &Sockets, subject: &Subject) -> Result<HashSet<u32>> {
    let sockets = Sockets::of(&Vec::from_iter(pids.iter().copied()), Instant::now() + LONGEST_LOOK)?;
    let others =
        sockets.tcp()?.iter().filter(|(_, it)| it.is_established() && !jobs_sockets.owners.contains_key(&it.inode));
    let to_job: HashSet<_> = jobs_sockets.tcp()?.iter().map(|(_, socket)| (socket.remote, socket.local)).collect();
    let mut found = HashSet::new();
    for (index, socket) in others.filter(|(_, it)| !to_job.contains(&(it.local, it.remote))).take(MAX_CONNECTIONS) {
        subject.note_progress();
        let times = sockets.networks[*index].find_tcp(socket.local, socket.remote)?.filter(Tcp::is_established);
        if times.is_some_and(|it| it.since_sent.min(it.since_received) < time) {
            found.insert(sockets.owners[&socket.inode]);
        }
    }
    Ok(found)
}

impl Effort {
    fn of(pid: u32) -> Self {
        let Some((stat, io)) = parse::<Stat>(format!("/proc/{pid}/stat")).zip(parse::<Io>(format!("/proc/{pid}/io")))
        else {
            return Self::default();
        };
        let is_awake =
            |tid| parse::<Stat>(format!("/proc/{pid}/task/{tid}/stat")).is_some_and(|it| matches!(it.state, 'R' | 'D'));
        Self {
            ticks: stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64,
            faults_of_children: stat.cminflt,
            read: io.rchar,
            moved: io.wchar + io.read_bytes,
            is_awake: thread_ids(pid).take(MAX_FAMILY).any(is_awake),
        }
    }

    /// Every program reads its libraries as it starts, even `sleep`, so the reads of a new process or of a child do not count.
    fn shows_activity_since(self, before: Option<&Self>, idle_reads: u64) -> bool {
        let Some(before) = before else { return self.moved > 0 };
        let has_read = self.read > before.read + idle_reads && self.faults_of_children == before.faults_of_children;
        has_read || self.moved > before.moved || (self.is_awake && before.is_awake)
    }
}

/// The node's processes.
#[derive(Default)]
struct Tree {
    names: HashMap<u32, String>,
    parents: HashMap<u32, u32>,
    children: HashMap<u32, Vec<u32>>,
}

impl Tree {
    fn read(subject: &Subject) -> Self {
        let mut tree = Self::default();
        for pid in all_processes() {
            subject.note_progress();
            if let Some(stat) = parse::<Stat>(format!("/proc/{pid}/stat")) {
                tree.parents.insert(pid, stat.ppid as u32);
                tree.children.entry(stat.ppid as u32).or_default().push(pid);
                tree.names.insert(pid, stat.comm);
            }
        }
        tree
    }

    /// The processes that may be doing the outsider's work: its descendants, and those of a server's first process, as
    /// in PostgreSQL. One that has started the job stands alone, since its other children are other jobs.
    fn family(&self, outsider: Outsider, members: &HashSet<u32>) -> Vec<u32> {
        let is_namesake = |pid: &u32| outsider.is_server && self.names.get(pid) == self.names.get(&outsider.pid);
        let line = successors(Some(outsider.pid), |pid| self.parents.get(pid).copied().filter(is_namesake));
        let tops: Vec<u32> = line.take(MAX_GENERATIONS).collect();
        tops.into_iter().rev().find_map(|top| self.descendants(top, members)).unwrap_or_else(|| vec![outsider.pid])
    }

    /// With `top` itself. `None` if one of `members` is among them.
    fn descendants(&self, top: u32, members: &HashSet<u32>) -> Option<Vec<u32>> {
        let (mut family, mut next) = (vec![top], 0);
        while let Some(pid) = family.get(next).filter(|_| family.len() < MAX_FAMILY) {
            if members.contains(pid) {
                return None;
            }
            family.extend(self.children.get(pid).into_iter().flatten());
            next += 1;
        }
        Some(family)
    }
}
