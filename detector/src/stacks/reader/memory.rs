//! The memory of the job's processes, through files that were opened while the reader was root.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard};

use crate::os::lock;

static OPEN: Mutex<BTreeMap<u32, RawFd>> = Mutex::new(BTreeMap::new());

fn open_files() -> MutexGuard<'static, BTreeMap<u32, RawFd>> {
    lock(&OPEN)
}

pub struct Memory {
    pid: u32,
    file: File,
}

impl Memory {
    pub fn open(pid: u32) -> io::Result<Self> {
        let file = File::open(format!("/proc/{pid}/mem"))?;
        open_files().insert(pid, file.as_raw_fd());
        Ok(Self { pid, file })
    }

    /// Fewer bytes if the mapping ends.
    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let length = self.file.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(length);
        bytes
    }

    pub fn word(&self, address: u64) -> Option<u64> {
        self.read(address, 8).try_into().ok().map(u64::from_ne_bytes)
    }

    /// After an exec or an exit every read gives nothing, where an unmapped address gives an error.
    pub fn is_current(&self) -> bool {
        !matches!(self.file.read_at(&mut [0], 0), Ok(0))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        open_files().remove(&self.pid);
    }
}

/// Takes the place of libc's function, through which py-spy reads. Yama refuses the system call even to a process's
/// owner, and the other way past Yama is a capability that is as good as root.
///
/// # Safety
///
/// As for the system call.
#[unsafe(no_mangle)]
unsafe extern "C" fn process_vm_readv(
    pid: libc::pid_t,
    local: *const libc::iovec,
    local_count: libc::c_ulong,
    remote: *const libc::iovec,
    remote_count: libc::c_ulong,
    flags: libc::c_ulong,
) -> isize {
    let file = open_files().get(&(pid as u32)).copied().filter(|_| (local_count, remote_count) == (1, 1));
    // SAFETY: the caller's promise is that the vectors are valid, and that `local` describes memory to write to.
    unsafe {
        match file {
            Some(file) => {
                let length = (*local).iov_len.min((*remote).iov_len);
                libc::pread(file, (*local).iov_base, length, (*remote).iov_base as libc::off_t)
            }
            None => {
                libc::syscall(libc::SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags) as _
            }
        }
    }
}
