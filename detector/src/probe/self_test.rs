//! The start-up self-test: a helper process does each kind of I/O in a scratch cgroup, and the hooks must see it.
//! A hook can attach and still never fire, when the compiler has inlined its function.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_common::activity::{META, NET_RECEIVE, NET_SEND, READ, WRITE};
use detector_common::slot_flag;
use nix::fcntl::{self, FallocateFlags, SpliceFFlags};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{self, MsgFlags};
use nix::sys::uio;
use nix::unistd;
use tracing::{debug, warn};

use super::hooks::Route;
use super::{Programs, SlotId, Table};
use crate::cgroup::{Cgroup, Hierarchies};
use crate::os;
use crate::watchdog::Hooks;

/// What the helper works on. Making it is not part of any exercise.
struct Kit {
    file: File,
    other: File,
    pipe: (io::PipeReader, io::PipeWriter),
    sockets: (UnixStream, UnixStream),
}

type Exercise = (&'static str, Route, u32, fn(&Kit, &Path) -> io::Result<()>);

fn done<T, E: Into<io::Error>>(result: Result<T, E>) -> io::Result<()> {
    result.map(drop).map_err(Into::into)
}

/// In order: some use what the ones before have made.
const EXERCISES: &[Exercise] = &[
    ("write", Route::ReadWrite, WRITE, |kit, _| kit.file.write_all_at(b"iostall", 0)),
    ("read", Route::ReadWrite, READ, |kit, _| kit.file.read_exact_at(&mut [0], 0)),
    ("writev", Route::ReadWrite, WRITE, |kit, _| done(uio::pwritev(&kit.file, &[IoSlice::new(b"i")], 0))),
    ("readv", Route::ReadWrite, READ, |kit, _| done(uio::preadv(&kit.file, &mut [IoSliceMut::new(&mut [0])], 0))),
    ("sendfile", Route::Copy, WRITE, |kit, _| {
        done(nix::sys::sendfile::sendfile(&kit.other, &kit.file, Some(&mut 0), 1))
    }),
    ("splice", Route::Copy, READ, |kit, _| {
        done(fcntl::splice(&kit.file, Some(&mut 0), &kit.pipe.1, None, 1, SpliceFFlags::empty()))
    }),
    ("copy_file_range", Route::Copy, WRITE, |kit, _| {
        done(fcntl::copy_file_range(&kit.file, Some(&mut 0), &kit.other, Some(&mut 0), 1))
    }),
    ("fsync", Route::Sync, WRITE, |kit, _| kit.file.sync_all()),
    ("fdatasync", Route::Sync, WRITE, |kit, _| kit.file.sync_data()),
    ("ftruncate", Route::Meta, META, |kit, _| kit.other.set_len(0)),
    ("fallocate", Route::Meta, META, |kit, _| done(fcntl::fallocate(&kit.other, FallocateFlags::empty(), 0, 1))),
    ("mkdir", Route::Meta, META, |_, dir| fs::create_dir(dir)),
    ("create", Route::Meta, META, |_, dir| done(File::create_new(dir.join("a")))),
    ("rename", Route::Meta, META, |_, dir| fs::rename(dir.join("a"), dir.join("b"))),
    ("getdents", Route::Listing, READ, |_, dir| fs::read_dir(dir)?.try_for_each(done)),
    ("unlink", Route::Meta, META, |_, dir| fs::remove_file(dir.join("b"))),
    ("rmdir", Route::Meta, META, |_, dir| fs::remove_dir(dir)),
    ("sendto", Route::Net, NET_SEND, |kit, _| done(socket::send(kit.sockets.0.as_raw_fd(), b"i", MsgFlags::empty()))),
    ("recvfrom", Route::Net, NET_RECEIVE, |kit, _| {
        done(socket::recv(kit.sockets.1.as_raw_fd(), &mut [0], MsgFlags::MSG_DONTWAIT))
    }),
    ("sendmsg", Route::Net, NET_SEND, |kit, _| {
        done(socket::sendmsg::<()>(kit.sockets.0.as_raw_fd(), &[IoSlice::new(b"i")], &[], MsgFlags::empty(), None))
    }),
    ("recvmsg", Route::Net, NET_RECEIVE, |kit, _| {
        let socket = kit.sockets.1.as_raw_fd();
        done(socket::recvmsg::<()>(socket, &mut [IoSliceMut::new(&mut [0])], None, MsgFlags::MSG_DONTWAIT))
    }),
    ("io_submit", Route::Aio, WRITE, |kit, _| write_by_aio(&kit.file)),
    ("io_uring", Route::IoUring, WRITE, |kit, _| write_by_io_uring(&kit.file)),
];

fn write_by_aio(file: &File) -> io::Result<()> {
    static DATA: u8 = 0;
    const PWRITE: u64 = 1;
    // `struct iocb`: the opcode and descriptor share the third word, then come the buffer and its length.
    let request: [u64; 8] = [0, 0, PWRITE | (file.as_raw_fd() as u64) << 32, &raw const DATA as u64, 1, 0, 0, 0];
    let mut context = 0u64;
    // SAFETY: the kernel copies the request during the call, and the buffer is static.
    unsafe {
        nix::errno::Errno::result(libc::syscall(libc::SYS_io_setup, 1, &raw mut context))?;
        done(nix::errno::Errno::result(libc::syscall(libc::SYS_io_submit, context, 1, [request.as_ptr()].as_ptr())))
    }
}

fn write_by_io_uring(file: &File) -> io::Result<()> {
    let mut ring = io_uring::IoUring::new(1)?;
    let write = io_uring::opcode::Write::new(io_uring::types::Fd(file.as_raw_fd()), b"i".as_ptr(), 1).build();
    // SAFETY: the buffer is static, and the file stays open until the write has completed.
    unsafe { ring.submission().push(&write) }.map_err(io::Error::other)?;
    done(ring.submit_and_wait(1))
}

/// The helper's side: one exercise for each byte on its input, answered with a line.
pub fn exercise_routes() -> Result<()> {
    let memory_file = || memfd_create("iostall-self-test", MFdFlags::empty()).map(File::from);
    let kit = Kit { file: memory_file()?, other: memory_file()?, pipe: io::pipe()?, sockets: UnixStream::pair()? };
    let writable =
        ["/dev/shm", "/run", "/tmp"].into_iter().find(|dir| unistd::access(*dir, unistd::AccessFlags::W_OK).is_ok());
    let dir = Path::new(writable.unwrap_or("/tmp")).join(format!("iostall-self-test-{}", os::random_hex::<8>()));
    println!("ready");
    for (.., exercise) in EXERCISES {
        if io::stdin().read(&mut [0])? == 0 {
            break;
        }
        println!("{}", exercise(&kit, &dir).map_or_else(|error| error.to_string(), |()| "ok".to_owned()));
    }
    // It is still there only if the daemon went away in the middle.
    let _ = fs::remove_dir_all(dir);
    Ok(())
}

/// Returns the routes that the hooks did not see. It is an error if they do not see plain reads and writes.
pub(super) fn run(programs: &mut Programs, table: &mut Table, hierarchies: &Hierarchies) -> Result<Vec<Route>> {
    programs.attach_what_works()?;
    let own = hierarchies.of_process(std::process::id())?;
    let scratch = scratch_cgroup(own.first().context("this process is in no cgroup that is mounted")?)?;
    let slot = table.allocate()?;
    table.set(slot, 0, slot_flag::SELF_TEST, 0);
    table.bind(scratch.identity(), slot)?;

    let helper = os::helper("self-test").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let unseen = helper.context("cannot start the helper").and_then(|mut helper| {
        let unseen = direct(&mut helper, &scratch, table, slot);
        helper.wait()?;
        unseen
    });

    scratch.dispose(false, Duration::from_secs(5));
    table.unbind(scratch.identity())?;
    table.release(slot);
    // The proof renames its thread. On the main one that would rename the process, which other daemons ignore by name.
    let proved = std::thread::scope(|scope| scope.spawn(|| programs.prove()).join().expect("a proof does not panic"));
    programs.set(Hooks::Off)?;
    proved?;
    let unseen = unseen?;
    ensure!(!unseen.contains(&Route::ReadWrite), "the hooks do not see a plain read or write");
    Ok(unseen)
}

/// Also removes the ones left by daemons that were killed during their self-test.
fn scratch_cgroup(own: &Path) -> Result<Cgroup> {
    const PREFIX: &str = "iostall-self-test-";
    for sibling in Cgroup::open(own)?.children() {
        let maker = sibling.name().strip_prefix(PREFIX).and_then(|rest| rest.split('-').next());
        if maker.is_some_and(|pid| !Path::new("/proc").join(pid).exists()) {
            sibling.remove();
        }
    }
    Ok(Cgroup::create(&own.join(format!("{PREFIX}{}-{}", std::process::id(), os::random_hex::<4>())))?)
}

fn direct(helper: &mut Child, scratch: &Cgroup, table: &mut Table, slot: SlotId) -> Result<Vec<Route>> {
    let mut orders = helper.stdin.take().context("no pipe to the helper")?;
    let mut answers = BufReader::new(helper.stdout.take().context("no pipe from the helper")?).lines();
    let mut answer = || anyhow::Ok(answers.next().context("the helper ended early")??);
    scratch.adopt(helper.id())?;
    answer()?;
    let mut unseen = Vec::new();
    for &(name, route, expected, _) in EXERCISES {
        table.take_activity(slot);
        orders.write_all(b"!")?;
        match answer()?.as_str() {
            "ok" if table.take_activity(slot) & expected != 0 => {}
            "ok" => {
                warn!("the self-test's {name} was not seen");
                unseen.push(route);
            }
            error => {
                ensure!(route != Route::ReadWrite, "the helper cannot {name}: {error}");
                debug!("the self-test cannot try {name}: {error}");
            }
        }
    }
    Ok(unseen)
}
