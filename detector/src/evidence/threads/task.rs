//! Reads a thread's state from `/proc`. One that has gone is skipped, and is not an error.

use std::{fs, io};

use procfs_core::process::{Io, Stat};

use crate::process::{parse, read_text, try_parse, try_read_text, unless_gone};
use crate::system_call::SystemCall;

/// The kernel's own limit for `/proc/PID/stack`.
const MAX_FRAMES: usize = 64;

pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    pub name: String,
    pub state: char,
    pub cpu_ticks: u64,
    pub call: Option<SystemCall>,
    /// Innermost first. A frame in a module ends with its name in brackets.
    pub stack: Vec<String>,
}

#[derive(Clone, Copy)]
pub struct Counters {
    /// Finished calls of the read and write families.
    pub calls: u64,
    /// Bytes from or for storage.
    pub bytes: u64,
    /// Bytes that those calls have moved, to or from anything.
    pub moved: u64,
}

/// The living threads of a process.
pub fn threads(pid: u32) -> impl Iterator<Item = io::Result<Thread>> {
    let path = format!("/proc/{pid}/task");
    let listed = fs::read_dir(&path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
    let (names, failure) = match unless_gone::<Vec<std::ffi::OsString>>(&path, listed) {
        Ok(names) => (names.unwrap_or_default(), None),
        Err(error) => (Vec::new(), Some(Err(error))),
    };
    let read = move |name: std::ffi::OsString| Thread::read(pid, name.to_str()?.parse().ok()?).transpose();
    names.into_iter().filter_map(read).chain(failure)
}

impl Thread {
    fn read(pid: u32, tid: u32) -> io::Result<Option<Self>> {
        let stat = try_parse::<Stat>(format!("/proc/{pid}/task/{tid}/stat"))?;
        let Some(stat) = stat.filter(|it| !matches!(it.state, 'Z' | 'X')) else { return Ok(None) };
        let cpu_ticks = stat.utime + stat.stime;
        let mut thread =
            Self { pid, tid, name: stat.comm, state: stat.state, cpu_ticks, call: None, stack: Vec::new() };
        if thread.state != 'R' {
            thread.call = try_read_text(thread.path("syscall"))?.and_then(|line| SystemCall::parse(&line));
            thread.stack =
                thread.file("stack").unwrap_or_default().lines().filter_map(frame).take(MAX_FRAMES).collect();
            if thread.stack.is_empty() {
                thread.stack.extend(thread.file("wchan").filter(|channel| channel != "0"));
            }
        }
        Ok(Some(thread))
    }

    pub fn path(&self, file: &str) -> String {
        format!("/proc/{}/task/{}/{file}", self.pid, self.tid)
    }

    pub fn file(&self, name: &str) -> Option<String> {
        read_text(self.path(name))
    }

    pub fn counters(&self) -> Option<Counters> {
        let io: Io = parse(self.path("io"))?;
        Some(Counters { calls: io.syscr + io.syscw, bytes: io.read_bytes + io.write_bytes, moved: io.rchar + io.wchar })
    }

    /// Stopped by a debugger, or frozen through any hierarchy. Since Linux 6.1 the v1 freezer stops a sleeping task
    /// where it is, which shows as state D with the stack of an ordinary sleep.
    pub fn is_held(&self) -> bool {
        self.state == 't'
            || self.stack.iter().any(|frame| frame.contains("refrigerator") || frame.starts_with("do_freezer_trap"))
            || (self.state == 'D' && self.is_in_frozen_v1_cgroup())
    }

    fn is_in_frozen_v1_cgroup(&self) -> bool {
        let hierarchies = crate::cgroup::Hierarchies::find();
        let paths = hierarchies.and_then(|hierarchies| hierarchies.of_process(self.pid)).unwrap_or_default();
        paths.iter().filter_map(|path| crate::cgroup::Cgroup::open(path).ok()).any(|cgroup| cgroup.is_freezing())
    }
}

/// From `[<0>] fuse_fsync+0x12/0x80 [fuse]` to `fuse_fsync [fuse]`.
fn frame(line: &str) -> Option<String> {
    let (function, rest) = line.split_once("] ")?.1.split_once('+')?;
    Some(rest.split_once(' ').map_or_else(|| function.to_owned(), |(_, module)| format!("{function} {module}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_keep_their_module() {
        assert_eq!(frame("[<0>] fuse_fsync+0x12/0x80 [fuse]").as_deref(), Some("fuse_fsync [fuse]"));
        assert_eq!(frame("[<0>] do_nanosleep+0x5/0x9").as_deref(), Some("do_nanosleep"));
    }
}
