//! Probes: the raw tracepoints `writeback_dirty_folio` and `mm_filemap_add_to_page_cache`, for I/O through `mmap`.
//!
//! Both also fire inside `read` and `write`, even ones that then fail, so only files that are mapped count here.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use detector_common::activity::{READ, WRITE};

use crate::event::{Event, observe};
use crate::kernel::{at, pointer, read};
use crate::tap;

#[raw_tracepoint]
fn page_dirtied(context: RawTracePointContext) {
    let mapping: u64 = context.arg(1);
    let describe = || {
        let mapped_for_writing = read::<i32>(at!(mapping, mapping_writable_areas)) > 0;
        Event::done(if mapped_for_writing && !is_jvm_counters(mapping) { WRITE } else { 0 })
    };
    observe(0, describe, |subscribers| tap::mapped(subscribers, entry_of(mapping)));
}

#[raw_tracepoint]
fn page_loaded(context: RawTracePointContext) {
    let mapping = || pointer(at!(context.arg::<u64>(0), folio_mapping));
    let describe = || {
        let mapping = mapping();
        let mapped = pointer(at!(mapping, mapping_areas)) != 0;
        Event::done(if mapped && !is_jvm_counters(mapping) { READ } else { 0 })
    };
    observe(0, describe, |subscribers| tap::mapped(subscribers, entry_of(mapping())));
}

#[inline(always)]
fn entry_of(mapping: u64) -> u64 {
    tap::entry_of(pointer(at!(mapping, mapping_inode)))
}

/// A JVM updates `/tmp/hsperfdata_USER/PID` many times a second, also when it is deadlocked.
#[inline(always)]
fn is_jvm_counters(mapping: u64) -> bool {
    let directory_name = pointer(at!(pointer(at!(entry_of(mapping), dentry_parent)), dentry_name));
    read::<u64>(directory_name) == u64::from_ne_bytes(*b"hsperfda")
        && read::<u32>(directory_name + 7) == u32::from_ne_bytes(*b"ata_")
}
