//! The maps. The daemon sizes `CGROUPS`, `SLOTS`, `FILTERS` and `QUEUES` when it loads the object.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::btf_maps::{HashOfMaps, Queue};
use aya_ebpf::macros::{btf_map, map};
use aya_ebpf::maps::{Array, HashMap, LruHashMap, PerCpuArray, RingBuf};
use detector_common::queue::Cell;
use detector_common::tap::RING_BYTES;
use detector_common::{Comm, NameFilter, Slot};

/// From a watched cgroup's ID to its slot. Not an LRU map, which would evict live jobs.
#[map]
pub static CGROUPS: HashMap<u64, u32> = HashMap::with_max_entries(1, 0);

/// Mapped into the daemon, so that a scan makes no system call. Slot 0 holds the node's flags and the proof.
#[map]
pub static SLOTS: Array<Slot> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
pub fn slot_at(index: u32) -> Option<&'static mut Slot> {
    // SAFETY: the lookup succeeded. Other cores write the slot too, but any one of their values will do for each field.
    SLOTS.get_ptr_mut(index).map(|slot| unsafe { &mut *slot })
}

#[map]
pub static FILTERS: Array<NameFilter> = Array::with_max_entries(1, 0);

/// From a process name to its `name_class`.
#[map]
pub static NAMES: HashMap<Comm, u32> = HashMap::with_max_entries(128, 0);

/// The paths that the node's cgroups have asked about, as hashes. One that is forgotten is new again.
#[map]
pub static PATHS: LruHashMap<u64, u8> = LruHashMap::with_max_entries(32_768, 0);

pub const CONTACT_ENTRIES: u32 = 16_384;

/// The contacts that have been sent, as hashes. One that another has replaced is only sent again.
#[map]
pub static CONTACTS: Array<u64> = Array::with_max_entries(CONTACT_ENTRIES, 0);

/// The records of all open taps.
#[map]
pub static RING: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

/// The queues of the jobs that have patterns. The daemon creates each, and chooses its size.
#[btf_map]
pub static QUEUES: HashOfMaps<u32, Queue<Cell, 1>, 1> = HashOfMaps::new();

/// Wakes the daemon when a queue has new text. Its records say nothing.
#[map]
pub static DOORBELL: RingBuf = RingBuf::with_byte_size(4096, 0);

#[map]
pub static SHORTCUTS: PerCpuArray<Shortcuts> = PerCpuArray::with_max_entries(1, 0);

/// A per-core cache, valid for one tick. Each field is one word, so preemption cannot tear it.
#[repr(C)]
pub struct Shortcuts {
    /// Cache key of a task's cgroups and the tick, with the activities that could still matter to their jobs.
    pub wanted: u64,
    /// Cache key of the last event that was handled: its kind and its process. A repeat is skipped.
    pub handled: u64,
}
