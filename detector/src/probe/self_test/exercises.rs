//! One exercise for each kind of I/O that `docs/detection.md` says is seen.

use std::fs::{self, File, Permissions};
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::time::SystemTime;

use detector_common::activity::{IPC_RECEIVE, IPC_SEND, META, NET_RECEIVE, NET_SEND, READ, STDERR, STDOUT, WRITE};
use detector_core::Route::{self, Aio, Copy, IoUring, Listing, Meta, Mmap, Net, ReadWrite, Sync};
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
use super::fixture::{Fixture, unsupported};

type Perform = fn(&Fixture) -> io::Result<()>;

pub struct Exercise {
    pub name: &'static str,
    pub route: Route,
    /// The activities that must all be stamped.
    pub expected: u32,
    pub perform: Perform,
    /// Every call that leads to the same VFS function. If that is inlined, their entries are probed instead.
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

/// The order matters: some use files that earlier ones have made.
pub const EXERCISES: &[Exercise] = &[
    exercise("write", ReadWrite, WRITE, |fixture| (&fixture.file).write_all(b"iostall")),
    exercise("read", ReadWrite, READ, |fixture| {
        (&fixture.file).rewind().and_then(|()| (&fixture.file).read_exact(&mut [0]))
    }),
    exercise("pwrite", ReadWrite, WRITE, |fixture| fixture.file.write_all_at(b"i", 0)),
    exercise("pread", ReadWrite, READ, |fixture| fixture.file.read_exact_at(&mut [0], 0)),
    exercise("writev", ReadWrite, WRITE, |fixture| done(uio::writev(&fixture.file, &[IoSlice::new(b"i")]))),
    exercise("readv", ReadWrite, READ, |fixture| done(uio::readv(&fixture.file, &mut [IoSliceMut::new(&mut [0])]))),
    exercise("pwritev", ReadWrite, WRITE, |fixture| done(uio::pwritev(&fixture.file, &[IoSlice::new(b"i")], 0))),
    exercise("preadv", ReadWrite, READ, |fixture| {
        done(uio::preadv(&fixture.file, &mut [IoSliceMut::new(&mut [0])], 0))
    }),
    // The helper answers on standard output, but that write may be stamped too late. So write a space, which JSON
    // ignores.
    exercise("stdout", ReadWrite, STDOUT, |_| done(unistd::write(io::stdout(), b" "))),
    exercise("stderr", ReadWrite, STDERR, |_| io::stderr().write_all(b" ")),
    exercise("pipe", ReadWrite, IPC_SEND | IPC_RECEIVE, |fixture| {
        (&fixture.pipes[0].1).write_all(b"ii").and_then(|()| (&fixture.pipes[0].0).read_exact(&mut [0]))
    }),
    exercise("sendfile", Copy, READ | WRITE, |fixture| done(sendfile(&fixture.other, &fixture.file, Some(&mut 0), 1))),
    exercise("splice", Copy, READ | IPC_SEND, |fixture| {
        done(fcntl::splice(&fixture.file, Some(&mut 0), &fixture.pipes[0].1, None, 1, NO_WAIT))
    })
    .through(&["splice"]),
    exercise("vmsplice", Copy, IPC_SEND, |fixture| {
        done(fcntl::vmsplice(&fixture.pipes[0].1, &[IoSlice::new(b"i")], NO_WAIT))
    }),
    exercise("tee", Copy, IPC_SEND, |fixture| done(fcntl::tee(&fixture.pipes[0].0, &fixture.pipes[1].1, 1, NO_WAIT))),
    exercise("copy_file_range", Copy, READ | WRITE, |fixture| {
        done(fcntl::copy_file_range(&fixture.file, Some(&mut 0), &fixture.other, Some(&mut 0), 1))
    })
    .through(&["copy_file_range"]),
    exercise("reflink", Copy, READ | WRITE, reflink),
    exercise("fsync", Sync, WRITE, |fixture| fixture.file.sync_all()),
    exercise("fdatasync", Sync, WRITE, |fixture| fixture.file.sync_data()),
    exercise("syncfs", Sync, WRITE, |fixture| done(unistd::syncfs(&fixture.file))).through(&["syncfs"]),
    // SAFETY: the page is mapped.
    exercise("msync", Sync, WRITE, |fixture| done(unsafe { msync(fixture.page, 1, MsFlags::MS_SYNC) }))
        .through(&["msync"]),
    exercise("sync_file_range", Sync, WRITE, |fixture| {
        // SAFETY: the call takes no pointer.
        done(Errno::result(unsafe {
            libc::sync_file_range(fixture.file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE)
        }))
    }),
    exercise("ftruncate", Meta, META, |fixture| fixture.other.set_len(0)),
    exercise("fallocate", Meta, META, |fixture| done(fcntl::fallocate(&fixture.other, FallocateFlags::empty(), 0, 1))),
    exercise("touch", Meta, META, |fixture| fixture.other.set_modified(SystemTime::now())),
    exercise("mkdir", Meta, META, |fixture| fs::create_dir(fixture.path("dir")?)).through(&["mkdir", "mkdirat"]),
    exercise("rmdir", Meta, META, |fixture| fs::remove_dir(fixture.path("dir")?)).through(&["rmdir", "unlinkat"]),
    exercise("create", Meta, META, |fixture| done(File::create_new(fixture.path("a")?))),
    exercise("truncating open", Meta, META, |fixture| done(File::create(fixture.path("a")?))),
    exercise("truncate", Meta, META, |fixture| done(unistd::truncate(&fixture.path("a")?, 1))),
    exercise("chmod", Meta, META, |fixture| fs::set_permissions(fixture.path("a")?, Permissions::from_mode(0o600))),
    exercise("link", Meta, META, |fixture| fs::hard_link(fixture.path("a")?, fixture.path("b")?))
        .through(&["link", "linkat"]),
    exercise("symlink", Meta, META, |fixture| symlink("a", fixture.path("c")?)).through(&["symlink", "symlinkat"]),
    exercise("mknod", Meta, META, |fixture| done(unistd::mkfifo(&fixture.path("d")?, Mode::empty())))
        .through(&["mknod", "mknodat"]),
    exercise("rename", Meta, META, |fixture| fs::rename(fixture.path("a")?, fixture.path("e")?)).through(&[
        "rename",
        "renameat",
        "renameat2",
    ]),
    exercise("unlink", Meta, META, |fixture| fs::remove_file(fixture.path("e")?)).through(&["unlink", "unlinkat"]),
    exercise("getdents", Listing, READ, |fixture| fs::read_dir(fixture.path("")?)?.try_for_each(done)),
    exercise("sendto", Net, NET_SEND, |fixture| {
        done(socket::send(fixture.sockets.0.as_raw_fd(), b"i", MsgFlags::empty()))
    }),
    exercise("recvfrom", Net, NET_RECEIVE, |fixture| {
        done(socket::recv(fixture.sockets.1.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT))
    }),
    exercise("sendmsg", Net, NET_SEND, |fixture| {
        done(socket::sendmsg::<()>(fixture.sockets.0.as_raw_fd(), &[IoSlice::new(b"i")], &[], MsgFlags::empty(), None))
    }),
    exercise("recvmsg", Net, NET_RECEIVE, |fixture| {
        let socket = fixture.sockets.1.as_raw_fd();
        done(socket::recvmsg::<()>(socket, &mut [IoSliceMut::new(&mut [0])], None, MsgFlags::MSG_DONTWAIT))
    }),
    exercise("AIO write", Aio, WRITE, |fixture| asynchronous::aio(AIO_WRITE, &fixture.file)),
    exercise("AIO read", Aio, READ, |fixture| asynchronous::aio(AIO_READ, &fixture.file)),
    exercise("io_uring write", IoUring, WRITE, |fixture| asynchronous::uring_write(&fixture.file)),
    exercise("io_uring read", IoUring, READ, |fixture| asynchronous::uring_read(&fixture.file)),
    exercise("io_uring write with SQPOLL", IoUring, WRITE, |fixture| asynchronous::uring_sqpoll(&fixture.file)),
    exercise("io_uring write with no completion", IoUring, WRITE, |fixture| {
        asynchronous::uring_no_completion(&fixture.file)
    }),
    exercise("mmap read", Mmap, READ, |fixture| {
        // SAFETY: the page is mapped, and lies inside its file.
        unsafe { fixture.disk()?.page.cast::<u8>().read_volatile() };
        Ok(())
    }),
    exercise("mmap write", Mmap, WRITE, dirty_page),
];

fn reflink(fixture: &Fixture) -> io::Result<()> {
    let [from, to] = &fixture.disk()?.files;
    match ioctl_ficlone(to, from).map_err(|errno| Errno::from_raw(errno.raw_os_error())) {
        Err(Errno::EOPNOTSUPP | Errno::ENOSPC | Errno::EDQUOT) => Err(unsupported("the disk at hand makes no reflink")),
        result => done(result),
    }
}

/// The kernel makes the store, so that a full disk gives an error and not SIGBUS.
fn dirty_page(fixture: &Fixture) -> io::Result<()> {
    // SAFETY: the call writes one byte of a page that is mapped, and that nothing refers to.
    match Errno::result(unsafe { libc::syscall(libc::SYS_getrandom, fixture.disk()?.page.as_ptr(), 1, 0) }) {
        Err(Errno::EFAULT) => Err(unsupported("the disk at hand is full")),
        result => done(result),
    }
}
