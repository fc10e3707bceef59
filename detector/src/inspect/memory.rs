//! A process's memory, through a file that was opened while the inspector was root.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;

use super::confine::belongs_to;

pub struct Memory {
    file: File,
}

impl Memory {
    /// `None` unless the user could debug the process.
    pub fn open(pid: u32, user: u32) -> Option<Self> {
        let memory = Self { file: File::open(format!("/proc/{pid}/mem")).ok()? };
        // Checked afterwards, since the process may have started a setuid program meanwhile.
        (belongs_to(pid, user)? && memory.is_current()).then_some(memory)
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

impl AsRawFd for Memory {
    fn as_raw_fd(&self) -> RawFd {
        self.file.as_raw_fd()
    }
}
