//! The system call that a thread is in, and what that works on.

use crate::probe::call_name;

pub struct SystemCall {
    pub name: &'static str,
    pub arguments: [u64; 6],
}

impl SystemCall {
    /// Parses `/proc/PID/syscall`: the number, six arguments, and the stack and instruction pointers. A stack pointer
    /// below 4 GiB marks a 32-bit process.
    pub fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let number = words.next()?.parse().ok()?;
        let values: Vec<u64> =
            words.filter_map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()).collect();
        let is_32_bit = *values.get(6)? <= u64::from(u32::MAX);
        Some(Self { name: call_name(number, is_32_bit)?, arguments: *values.first_chunk()? })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Object {
    Descriptor(u64),
    /// A descriptor on which the call takes a blocking lock.
    Lock(u64),
    /// Two descriptors, either of which may be the one that it waits on.
    Transfer([u64; 2]),
    Path {
        directory: Option<u64>,
        address: u64,
    },
    /// A file that is being closed, whose descriptor is already gone.
    Closed,
    Mapping,
    /// Asynchronous requests.
    Completion,
    /// Some file that cannot be named: the call is `sync`, or there are too many descriptors to search.
    AnyOfMany,
    None,
}

const ON_DESCRIPTOR: &str = "read readv pread64 preadv preadv2 write writev pwrite64 pwritev pwritev2 fsync fdatasync \
    syncfs sync_file_range sync_file_range2 getdents getdents64 fstat fstat64 fstatfs fstatfs64 ftruncate ftruncate64 \
    fallocate lseek _llseek ioctl fchmod fchown fchown32 fchdir fadvise64 fadvise64_64 readahead fgetxattr fsetxattr \
    flistxattr fremovexattr flock fcntl fcntl64";
const ON_PATH: &str = "open creat stat stat64 lstat lstat64 statfs statfs64 access mkdir rmdir unlink rename link \
    mknod truncate truncate64 readlink chdir chroot execve chmod chown chown32 lchown lchown32 utime utimes getxattr \
    lgetxattr setxattr lsetxattr listxattr llistxattr removexattr lremovexattr";
const ON_PATH_AT: &str = "openat openat2 newfstatat fstatat fstatat64 statx faccessat faccessat2 mkdirat mknodat \
    unlinkat renameat renameat2 linkat readlinkat utimensat utimensat_time64 futimesat fchmodat fchmodat2 fchownat \
    execveat name_to_handle_at";

/// `F_SETLKW`, its twin for 32-bit programs, and `F_OFD_SETLKW`.
const WAITING_LOCK_COMMANDS: [i32; 3] = [7, 14, 38];

pub fn object_of(call: &SystemCall) -> Object {
    let [first, second, third, ..] = call.arguments;
    let is_among = |names: &str| names.split(' ').any(|name| name == call.name);
    let directory = |descriptor: u64| Some(descriptor).filter(|&it| it as i32 != libc::AT_FDCWD);
    match call.name {
        "flock" if second as i32 & (libc::LOCK_NB | libc::LOCK_UN) == 0 => Object::Lock(first),
        "fcntl" | "fcntl64" if WAITING_LOCK_COMMANDS.contains(&(second as i32)) => Object::Lock(first),
        "sendfile" | "sendfile64" => Object::Transfer([second, first]),
        "splice" | "copy_file_range" => Object::Transfer([first, third]),
        "symlink" => Object::Path { directory: None, address: second },
        "symlinkat" => Object::Path { directory: directory(second), address: third },
        "close" | "close_range" | "dup2" | "dup3" => Object::Closed,
        "msync" => Object::Mapping,
        "sync" => Object::AnyOfMany,
        "io_getevents" | "io_pgetevents" | "io_pgetevents_time64" | "io_uring_enter" => Object::Completion,
        _ if is_among(ON_DESCRIPTOR) => Object::Descriptor(first),
        _ if is_among(ON_PATH) => Object::Path { directory: None, address: first },
        _ if is_among(ON_PATH_AT) => Object::Path { directory: directory(first), address: second },
        _ => Object::None,
    }
}
