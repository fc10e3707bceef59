//! Tells a wait inside storage I/O from other waits, and names its mount. The state alone does not tell: Lustre and
//! FUSE often wait in S, and a task in D may be waiting for a GPU.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::task::{SystemCall, Thread, field};
use crate::cgroup::{Mount, read_mounts};

/// Starts of kernel function names, each with the type of file system that it belongs to, if it is one's own.
const STORAGE_FRAMES: [(&str, &str); 30] = [
    ("fuse_", "fuse"),
    ("request_wait_answer", "fuse"),
    ("nfs", "nfs"),
    ("rpc_wait", "nfs"),
    ("ll_", "lustre"),
    ("ptlrpc_", "lustre"),
    ("osc_", "lustre"),
    ("cl_sync_io", "lustre"),
    ("gpfs_", "gpfs"),
    ("cxiWait", "gpfs"),
    ("Fhgfs", "beegfs"),
    ("wekafs", "wekafs"),
    ("ceph_", "ceph"),
    ("cifs_", "cifs"),
    ("v9fs_", "9p"),
    ("ext4_", "ext4"),
    ("jbd2_", "ext4"),
    ("xfs_", "xfs"),
    ("btrfs_", "btrfs"),
    ("zfs_", "zfs"),
    ("folio_wait", ""),
    ("__folio_lock", ""),
    ("wait_on_page", ""),
    ("filemap_", ""),
    ("balance_dirty_pages", ""),
    ("blk_", ""),
    ("blkdev_", ""),
    ("submit_bio", ""),
    ("__iomap_dio", ""),
    ("sync_inodes", ""),
];

/// Parts of the names of waits that pass through a file system but are for another process: locks, pipes, and a FUSE
/// server waiting for work.
const OTHER_WAITS: [&str; 8] =
    ["fuse_dev_", "locks_", "flock", "setlk", "pipe_", "fifo_open", "sk_stream_wait", "sock_alloc_send"];

/// Calls that wait for asynchronous requests.
const COMPLETION_WAITS: [&str; 4] = ["io_getevents", "io_pgetevents", "io_pgetevents_time64", "io_uring_enter"];
const MAX_DESCRIPTORS: usize = 4096;

const PSEUDO_FILE_SYSTEMS: [&str; 7] = ["proc", "sysfs", "cgroup", "cgroup2", "debugfs", "tracefs", "mqueue"];

/// What a call works on.
enum Object {
    Descriptor(u64),
    Path {
        directory: Option<u64>,
        address: u64,
    },
    /// One of more files than are looked through.
    AnyOfMany,
    Unknown,
}

pub struct Wait {
    object: Object,
    file_system: &'static str,
}

fn object_of(call: &SystemCall) -> Object {
    let [first, second, _] = call.arguments;
    match call.name {
        "read" | "readv" | "pread64" | "preadv" | "preadv2" | "write" | "writev" | "pwrite64" | "pwritev"
        | "pwritev2" | "fsync" | "fdatasync" | "syncfs" | "sync_file_range" | "getdents" | "getdents64" | "fstat"
        | "fstatfs" | "ftruncate" | "fallocate" | "copy_file_range" => Object::Descriptor(first),
        "open" | "creat" | "stat" | "lstat" | "statfs" | "access" | "mkdir" | "rmdir" | "unlink" | "rename"
        | "truncate" | "readlink" | "chdir" | "execve" | "getxattr" | "lgetxattr" => {
            Object::Path { directory: None, address: first }
        }
        "openat" | "openat2" | "newfstatat" | "fstatat" | "statx" | "faccessat" | "faccessat2" | "mkdirat"
        | "unlinkat" | "renameat" | "renameat2" | "readlinkat" | "utimensat" => {
            Object::Path { directory: Some(first).filter(|&it| it as i32 != libc::AT_FDCWD), address: second }
        }
        _ => Object::Unknown,
    }
}

pub fn wait_of(thread: &Thread) -> Option<Wait> {
    let is_other_wait = || thread.stack.iter().any(|frame| OTHER_WAITS.iter().any(|part| frame.contains(part)));
    if !matches!(thread.state, 'S' | 'D') || is_other_wait() {
        return None;
    }
    let known = STORAGE_FRAMES.iter().find(|(start, _)| thread.stack.iter().any(|frame| frame.starts_with(start)));
    let object = match &thread.call {
        Some(call) if COMPLETION_WAITS.contains(&call.name) => direct_file(thread),
        call => call.as_ref().map_or(Object::Unknown, object_of),
    };
    let in_storage = known.is_some()
        || match object {
            Object::Descriptor(descriptor) => is_storage(thread, descriptor),
            Object::Path { .. } => thread.state == 'D',
            Object::AnyOfMany => true,
            Object::Unknown => false,
        };
    in_storage.then(|| Wait { object, file_system: known.map_or("", |(_, file_system)| file_system) })
}

/// No task waits inside a direct, asynchronous request, and `/proc` does not show what is in flight. So a wait for
/// completions is taken to be on storage if the process has a file open with `O_DIRECT`.
fn direct_file(thread: &Thread) -> Object {
    let is_direct = |descriptor: u64| {
        let info = thread.file(&format!("fdinfo/{descriptor}"))?;
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
        Some(i32::from_str_radix(flags.trim(), 8).ok()? & libc::O_DIRECT != 0)
    };
    let entries = fs::read_dir(thread.path("fd")).into_iter().flatten().flatten();
    let mut descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let found =
        descriptors.by_ref().take(MAX_DESCRIPTORS).find(|&it| is_direct(it) == Some(true) && is_storage(thread, it));
    found.map(Object::Descriptor).or_else(|| descriptors.next().map(|_| Object::AnyOfMany)).unwrap_or(Object::Unknown)
}

fn is_storage(thread: &Thread, descriptor: u64) -> bool {
    matches!(
        cached_file_type(&thread.path(&format!("fd/{descriptor}"))),
        Some(libc::S_IFREG | libc::S_IFDIR | libc::S_IFBLK)
    ) && mount_of_descriptor(thread, descriptor)
        .is_some_and(|it| !PSEUDO_FILE_SYSTEMS.contains(&it.file_system.as_str()))
}

/// Asks the kernel's cache, and never the file system's server.
fn cached_file_type(path: &str) -> Option<u32> {
    let path = CString::new(path).ok()?;
    // SAFETY: `statx` holds only integers, and the call fills it given a valid string.
    let (result, status) = unsafe {
        let mut status: libc::statx = std::mem::zeroed();
        let flags = libc::AT_STATX_DONT_SYNC;
        (
            libc::syscall(libc::SYS_statx, libc::AT_FDCWD, path.as_ptr(), flags, libc::STATX_TYPE, &raw mut status),
            status,
        )
    };
    (result == 0).then_some(u32::from(status.stx_mode) & libc::S_IFMT)
}

fn mounts(thread: &Thread) -> Vec<Mount> {
    read_mounts(&thread.pid.to_string()).unwrap_or_default()
}

fn mount_of_descriptor(thread: &Thread, descriptor: u64) -> Option<Mount> {
    let id = field(&thread.file(&format!("fdinfo/{descriptor}"))?, "mnt_id:")?;
    mounts(thread).into_iter().find(|mount| u64::from(mount.id) == id)
}

/// Goes by the path's text alone, because resolving it would wait on the same file system.
fn mount_of_path(thread: &Thread, directory: Option<u64>, address: u64) -> Option<Mount> {
    let mut bytes = [0; 1024];
    let length = File::open(thread.path("mem")).ok()?.read_at(&mut bytes, address).ok()?;
    let path = Path::new(OsStr::from_bytes(bytes[..length].split(|&byte| byte == 0).next()?));
    let base = directory.map_or_else(|| "cwd".to_owned(), |descriptor| format!("fd/{descriptor}"));
    let path: PathBuf = fs::read_link(thread.path(&base)).unwrap_or_default().join(path);
    mounts(thread).into_iter().filter(|it| path.starts_with(&it.point)).max_by_key(|it| it.point.as_os_str().len())
}

impl Wait {
    pub fn mount(&self, thread: &Thread) -> Option<String> {
        let fits = |mount: &Mount| mount.file_system.starts_with(self.file_system);
        let named = match self.object {
            Object::Descriptor(descriptor) => mount_of_descriptor(thread, descriptor),
            Object::Path { directory, address } => mount_of_path(thread, directory, address),
            Object::AnyOfMany | Object::Unknown => None,
        };
        // A page fault names no file, and a link can lead off the mount that a path names.
        let only_of_its_type = || match &mounts(thread).into_iter().filter(fits).collect::<Vec<_>>()[..] {
            [only] => Some(only.clone()),
            _ => None,
        };
        let mount = named.clone().filter(fits).or_else(only_of_its_type).or(named)?;
        Some(mount.point.to_string_lossy().into_owned())
    }
}
