//! Pushes all that a job with patterns writes onto the job's own queues.
//!
//! The kernel's queue takes a lock for each cell, which makes it safe on several cores. A buffer of our own would need
//! barriers and atomic operations with a result, and Linux 5.10 has neither.

use core::hint::black_box;
use core::intrinsics::{AtomicOrdering, atomic_xadd};

use aya_ebpf::bindings::BPF_EXIST;
use aya_ebpf::helpers::generated::bpf_get_smp_processor_id;
use detector_common::activity::{CONSOLE, OUTPUT, STDERR};
use detector_common::queue::cell_flag::{DISCARDED, FIRST, FRESH, GAP, LAST, STARTS_LINE};
use detector_common::queue::{CELL_TEXT_BYTES, Cell, QueueState};
use detector_common::slot_flag::MATCHES_LINES;
use detector_common::tap::Subscribers;

use super::budget::{file_type, has_name};
use super::operations::{name_identity, size_of_inode};
use super::records::copy_from_user;
use super::text::{SAMPLE_BYTES, looks_binary};
use crate::calls::is_compat;
use crate::kernel::{Probed, at, current_pid, current_task, hash, now_ns, pointer, read, read_user};
use crate::maps::{DOORBELL, QUEUES, slot_at};

// The verifier follows a loop through all its turns. Two short loops, each in a global function, cost it little. It
// allows eight frames and 512 bytes of stack, and the way from `sys_exit` through `writev` to a cell takes all of that.
const CELL_BYTES: u64 = CELL_TEXT_BYTES as u64;
const RUN_BYTES: u64 = 280 * CELL_BYTES;
/// Of a longer write only this much is queued, from its end. It is a little over 4 MiB.
const MAX_BYTES: u64 = 280 * RUN_BYTES;
const MAX_SEGMENTS: u64 = 1024;

/// On the console lines can follow data, so only a write of this size is ever taken for data, and its end is queued.
const MIN_DATA_BYTES: u64 = 4096;
const END_OF_DATA_BYTES: u64 = 256;

/// In place of the bytes that are left of a write.
const FAILED: i64 = -1;
/// Added to those bytes once a segment has had text. One call writes less than this.
const HAS_BEGUN: u64 = 1 << 31;

/// Where cells go, and their flags, packed because a global function takes five numbers at most.
#[derive(Clone, Copy)]
struct Target(u64);

impl Target {
    #[inline(always)]
    fn new(slot: u32, activity: u32) -> Self {
        Self((u64::from(slot) << 32) | (u64::from(activity as u16) << 16))
    }

    #[inline(always)]
    fn slot(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    fn activity(self) -> u32 {
        u32::from((self.0 >> 16) as u16)
    }

    #[inline(always)]
    fn is_console(self) -> bool {
        self.activity() & CONSOLE != 0
    }

    #[inline(always)]
    fn state(self, [console, files]: &mut [QueueState; 2]) -> &mut QueueState {
        if self.is_console() { console } else { files }
    }

    #[inline(always)]
    fn with(self, flags: u8) -> Self {
        Self(self.0 | u64::from(flags))
    }

    #[inline(always)]
    fn without(self, flags: u8) -> Self {
        Self(self.0 & !u64::from(flags))
    }

    #[inline(always)]
    fn after_start(self) -> Self {
        self.without(FIRST | STARTS_LINE | FRESH)
    }
}

/// With `segments`, the buffer is an array of that many `iovec`.
#[inline(always)]
pub fn write(subscribers: u64, file: u64, buffer: u64, length: u64, segments: u64) {
    for_jobs_with_patterns(subscribers, |target| queue_write(target.0, file, buffer, length, segments));
}

/// Marks output whose text the probes cannot get at. `file` is zero if it is not known.
#[unsafe(export_name = "queue_skip")]
#[inline(never)]
pub extern "C" fn skip(subscribers: u64, file: u64) -> u64 {
    for_jobs_with_patterns(subscribers, |target| {
        mark_unread(target.slot());
        if file == 0 {
            return 0;
        }
        let names = names_of(file);
        note_line_end(target.0, names, 0);
        push_gap(target, names)
    });
    0
}

#[inline(always)]
fn for_jobs_with_patterns(subscribers: u64, take: impl Fn(Target) -> u64) {
    let activity = Subscribers(subscribers).activity();
    if activity & OUTPUT == 0 {
        return;
    }
    for index in Subscribers(subscribers).slots() {
        if index != 0 && slot_at(index).is_some_and(|slot| slot.flags & MATCHES_LINES != 0) {
            take(Target::new(index, activity));
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn mark_unread(index: u32) -> u64 {
    if let Some(slot) = slot_at(index) {
        slot.queues.unread_ns = now_ns();
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn queue_write(target: u64, file: u64, buffer: u64, length: u64, segments: u64) -> u64 {
    let names = names_of(file);
    let last_byte_at = if segments == 0 { buffer + length - 1 } else { 0 };
    let target = Target(target | note_line_end(target, names, last_byte_at) | flags_of(file, length)).with(FIRST);
    let wanted = wanted_bytes(target.0, buffer, length, segments);
    let is_queued = if wanted == 0 {
        false
    } else if segments != 0 {
        queue_segments(target.0, names, buffer, length) == 0
    } else if wanted < length {
        mark_unread(target.slot());
        push_gap(target, names);
        queue_buffer(target.after_start().with(LAST).0, now_ns(), names, buffer + length - wanted, wanted) != 0
    } else {
        queue_buffer(target.with(LAST).0, now_ns(), names, buffer, length) != 0
    };
    if !is_queued {
        if wanted != 0 {
            mark_unread(target.slot());
        }
        push_gap(target, names);
    }
    0
}

/// How much of the write's end may be text, and can be queued.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn wanted_bytes(target: u64, buffer: u64, length: u64, segments: u64) -> u64 {
    if !Target(target).is_console() {
        let [start, size] = if segments == 0 { [buffer, length] } else { segment_at(buffer, 0) };
        return if looks_binary(start, size) == 0 { length.min(MAX_BYTES) } else { 0 };
    }
    let is_data_at = |offset: u64| looks_binary(buffer + offset, SAMPLE_BYTES) != 0;
    let may_be_data = segments == 0 && length >= MIN_DATA_BYTES;
    if may_be_data && is_data_at(0) && is_data_at(length / 2) && is_data_at(length - END_OF_DATA_BYTES) {
        return END_OF_DATA_BYTES;
    }
    length.min(MAX_BYTES)
}

/// A cell's `stream` in the upper half, and its `identity` in the lower.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn names_of(file: u64) -> u64 {
    let entry = if has_name(file) { pointer(at!(file, file_dentry)) } else { 0 };
    // The kernel gives a new pipe the memory of an old one, but not its number.
    let inode = pointer(at!(file, file_inode));
    (hash([inode, read(at!(inode, inode_number))]) << 32) | u64::from(name_identity(entry) as u32)
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn flags_of(file: u64, length: u64) -> u64 {
    if file_type(file) == 0o020_000 {
        let name: [u8; 8] = read(pointer(at!(pointer(at!(file, file_dentry)), dentry_name)));
        let is_null = u64::from_le_bytes(name) << 24 == u64::from_le_bytes(*b"\0\0\0null\0");
        return if is_null { DISCARDED.into() } else { 0 };
    }
    if size_of_inode(pointer(at!(file, file_inode))) == length { FRESH.into() } else { 0 }
}

/// Notes whether the write ends its line, and returns `STARTS_LINE` if the one before did. So the daemon knows where a
/// line starts even if it has lost that write. `last_byte_at` is zero if it is not known.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn note_line_end(target: u64, names: u64, last_byte_at: u64) -> u64 {
    let target = Target(target);
    let is_unfinished = last_byte_at == 0 || read_user::<u8>(last_byte_at) != b'\n';
    let Some(slot) = slot_at(target.slot()) else { return 0 };
    let stream = (names >> 32) as u32 & !1;
    let place = if target.is_console() { u32::from(target.activity() & STDERR != 0) } else { stream >> 30 };
    let recent = &mut target.state(&mut slot.queues.states).recent[black_box(place as usize) & 3];
    let before = core::mem::replace(recent, stream | u32::from(is_unfinished));
    if before == 0 || before == stream { STARTS_LINE.into() } else { 0 }
}

/// The address and the size of an entry in an array of `iovec`.
#[inline(always)]
fn segment_at(array: u64, index: u64) -> [u64; 2] {
    [iovec_word(array, 2 * index), iovec_word(array, 2 * index + 1)]
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn iovec_word(array: u64, index: u64) -> u64 {
    if is_compat::<Probed>(current_task()) {
        read_user::<u32>(array + index * 4).into()
    } else {
        read_user(array + index * 8)
    }
}

/// Returns zero if all that was wanted has been queued.
#[inline(always)]
fn queue_segments(target: u64, names: u64, array: u64, length: u64) -> i64 {
    let mut target = Target(target);
    if length > MAX_BYTES {
        mark_unread(target.slot());
        push_gap(target, names);
        target = target.after_start();
    }
    let ns = now_ns();
    let mut left = length as i64;
    for index in 0..MAX_SEGMENTS {
        left = queue_segment(target.0, ns, names, array, (index << 32) | left as u64);
        if left <= 0 {
            break;
        }
    }
    left
}

/// `progress` has the segment's index, and below it how much of the write is left. Returns what is left afterwards.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn queue_segment(target: u64, ns: u64, names: u64, array: u64, progress: u64) -> i64 {
    let left = progress & (HAS_BEGUN - 1);
    let target = if progress & HAS_BEGUN == 0 { target } else { Target(target).after_start().0 };
    let [start, size] = segment_at(array, progress >> 32);
    let size = size.min(left);
    if size == 0 {
        return i64::from(progress as u32);
    }
    let skipped = left.saturating_sub(MAX_BYTES).min(size);
    let target = if size == left { Target(target).with(LAST).0 } else { target };
    if skipped < size && queue_buffer(target, ns, names, start + skipped, size - skipped) == 0 {
        return FAILED;
    }
    if size == left { 0 } else { (HAS_BEGUN | (left - size)) as i64 }
}

/// Passes a buffer to `push` in parts of `PART` bytes. Returns zero as soon as that does.
#[inline(always)]
fn in_parts<const PART: u64, const WHOLE: u64>(
    target: u64,
    mut start: u64,
    mut left: u64,
    push: impl Fn(u64, u64, u64) -> u64,
) -> u64 {
    let mut target = Target(target);
    for _ in 1..WHOLE / PART {
        if left <= PART {
            break;
        }
        if push(target.without(LAST).0, start, PART) == 0 {
            return 0;
        }
        target = target.after_start();
        start += PART;
        left -= PART;
    }
    push(target.0, start, left)
}

/// Returns zero unless all of it was queued, as do the functions that it calls.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn queue_buffer(target: u64, ns: u64, names: u64, start: u64, length: u64) -> u64 {
    in_parts::<RUN_BYTES, MAX_BYTES>(target, start, length, |target, start, length| {
        queue_run(target, ns, names, start, length)
    })
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn queue_run(target: u64, ns: u64, names: u64, start: u64, length: u64) -> u64 {
    in_parts::<CELL_BYTES, RUN_BYTES>(target, start, length, |target, start, length| {
        queue_cell(target, ns, names, start, length)
    })
}

#[inline(always)]
fn push_gap(target: Target, names: u64) -> u64 {
    queue_cell(target.with(GAP).0, now_ns(), names, 0, 0)
}

#[unsafe(no_mangle)]
#[inline(never)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "the stack has no room for a copy of the cell")]
extern "C" fn queue_cell(target: u64, ns: u64, names: u64, start: u64, length: u64) -> u64 {
    let target = Target(target);
    let mut cell = Cell {
        ns,
        stream: (names >> 32) as u32,
        identity: names as u32,
        pid: current_pid(),
        // SAFETY: the helper takes no argument and cannot fail.
        core: unsafe { bpf_get_smp_processor_id() } as u16,
        flags: target.0 as u8,
        length: length as u8,
        // SAFETY: any bytes will do. Zeros that the compiler knows become a call of `memset`, which takes a frame.
        text: unsafe { core::mem::transmute::<[u64; 7], [u8; CELL_TEXT_BYTES]>([black_box(0); 7]) },
    };
    if length != 0 && copy_from_user(&mut cell.text, start, length).is_none() {
        return 0;
    }
    let Some(slot) = slot_at(target.slot()) else { return 0 };
    let key = slot.queues.key + u32::from(!target.is_console());
    // SAFETY: the kernel keeps a queue that the daemon removes until the running programs have ended.
    let Some(queue) = (unsafe { QUEUES.get(&key) }) else { return 0 };
    if queue.push(&cell, 0).is_err() {
        let state = target.state(&mut slot.queues.states);
        increment(&mut state.overwrites_begun);
        let result = queue.push(&cell, BPF_EXIST.into());
        increment(&mut state.overwrites_ended);
        if result.is_err() {
            return 0;
        }
    }
    // SAFETY: a reference is valid to read. The load must come after the push, or the daemon could miss the cell.
    if unsafe { core::ptr::read_volatile(&slot.queues.has_text) } == 0 {
        slot.queues.has_text = 1;
        // If the doorbell is full, the daemon is about to look at every job anyway.
        let _ = DOORBELL.output::<u64>(0, 0);
    }
    1
}

#[inline(always)]
fn increment(counter: &mut u32) {
    // SAFETY: a reference is valid and aligned. Without its result, this is the atomic addition that every kernel has.
    unsafe { atomic_xadd::<u32, u32, { AtomicOrdering::Relaxed }>(counter, 1) };
}
