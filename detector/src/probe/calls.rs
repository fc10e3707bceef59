//! System call numbers, for 64-bit and 32-bit processes of this architecture.

use detector_common::tap::{Shape, ShapeTable};
use detector_common::{CALLS_PER_ABI, Call, CallTable};
#[cfg(target_arch = "aarch64")]
use syscalls::{aarch64::Sysno as Native, arm::Sysno as Compat};
#[cfg(target_arch = "x86_64")]
use syscalls::{x86::Sysno as Compat, x86_64::Sysno as Native};

pub fn call_name(number: usize, compat: bool) -> Option<&'static str> {
    if compat { Compat::new(number).map(|call| call.name()) } else { Native::new(number).map(|call| call.name()) }
}

pub fn table() -> CallTable {
    std::array::from_fn::<_, CALLS_PER_ABI, _>(|number| {
        [false, true].map(|compat| call_name(number, compat).map_or(Call::Other, meaning))
    })
}

pub fn shapes() -> ShapeTable {
    std::array::from_fn(|number| {
        [false, true].map(|compat| call_name(number, compat).map_or(Shape::Opaque, |it| shape(it, compat)))
    })
}

fn shape(name: &str, compat: bool) -> Shape {
    match name {
        "read" | "readv" | "getdents" | "getdents64" => Shape::Read,
        // A 32-bit process splits the position over two arguments.
        "pread64" | "preadv" | "preadv2" if !compat => Shape::ReadAt,
        "write" | "pwrite64" | "send" | "sendto" => Shape::Write,
        "writev" | "pwritev" | "pwritev2" => Shape::WriteVector,
        "sendmmsg" | "recvmmsg" | "recvmmsg_time64" => Shape::Messages,
        "sendfile" | "sendfile64" => Shape::Sendfile,
        "splice" | "copy_file_range" => Shape::Splice,
        "unlink" => Shape::Removal,
        "rename" => Shape::Renaming,
        "unlinkat" => Shape::RemovalAt,
        "renameat" | "renameat2" => Shape::RenamingAt,
        "mkdir" | "rmdir" | "mknod" | "utime" | "utimes" | "chmod" | "chown" | "lchown" => Shape::Path,
        "link" | "symlink" => Shape::TwoPaths,
        "mkdirat" | "mknodat" | "futimesat" | "utimensat" | "fchmodat" | "fchmodat2" | "fchownat" => Shape::PathAt,
        "linkat" => Shape::TwoPathsAt,
        _ => match meaning(name) {
            Call::Sync => Shape::Sync,
            Call::Lookup => Shape::Lookup,
            Call::LookupAt => Shape::LookupAt,
            Call::ChangeFile => Shape::ChangeFile,
            Call::Creat | Call::Open | Call::OpenAt | Call::OpenAt2 => Shape::Open,
            _ => Shape::Opaque,
        },
    }
}

fn meaning(name: &str) -> Call {
    match name {
        "read" | "readv" | "pread64" | "preadv" | "preadv2" | "getdents" | "getdents64" | "readdir" => Call::Read,
        "recv" | "recvfrom" | "recvmsg" | "recvmmsg" | "recvmmsg_time64" => Call::Read,
        "write" | "writev" | "pwrite64" | "pwritev" | "pwritev2" | "vmsplice" => Call::Write,
        "send" | "sendto" | "sendmsg" | "sendmmsg" => Call::Write,
        "sendfile" | "sendfile64" => Call::Sendfile,
        "tee" => Call::Tee,
        "splice" | "copy_file_range" => Call::Splice,
        "fsync" | "fdatasync" | "syncfs" | "sync_file_range" | "sync_file_range2" | "arm_sync_file_range" => Call::Sync,
        "msync" => Call::Msync,
        "ioctl" => Call::Ioctl,
        "io_submit" => Call::IoSubmit,
        "mkdir" | "mkdirat" | "rmdir" | "unlink" | "unlinkat" | "rename" | "renameat" | "renameat2" | "link"
        | "linkat" | "symlink" | "symlinkat" | "mknod" | "mknodat" | "truncate" | "truncate64" | "utime" | "utimes"
        | "futimesat" | "utimensat" | "utimensat_time64" | "chmod" | "fchmodat" | "fchmodat2" | "chown" | "chown32"
        | "lchown" | "lchown32" | "fchownat" => Call::ChangePath,
        "ftruncate" | "ftruncate64" | "fallocate" | "fchmod" | "fchown" | "fchown32" => Call::ChangeFile,
        "creat" => Call::Creat,
        "open" => Call::Open,
        "openat" => Call::OpenAt,
        "openat2" => Call::OpenAt2,
        "stat" | "stat64" | "lstat" | "lstat64" | "access" => Call::Lookup,
        "newfstatat" | "fstatat" | "fstatat64" | "statx" | "faccessat" | "faccessat2" => Call::LookupAt,
        "socketcall" => Call::SocketCall,
        _ => Call::Other,
    }
}
