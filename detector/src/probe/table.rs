//! The daemon's side of the maps: gives each job a slot, ties cgroups to slots, and reads the stamps.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, MapData, MapError};
use detector_client::policy::{Policy, Source};
use detector_client::protocol::{Failure, LastIo};
use detector_common::{Comm, FREEZER_KEY_BIT, NameFilter, Slot, Stamp, Verb, activity, name_class, slot_flag};
use detector_core::{MonotonicTime, Stamps};
use nix::errno::Errno;

use super::filtering::Filtering;
use super::names::{self, DEFAULT_IGNORE, OWN_PROCESSES};
use super::plain::Plain;
use super::queues::{Doorbell, QueueReader, QueueTable};
use super::slots::Slots;
use super::tap::{Ring, Rings, Tap, name_in};
use crate::cgroup::{Identity, Version};
use crate::limits::Account;

/// Distinct pairs of `ignore` and `target` lists on one node. Jobs with the same lists share a filter.
pub const MAX_FILTERS: u32 = 256;
/// The limit for one user. All users together may take half of `MAX_FILTERS`.
const MAX_FILTERS_PER_USER: usize = 16;

const SOURCES: [(Source, u32, &str); 9] = [
    (Source::Write, activity::WRITE, "write"),
    (Source::Stdout, activity::STDOUT, "stdout"),
    (Source::Stderr, activity::STDERR, "stderr"),
    (Source::Read, activity::READ, "read"),
    (Source::Meta, activity::META, "meta"),
    (Source::NetSend, activity::NET_SEND, "net"),
    (Source::NetReceive, activity::NET_RECEIVE, "net"),
    (Source::IpcSend, activity::IPC_SEND, "ipc"),
    (Source::IpcReceive, activity::IPC_RECEIVE, "ipc"),
];

#[derive(Debug, thiserror::Error)]
pub enum TableError {
    #[error("this node already watches {0} jobs, which is its limit: unwatch some, or raise limits.max-jobs")]
    Full(u32),
    #[error("the jobs on this node have too many different ignore and target lists: use one that another job has")]
    NoFilterLeft,
    #[error(
        "your jobs on this node have {MAX_FILTERS_PER_USER} different ignore and target lists, which is the limit: use one of those"
    )]
    NoFilterLeftForUser,
    #[error(
        "the ignore and target globs are too long together: there is room for 12 of 15 characters, 20 of 10 or 36 of 5. \
         Shorten them, or cover several names with one *, which takes no room"
    )]
    GlobsTooLong,
    #[error("this site does not let iostall read what jobs write (read-output = false): leave out progress and fatal")]
    OutputHidden,
    #[error("there is no memory for the text that progress and fatal are matched against: {0}")]
    NoQueues(MapError),
    #[error("cannot update the eBPF map: {0}")]
    Map(#[from] MapError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotId(u32);

type Globs = (Vec<String>, Vec<String>);

#[derive(Clone)]
struct Compiled {
    index: u32,
    filter: Arc<NameFilter>,
    user: Option<Account>,
}

/// What the probes have to be told of a job's processes, since they know only short names.
#[derive(Clone, Default, PartialEq)]
pub struct FoundInJob {
    /// Globs for the short names of processes that match `target` only by their program or script.
    pub more_targets: Vec<String>,
    pub has_relay: bool,
}

/// A copy of a slot.
pub struct Recorded(Slot);

pub struct Table {
    cgroups: aya::maps::HashMap<MapData, u64, u32>,
    filters: Array<MapData, Plain<NameFilter>>,
    slots: Arc<Slots>,
    rings: Option<Rings>,
    queues: QueueTable,
    reads_output: bool,
    capacity: u32,
    /// Free slots, reused oldest first, so that a late stamp for a job that has gone does not land on a new one.
    free: VecDeque<u32>,
    /// A filter is in use while a job holds its `Filtering`.
    compiled: HashMap<Globs, Compiled>,
    name_classes: aya::maps::HashMap<MapData, Comm, u32>,
    never_progress: Arc<Vec<&'static str>>,
}

/// Whether a policy's `ignore` and `target` globs fit the kernel side's filter.
pub fn check_globs(policy: &Policy) -> Result<(), TableError> {
    names::compile(&policy.ignore, &policy.target).map(drop).ok_or(TableError::GlobsTooLong)
}

impl Table {
    pub(super) fn take_from(ebpf: &mut Ebpf, capacity: u32) -> Result<Self> {
        let mut take = |name: &str| ebpf.take_map(name).with_context(|| format!("the object has no map {name}"));
        let mut classes: aya::maps::HashMap<_, Comm, u32> = take("NAMES")?.try_into()?;
        let lists =
            [(&DEFAULT_IGNORE[..], name_class::IGNORED_BY_DEFAULT), (&OWN_PROCESSES, name_class::NEVER_PROGRESS)];
        for (list, class) in lists {
            list.iter().try_for_each(|name| classes.insert(names::comm(name), class, 0))?;
        }
        for name in &crate::frameworks::known().rendezvous {
            classes.insert(names::comm(name), name_class::RENDEZVOUS, 0)?;
        }
        Ok(Self {
            cgroups: take("CGROUPS")?.try_into()?,
            filters: take("FILTERS")?.try_into()?,
            slots: Slots::map(take("SLOTS")?.try_into()?)?.into(),
            rings: Some(Rings {
                events: Ring(take("RING")?.try_into()?),
                doorbell: Doorbell(take("DOORBELL")?.try_into()?),
            }),
            queues: QueueTable::new(take("QUEUES")?)?,
            reads_output: true,
            capacity,
            free: (1..=capacity).collect(),
            compiled: HashMap::new(),
            name_classes: classes,
            never_progress: Arc::new(OWN_PROCESSES.into()),
        })
    }

    /// From now on, the I/O of a process with this name is no job's progress.
    pub fn never_count(&mut self, name: &'static str) -> Result<(), TableError> {
        Arc::make_mut(&mut self.never_progress).push(name);
        Ok(self.name_classes.insert(names::comm(name), name_class::NEVER_PROGRESS, 0)?)
    }

    /// Each ring has one reader.
    pub fn take_ring(&mut self) -> Option<Rings> {
        self.rings.take()
    }

    /// The reader of a job's text. It can be taken once, after `configure` has given the job a pattern.
    pub fn take_queue_reader(&mut self, id: SlotId) -> Option<QueueReader> {
        self.queues.take_reader(id.0)
    }

    /// For the jobs that are configured from now on, no text leaves the kernel.
    pub fn hide_output(&mut self) {
        self.reads_output = false;
    }

    pub fn tap(&self, id: SlotId) -> Tap {
        Tap { slots: self.slots.clone(), index: id.0 }
    }

    fn slot(&self, id: SlotId) -> *mut Slot {
        self.slots.get(id.0)
    }

    pub(super) fn slots(&self) -> &Arc<Slots> {
        &self.slots
    }

    pub fn allocate(&mut self) -> Result<SlotId, TableError> {
        let id = SlotId(self.free.pop_front().ok_or(TableError::Full(self.capacity))?);
        // SAFETY: the slot is mapped, and no cgroup leads to it.
        unsafe { self.slot(id).write_volatile(Slot::default()) };
        Ok(id)
    }

    pub fn release(&mut self, id: SlotId) {
        self.queues.remove(id.0);
        self.free.push_back(id.0);
    }

    pub fn bind(&mut self, cgroup: Identity, id: SlotId) -> Result<(), TableError> {
        if cgroup.version == Version::V1Freezer {
            self.slots.set_node_flag(slot_flag::WATCHES_FREEZER, true);
        }
        Ok(self.cgroups.insert(key(cgroup), id.0, 0)?)
    }

    pub fn unbind(&mut self, cgroup: Identity) -> Result<(), TableError> {
        Ok(self.cgroups.remove(&key(cgroup))?)
    }

    /// Tells the kernel side what counts for a job. A new filter counts against the limit of `user`.
    pub fn configure(
        &mut self,
        id: SlotId,
        policy: &Policy,
        found: &FoundInJob,
        pid_namespace: Option<u32>,
        user: Option<Account>,
    ) -> Result<Filtering, TableError> {
        if policy.has_patterns() && !self.reads_output {
            return Err(TableError::OutputHidden);
        }
        let has_target = !policy.target.is_empty();
        let globs = (policy.ignore.clone(), [policy.target.as_slice(), &found.more_targets].concat());
        let filter = (has_target || !globs.0.is_empty()).then(|| self.filter(globs, user)).transpose()?;
        if policy.has_patterns() {
            self.queues.create(&self.slots, id.0).map_err(TableError::NoQueues)?;
        }
        let counts = SOURCES.iter().filter(|(source, ..)| policy.count.contains(*source)).map(|(_, bit, _)| bit).sum();
        let flag = |set: bool, flag: u32| if set { flag } else { 0 };
        let flags = flag(policy.default_ignore, slot_flag::USE_DEFAULT_IGNORE)
            | flag(has_target, slot_flag::HAS_TARGET)
            | flag(policy.launch_timeout.is_some(), slot_flag::AWAITS_OUTPUT)
            | flag(policy.has_patterns(), slot_flag::MATCHES_LINES)
            | flag(found.has_relay && policy.count.contains(Source::Stdout), slot_flag::HAS_RELAY)
            | flag(!self.reads_output, slot_flag::HIDES_TEXT);
        self.set(id, counts, flags, filter.as_ref().map_or(0, |it| it.index));
        let pid_namespace = pid_namespace.filter(|_| policy.default_ignore);
        // SAFETY: the slot is mapped, and the kernel side only reads this field.
        unsafe { (&raw mut (*self.slot(id)).pid_namespace).write_volatile(pid_namespace.unwrap_or(0)) };
        Ok(Filtering::new(policy, filter.map(|it| it.filter), self.never_progress.clone(), pid_namespace.is_some()))
    }

    pub(super) fn set(&mut self, id: SlotId, counts: u32, flags: u32, filter: u32) {
        let slot = self.slot(id);
        // SAFETY: the slot is mapped, and the kernel side only reads these fields.
        unsafe {
            (&raw mut (*slot).counts).write_volatile(counts);
            (&raw mut (*slot).filter).write_volatile(filter);
            (&raw mut (*slot).flags).write_volatile(flags);
        }
        self.forget_target(id);
    }

    pub fn forget_target(&mut self, id: SlotId) {
        // SAFETY: the slot is mapped, and the kernel side only ever sets this field.
        unsafe { (&raw mut (*self.slot(id)).target_seen).write_volatile(0) };
    }

    fn filter(&mut self, globs: Globs, user: Option<Account>) -> Result<Compiled, TableError> {
        if let Some(found) = self.compiled.get(&globs) {
            return Ok(found.clone());
        }
        let filter: Arc<NameFilter> = names::compile(&globs.0, &globs.1).ok_or(TableError::GlobsTooLong)?.into();
        self.compiled.retain(|_, it| Arc::strong_count(&it.filter) > 1);
        if user.is_some() && self.compiled.values().filter(|it| it.user == user).count() >= MAX_FILTERS_PER_USER {
            return Err(TableError::NoFilterLeftForUser);
        }
        let last = if user.is_some() { MAX_FILTERS / 2 } else { MAX_FILTERS };
        let is_free = |index: &u32| self.compiled.values().all(|it| it.index != *index);
        let index = (1..=last).find(is_free).ok_or(TableError::NoFilterLeft)?;
        self.filters.set(index, Plain(*filter), 0)?;
        Ok(self.compiled.entry(globs).or_insert(Compiled { index, filter, user }).clone())
    }

    /// What has happened since the last call. What is new or matches is not known here.
    pub fn observe(&mut self, id: SlotId) -> Stamps {
        let slot = self.slot(id);
        // SAFETY: the slot is mapped, and the kernel side writes each of these aligned words whole.
        unsafe {
            let first = AtomicU64::from_ptr(&raw mut (*slot).first_ns);
            // Load before swapping, because a write would take the cache line away from the job's cores.
            let first = if first.load(Ordering::Relaxed) == 0 { 0 } else { first.swap(0, Ordering::Relaxed) };
            Stamps {
                first_progress: stamp_time(first),
                last_progress: stamp_time((&raw const (*slot).last.ns).read_volatile()),
                resumed: stamp_time((&raw const (*slot).resumed_ns).read_volatile()),
                has_output: (&raw const (*slot).output_ns).read_volatile() != 0,
                target_seen: (&raw const (*slot).target_seen).read_volatile() != 0,
                ..Stamps::default()
            }
        }
    }

    pub fn recorded(&self, id: SlotId) -> Recorded {
        // SAFETY: the slot is mapped and holds only integers. A copy torn by a new stamp may mix two names, no more.
        Recorded(unsafe { self.slot(id).read_volatile() })
    }

    /// Returns and clears the activity bits that accumulate in the self-test's slot.
    pub(super) fn take_activity(&mut self, id: SlotId) -> u32 {
        self.slots.take_activity(id.0)
    }
}

impl Recorded {
    pub fn last_io(&self) -> Option<StampedIo> {
        let Stamp { ns, pid, activity, comm } = self.0.last;
        Some(StampedIo { at: stamp_time(ns)?, pid, activity, comm: name_in(&comm), file: name_in(&self.0.tap.file) })
    }

    pub fn last_failure(&self, now: MonotonicTime) -> Option<Failure> {
        let failure = self.0.failure;
        let calls = [(Verb::Read, "read"), (Verb::Write, "write"), (Verb::Copy, "copy"), (Verb::Sync, "sync")];
        Some(Failure {
            seconds_ago: now.since(stamp_time(failure.ns)?).as_secs_f64(),
            call: calls.iter().find(|(verb, _)| *verb as u16 == failure.verb)?.1.to_owned(),
            errno: failure.errno.into(),
            error: Errno::from_raw(failure.errno.into()).to_string(),
            pid: failure.pid,
            comm: name_in(&failure.comm),
            script: None,
        })
    }
}

/// One event of a job's.
#[derive(Clone)]
pub struct StampedIo {
    pub at: MonotonicTime,
    pub pid: u32,
    pub activity: u32,
    pub comm: String,
    /// Empty if it has no name.
    pub file: String,
}

impl StampedIo {
    pub fn describe(self, script: Option<String>, now: MonotonicTime) -> Option<LastIo> {
        let (.., source) = SOURCES.iter().find(|(_, bit, _)| self.activity & bit != 0)?;
        let (file, seconds_ago) = (Some(self.file).filter(|it| !it.is_empty()), now.since(self.at).as_secs_f64());
        Some(LastIo { source: (*source).to_owned(), file, pid: self.pid, comm: self.comm, script, seconds_ago })
    }
}

fn key(cgroup: Identity) -> u64 {
    if cgroup.version == Version::V1Freezer { cgroup.id | FREEZER_KEY_BIT } else { cgroup.id }
}

fn stamp_time(ns: u64) -> Option<MonotonicTime> {
    (ns != 0).then_some(MonotonicTime(ns))
}
