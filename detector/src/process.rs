//! Reads `/proc/PID`. A process that has gone gives `None`, which is not an error.
//!
//! `procfs_core` only parses. The reading is done here, to tell a process that has gone from a read that has failed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use procfs_core::FromRead;
use procfs_core::process::Status;

/// Has room for two paths of the usual greatest length.
const MAX_LINE_BYTES: u64 = 16 * 1024;

pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub parent: u32,
}

/// The first 4 KiB, in a single `read`: sampling reads several small files for every thread.
fn read(path: &str) -> io::Result<Vec<u8>> {
    let mut bytes = [0; 4096];
    let length = File::open(path)?.read(&mut bytes)?;
    Ok(bytes[..length].to_vec())
}

/// Turns the errors that mean "the process has gone" into `None`, and adds the path to the others.
pub fn unless_gone<T>(path: &str, result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        Err(error) => Err(io::Error::other(format!("cannot read {path}: {error}"))),
        Ok(found) => Ok(Some(found)),
    }
}

pub fn try_read_text(path: String) -> io::Result<Option<String>> {
    unless_gone(&path, read(&path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
}

pub fn read_text(path: String) -> Option<String> {
    try_read_text(path).ok()?
}

/// Parses a small file such as `stat`, `statm` or `io`.
pub fn try_parse<T: FromRead>(path: String) -> io::Result<Option<T>> {
    unless_gone(&path, read(&path).and_then(|bytes| T::from_read(&bytes[..]).map_err(io::Error::other)))
}

pub fn parse<T: FromRead>(path: String) -> Option<T> {
    try_parse(path).ok()?
}

/// Parses `status` in a process's or thread's directory. A long list of groups makes it too large for `parse`.
pub fn status(dir: impl AsRef<Path>) -> Option<Status> {
    // Its size shows as zero, so `fs::read` would begin with many tiny reads.
    let mut bytes = Vec::with_capacity(4096);
    File::open(dir.as_ref().join("status")).ok()?.read_to_end(&mut bytes).ok()?;
    // The parser refuses invalid UTF-8, which a process's name may hold.
    Status::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

pub fn process_name(pid: u32) -> Option<String> {
    try_process_name(pid).ok()?
}

pub fn try_process_name(pid: u32) -> io::Result<Option<String>> {
    let line = try_read_text(format!("/proc/{pid}/comm"))?;
    Ok(line.map(|line| line.strip_suffix('\n').unwrap_or(&line).to_owned()))
}

pub fn credentials(pid: u32) -> Option<Credentials> {
    let status = status(format!("/proc/{pid}"))?;
    Some(Credentials { uid: status.ruid, gid: status.rgid, parent: status.ppid.try_into().ok()? })
}

/// Its ID in each PID namespace, from this process's to its own.
pub fn namespace_ids(pid: u32) -> Option<Vec<i32>> {
    status(format!("/proc/{pid}"))?.nspid
}

/// The start of its arguments, each of which ends with a zero.
pub fn command_line(pid: u32) -> Vec<u8> {
    read(&format!("/proc/{pid}/cmdline")).unwrap_or_default()
}

/// `argv[0]`.
pub fn program(pid: u32) -> Vec<u8> {
    command_line(pid).into_iter().take_while(|&byte| byte != 0).collect()
}

/// Taking even the first of them lists about a thousand.
pub fn all_processes() -> impl Iterator<Item = u32> {
    numbers_in("/proc".into())
}

pub fn thread_ids(pid: u32) -> impl Iterator<Item = u32> {
    numbers_in(format!("/proc/{pid}/task"))
}

pub fn descriptors(pid: u32) -> impl Iterator<Item = u64> {
    numbers_in(format!("/proc/{pid}/fd"))
}

fn numbers_in<T: std::str::FromStr>(folder: String) -> impl Iterator<Item = T> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// As much of it as can be read. `task` is a process or one of its threads.
pub fn read_memory(task: u32, address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let read = File::open(format!("/proc/{task}/mem")).and_then(|memory| memory.read_at(&mut bytes, address));
    bytes.truncate(read.unwrap_or(0));
    bytes
}

/// The path that a system call has at this address.
pub fn read_path(task: u32, address: u64) -> PathBuf {
    OsString::from_vec(read_memory(task, address, 1024).into_iter().take_while(|&byte| byte != 0).collect()).into()
}

/// The lines of a file such as `maps`, which a job can make very large. They are held one at a time, and a long one is
/// cut short.
pub fn lines(path: &str) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
    let mut reader = BufReader::new(File::open(path)?);
    let mut next_line = move || {
        let mut line = Vec::new();
        if reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        if line.pop_if(|last| *last == b'\n').is_none() {
            reader.skip_until(b'\n')?;
        }
        Ok(Some(line))
    };
    Ok(std::iter::from_fn(move || next_line().transpose()))
}

#[cfg(test)]
mod tests {
    use procfs_core::process::Stat;

    use super::*;

    #[test]
    fn a_name_cannot_forge_or_hide_the_other_fields() {
        for name in [c"a) T (b", c"a\nPPid:\t7", c"\xff\xfe", c")", c""] {
            nix::sys::prctl::set_name(name).unwrap();
            let stat: Stat = parse("/proc/thread-self/stat".into()).unwrap();
            assert_eq!((stat.comm.as_str(), stat.state), (&*name.to_string_lossy(), 'R'));
            assert_eq!(status("/proc/thread-self").unwrap().ppid as u32, std::os::unix::process::parent_id());
        }
    }

    #[test]
    fn a_line_of_any_length_takes_bounded_room() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, format!("a\n{}\n\nb", "x".repeat(1 << 20))).unwrap();
        let lengths: Vec<usize> = lines(file.path().to_str().unwrap()).unwrap().map(|it| it.unwrap().len()).collect();
        assert_eq!(lengths, [1, MAX_LINE_BYTES as usize, 0, 1]);
    }

    #[test]
    fn only_a_process_that_has_gone_is_no_error() {
        let stat = |path: &str| try_parse::<Stat>(path.into());
        assert!(stat("/proc/0/stat").unwrap().is_none());
        assert!(stat("/proc/self/task").is_err(), "cannot be read");
        assert!(stat("/proc/self/statm").is_err(), "cannot be parsed");
    }
}
