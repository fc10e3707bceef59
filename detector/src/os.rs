//! Small pieces of the operating system that several modules use.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use detector_client::text::decode_file;
use detector_core::MonotonicTime;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{AccessFlags, access};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// The search path for what the daemon starts, whose environment is otherwise empty.
pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const MAX_FILE_BYTES: u64 = 1024 * 1024;

pub fn now() -> MonotonicTime {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux always has the monotonic clock");
    MonotonicTime(Duration::from(time).as_nanos() as u64)
}

/// The processor time of the calling thread. Unlike the clock, it stands still while a crowded node keeps that waiting.
pub fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("Linux always has this clock").into()
}

/// Does the work in another network namespace. The thread stays there, so it is one that ends.
pub fn in_network<T: Send>(namespace: &File, work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
    let enter = || setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter its network").and_then(|()| work());
    std::thread::scope(|scope| scope.spawn(enter).join().expect("a panic ends the daemon"))
}

/// The wall-clock time, for people to read. No decision depends on it.
pub fn timestamp() -> String {
    format!("{:.3}", jiff::Timestamp::now())
}

/// Calls `done` until it is true, at growing intervals. Returns false on a timeout.
pub fn wait_until(timeout: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() >= timeout {
            return false;
        }
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_micros(500), Duration::from_millis(50)));
    }
    true
}

/// Opens a pidfd. It becomes readable when the process exits, and is not fooled by a reuse of the PID.
pub fn open_process(pid: u32) -> io::Result<OwnedFd> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(Errno::EINVAL)?;
    Ok(pidfd_open(pid, PidfdFlags::empty())?)
}

/// Sends any signal, and ignores failure. Neither nix nor rustix can send a real-time signal.
pub fn send_signal(pid: u32, signal: i32) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(pid as i32, signal) };
}

/// Polls the descriptors, and returns for each whether it is readable. With no timeout it waits for ever.
pub fn readable(descriptors: &[Option<&dyn AsFd>], timeout: Option<Duration>) -> Vec<bool> {
    let timeout = timeout.map_or(PollTimeout::NONE, |time| time.try_into().unwrap_or(PollTimeout::MAX));
    let mut polled: Vec<_> =
        descriptors.iter().flatten().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)).collect();
    while poll(&mut polled, timeout) == Err(Errno::EINTR) {}
    let mut ready = polled.iter().map(|descriptor| descriptor.any().unwrap_or(true));
    descriptors.iter().map(|descriptor| descriptor.is_some() && ready.next() == Some(true)).collect()
}

/// A command for `iostall helper NAME`. `/proc/self/exe` works even after an upgrade has replaced the file.
pub fn helper(name: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("iostall").args(["helper", name]);
    command
}

/// Makes a child start with no signal blocked, whatever its parent blocks.
pub fn unblock_signals(command: &mut Command) -> &mut Command {
    // SAFETY: setting the signal mask is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) }
}

/// Gives freed memory back to the kernel. Loading the programs briefly needs far more than running does.
pub fn trim_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call only rearranges the allocator's free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

pub fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("Linux always has random numbers");
    hex::encode(bytes)
}

/// glibc would give each of the daemon's short-lived threads a heap of its own, and never return them.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call only sets a limit in the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Raises the limit on open files as far as it goes, for connections to many nodes at once.
pub fn allow_all_files() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        // A failure shows when the files run out.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

/// Prints a line to standard error in one write. Unlike `eprintln!`, it does not panic if that fails.
pub fn say(program: &str, text: &str) {
    let _ = io::Write::write_all(&mut io::stderr(), format!("{program}: {text}\n").as_bytes());
}

/// Sets `comm`, which `ps` shows and the ignore lists match.
pub fn set_name(name: &str) {
    if let Ok(name) = std::ffi::CString::new(name) {
        let _ = nix::sys::prctl::set_name(&name);
    }
}

/// Ignores poisoning, so that one panic is not reported again by every other thread.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a task to its end on this thread.
pub fn block_on<T>(task: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(task)
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

/// For io-watchdog's files, which have no stated encoding.
pub fn read_text_file(path: &Path) -> io::Result<String> {
    Ok(decode_file(&read_small_file(path)?))
}

/// Leaves out the byte-order mark that some editors add.
pub fn read_utf8_file(path: &Path) -> io::Result<String> {
    let bytes = read_small_file(path)?;
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        io::Error::new(io::ErrorKind::InvalidData, format!("line {line} is not UTF-8: save the file as UTF-8"))
    })?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn read_small_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than 1 MiB, which is the limit"));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_utf8_file_may_have_a_mark_and_no_other_encoding() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| std::fs::write(&file, bytes).and_then(|()| read_utf8_file(file.path()));
        assert_eq!(read("\u{feff}# é\r\n".as_bytes()).unwrap(), "# é\r\n");
        assert!(read(b"a\n# \xe9\n").unwrap_err().to_string().starts_with("line 2 is not UTF-8"));
        assert!(read(b"\xff\xfea\0").unwrap_err().to_string().starts_with("line 1 is not UTF-8"));
    }
}
