//! Which jobs get to hear of an event. Each has a budget, so that no job's flood fills the ring for the others.

use aya_ebpf::bindings::BPF_RB_AVAIL_DATA;
use detector_common::activity::{CONSOLE, EXEC, OUTPUT, POLL, RECEIVED, SENT};
use detector_common::tap::{RING_BYTES, Subscribers};
use detector_common::{Slot, slot_flag};

use super::contacts;
use super::relays::{is_jupyter_message, relayed};
use crate::kernel::{at, current_pid, now_ns, pointer, read, read_name};
use crate::maps::{RING, slot_at};

/// Once the ring is half full, only a job that has used less than this may add to it.
const FAIR_SHARE: u32 = 8 * 1024;

/// The activities of which the job wants each event.
#[inline(always)]
pub fn tapped(slot: &Slot) -> u32 {
    (if slot.tap.allowed == 0 { 0 } else { slot.tap.listens }) | matched(slot) | in_contact(slot) | relayed(slot)
}

/// The activities that show whom a job that is being measured talks to. Its output may go to a pipe that it reads itself.
#[inline(always)]
fn in_contact(slot: &Slot) -> u32 {
    if slot.tap.traffic_limit == 0 { 0 } else { POLL | CONSOLE | metered(slot) }
}

/// Once its budget is spent, one such event in each tick is enough to mark that some were missed.
#[inline(always)]
pub fn wants_each(slot: &mut Slot, activity: u32) -> bool {
    activity & (matched(slot) | metered(slot) | relayed(slot)) != 0
        || (activity & slot.tap.listens != 0 && *budget_for(slot, activity) < slot.tap.allowed)
}

#[inline(always)]
pub fn matched(slot: &Slot) -> u32 {
    if slot.flags & slot_flag::MATCHES_LINES == 0 { 0 } else { OUTPUT }
}

#[inline(always)]
fn metered(slot: &Slot) -> u32 {
    let [sent, received] = slot.tap.traffic;
    if sent.max(received) < slot.tap.traffic_limit { (SENT | RECEIVED) & !slot.counts } else { 0 }
}

#[inline(always)]
fn budget_for(slot: &mut Slot, activity: u32) -> &mut u32 {
    let [console, others] = &mut slot.tap.spent;
    if activity & CONSOLE != 0 { console } else { others }
}

#[inline(always)]
pub fn file_type(file: u64) -> u16 {
    read::<u16>(at!(pointer(at!(file, file_inode)), inode_mode)) & 0o170_000
}

/// Whether it is a regular file or a directory. The names of the others say nothing, and differ from run to run.
#[inline(always)]
pub fn has_name(file: u64) -> bool {
    matches!(file_type(file), 0o100_000 | 0o040_000)
}

/// Notes the file and the bytes for each job, and returns the subscribers of those that want the event described.
/// `file` is zero if there is none, and `entry` then the dentry that has changed.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn admit(subscribers: u64, file: u64, entry: u64, bytes: u64) -> u64 {
    let entry = if has_name(file) { pointer(at!(file, file_dentry)) } else { entry };
    // `/dev/null` and `/dev/zero` are no one to talk to.
    let bytes = if file_type(file) == 0o020_000 { 0 } else { bytes };
    let (activity, name) = (Subscribers(subscribers).activity(), pointer(at!(entry, dentry_name)));
    let mut admitted = Subscribers(u64::from(activity));
    for index in Subscribers(subscribers).slots() {
        if index != 0 && admit_one(index, activity, file, name, bytes) != 0 {
            admitted = admitted.with(index);
        }
    }
    admitted.0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn admit_one(index: u32, activity: u32, file: u64, name: u64, bytes: u64) -> u32 {
    let Some(slot) = slot_at(index) else { return 0 };
    if slot.last.activity == activity & slot.counts && slot.last.pid == current_pid() {
        read_name(&mut slot.tap.file, name);
    }
    if activity & slot.counts == 0 && activity & metered(slot) != 0 {
        let [sent, received] = &mut slot.tap.traffic;
        *(if activity & SENT != 0 { sent } else { received }) += bytes;
    }
    if activity & in_contact(slot) != 0 {
        contacts::traffic(index, activity, file);
    }
    if activity & relayed(slot) != 0 && is_jupyter_message(bytes) {
        slot.tap.relayed_ns = now_ns();
    }
    if activity & slot.tap.listens == 0 {
        return 0;
    }
    let spent = *budget_for(slot, activity);
    let is_crowded = || spent > FAIR_SHARE && RING.query(u64::from(BPF_RB_AVAIL_DATA)) > u64::from(RING_BYTES / 2);
    if spent >= slot.tap.allowed || is_crowded() {
        miss_in(index, activity);
        return 0;
    }
    1
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn charge(subscribers: u64, bytes: u32) -> u64 {
    for index in Subscribers(subscribers).slots() {
        if let Some(slot) = slot_at(index).filter(|_| index != 0) {
            *budget_for(slot, Subscribers(subscribers).activity()) += bytes;
        }
    }
    subscribers
}

/// Marks an event that is not described. Returns zero.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn miss(subscribers: u64) -> u64 {
    for index in Subscribers(subscribers).slots() {
        if index != 0 {
            miss_in(index, Subscribers(subscribers).activity());
        }
    }
    0
}

/// Such an event is new, which is all that the tap has to show. So it closes, and the job's I/O is not described until
/// the daemon opens it again.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn miss_in(index: u32, activity: u32) -> u32 {
    let Some(slot) = slot_at(index) else { return 0 };
    if activity & (slot.counts | EXEC) != 0 {
        slot.tap.opaque_ns = now_ns();
        slot.tap.allowed = 0;
    }
    0
}
