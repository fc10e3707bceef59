//! Whether the processes outside a job that it waits for use the processor or do I/O.

use std::collections::{HashMap, HashSet};

use detector_core::MonotonicTime;
use procfs_core::process::{Io, Stat};

use crate::evidence::interface::{Listing, Subject};
use crate::process::{all_processes, parse, thread_ids};
use crate::process_name::ProcessName;
use crate::waits::Task;
use crate::{frameworks, os};

/// Of one processor. A loop around `sleep`, or an idle JVM, takes less.
const ACTIVE_SHARE: f64 = 0.02;
/// `/proc` counts in hundredths of a second, and rounds each of four figures down.
const TICKS_PER_SECOND: f64 = 100.0;
const ROUNDING_TICKS: f64 = 2.0;
/// Of one outsider, with its descendants.
const MAX_FAMILY: usize = 1024;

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
        awaited: HashSet<(u32, Task)>,
        subject: &Subject,
        listing: &Listing,
    ) -> Option<Vec<Task>> {
        let mut outsiders: HashSet<u32> = awaited.iter().map(|(pid, _)| *pid).collect();
        outsiders.retain(|&pid| !is_service(pid, subject));
        if outsiders.is_empty() {
            return Some(Vec::new());
        }
        let (tree, members) = (Tree::read(subject), HashSet::from_iter(listing.pids()));
        let (now, seconds) = (os::now(), os::now().since(self.looked).as_secs_f64());
        let mut efforts = HashMap::new();
        outsiders.retain(|&outsider| {
            let family = tree.family(outsider, &members);
            for &pid in &family {
                subject.note_progress();
                efforts.entry(pid).or_insert_with(|| Effort::of(pid));
            }
            // One that was not there before has just been served by another, as in a queue for a lock.
            let is_newcomer = !self.before.contains_key(&outsider)
                && !tree.parents.get(&outsider).is_some_and(|it| self.before.contains_key(it));
            let changes = family.iter().map(|pid| (efforts[pid], self.before.get(pid)));
            let ticks: u64 =
                changes.clone().map(|(now, then)| now.ticks.saturating_sub(then.map_or(0, |it| it.ticks))).sum();
            is_newcomer
                || ticks as f64 > ACTIVE_SHARE * seconds * TICKS_PER_SECOND + ROUNDING_TICKS
                || changes.into_iter().any(|(now, then)| now.shows_activity_since(then))
        });
        let is_first = std::mem::replace(&mut self.before, efforts).is_empty();
        self.looked = now;
        (!is_first)
            .then(|| awaited.into_iter().filter(|(pid, _)| outsiders.contains(pid)).map(|(_, task)| task).collect())
    }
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
    fn shows_activity_since(self, before: Option<&Self>) -> bool {
        let Some(before) = before else { return self.moved > 0 };
        let has_read = self.read > before.read && self.faults_of_children == before.faults_of_children;
        has_read || self.moved > before.moved || (self.is_awake && before.is_awake)
    }
}

/// The node's processes.
struct Tree {
    parents: HashMap<u32, u32>,
    children: HashMap<u32, Vec<u32>>,
}

impl Tree {
    fn read(subject: &Subject) -> Self {
        let mut tree = Self { parents: HashMap::new(), children: HashMap::new() };
        for pid in all_processes() {
            subject.note_progress();
            if let Some(stat) = parse::<Stat>(format!("/proc/{pid}/stat")) {
                tree.parents.insert(pid, stat.ppid as u32);
                tree.children.entry(stat.ppid as u32).or_default().push(pid);
            }
        }
        tree
    }

    /// The process and its descendants, which may be doing its work. One that has started the job stands alone, since
    /// its other children are other jobs.
    fn family(&self, top: u32, members: &HashSet<u32>) -> Vec<u32> {
        let (mut family, mut next) = (vec![top], 0);
        while let Some(pid) = family.get(next).filter(|_| family.len() < MAX_FAMILY) {
            if members.contains(pid) {
                return vec![top];
            }
            family.extend(self.children.get(pid).into_iter().flatten());
            next += 1;
        }
        family
    }
}
