//! Probes: the raw tracepoints `writeback_dirty_folio` and `mm_filemap_add_to_page_cache`, for I/O through `mmap`.
//!
//! Both also fire inside `read` and `write`, even ones that then fail, so only files that are mapped count here.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use detector_common::activity::{READ, WRITE};

use crate::event::{Event, observe};
use crate::kernel::{LAYOUT, at, pointer, read, supplied};
use crate::tap;
use crate::tap::budget::NOT_TEXT;

#[raw_tracepoint]
fn page_dirtied(context: RawTracePointContext) {
    let describe = || {
        let mapping: u64 = context.arg(1);
        let mapped_for_writing = read::<i32>(at!(mapping, mapping_writable_areas)) > 0;
        Event::done(if mapped_for_writing && !is_jvm_counters(mapping) { WRITE } else { 0 })
    };
    observe(0, describe, |subscribers| tap::opaque(subscribers, 0, 0, NOT_TEXT));
}

#[raw_tracepoint]
fn page_loaded(context: RawTracePointContext) {
    let describe = || {
        let mapping = pointer(at!(context.arg::<u64>(0), folio_mapping));
        let mapped = pointer(at!(mapping, mapping_areas)) != 0;
        Event::done(if mapped && !is_jvm_counters(mapping) { READ } else { 0 })
    };
    observe(0, describe, |subscribers| tap::opaque(subscribers, 0, 0, NOT_TEXT));
}

/// A JVM updates `/tmp/hsperfdata_USER/PID` many times a second, also when it is deadlocked.
#[inline(always)]
fn is_jvm_counters(mapping: u64) -> bool {
    let alias = pointer(at!(pointer(at!(mapping, mapping_inode)), inode_first_alias));
    let dentry = alias.wrapping_sub(u64::from(supplied(&LAYOUT.dentry_alias)));
    let directory_name = pointer(at!(pointer(at!(dentry, dentry_parent)), dentry_name));
    read::<u64>(directory_name) == u64::from_ne_bytes(*b"hsperfda")
        && read::<u32>(directory_name + 7) == u32::from_ne_bytes(*b"ata_")
}
