//! Linux AIO and io_uring.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;

use io_uring::types::{Fd, Fixed, Timespec};
use io_uring::{IoUring, opcode, squeue};
use nix::sys::eventfd::EventFd;

use crate::routes::Step;

pub fn step(route: &str, data: File) -> Step {
    // These last as long as the process, so the kernel can use them at any time.
    let buffer = Box::leak(Box::new(1u64.to_ne_bytes())).as_mut_ptr();
    let file = Box::leak(Box::new(data)).as_raw_fd();
    let ring = || IoUring::new(8).unwrap();
    match route {
        "aio_read" => aio(0, file, buffer),
        "aio_write" => aio(1, file, buffer),
        "uring_read" => submit(ring(), vec![opcode::Read::new(Fd(file), buffer, 1).build()]),
        "uring_write" => submit(ring(), vec![opcode::Write::new(Fd(file), buffer, 1).build()]),
        "uring_sqpoll" => {
            let ring: IoUring = IoUring::builder().setup_sqpoll(10).build(8).unwrap();
            ring.submitter().register_files(&[file]).unwrap();
            submit(ring, vec![opcode::Write::new(Fixed(0), buffer, 1).build()])
        }
        "uring_no_completion" => {
            // Before Linux 5.17 the flag is refused, and a program must take the completion.
            let (ring, mut flags) = (ring(), squeue::Flags::IO_LINK);
            flags.set(squeue::Flags::SKIP_SUCCESS, ring.params().is_feature_skip_cqe_on_success());
            submit(ring, vec![opcode::Write::new(Fd(file), buffer, 1).build().flags(flags), opcode::Nop::new().build()])
        }
        "uring_no_file" => {
            let (near, far) = Box::leak(Box::new(UnixStream::pair().unwrap()));
            let event = Fd(Box::leak(Box::new(EventFd::new().unwrap())).as_raw_fd());
            let entries = vec![
                opcode::Write::new(Fd(near.as_raw_fd()), buffer, 1).build(),
                opcode::Recv::new(Fd(far.as_raw_fd()), Box::leak(Box::new(0)), 1).build(),
                opcode::Write::new(event, buffer, 8).build(),
                opcode::Timeout::new(Box::leak(Box::new(Timespec::new().nsec(1000)))).build(),
            ];
            submit(ring(), entries)
        }
        _ => panic!("unknown route {route}"),
    }
}

/// Makes one direct write to a file and waits for it. With no file, it waits for a completion that never comes.
pub fn wait_for_completion(interface: &str, path: Option<&str>) {
    let file = path.map(|path| File::options().write(true).custom_flags(libc::O_DIRECT).open(path).unwrap());
    let buffer = Box::leak(Box::new(0u8));
    match (interface, &file) {
        ("aio", Some(file)) => aio(1, file.as_raw_fd(), buffer)(),
        ("aio", None) => await_aio(aio_context()),
        (_, Some(file)) => {
            submit(IoUring::new(8).unwrap(), vec![opcode::Write::new(Fd(file.as_raw_fd()), buffer, 1).build()])()
        }
        (_, None) => submit(IoUring::new(8).unwrap(), Vec::new())(),
    }
}

fn submit(mut ring: IoUring, entries: Vec<squeue::Entry>) -> Step {
    Box::new(move || {
        // SAFETY: what the entries point to is never freed.
        unsafe { ring.submission().push_multiple(&entries) }.unwrap();
        let _ = ring.submit_and_wait(1);
        ring.completion().for_each(|done| assert!(done.result() >= 0 || done.result() == -libc::ETIME));
    })
}

fn aio_context() -> u64 {
    let mut context = 0u64;
    // SAFETY: the call stores one word.
    assert_eq!(unsafe { libc::syscall(libc::SYS_io_setup, 1, &raw mut context) }, 0);
    context
}

fn await_aio(context: u64) {
    let mut event = [0u64; 4];
    // SAFETY: it has the layout of `struct io_event`.
    assert_eq!(unsafe { libc::syscall(libc::SYS_io_getevents, context, 1, 1, event.as_mut_ptr(), 0usize) }, 1);
}

fn aio(opcode: u64, file: i32, buffer: *mut u8) -> Step {
    let context = aio_context();
    Box::new(move || {
        let request = [0, 0, opcode | (file as u64) << 32, buffer as u64, 1, 0, 0, 0];
        // SAFETY: it has the layout of `struct iocb`, and the buffer is never freed.
        assert_eq!(unsafe { libc::syscall(libc::SYS_io_submit, context, 1, [request.as_ptr()].as_ptr()) }, 1);
        await_aio(context);
    })
}
