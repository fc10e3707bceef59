//! The exercises of Linux AIO and io_uring.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use io_uring::types::{Fd, Fixed};
use io_uring::{IoUring, opcode, squeue};
use nix::errno::Errno;

use super::fixture::unsupported;

pub const AIO_READ: u64 = 0;
pub const AIO_WRITE: u64 = 1;

/// Never freed, so the kernel can use it at any time.
fn buffer() -> *mut u8 {
    Box::into_raw(Box::new(0))
}

pub fn aio(opcode: u64, file: &File) -> io::Result<()> {
    // `struct iocb`: the opcode and descriptor share the third word, then come the buffer and its length.
    let request: [u64; 8] = [0, 0, opcode | (file.as_raw_fd() as u64) << 32, buffer() as u64, 1, 0, 0, 0];
    let mut context = 0u64;
    // SAFETY: the kernel copies the request during the call, and the buffer is never freed.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_io_setup, 1, &raw mut context))?;
        Errno::result(libc::syscall(libc::SYS_io_submit, context, 1, [request.as_ptr()].as_ptr()))?;
    }
    Ok(())
}

pub fn uring_read(file: &File) -> io::Result<()> {
    complete(IoUring::new(2)?, &[opcode::Read::new(Fd(file.as_raw_fd()), buffer(), 1).build()])
}

pub fn uring_write(file: &File) -> io::Result<()> {
    complete(IoUring::new(2)?, &[opcode::Write::new(Fd(file.as_raw_fd()), buffer(), 1).build()])
}

pub fn uring_sqpoll(file: &File) -> io::Result<()> {
    let ring = IoUring::builder().setup_sqpoll(1).build(2)?;
    ring.submitter().register_files(&[file.as_raw_fd()])?;
    complete(ring, &[opcode::Write::new(Fixed(0), buffer(), 1).build()])
}

pub fn uring_no_completion(file: &File) -> io::Result<()> {
    let ring: IoUring = IoUring::new(2)?;
    if !ring.params().is_feature_skip_cqe_on_success() {
        return Err(unsupported("on this kernel every request has a completion"));
    }
    let flags = squeue::Flags::SKIP_SUCCESS | squeue::Flags::IO_LINK;
    let write = opcode::Write::new(Fd(file.as_raw_fd()), buffer(), 1).build().flags(flags);
    complete(ring, &[write, opcode::Nop::new().build()])
}

fn complete(mut ring: IoUring, entries: &[squeue::Entry]) -> io::Result<()> {
    // SAFETY: the entries' buffers are never freed.
    unsafe { ring.submission().push_multiple(entries) }.map_err(io::Error::other)?;
    loop {
        match ring.submit_and_wait(1) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
        if let Some(result) = ring.completion().next().map(|done| done.result()) {
            return if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(()) };
        }
    }
}
