//! The daemon's side of the taps: opens and closes each job's, and reads the ring that all of them write to.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use aya::maps::{MapData, RingBuf};
use detector_common::tap::{self, Header};
use detector_core::MonotonicTime;

use super::queues::{self, Doorbell};
use super::slots::Slots;

/// For all jobs, so that one does not inherit the contacts of the job that had its slot.
static PERIODS: AtomicU32 = AtomicU32::new(1);

/// Any thread may use it. It must not be used once its slot has gone to another job.
#[derive(Clone)]
pub struct Tap {
    pub(super) slots: Arc<Slots>,
    pub(super) index: u32,
}

/// A field of the slot's `Tap`, as an atomic of this type.
macro_rules! field {
    ($tap:expr, $atomic:ident, $($field:tt)+) => {
        // SAFETY: the slot is mapped for as long as `slots` lives. The word is aligned, and the probes write it whole.
        unsafe { $atomic::from_ptr(&raw mut (*$tap.fields()).$($field)+) }
    };
}

impl Tap {
    fn fields(&self) -> *mut tap::Tap {
        self.slots.get(self.index).wrapping_byte_add(std::mem::offset_of!(detector_common::Slot, tap)).cast()
    }

    /// The number by which records name the job.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The activity bits that count as the job's progress.
    pub fn counts(&self) -> u32 {
        // SAFETY: the slot is mapped, and only the daemon writes this field.
        unsafe { (&raw const (*self.slots.get(self.index)).counts).read_volatile() }
    }

    /// Asks for the events with these activity bits, and gives each budget this many bytes. With no bits it closes.
    pub fn set(&self, listens: u32, budget: u32) {
        self.refill();
        field!(self, AtomicU32, listens).store(listens, Relaxed);
        field!(self, AtomicU32, allowed).store(if listens == 0 { 0 } else { budget }, Relaxed);
    }

    pub fn refill(&self) {
        for spent in [field!(self, AtomicU32, spent[0]), field!(self, AtomicU32, spent[1])] {
            // Load before storing, because a write would take the cache line away from the job's cores.
            if spent.load(Relaxed) != 0 {
                spent.store(0, Relaxed);
            }
        }
    }

    /// The last counted I/O that the probes could not describe.
    pub fn last_opaque(&self) -> MonotonicTime {
        MonotonicTime(field!(self, AtomicU64, opaque_ns).load(Relaxed))
    }

    /// The last write that may have been text, and was not queued whole for the job's patterns.
    pub fn last_unread(&self) -> MonotonicTime {
        queues::last_unread(&self.slots, self.index)
    }

    /// Counts the job's traffic on sockets and pipes from zero. At the limit the probes stop, which bounds their cost.
    /// Meanwhile they send each of its contacts once.
    pub fn meter_traffic(&self, limit: u64) {
        field!(self, AtomicU32, period).store(PERIODS.fetch_add(1, Relaxed), Relaxed);
        field!(self, AtomicU64, traffic[0]).store(0, Relaxed);
        field!(self, AtomicU64, traffic[1]).store(0, Relaxed);
        field!(self, AtomicU64, traffic_limit).store(limit, Relaxed);
    }

    pub fn stop_metering(&self) {
        if field!(self, AtomicU64, traffic_limit).load(Relaxed) != 0 {
            self.meter_traffic(0);
        }
    }

    /// The bytes sent, and those received.
    pub fn traffic(&self) -> [u64; 2] {
        [field!(self, AtomicU64, traffic[0]).load(Relaxed), field!(self, AtomicU64, traffic[1]).load(Relaxed)]
    }

    /// Whether a contact has not fitted in the ring.
    pub fn has_lost_contact(&self) -> bool {
        field!(self, AtomicU32, lost_contact).load(Relaxed) != 0
    }

    pub fn forget_lost_contact(&self) {
        field!(self, AtomicU32, lost_contact).store(0, Relaxed);
    }

    /// The last output that a relay has sent.
    pub fn last_relayed(&self) -> MonotonicTime {
        MonotonicTime(field!(self, AtomicU64, relayed_ns).load(Relaxed))
    }
}

/// What the probes send to the daemon by.
pub struct Rings {
    pub events: Ring,
    pub doorbell: Doorbell,
}

pub struct Ring(pub(super) RingBuf<MapData>);

impl Ring {
    /// Passes the next record's header and payload to `take`. Returns false if there is none.
    pub fn next(&mut self, take: impl FnOnce(&Header, &[u8])) -> bool {
        let Some(record) = self.0.next() else { return false };
        if let Some((header, payload)) = record.split_at_checked(size_of::<Header>()) {
            // SAFETY: these are as many bytes as a header has, and it holds only integers.
            let header = unsafe { header.as_ptr().cast::<Header>().read_unaligned() };
            take(&header, payload.get(..usize::from(header.length)).unwrap_or_default());
        }
        true
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The text up to the first zero.
pub fn name_in(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
