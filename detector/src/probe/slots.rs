//! The array of slots, mapped into the daemon. The table uses the jobs' slots, and the prover uses slot 0.

use std::num::NonZeroUsize;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use aya::maps::{Array, IterableMap, MapData};
use detector_common::{Comm, Slot};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use super::plain::Plain;

/// The slot that belongs to no job.
pub const NODE: u32 = 0;

pub struct Slots {
    start: NonNull<Slot>,
    bytes: NonZeroUsize,
    /// Kept open because programs that are loaded later refer to the map by its descriptor.
    array: Array<MapData, Plain<Slot>>,
}

// SAFETY: `start` points into a mapping that this owns, and is not tied to a thread.
unsafe impl Send for Slots {}
// SAFETY: the one field that two threads write, the node's flags, is changed atomically.
unsafe impl Sync for Slots {}

impl Slots {
    pub fn map(array: Array<MapData, Plain<Slot>>) -> Result<Self> {
        let bytes = NonZeroUsize::new(size_of::<Slot>() * array.len() as usize).context("there are no slots")?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new shared mapping at an address that the kernel chooses overlaps nothing.
        let mapped = unsafe { mmap(None, bytes, access, MapFlags::MAP_SHARED, array.map().fd().as_fd(), 0) };
        Ok(Self { start: mapped.context("cannot map the stamps")?.cast(), bytes, array })
    }

    pub fn get(&self, index: u32) -> *mut Slot {
        assert!(index < self.array.len());
        // SAFETY: the whole array is mapped.
        unsafe { self.start.as_ptr().add(index as usize) }
    }

    pub fn set_node_flag(&self, flag: u32, is_set: bool) {
        // SAFETY: the word is mapped and aligned, and the kernel side only reads it.
        let flags = unsafe { AtomicU32::from_ptr(&raw mut (*self.get(NODE)).flags) };
        if is_set {
            flags.fetch_or(flag, Ordering::SeqCst);
        } else {
            flags.fetch_and(!flag, Ordering::SeqCst);
        }
    }

    pub fn name_prover(&self, name: Comm) {
        // SAFETY: the slot is mapped, and the kernel side only reads this field of it.
        unsafe { (&raw mut (*self.get(NODE)).last.comm).write_volatile(name) };
    }

    /// Returns and clears the activity bits that accumulate in the self-test's and the proof's slots.
    pub fn take_activity(&self, index: u32) -> u32 {
        // SAFETY: the word is mapped and aligned, and the kernel side writes it whole.
        unsafe { AtomicU32::from_ptr(&raw mut (*self.get(index)).last.activity) }.swap(0, Ordering::SeqCst)
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `map`, and no pointer into it is kept.
        let _ = unsafe { munmap(self.start.cast(), self.bytes.get()) };
    }
}
