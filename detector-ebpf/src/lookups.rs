//! A call that asks about a path, as `stat` does, is a read the first time that its cgroup asks, and a poll after that.

use aya_ebpf::helpers::bpf_get_current_cgroup_id;
use aya_ebpf::helpers::generated::bpf_probe_read_user_str;
use detector_common::activity::{POLL, READ};

use crate::files::{file_of, is_pseudo};
use crate::kernel::{LAYOUT, Probed, at, current_task, hash, pointer, read, read_user, supplied};
use crate::maps::PATHS;
use crate::tap::inode_identity;

pub const AT_FDCWD: u32 = -100i32 as u32;
/// A path is read in pieces, since the stack is small. Each ends with a zero.
const PIECE_BYTES: usize = 64;
const MAX_PIECES: u64 = 16;
/// In place of an identity.
const NO_FILE: u64 = 0;
const TOO_LONG: u64 = 1;

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn lookup_activity(directory: u32, path: u64) -> u32 {
    let key = match path_identity(directory, path) {
        NO_FILE => return 0,
        TOO_LONG => return READ,
        identity => hash([identity, cgroups()]),
    };
    if PATHS.get_ptr(key).is_some() {
        return POLL;
    }
    let _ = PATHS.insert(key, 0, 0);
    READ
}

/// IDs, unlike addresses, are not given to a later job.
#[inline(always)]
fn cgroups() -> u64 {
    // SAFETY: the helper takes no argument and cannot fail.
    let unified = unsafe { bpf_get_current_cgroup_id() };
    if supplied(&LAYOUT.css_set_freezer) == u32::MAX {
        return unified;
    }
    let state = pointer(at!(pointer(at!(current_task(), task_cgroups)), css_set_freezer));
    hash([unified, read(at!(pointer(at!(pointer(at!(state, css_cgroup)), cgroup_node)), node_id))])
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn path_identity(directory: u32, path: u64) -> u64 {
    let mut identity = match read_user::<u8>(path) {
        // This is `fstat`.
        0 => return NO_FILE,
        b'/' if matches!(&read_user::<[u8; 6]>(path), b"/proc/" | b"/proc\0" | [_, b's', b'y', b's', b'/', _]) => {
            return NO_FILE;
        }
        b'/' => 0,
        _ => {
            let inode = directory_inode(directory);
            if is_pseudo::<Probed>(pointer(at!(inode, inode_superblock))) {
                return NO_FILE;
            }
            inode_identity(inode)
        }
    };
    for index in 0..MAX_PIECES {
        let mut piece = [0u64; PIECE_BYTES / 8];
        let start = path + index * (PIECE_BYTES as u64 - 1);
        // SAFETY: the helper checks the address, and writes at most the length given.
        let length = unsafe { bpf_probe_read_user_str(piece.as_mut_ptr().cast(), PIECE_BYTES as u32, start as _) };
        identity = hash([identity, hash(piece)]);
        if length < PIECE_BYTES as i64 {
            return identity;
        }
    }
    TOO_LONG
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn directory_inode(descriptor: u32) -> u64 {
    if descriptor == AT_FDCWD {
        let directories = pointer(at!(current_task(), task_directories));
        pointer(at!(pointer(at!(directories, directories_current)), dentry_inode))
    } else {
        pointer(at!(file_of(descriptor), file_inode))
    }
}
