//! The daemon's side of the queues that hold the text of jobs with patterns: creates, reads and removes them.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use aya::maps::{HashOfMaps, Map, MapData, MapError, Queue, RingBuf};
use detector_common::queue::{Cell, QUEUES_PER_JOB, Queues};
use detector_core::MonotonicTime;

use super::plain::Plain;
use super::slots::Slots;

/// How many jobs may have queues of how many cells. A cell takes 80 bytes of the kernel's memory, used or not. A job gets
/// the largest size that is left. The first two hold a write of 4 MiB, and the last one of 64 KiB. All of them take
/// 1.24 GiB, which the limit on the service's memory has room for.
const SIZES: [(usize, u32); 4] = [(4, 196_608), (12, 81_920), (112, 4096), (3968, 1536)];

/// After this many cells during one overwrite, its writer must have been preempted.
const MAX_POPS_PER_OVERWRITE: u32 = 8;

type CellQueue = Queue<MapData, Plain<Cell>>;
type QueueMap = HashOfMaps<MapData, u32, CellQueue>;

/// The queues of all jobs.
pub struct QueueTable {
    map: MapData,
    /// By the index of the job's slot.
    jobs: HashMap<u32, Entry>,
    /// Keys are not reused, so a removal that is late cannot hit another job.
    last_key: u32,
}

struct Entry {
    key: u32,
    cells: u32,
    reader: Option<QueueReader>,
}

impl QueueTable {
    pub fn new(map: Map) -> anyhow::Result<Self> {
        let Map::HashOfMaps(map) = map else { anyhow::bail!("the map of queues is of another type") };
        Ok(Self { map, jobs: HashMap::new(), last_key: 0 })
    }

    /// Does nothing if the job has its queues.
    pub fn create(&mut self, slots: &Arc<Slots>, index: u32) -> Result<(), MapError> {
        if self.jobs.contains_key(&index) {
            return Ok(());
        }
        let is_left = |&(jobs, cells): &(usize, u32)| self.jobs.values().filter(|it| it.cells == cells).count() < jobs;
        let all_taken =
            || io::Error::other(format!("{} jobs on this node have patterns, which is the limit", self.jobs.len()));
        let (_, cells) = SIZES.into_iter().find(is_left).ok_or_else(all_taken)?;
        self.last_key = self.last_key.wrapping_add(QUEUES_PER_JOB as u32);
        let key = self.last_key;
        let queues = match self.create_queues(key, cells) {
            Ok(queues) => queues,
            Err(error) => {
                self.remove_keys(key);
                return Err(error);
            }
        };
        let reader = QueueReader { slots: slots.clone(), index, queues };
        // SAFETY: the slot is mapped, and the probes only read this field.
        unsafe { (&raw mut (*shared(slots, index)).key).write_volatile(key) };
        self.jobs.insert(index, Entry { key, cells, reader: Some(reader) });
        Ok(())
    }

    fn create_queues(&self, key: u32, cells: u32) -> Result<[OpenQueue; QUEUES_PER_JOB], MapError> {
        Ok([self.create_queue(key, cells)?, self.create_queue(key + 1, cells)?])
    }

    /// A change to a map of maps takes effect at once, but the call then waits tens of milliseconds for all running
    /// programs. The engine cannot wait that long for each job, so the call is left to a thread.
    fn create_queue(&self, key: u32, cells: u32) -> Result<OpenQueue, MapError> {
        let (queue, mut map) = (CellQueue::create(cells, 0)?, self.open()?);
        let insertion = std::thread::Builder::new().spawn(move || map.insert(key, &queue, 0))?;
        let map = self.open()?;
        while !insertion.is_finished() {
            if let Ok(queue) = map.get(&key, 0) {
                return Ok(OpenQueue::new(queue));
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        insertion.join().expect("a panic ends the daemon")?;
        map.get(&key, 0).map(OpenQueue::new)
    }

    /// There is one reader for each job.
    pub fn take_reader(&mut self, index: u32) -> Option<QueueReader> {
        self.jobs.get_mut(&index)?.reader.take()
    }

    /// The memory is freed once the job's reader has been dropped too.
    pub fn remove(&mut self, index: u32) {
        if let Some(entry) = self.jobs.remove(&index) {
            self.remove_keys(entry.key);
        }
    }

    fn remove_keys(&self, key: u32) {
        let started = self.open().and_then(|mut map| {
            // A key is missing only if its queue could not be created.
            let remove = move || (key..).take(QUEUES_PER_JOB).for_each(|key| _ = map.remove(&key));
            Ok(std::thread::Builder::new().spawn(remove)?)
        });
        if let Err(error) = started {
            tracing::warn!("cannot free the memory for a job's text: {error}");
        }
    }

    fn open(&self) -> Result<QueueMap, MapError> {
        Map::HashOfMaps(MapData::from_fd(self.map.fd().as_fd().try_clone_to_owned()?)?).try_into()
    }
}

fn shared(slots: &Slots, index: u32) -> *mut Queues {
    slots.get(index).wrapping_byte_add(std::mem::offset_of!(detector_common::Slot, queues)).cast()
}

/// Reads one job's queues. It must not be used once the slot has gone to another job.
pub struct QueueReader {
    slots: Arc<Slots>,
    index: u32,
    queues: [OpenQueue; QUEUES_PER_JOB],
}

struct OpenQueue {
    cells: CellQueue,
    /// The count of overwrites that had ended before the last pop. Any other may have taken the cell after that one.
    ended_before: u32,
    /// The count of overwrites that had begun after the last pop, and how many pops have seen it unchanged.
    begun_after: u32,
    pops_during_overwrite: u32,
}

impl OpenQueue {
    fn new(cells: CellQueue) -> Self {
        Self { cells, ended_before: 0, begun_after: 0, pops_during_overwrite: 0 }
    }
}

pub enum Popped {
    Cell {
        cell: Cell,
        follows_loss: bool,
    },
    Empty,
    /// Try again later.
    Busy,
}

impl QueueReader {
    pub fn pop(&mut self, which: usize) -> Popped {
        let shared = shared(&self.slots, self.index);
        // SAFETY: the slot is mapped for as long as `slots` lives. The words are aligned, and changed atomically.
        let (begun, ended) = unsafe {
            let state = &raw mut (*shared).states[which];
            (
                AtomicU32::from_ptr(&raw mut (*state).overwrites_begun),
                AtomicU32::from_ptr(&raw mut (*state).overwrites_ended),
            )
        };
        let queue = &mut self.queues[which];
        let ended_before = ended.load(SeqCst);
        if ended_before == queue.begun_after || begun.load(SeqCst) != queue.begun_after {
            queue.pops_during_overwrite = 0;
        } else if queue.pops_during_overwrite == MAX_POPS_PER_OVERWRITE {
            // Every cell would seem to follow a loss.
            return Popped::Busy;
        } else {
            queue.pops_during_overwrite += 1;
        }
        let popped = queue.cells.pop(0);
        queue.begun_after = begun.load(SeqCst);
        let popped = match popped {
            Ok(Plain(cell)) => Popped::Cell { cell, follows_loss: queue.begun_after != queue.ended_before },
            Err(MapError::ElementNotFound) => Popped::Empty,
            // The kernel gives up on a lock that is held for too long.
            Err(_) => return Popped::Busy,
        };
        queue.ended_before = ended_before;
        popped
    }

    /// Whether text has been queued since the last call. Once this has been called, new text rings the doorbell.
    pub fn take_has_text(&self) -> bool {
        // SAFETY: the slot is mapped, and the probes write this aligned word whole.
        let has_text = unsafe { AtomicU32::from_ptr(&raw mut (*shared(&self.slots, self.index)).has_text) };
        // Load before swapping, because a write would take the cache line away from the job's cores.
        has_text.load(SeqCst) != 0 && has_text.swap(0, SeqCst) != 0
    }
}

/// The job's last write that may have been text, and that the probes did not queue whole.
pub(super) fn last_unread(slots: &Slots, index: u32) -> MonotonicTime {
    // SAFETY: the slot is mapped, and the probes write this aligned word whole.
    MonotonicTime(unsafe { AtomicU64::from_ptr(&raw mut (*shared(slots, index)).unread_ns) }.load(SeqCst))
}

/// It becomes readable when some job has new text.
pub struct Doorbell(pub(super) RingBuf<MapData>);

impl Doorbell {
    pub fn clear(&mut self) {
        while self.0.next().is_some() {}
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
