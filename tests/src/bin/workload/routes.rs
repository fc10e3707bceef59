//! One step of each kind of I/O, and of each thing that only looks like I/O.

use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::net::UdpSocket;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::fcntl::{self, PosixFadviseAdvice, SpliceFFlags};
use nix::sys::eventfd::EventFd;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::mman::{self, MapFlags, MmapAdvise, MsFlags, ProtFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::sys::uio;

use crate::asynchronous;

pub type Step = Box<dyn FnMut()>;

const PAGE: usize = 4096;
/// The distance between the pages that steps touch. It exceeds the kernel's fault-around, so that each step faults.
const STRIDE: usize = 64 * PAGE;
const STEPS: usize = 4096;

pub fn file(name: &str) -> File {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(name).unwrap();
    file.write_all_at(&[1; PAGE], 0).unwrap();
    file
}

fn each<T>(mut step: impl FnMut() -> T + 'static) -> Step {
    Box::new(move || _ = step())
}

pub fn step(route: &str) -> Step {
    let (data, other) = (file("data"), file("other"));
    let (mut from_pipe, mut to_pipe) = std::io::pipe().unwrap();
    let flags = SpliceFFlags::empty();
    match route {
        "write" => each(move || (&data).write_all(b"x").unwrap()),
        "writev" => each(move || uio::pwritev(&data, &[IoSlice::new(b"x")], 0).unwrap()),
        "read" => each(move || data.read_exact_at(&mut [0], 0).unwrap()),
        "readv" => each(move || uio::preadv(&data, &mut [IoSliceMut::new(&mut [0])], 0).unwrap()),
        "sendfile" => each(move || nix::sys::sendfile::sendfile(&other, &data, Some(&mut 0), 1).unwrap()),
        "splice" => each(move || {
            (fcntl::splice(&data, Some(&mut 0), &to_pipe, None, 1, flags).unwrap(), from_pipe.read(&mut [0]))
        }),
        "copy_file_range" => {
            each(move || fcntl::copy_file_range(&data, Some(&mut 0), &other, Some(&mut 0), 1).unwrap())
        }
        "reflink" => each(move || {
            // SAFETY: the request takes a descriptor, and no pointer.
            assert_eq!(unsafe { libc::ioctl(other.as_raw_fd(), libc::FICLONE, data.as_raw_fd()) }, 0);
        }),
        "fsync" => each(move || data.sync_all().unwrap()),
        "fdatasync" => each(move || data.sync_data().unwrap()),
        "syncfs" => each(move || nix::unistd::syncfs(&data).unwrap()),
        "sync_file_range" => each(move || {
            // SAFETY: the call takes no pointer.
            assert_eq!(unsafe { libc::sync_file_range(data.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) }, 0);
        }),
        "stdout" => each(|| println!("x")),
        "stderr" => each(|| eprintln!("x")),
        "vmsplice" => each(move || fcntl::vmsplice(std::io::stdout(), &[IoSlice::new(b"x")], flags).unwrap()),
        "tee" => {
            to_pipe.write_all(b"x").unwrap();
            each(move || fcntl::tee(&from_pipe, std::io::stdout(), 1, flags).unwrap())
        }

        "listing" => each(|| fs::read_dir(".").unwrap().count()),
        "create" => each(|| File::create_new(fastrand::u64(..).to_string()).unwrap()),
        "mkdir" => each(|| fs::create_dir("dir").or_else(|_| fs::remove_dir("dir")).unwrap()),
        "rename" => each(|| fs::rename("data", "moved").or_else(|_| fs::rename("moved", "data")).unwrap()),
        "remove" => {
            let mut names: Vec<String> = (0..600).map(|index| format!("file-{index}")).collect();
            names.iter().for_each(|name| _ = File::create(name).unwrap());
            each(move || fs::remove_file(names.pop().unwrap()).unwrap())
        }
        "rmdir" => {
            let mut names: Vec<String> = (0..600).map(|index| format!("dir-{index}")).collect();
            names.iter().for_each(|name| fs::create_dir(name).unwrap());
            each(move || fs::remove_dir(names.pop().unwrap()).unwrap())
        }
        "link" => each(|| fs::hard_link("data", fastrand::u64(..).to_string()).unwrap()),
        "symlink" => each(|| std::os::unix::fs::symlink("data", fastrand::u64(..).to_string()).unwrap()),
        "truncate" => each(move || data.set_len(0).unwrap()),
        "reopen_truncating" => each(|| File::create("data").unwrap()),
        "touch" => each(move || data.set_modified(std::time::SystemTime::now()).unwrap()),

        "socket" => {
            let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
            each(move || (socket.send_to(b"x", socket.local_addr().unwrap()).unwrap(), socket.recv(&mut [0]).unwrap()))
        }
        "pipe" => each(move || (to_pipe.write_all(b"x").unwrap(), from_pipe.read_exact(&mut [0]).unwrap())),
        "device" => each(|| fs::write("/dev/null", b"x").unwrap()),
        "pseudo" => each(look_at_pseudo_files),
        "notifications" => notifications(),
        "nothing_moved" => each(move || (data.read_at(&mut [0], 1 << 20).unwrap(), data.write_at(&[], 0).unwrap())),
        "failing" => {
            let read_only = File::open("data").unwrap();
            each(move || {
                (
                    read_only.write_at(b"x", 0).unwrap_err(),
                    fs::remove_file("none").unwrap_err(),
                    fs::create_dir(".").unwrap_err(),
                )
            })
        }
        "trying" => each(move || try_fast_calls(&data)),
        "copy_until_full" => each(move || {
            let mut end = other.metadata().unwrap().len() as i64;
            while fcntl::copy_file_range(&data, Some(&mut 0), &other, Some(&mut end), PAGE).is_ok() {}
            try_fast_calls(&data);
        }),
        "new_paths" => each(|| fs::metadata(fastrand::u64(..).to_string()).unwrap_err()),
        "looking" => each(|| (fs::metadata("data").unwrap(), File::open("data").unwrap())),
        // The one write comes in the same tick as many events that are not progress.
        "write_among_noise" => {
            let (mut near, mut far) = UnixStream::pair().unwrap();
            let mut noise =
                move || (near.write_all(b"x").unwrap(), far.read_exact(&mut [0]).unwrap(), look_at_pseudo_files());
            each(move || (noise(), data.write_all_at(b"x", 0).unwrap(), noise()))
        }
        _ if route.starts_with("mmap") || route == "msync" => mapping(route, data),
        _ => asynchronous::step(route, data),
    }
}

pub fn read_from_disk() -> Step {
    let data = file("data");
    data.sync_all().unwrap();
    each(move || {
        fcntl::posix_fadvise(&data, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
        data.read_exact_at(&mut [0], 0).unwrap();
    })
}

/// Calls that programs try first, and whose failure only sends them to `read` and `write`.
fn try_fast_calls(data: &File) {
    let appending = File::options().append(true).open("other").unwrap();
    let (socket, _peer) = UnixStream::pair().unwrap();
    assert_eq!(fcntl::copy_file_range(data, Some(&mut 0), &appending, None, 1), Err(Errno::EBADF));
    assert_eq!(nix::sys::sendfile::sendfile(&appending, data, Some(&mut 0), 1), Err(Errno::EINVAL));
    assert_eq!(fcntl::splice(data, Some(&mut 0), &socket, None, 1, SpliceFFlags::empty()), Err(Errno::EINVAL));
}

fn look_at_pseudo_files() {
    fs::read("/proc/self/stat").unwrap();
    fs::read("/sys/devices/system/cpu/online").unwrap();
    fs::read_dir("/proc/self/fd").unwrap().count();
    fs::write("/proc/self/comm", "workload").unwrap();
}

fn notifications() -> Step {
    let (event, timer) =
        (EventFd::new().unwrap(), TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::empty()).unwrap());
    timer.set(Expiration::Interval(std::time::Duration::from_millis(10).into()), TimerSetTimeFlags::empty()).unwrap();
    let changes = Inotify::init(InitFlags::empty()).unwrap();
    changes.add_watch("data", AddWatchFlags::IN_OPEN).unwrap();
    each(move || {
        event.write(1).and_then(|_| event.read()).and_then(|_| timer.wait()).unwrap();
        File::open("data").unwrap();
        changes.read_events().unwrap()
    })
}

fn mapping(route: &str, data: File) -> Step {
    let length = NonZeroUsize::new(STEPS * STRIDE).unwrap();
    data.set_len(length.get() as u64).unwrap();
    data.sync_all().unwrap();
    fcntl::posix_fadvise(&data, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).unwrap();
    // Or khugepaged loads the pages ahead of the steps, whose faults then need no storage.
    nix::sys::prctl::set_thp_disable(true).unwrap();
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: a new mapping overlaps nothing, and it is never removed.
    let start: NonNull<u8> =
        unsafe { mman::mmap(None, length, access, MapFlags::MAP_SHARED, data.as_fd(), 0) }.unwrap().cast();
    // SAFETY: the range is that mapping.
    unsafe { mman::madvise(start.cast(), length.get(), MmapAdvise::MADV_RANDOM) }.unwrap();
    let (route, mut offset) = (route.to_owned(), 0);
    each(move || {
        offset = (offset + STRIDE) % length;
        // SAFETY: every address is inside the mapping, which nothing else in this process uses.
        unsafe {
            match route.as_str() {
                "mmap_write" => start.add(offset).write_volatile(1),
                "mmap_many" => start.add(offset).write_bytes(1, STRIDE),
                "mmap_read" => _ = start.add(offset).read_volatile(),
                "mmap_same_page" => _ = start.read_volatile(),
                _ => mman::msync(start.cast(), PAGE, MsFlags::MS_SYNC).unwrap(),
            }
        }
    })
}
