//! Sends what a job writes, as far as it may be text.

use detector_common::activity::OUTPUT;
use detector_common::slot_flag::HIDES_TEXT;
use detector_common::tap::{MAX_WRITE_BYTES, Subscribers, record_kind};

use super::budget::{admit, file_type, has_name, miss};
use super::operations::{name_identity, size_of_inode};
use super::queue;
use super::records::{Subject, copy_from_user, send};
use super::relays::stamp_if_logged;
use crate::calls::is_compat;
use crate::kernel::{Probed, at, current_task, pointer, read_user};
use crate::maps::SLOTS;

const SHORT_CHUNK: usize = 160;
const LONG_CHUNK: usize = 1024;
const MAX_SEGMENTS: u64 = 16;
/// How much of a buffer `looks_binary` reads.
pub const SAMPLE_BYTES: u64 = 96;

/// With `segments`, the buffer is an array of that many `iovec`.
#[unsafe(export_name = "tap_write")]
#[inline(never)]
pub extern "C" fn write(subscribers: u64, file: u64, buffer: u64, length: u64, segments: u64) -> u64 {
    queue::write(subscribers, file, buffer, length, segments);
    if segments == 0 {
        stamp_if_logged(subscribers, buffer, length);
    }
    let subscribers = Subscribers(admit(subscribers, file, 0, length));
    if subscribers.is_empty() || subscribers.activity() & OUTPUT == 0 {
        return miss(subscribers.0);
    }
    if SLOTS.get(subscribers.slots()[0]).is_none_or(|slot| slot.flags & HIDES_TEXT != 0) {
        return send_as_data(subscribers.0, file, length);
    }
    if segments == 0 {
        return send_buffer(subscribers.0, file, buffer, length, u64::from(first_kind(file, length)));
    }
    if segments > MAX_SEGMENTS || length > MAX_WRITE_BYTES || is_compat::<Probed>(current_task()) {
        return send_as_data(subscribers.0, file, length);
    }
    let mut left = length;
    // Ended by `left`, since Linux 5.10's verifier loses the bound on `segments`.
    for index in 0..MAX_SEGMENTS {
        if left == 0 {
            break;
        }
        left = send_segment(subscribers.0, file, buffer + index * 16, left, length);
    }
    left
}

#[inline(always)]
fn first_kind(file: u64, length: u64) -> u16 {
    let is_all = size_of_inode(pointer(at!(file, file_inode))) == length;
    if is_all { record_kind::FRESH_TEXT } else { record_kind::TEXT }
}

/// `left` is how much of the `length` that was written has not been sent. Returns the same after this segment.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_segment(subscribers: u64, file: u64, segment: u64, left: u64, length: u64) -> u64 {
    let [start, size]: [u64; 2] = read_user(segment);
    let (size, kind) = (size.min(left), if left == length { first_kind(file, length) } else { record_kind::MORE_TEXT });
    if size == 0 || send_buffer(subscribers, file, start, size, u64::from(kind)) != 0 { left - size } else { 0 }
}

/// Returns zero unless all of it was described.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_buffer(subscribers: u64, file: u64, buffer: u64, length: u64, kind: u64) -> u64 {
    if length > MAX_WRITE_BYTES || looks_binary(buffer, length) != 0 {
        return send_as_data(subscribers, file, length);
    }
    for chunk in 0..MAX_WRITE_BYTES / LONG_CHUNK as u64 {
        let (offset, kind) =
            (chunk * LONG_CHUNK as u64, if chunk == 0 { kind } else { u64::from(record_kind::MORE_TEXT) });
        if offset >= length {
            return subscribers;
        }
        if send_chunk(subscribers, file, buffer + offset, length - offset, kind) == 0 {
            return 0;
        }
    }
    subscribers
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_as_data(subscribers: u64, file: u64, bytes: u64) -> u64 {
    let entry = if has_name(file) { pointer(at!(file, file_dentry)) } else { 0 };
    send::<0>(subscribers, Subject { kind: record_kind::DATA, identity: 0, stream: 0, bytes, entry }, |_| Some(0))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_chunk(subscribers: u64, file: u64, start: u64, left: u64, kind: u64) -> u64 {
    // The name of a character device tells `/dev/null` from a terminal.
    let entry = if has_name(file) || file_type(file) == 0o020_000 { pointer(at!(file, file_dentry)) } else { 0 };
    let subject = Subject {
        kind: kind as u16,
        identity: name_identity(entry),
        stream: pointer(at!(file, file_inode)),
        bytes: 0,
        entry,
    };
    if left > SHORT_CHUNK as u64 {
        send::<LONG_CHUNK>(subscribers, subject, |payload| copy_from_user(payload, start, left))
    } else {
        send::<SHORT_CHUNK>(subscribers, subject, |payload| copy_from_user(payload, start, left))
    }
}

/// Looks for control characters from 0 to 6 or 16 to 23 at the start, eight at a time. That catches nearly all data,
/// and the daemon checks the rest.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn looks_binary(buffer: u64, length: u64) -> u64 {
    const EACH: u64 = u64::MAX / 255;
    let mut start = [b' '; SAMPLE_BYTES as usize];
    if copy_from_user(&mut start, buffer, length).is_none() {
        return 0;
    }
    let any_below = |word: u64, limit: u64| word.wrapping_sub(EACH * limit) & !word & (EACH * 0x80);
    let words = start.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes));
    words.fold(0, |found, word| found | any_below(word, 7) | any_below(word ^ (EACH * 16), 8))
}
