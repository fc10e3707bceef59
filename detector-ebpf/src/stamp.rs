//! Records an event in the slots of its jobs, at most about once a tick.

use core::ffi::c_void;

use aya_ebpf::helpers::{bpf_get_current_comm, bpf_get_current_pid_tgid};
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::{info, warn};
use detector_common::{Comm, Slot, Verb, activity, name_class, slot_flag};

use crate::jobs::Jobs;
use crate::kernel::{at, current_task, now_ns, pointer, process_name, tick};
use crate::maps::{FILTERS, HEALTH, NAMES, SHORTCUTS};

/// Odd, with well-spread bits: a product with it differs in all of its bits when the factor changes.
const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
const MAX_ERRNO: i64 = 4095;
const EINTR: i64 = 4;
const EAGAIN: i64 = 11;
/// This and the codes above it tell the kernel to restart a call. No program sees them.
const ERESTARTSYS: i64 = 512;

/// What a hook found out about its event.
#[derive(Clone, Copy)]
pub struct Event {
    pub activity: u32,
    /// For a call that failed, `verb << 16 | errno`. Else zero.
    failure: u32,
}

impl Event {
    pub const NOTHING: Self = Self::done(0);

    pub const fn done(activity: u32) -> Self {
        Self { activity, failure: 0 }
    }

    /// A call that returns how much it moved. `activity` is only worked out if it matters.
    #[inline(always)]
    pub fn moved(result: i64, verb: Verb, activity: impl FnOnce() -> u32) -> Self {
        if result == 0 || result == -EINTR || result == -EAGAIN || result <= -ERESTARTSYS {
            return Self::NOTHING;
        }
        let failure = if result < 0 { ((verb as u32) << 16) | (-result) as u32 } else { 0 };
        Self { activity: activity(), failure }
    }

    /// A call that returns zero when it has worked.
    #[inline(always)]
    pub fn finished(result: i64, verb: Verb, activity: impl FnOnce() -> u32) -> Self {
        Self::moved(if result == 0 { 1 } else { result }, verb, activity)
    }
}

#[inline(always)]
pub fn is_error(result: i64) -> bool {
    (-MAX_ERRNO..0).contains(&result)
}

/// Every hook's frame. Most events end at its one comparison, before `describe` has looked at anything.
#[inline(always)]
pub fn observe(context: *mut c_void, result: i64, describe: impl FnOnce() -> Event) {
    let Some(shortcuts) = SHORTCUTS.get_ptr_mut(0) else { return };
    let css_set = pointer(at!(current_task(), task_cgroups));
    // SAFETY: the lookup succeeded.
    if unsafe { (*shortcuts).settled } == settled_token(css_set, tick()) && result >= 0 {
        return;
    }
    let event = describe();
    if event.activity != 0 {
        record(context, css_set, event.activity, event.failure);
    }
}

#[inline(always)]
fn settled_token(css_set: u64, tick: u64) -> u64 {
    css_set ^ tick.wrapping_mul(MIX)
}

/// Covers everything that decides whether an event counts, so one that does not cannot stand for one that does.
#[inline(always)]
fn handled_token(settled: u64, pid: u32, activity: u32, failure: u32) -> u64 {
    let name = u128::from_ne_bytes(bpf_get_current_comm().unwrap_or_default());
    let mut token = settled;
    for word in [u64::from(pid), (u64::from(activity) << 32) | u64::from(failure), name as u64, (name >> 64) as u64] {
        token = (token ^ word).wrapping_mul(MIX).rotate_left(32);
    }
    token
}

/// An event with its cause, ready for any number of slots.
#[repr(C)]
struct Record {
    name: Comm,
    tick: u64,
    ns: u64,
    pid: u32,
    activity: u32,
    failure: u32,
    name_class: u32,
}

// What `stamp` reports.
const UNSETTLED: u32 = 1;
const FIRST_OF_SELF_TEST: u32 = 2;

#[inline(never)]
fn record(context: *mut c_void, css_set: u64, activity: u32, failure: u32) {
    let Some(shortcuts) = SHORTCUTS.get_ptr_mut(0) else { return };
    // SAFETY: the lookup succeeded, and each field is read or written as one word.
    let shortcuts = unsafe { &mut *shortcuts };
    let tick = tick();
    let pid = (bpf_get_current_pid_tgid() >> 32) as u32;
    let settled = settled_token(css_set, tick);
    let handled = handled_token(settled, pid, activity, failure);
    if shortcuts.handled == handled {
        return;
    }
    shortcuts.handled = handled;

    let mut jobs = Jobs::default();
    jobs.add_task(css_set);
    if jobs.is_empty() {
        shortcuts.settled = settled;
        return;
    }

    let mut record = Record { name: [0; 16], tick, ns: now_ns(), pid, activity, failure, name_class: 0 };
    process_name(&mut record.name);
    // SAFETY: the pointer comes from a lookup that succeeded.
    record.name_class = NAMES.get_ptr(record.name).map_or(0, |class| unsafe { *class });
    let mut outcome = 0;
    jobs.for_each(|slot| outcome |= stamp(slot, &record));

    if outcome & UNSETTLED == 0 {
        shortcuts.settled = settled;
    }
    if outcome & FIRST_OF_SELF_TEST != 0 || jobs.overflowed() {
        log(context, pid, jobs.overflowed());
    }
}

#[inline(never)]
fn stamp(slot: &mut Slot, record: &Record) -> u32 {
    if slot.flags & slot_flag::SELF_TEST != 0 {
        let first = slot.output_ns == 0;
        slot.output_ns = record.ns;
        slot.last.activity |= if record.failure == 0 { record.activity } else { 0 };
        return UNSETTLED | if first { FIRST_OF_SELF_TEST } else { 0 };
    }
    if process_counts(slot, record) {
        if record.failure != 0 {
            stamp_failure(slot, record);
        } else {
            stamp_progress(slot, record);
        }
    }
    let awaits_output = slot.flags & slot_flag::AWAITS_OUTPUT != 0 && slot.output_ns == 0;
    if slot.tick != record.tick || awaits_output { UNSETTLED } else { 0 }
}

#[inline(always)]
fn stamp_progress(slot: &mut Slot, record: &Record) {
    if record.activity & activity::OUTPUT != 0 && slot.output_ns == 0 {
        slot.output_ns = record.ns;
    }
    let counted = record.activity & slot.counts;
    if counted == 0 || slot.tick == record.tick {
        return;
    }
    slot.tick = record.tick;
    slot.last.ns = record.ns;
    slot.last.pid = record.pid;
    slot.last.activity = counted;
    slot.last.comm = record.name;
    if slot.first_ns == 0 {
        slot.first_ns = record.ns;
    }
}

#[inline(always)]
fn stamp_failure(slot: &mut Slot, record: &Record) {
    if record.activity & (slot.counts | activity::OUTPUT | activity::READ) == 0 {
        return;
    }
    slot.failure.ns = record.ns;
    slot.failure.pid = record.pid;
    slot.failure.errno = record.failure as u16;
    slot.failure.verb = (record.failure >> 16) as u16;
    slot.failure.comm = record.name;
}

#[inline(always)]
fn process_counts(slot: &mut Slot, record: &Record) -> bool {
    if record.name_class == name_class::NEVER_PROGRESS
        || (record.name_class == name_class::IGNORED_BY_DEFAULT && slot.flags & slot_flag::USE_DEFAULT_IGNORE != 0)
    {
        return false;
    }
    if slot.filter == 0 {
        return true;
    }
    let Some(filter) = FILTERS.get(slot.filter) else { return true };
    let found = filter.matches(&record.name);
    if found.ignore != 0 {
        return false;
    }
    if found.target != 0 && slot.target_seen == 0 {
        slot.target_seen = 1;
    }
    found.target != 0 || slot.flags & slot_flag::HAS_TARGET == 0
}

#[inline(never)]
fn log(context: *mut c_void, pid: u32, overflowed: bool) {
    let context = RawTracePointContext::new(context);
    if !overflowed {
        info!(&context, "the kernel side sees the self-test, process {}", pid);
        return;
    }
    let Some(health) = HEALTH.get_ptr_mut(0) else { return };
    let now = now_ns();
    // SAFETY: the lookup succeeded.
    let before = unsafe { core::mem::replace(&mut (*health).missed_ns, now) };
    if now.wrapping_sub(before) > 60_000_000_000 {
        warn!(&context, "process {} is in too many watched cgroups; no job is judged while it does I/O", pid);
    }
}
