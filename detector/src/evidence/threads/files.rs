//! A process's open files and mounts, from what the kernel has cached. Nothing here asks a file system's server.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use rustix::fs::FileType;

use super::task::Thread;
use super::waits::Kernel;
use crate::cgroup::{Mount, mounts_of};
use crate::descriptor::{cached_status, info_values, mount_id};
use crate::mapping::mappings;
use crate::process::{descriptors, read_path};
use crate::system_call::Object;

const MAX_DESCRIPTORS: usize = 4096;
/// Of one type, among which the one that a thread waits on is looked for.
const MAX_MOUNTS: usize = 256;

/// Answers `Kernel` from `/proc`. It caches, so make a new one for each sample.
#[derive(Default)]
pub struct Files {
    file_system_types: OnceCell<String>,
}

impl Kernel for Files {
    fn is_storage(&self, thread: &Thread, descriptor: u64) -> bool {
        match cached_status(&thread.path(&format!("fd/{descriptor}"))).map(|(file_type, _)| file_type) {
            // A lazily unmounted file system is not in mountinfo, but can still be waited on. Its files have a path.
            Some(FileType::RegularFile | FileType::Directory | FileType::BlockDevice) => {
                match mount_of_descriptor(thread, descriptor) {
                    Some(mount) => !mount.is_pseudo(),
                    None => {
                        fs::read_link(thread.path(&format!("fd/{descriptor}"))).is_ok_and(|path| path.is_absolute())
                    }
                }
            }
            Some(_) => false,
            // A file system may refuse even root, as FUSE does without `allow_other`. Pipes and sockets never do.
            None => mount_of_descriptor(thread, descriptor).is_some_and(|mount| !mount.is_pseudo()),
        }
    }

    fn direct_file(&self, thread: &Thread) -> Object {
        let is_direct = |descriptor: u64| {
            Some(
                i32::from_str_radix(&info_values(thread.tid, descriptor, "flags:").next()?, 8).ok()? & libc::O_DIRECT
                    != 0,
            )
        };
        let mut descriptors = descriptors(thread.pid);
        let is_wanted = |&it: &u64| is_direct(it) == Some(true) && self.is_storage(thread, it);
        let found = descriptors.by_ref().take(MAX_DESCRIPTORS).find(is_wanted);
        found.map(Object::Descriptor).or_else(|| descriptors.next().map(|_| Object::AnyOfMany)).unwrap_or(Object::None)
    }

    fn has_file_system(&self, name: &str) -> bool {
        let types = self.file_system_types.get_or_init(|| fs::read_to_string("/proc/filesystems").unwrap_or_default());
        types.split_whitespace().any(|known| known == name)
    }
}

fn mount_of_descriptor(thread: &Thread, descriptor: u64) -> Option<Mount> {
    let id = mount_id(thread.tid, descriptor)?;
    mounts_of(thread.pid).find(|mount| u64::from(mount.id) == id)
}

pub fn has_file_on(pid: u32, mount: &Mount) -> bool {
    let ids: Vec<u64> = mounts_of(pid).filter(|it| it.device == mount.device).map(|it| it.id.into()).collect();
    descriptors(pid).take(MAX_DESCRIPTORS).filter_map(|it| mount_id(pid, it)).any(|id| ids.contains(&id))
}

/// Reads the call's path from the thread's memory, and matches it as text: resolving it would block on the same mount.
fn mount_of_path(thread: &Thread, directory: Option<u64>, address: u64) -> Option<Mount> {
    let base = directory.map_or_else(|| "cwd".to_owned(), |descriptor| format!("fd/{descriptor}"));
    let path: PathBuf = fs::read_link(thread.path(&base)).unwrap_or_default().join(read_path(thread.tid, address));
    mounts_of(thread.pid).filter(|it| path.starts_with(&it.point)).max_by_key(|it| it.point.as_os_str().len())
}

/// The mount that a thread waits on. `file_system` is a prefix of its type, or empty if the stack did not show that.
pub fn mount_of(thread: &Thread, object: &Object, file_system: &str, unresponsive: &[PathBuf]) -> Option<Mount> {
    let fits = |mount: &Mount| mount.file_system.starts_with(file_system) && !mount.is_pseudo();
    let named = match *object {
        Object::Descriptor(descriptor) => mount_of_descriptor(thread, descriptor),
        Object::Path { directory, address } => mount_of_path(thread, directory, address),
        _ => None,
    };
    if named.as_ref().is_some_and(fits) {
        return named;
    }
    // Otherwise, narrow down the mounts of that type. This happens for a page fault, which names no file, for `close`,
    // whose descriptor is gone, and for a symbolic link to another mount.
    let mut candidates: Vec<Mount> = mounts_of(thread.pid).filter(fits).take(MAX_MOUNTS).collect();
    let mapped = if *object == Object::Mapping { mapped_devices(thread.pid, &candidates) } else { Vec::new() };
    let mut narrow = |keep: &dyn Fn(&Mount) -> bool| {
        let applies = candidates.iter().any(keep);
        candidates.retain(|mount| !applies || keep(mount));
        applies
    };
    narrow(&|it| mapped.contains(&it.device));
    let is_down = narrow(&|it| unresponsive.contains(&it.point));
    let first = candidates.first().filter(|first| is_down || candidates.iter().all(|it| it.device == first.device));
    first.cloned().or(named)
}

/// The devices of those of the mounts from which the process maps a file.
fn mapped_devices(pid: u32, mounts: &[Mount]) -> Vec<(u32, u32)> {
    let all = mappings(pid).into_iter().flatten().map_while(Result::ok);
    let mapped: BTreeSet<(u32, u32)> = all.map(|mapping| mapping.device).collect();
    mounts.iter().map(|mount| mount.device).filter(|device| mapped.contains(device)).collect()
}
