//! Reads, syncs, changes to files and runs of programs. Each gets an identity that is the same when it is repeated.

use detector_common::activity::POLL;
use detector_common::tap::{MAPPED_BYTES, PATH_BYTES, Subscribers, record_kind};

use super::budget::{admit, has_name, miss};
use super::records::{Subject, copy_from_user, copy_path, send};
use super::{contacts, queue};
use crate::files::was_created;
use crate::kernel::{self, LAYOUT, at, current_task, hash, pointer, supplied};
use crate::lookups::{AT_FDCWD, directory_inode, path_identity};

const FMODE_STREAM: u32 = 1 << 21;
/// Ways to use a file, beside those that the callers of `change` number.
const SYNC: u64 = u64::MAX;
pub const OPERATION: u32 = record_kind::OPERATION as u32;
const SHORT_ARGUMENTS: usize = 256;
const LONG_ARGUMENTS: usize = 4096;

#[inline(always)]
pub fn inode_identity(inode: u64) -> u64 {
    hash([pointer(at!(inode, inode_superblock)), kernel::read(at!(inode, inode_number))])
}

/// Of a name in a directory, whichever file has it.
#[inline(always)]
pub fn name_identity(entry: u64) -> u64 {
    let directory = pointer(at!(pointer(at!(entry, dentry_parent)), dentry_inode));
    hash([inode_identity(directory), kernel::read(at!(entry, dentry_name_hash))])
}

/// Changes when the file does.
#[inline(always)]
fn content_identity(file: u64) -> u64 {
    let inode = pointer(at!(file, file_inode));
    let nanoseconds: u32 = kernel::read(at!(inode, inode_modified_nanoseconds));
    hash([
        inode_identity(inode),
        size_of_inode(inode),
        kernel::read(at!(inode, inode_modified_seconds)),
        u64::from(nanoseconds),
    ])
}

#[inline(always)]
pub fn size_of_inode(inode: u64) -> u64 {
    kernel::read(at!(inode, inode_size))
}

/// One of the file's names.
#[inline(always)]
pub fn entry_of(inode: u64) -> u64 {
    pointer(at!(inode, inode_first_alias)).wrapping_sub(u64::from(supplied(&LAYOUT.dentry_alias)))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn send_operation(subscribers: u64, kind: u32, identity: u64, entry: u64, bytes: u64) -> u64 {
    let subject = Subject { kind: kind as u16, identity, stream: pointer(at!(entry, dentry_inode)), bytes, entry };
    send::<0>(subscribers, subject, |_| Some(0))
}

#[unsafe(export_name = "tap_opaque")]
#[inline(never)]
pub extern "C" fn opaque(subscribers: u64, file: u64, bytes: u64) -> u64 {
    queue::skip(subscribers, file);
    miss(admit(subscribers, file, 0, bytes))
}

#[unsafe(export_name = "tap_mapped")]
#[inline(never)]
pub extern "C" fn mapped(subscribers: u64, entry: u64) -> u64 {
    let subscribers = admit(subscribers, 0, entry, 0);
    if Subscribers(subscribers).is_empty() {
        return subscribers;
    }
    send_operation(subscribers, record_kind::DATA.into(), 0, entry, MAPPED_BYTES)
}

#[unsafe(export_name = "tap_lookup")]
#[inline(never)]
pub extern "C" fn lookup(subscribers: u64, directory: u32, path: u64, result: i64) -> u64 {
    if Subscribers(subscribers).activity() == POLL {
        let identity = path_identity(directory, path);
        for index in Subscribers(subscribers).slots() {
            if index != 0 {
                contacts::polled_path(index, identity, path, result);
            }
        }
        return subscribers;
    }
    let subscribers = admit(subscribers, 0, 0, 0);
    if Subscribers(subscribers).is_empty() {
        return subscribers;
    }
    // The probes have found it new, and so must the daemon.
    let subject = Subject { kind: record_kind::LOOKUP, identity: kernel::now_ns(), stream: 0, bytes: 0, entry: 0 };
    send::<PATH_BYTES>(subscribers, subject, |payload| copy_path(payload, path).then_some(PATH_BYTES as u16))
}

#[unsafe(export_name = "tap_read")]
#[inline(never)]
pub extern "C" fn read(subscribers: u64, file: u64, position: u64, length: u64) -> u64 {
    let subscribers = admit(subscribers, file, 0, length);
    if Subscribers(subscribers).is_empty()
        || !has_name(file)
        || kernel::read::<u32>(at!(file, file_mode)) & FMODE_STREAM != 0
    {
        return miss(subscribers);
    }
    let identity = hash([content_identity(file), position, length]);
    send_operation(subscribers, OPERATION, identity, pointer(at!(file, file_dentry)), length)
}

/// The probes do not know where in its files a copy began, so only one of a whole file can be a repeat.
#[unsafe(export_name = "tap_copy")]
#[inline(never)]
pub extern "C" fn copy(subscribers: u64, from: u64, to: u64, length: u64) -> u64 {
    queue::skip(subscribers, to);
    let named = if has_name(to) { to } else { from };
    let subscribers = admit(subscribers, named, 0, length);
    let is_whole = has_name(from) && size_of_inode(pointer(at!(from, file_inode))) == length;
    if Subscribers(subscribers).is_empty() || !is_whole {
        return miss(subscribers);
    }
    let entry = pointer(at!(named, file_dentry));
    send_operation(subscribers, OPERATION, hash([content_identity(from), name_identity(entry)]), entry, length)
}

/// A sync adds nothing to the writes before it.
#[unsafe(export_name = "tap_sync")]
#[inline(never)]
pub extern "C" fn sync(subscribers: u64, file: u64) -> u64 {
    change(subscribers, OPERATION, SYNC, pointer(at!(file, file_dentry)), 0)
}

/// For an `open` that has created its file, or else truncated it.
#[inline(always)]
pub fn opened(subscribers: u64, way: u64, file: u64) -> u64 {
    let kind = if was_created(file) { record_kind::CREATION.into() } else { OPERATION };
    change(subscribers, kind, way, pointer(at!(file, file_dentry)), 0)
}

/// `kind` is a `record_kind`, and `way` any number that tells this kind of change from the others. `other_entry` may be zero.
#[unsafe(export_name = "tap_change")]
#[inline(never)]
pub extern "C" fn change(subscribers: u64, kind: u32, way: u64, entry: u64, other_entry: u64) -> u64 {
    let subscribers = admit(subscribers, 0, entry, 0);
    if Subscribers(subscribers).is_empty() {
        return subscribers;
    }
    // A file that `ftruncate` or `fallocate` keeps growing is not changed in the same way.
    let size = if way == SYNC { 0 } else { size_of_inode(pointer(at!(entry, dentry_inode))) };
    send_operation(subscribers, kind, hash([way, name_identity(entry), name_identity(other_entry), size]), entry, 0)
}

/// The same arguments in another directory may well be other work.
#[unsafe(export_name = "tap_exec")]
#[inline(never)]
pub extern "C" fn exec(subscribers: u64) -> u64 {
    let (subscribers, memory) = (admit(subscribers, 0, 0, 0), pointer(at!(current_task(), task_memory)));
    let start = pointer(at!(memory, memory_arguments));
    let length = pointer(at!(memory, memory_arguments_end)).wrapping_sub(start);
    let subject = Subject {
        kind: record_kind::EXEC,
        identity: inode_identity(directory_inode(AT_FDCWD)),
        stream: 0,
        bytes: 0,
        entry: 0,
    };
    if Subscribers(subscribers).is_empty() || length > LONG_ARGUMENTS as u64 {
        miss(subscribers)
    } else if length > SHORT_ARGUMENTS as u64 {
        send::<LONG_ARGUMENTS>(subscribers, subject, |payload| copy_from_user(payload, start, length))
    } else {
        send::<SHORT_ARGUMENTS>(subscribers, subject, |payload| copy_from_user(payload, start, length))
    }
}
