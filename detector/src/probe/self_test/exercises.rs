//! One exercise for each kind of I/O that `docs/progress.md` says is seen.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::time::SystemTime;

use detector_common::activity::{IPC_RECEIVE, IPC_SEND, META, NET_RECEIVE, NET_SEND, READ, STDERR, STDOUT, WRITE};
use nix::errno::Errno;
use nix::fcntl::{self, FallocateFlags, SpliceFFlags};
use nix::sys::mman::{MsFlags, msync};
use nix::sys::sendfile::sendfile;
use nix::sys::socket::{self, MsgFlags};
use nix::sys::stat::Mode;
use nix::sys::uio;
use nix::unistd;
use rustix::fs::ioctl_ficlone;

use super::asynchronous::{self, AIO_READ, AIO_WRITE};
use super::kit::{Kit, unsupported};
use crate::core::Route::{self, Aio, Copy, IoUring, Listing, Meta, Mmap, Net, ReadWrite, Sync};

type Perform = fn(&Kit) -> io::Result<()>;

pub struct Exercise {
    pub name: &'static str,
    pub route: Route,
    /// The activities that must all be stamped.
    pub expected: u32,
    pub perform: Perform,
    /// Every call that leads to the same VFS function. If that is inlined, their entries are hooked instead.
    pub calls: &'static [&'static str],
}

const fn exercise(name: &'static str, route: Route, expected: u32, perform: Perform) -> Exercise {
    Exercise { name, route, expected, perform, calls: &[] }
}

impl Exercise {
    const fn through(mut self, calls: &'static [&'static str]) -> Self {
        self.calls = calls;
        self
    }
}

fn done<T, E: Into<io::Error>>(result: Result<T, E>) -> io::Result<()> {
    result.map(drop).map_err(Into::into)
}

const NO_WAIT: SpliceFFlags = SpliceFFlags::SPLICE_F_NONBLOCK;

/// In order: some use what the ones before have made.
pub const EXERCISES: &[Exercise] = &[
    exercise("write", ReadWrite, WRITE, |kit| (&kit.file).write_all(b"iostall")),
    exercise("read", ReadWrite, READ, |kit| (&kit.file).rewind().and_then(|()| (&kit.file).read_exact(&mut [0]))),
    exercise("pwrite", ReadWrite, WRITE, |kit| kit.file.write_all_at(b"i", 0)),
    exercise("pread", ReadWrite, READ, |kit| kit.file.read_exact_at(&mut [0], 0)),
    exercise("writev", ReadWrite, WRITE, |kit| done(uio::writev(&kit.file, &[IoSlice::new(b"i")]))),
    exercise("readv", ReadWrite, READ, |kit| done(uio::readv(&kit.file, &mut [IoSliceMut::new(&mut [0])]))),
    exercise("pwritev", ReadWrite, WRITE, |kit| done(uio::pwritev(&kit.file, &[IoSlice::new(b"i")], 0))),
    exercise("preadv", ReadWrite, READ, |kit| done(uio::preadv(&kit.file, &mut [IoSliceMut::new(&mut [0])], 0))),
    // The answer's own write may be stamped only after it has been read. A space before it does no harm.
    exercise("stdout", ReadWrite, STDOUT, |_| done(unistd::write(io::stdout(), b" "))),
    exercise("stderr", ReadWrite, STDERR, |_| io::stderr().write_all(b" ")),
    exercise("pipe", ReadWrite, IPC_SEND | IPC_RECEIVE, |kit| {
        (&kit.pipes[0].1).write_all(b"ii").and_then(|()| (&kit.pipes[0].0).read_exact(&mut [0]))
    }),
    exercise("sendfile", Copy, READ | WRITE, |kit| done(sendfile(&kit.other, &kit.file, Some(&mut 0), 1))),
    exercise("splice", Copy, READ | IPC_SEND, |kit| {
        done(fcntl::splice(&kit.file, Some(&mut 0), &kit.pipes[0].1, None, 1, NO_WAIT))
    })
    .through(&["splice"]),
    exercise("vmsplice", Copy, IPC_SEND, |kit| done(fcntl::vmsplice(&kit.pipes[0].1, &[IoSlice::new(b"i")], NO_WAIT))),
    exercise("tee", Copy, IPC_SEND, |kit| done(fcntl::tee(&kit.pipes[0].0, &kit.pipes[1].1, 1, NO_WAIT))),
    exercise("copy_file_range", Copy, READ | WRITE, |kit| {
        done(fcntl::copy_file_range(&kit.file, Some(&mut 0), &kit.other, Some(&mut 0), 1))
    })
    .through(&["copy_file_range"]),
    exercise("reflink", Copy, READ | WRITE, reflink),
    exercise("fsync", Sync, WRITE, |kit| kit.file.sync_all()),
    exercise("fdatasync", Sync, WRITE, |kit| kit.file.sync_data()),
    exercise("syncfs", Sync, WRITE, |kit| done(unistd::syncfs(&kit.file))).through(&["syncfs"]),
    // SAFETY: the page is mapped.
    exercise("msync", Sync, WRITE, |kit| done(unsafe { msync(kit.page, 1, MsFlags::MS_SYNC) })).through(&["msync"]),
    exercise("sync_file_range", Sync, WRITE, |kit| {
        // SAFETY: the call takes no pointer.
        done(Errno::result(unsafe { libc::sync_file_range(kit.file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) }))
    }),
    exercise("ftruncate", Meta, META, |kit| kit.other.set_len(0)),
    exercise("fallocate", Meta, META, |kit| done(fcntl::fallocate(&kit.other, FallocateFlags::empty(), 0, 1))),
    exercise("touch", Meta, META, |kit| kit.other.set_modified(SystemTime::now())),
    exercise("mkdir", Meta, META, |kit| fs::create_dir(kit.path("dir")?)).through(&["mkdir", "mkdirat"]),
    exercise("rmdir", Meta, META, |kit| fs::remove_dir(kit.path("dir")?)).through(&["rmdir", "unlinkat"]),
    exercise("create", Meta, META, |kit| done(File::create_new(kit.path("a")?))),
    exercise("truncating open", Meta, META, |kit| done(File::create(kit.path("a")?))),
    exercise("truncate", Meta, META, |kit| done(unistd::truncate(&kit.path("a")?, 1))),
    exercise("chmod", Meta, META, |kit| fs::set_permissions(kit.path("a")?, Permissions::from_mode(0o600))),
    exercise("link", Meta, META, |kit| fs::hard_link(kit.path("a")?, kit.path("b")?)).through(&["link", "linkat"]),
    exercise("symlink", Meta, META, |kit| symlink("a", kit.path("c")?)).through(&["symlink", "symlinkat"]),
    exercise("mknod", Meta, META, |kit| done(unistd::mkfifo(&kit.path("d")?, Mode::empty())))
        .through(&["mknod", "mknodat"]),
    exercise("rename", Meta, META, |kit| fs::rename(kit.path("a")?, kit.path("e")?)).through(&[
        "rename",
        "renameat",
        "renameat2",
    ]),
    exercise("unlink", Meta, META, |kit| fs::remove_file(kit.path("e")?)).through(&["unlink", "unlinkat"]),
    exercise("getdents", Listing, READ, |kit| fs::read_dir(kit.path("")?)?.try_for_each(done)),
    exercise("sendto", Net, NET_SEND, |kit| done(socket::send(kit.sockets.0.as_raw_fd(), b"i", MsgFlags::empty()))),
    exercise("recvfrom", Net, NET_RECEIVE, |kit| {
        done(socket::recv(kit.sockets.1.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT))
    }),
    exercise("sendmsg", Net, NET_SEND, |kit| {
        done(socket::sendmsg::<()>(kit.sockets.0.as_raw_fd(), &[IoSlice::new(b"i")], &[], MsgFlags::empty(), None))
    }),
    exercise("recvmsg", Net, NET_RECEIVE, |kit| {
        let socket = kit.sockets.1.as_raw_fd();
        done(socket::recvmsg::<()>(socket, &mut [IoSliceMut::new(&mut [0])], None, MsgFlags::MSG_DONTWAIT))
    }),
    exercise("AIO write", Aio, WRITE, |kit| asynchronous::aio(AIO_WRITE, &kit.file)),
    exercise("AIO read", Aio, READ, |kit| asynchronous::aio(AIO_READ, &kit.file)),
    exercise("io_uring write", IoUring, WRITE, |kit| asynchronous::uring_write(&kit.file)),
    exercise("io_uring read", IoUring, READ, |kit| asynchronous::uring_read(&kit.file)),
    exercise("io_uring write with SQPOLL", IoUring, WRITE, |kit| asynchronous::uring_sqpoll(&kit.file)),
    exercise("io_uring write with no completion", IoUring, WRITE, |kit| asynchronous::uring_no_completion(&kit.file)),
    exercise("mmap read", Mmap, READ, |kit| {
        // SAFETY: the page is mapped, and lies inside its file.
        unsafe { kit.disk()?.page.cast::<u8>().read_volatile() };
        Ok(())
    }),
    exercise("mmap write", Mmap, WRITE, dirty_page),
];

fn reflink(kit: &Kit) -> io::Result<()> {
    let [from, to] = &kit.disk()?.files;
    match ioctl_ficlone(to, from).map_err(|errno| Errno::from_raw(errno.raw_os_error())) {
        Err(Errno::EOPNOTSUPP | Errno::ENOSPC | Errno::EDQUOT) => Err(unsupported("the disk at hand makes no reflink")),
        result => done(result),
    }
}

/// The kernel makes the store, so that a full disk gives an error and not SIGBUS.
fn dirty_page(kit: &Kit) -> io::Result<()> {
    // SAFETY: the call writes one byte of a page that is mapped, and that nothing refers to.
    match Errno::result(unsafe { libc::syscall(libc::SYS_getrandom, kit.disk()?.page.as_ptr(), 1, 0) }) {
        Err(Errno::EFAULT) => Err(unsupported("the disk at hand is full")),
        result => done(result),
    }
}
