//! Records an event in one job's slot, at most about once a tick.

use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::info;
use detector_common::tap::Subscribers;
use detector_common::{Comm, Slot, Verb, activity, name_class, slot_flag};

use crate::kernel::{current_pid, now_ns, process_name, tick};
use crate::maps::{FILTERS, NAMES, slot_at};
use crate::tap::budget::{matched, miss_in, tapped, wants_each};
use crate::tap::queue::mark_unread;
use crate::visitors::is_visitor;

/// In place of an activity: the job has been thawed or continued.
pub const RESUMED: u32 = 1 << 31;

/// Among the bits that `stamp` returns: the next event must be stamped too, whatever it is.
pub const UNCACHED: u64 = 1 << 15;
/// Among them too: the next event is wanted even if it is of the same kind, and from the same process.
pub const WANTS_EACH: u64 = 1 << 14;

const SHORT_BURST_TICKS: u64 = 32;

/// An event with its cause.
struct Record {
    name: Comm,
    tick: u64,
    ns: u64,
    pid: u32,
    activity: u32,
    failure: u32,
}

/// Adds to `wanted` the activities that could still matter to the job in this tick. Its upper bits are a `Subscribers`,
/// which the job joins if it wants to know more of the event.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn stamp(index: u32, activity: u32, failure: u32, mut wanted: u64) -> u64 {
    let Some(slot) = slot_at(index) else { return wanted };
    let mut record = Record { name: [0; 16], tick: tick(), ns: now_ns(), pid: current_pid(), activity, failure };
    if activity == RESUMED {
        slot.resumed_ns = record.ns;
        return wanted;
    }
    if activity == activity::EXEC || activity == activity::DEATH {
        let is_wanted = (slot.tap.listens != 0 || activity == activity::DEATH)
            && (slot.pid_namespace == 0 || is_visitor(index) == 0);
        return if is_wanted { join(index, activity, wanted) } else { wanted };
    }
    if slot.flags & (slot_flag::SELF_TEST | slot_flag::PROVING) != 0 {
        stamp_self_test(slot, &record);
        return wanted | UNCACHED;
    }
    process_name(&mut record.name);
    if (slot.pid_namespace == 0 || is_visitor(index) == 0) && process_counts(slot, &record.name, activity) {
        if failure != 0 {
            stamp_failure(slot, &record);
        } else {
            let is_stamped = stamp_progress(slot, &record);
            if is_stamped || activity & tapped(slot) != 0 {
                wanted = join(index, activity, wanted) | if wants_each(slot, activity) { WANTS_EACH } else { 0 };
            }
        }
    }
    let awaits_output = slot.flags & slot_flag::AWAITS_OUTPUT != 0 && slot.output_ns == 0;
    if slot.tick != record.tick || awaits_output || yields_to_output(slot) {
        wanted |= u64::from(slot.counts | activity::OUTPUT);
    }
    wanted | u64::from(tapped(slot) & activity::ALL)
}

/// The jobs that have joined in `stamp`.
#[inline(always)]
pub fn audience_of(wanted: u64, activity: u32) -> Subscribers {
    Subscribers((wanted >> 16 << 16) | u64::from(activity))
}

#[inline(always)]
fn join(index: u32, activity: u32, wanted: u64) -> u64 {
    if Subscribers(wanted).is_full() {
        miss_in(index, activity);
        if slot_at(index).is_some_and(|slot| activity & matched(slot) != 0) {
            mark_unread(index);
        }
        return wanted;
    }
    Subscribers(wanted).with(index).0
}

/// A short program reads its libraries and writes its result within one tick, and people want to be told of the write.
#[inline(always)]
fn yields_to_output(slot: &Slot) -> bool {
    slot.last.activity & activity::OUTPUT == 0 && slot.tick.wrapping_sub(slot.burst_tick) < SHORT_BURST_TICKS
}

#[inline(always)]
fn stamp_self_test(slot: &mut Slot, record: &Record) {
    if slot.flags & slot_flag::SELF_TEST != 0 && core::mem::replace(&mut slot.output_ns, record.ns) == 0 {
        // aya-log asks for a context and does not use it.
        let context = RawTracePointContext::new(core::ptr::null_mut());
        info!(&context, "the kernel side sees the self-test, process {}", record.pid);
    }
    if record.failure == 0 {
        slot.last.activity |= record.activity;
    }
}

/// Returns whether it has made a new stamp.
#[inline(always)]
fn stamp_progress(slot: &mut Slot, record: &Record) -> bool {
    if record.activity & activity::OUTPUT != 0 && slot.output_ns == 0 {
        slot.output_ns = record.ns;
    }
    let counted = record.activity & slot.counts;
    if counted == 0 || (slot.tick == record.tick && !(counted & activity::OUTPUT != 0 && yields_to_output(slot))) {
        return false;
    }
    if record.tick.wrapping_sub(slot.tick) > 1 {
        slot.burst_tick = record.tick;
    }
    slot.tick = record.tick;
    slot.last.ns = record.ns;
    slot.last.pid = record.pid;
    slot.last.activity = counted;
    slot.last.comm = record.name;
    if slot.first_ns == 0 {
        slot.first_ns = record.ns;
    }
    true
}

#[inline(always)]
fn stamp_failure(slot: &mut Slot, record: &Record) {
    if record.activity & (slot.counts | activity::OUTPUT | activity::READ) == 0 || was_only_tried(record.failure) {
        return;
    }
    slot.failure.ns = record.ns;
    slot.failure.pid = record.pid;
    slot.failure.errno = record.failure as u16;
    slot.failure.verb = (record.failure >> 16) as u16;
    slot.failure.comm = record.name;
}

/// Programs try the fastest call first, and take these errors to mean "not with this file": `cat` gets `EBADF` from
/// `copy_file_range` when it appends, and then writes. Such an error must not hide, or pass for, the job's real one.
#[inline(always)]
fn was_only_tried(failure: u32) -> bool {
    const EPERM: u16 = 1;
    const EBADF: u16 = 9;
    const EXDEV: u16 = 18;
    const EINVAL: u16 = 22;
    const ENOTTY: u16 = 25;
    const ETXTBSY: u16 = 26;
    const ESPIPE: u16 = 29;
    const ENOSYS: u16 = 38;
    const EOPNOTSUPP: u16 = 95;
    let verb = (failure >> 16) as u16;
    match failure as u16 {
        ESPIPE | ENOSYS | EOPNOTSUPP => true,
        EBADF | EINVAL => verb == Verb::Copy as u16 || verb == Verb::Sync as u16,
        EPERM | EXDEV | ENOTTY | ETXTBSY => verb == Verb::Copy as u16,
        _ => false,
    }
}

#[inline(always)]
fn process_counts(slot: &mut Slot, name: &Comm, activity: u32) -> bool {
    // SAFETY: the pointer comes from a lookup that succeeded.
    let class = NAMES.get_ptr(name).map_or(0, |class| unsafe { *class });
    let is_only_traffic = activity & !(activity::SENT | activity::RECEIVED) == 0;
    let is_listed = class == name_class::IGNORED_BY_DEFAULT || (class == name_class::RENDEZVOUS && is_only_traffic);
    if class == name_class::NEVER_PROGRESS || (is_listed && slot.flags & slot_flag::USE_DEFAULT_IGNORE != 0) {
        return false;
    }
    if slot.filter == 0 {
        return true;
    }
    let Some(filter) = FILTERS.get(slot.filter) else { return true };
    let found = filter.matches(name);
    if found.ignore != 0 {
        return false;
    }
    if found.target != 0 && slot.target_seen == 0 {
        slot.target_seen = 1;
    }
    found.target != 0 || slot.flags & slot_flag::HAS_TARGET == 0
}
