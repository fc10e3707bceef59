//! Writes to a container's own log, which is the one place where only its owner reads.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use super::cgroups::main_process;
use crate::cgroup::Cgroup;

/// A pipe takes this much whole, or not at all.
const MAX_BYTES: usize = libc::PIPE_BUF;

pub struct Log {
    pipe: File,
    text: String,
}

impl Log {
    /// `None` unless the container's standard error is a pipe. It chooses that file, and any other could block.
    pub fn open(cgroup: &Cgroup, lines: &str) -> Option<Self> {
        let path = format!("/proc/{}/fd/2", main_process(cgroup, true)?.pid);
        let held = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
        let path = format!("/proc/self/fd/{}", held.as_raw_fd());
        fs::read_link(&path).ok().filter(|target| target.to_string_lossy().starts_with("pipe:["))?;
        let pipe = OpenOptions::new().write(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        Some(Self { pipe, text: lines.lines().map(|line| format!("iostall: {line}\n")).collect() })
    }

    /// Never waits. If the pipe is full the lines are lost, and the report still has them.
    pub fn write(mut self) {
        let _ = self.pipe.write(&self.text.as_bytes()[..self.text.floor_char_boundary(MAX_BYTES)]);
    }
}
