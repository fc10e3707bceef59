//! File systems that fill up, are slow, or never answer.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::poll::{PollFd, PollFlags, poll};

use crate::finish;

pub struct Mounted(pub PathBuf);

impl Mounted {
    fn new(path: &Path, file_system: &str, options: &str) -> Self {
        fs::create_dir_all(path).unwrap();
        mount(Some("iostall-test"), path, Some(file_system), MsFlags::empty(), Some(options)).unwrap();
        Self(path.to_owned())
    }

    pub fn tmpfs(path: &Path, size: &str) -> Self {
        Self::new(path, "tmpfs", &format!("size={size}"))
    }

    /// XFS on a loop device, for reflinks.
    pub fn xfs(path: &Path) -> Self {
        let image = path.with_extension("image");
        File::create(&image).unwrap().set_len(320 << 20).unwrap();
        fs::create_dir(path).unwrap();
        finish(Command::new("/sbin/mkfs.xfs").arg("-q").arg(&image)).ok();
        finish(Command::new("mount").args(["-o", "loop"]).arg(&image).arg(path)).ok();
        Self(path.to_owned())
    }

    /// Leaves no room for one more byte.
    pub fn fill(&self) {
        let mut filler = File::create(self.0.join("filler")).unwrap();
        while filler.write_all(&[0; 4096]).is_ok() {}
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

/// Moves this thread, and what it starts, to a new mount namespace, so that other tests' daemons do not see its outage.
pub fn unshare_mounts() {
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>).unwrap();
}

/// A FUSE file system in which every name is a file. Writes, syncs, looking up `slow`, and reading or closing `cached`
/// take `delay`.
pub struct Fuse {
    pub mounted: Mounted,
    stop: Arc<AtomicBool>,
    is_down: Arc<AtomicBool>,
    server: Option<JoinHandle<()>>,
}

// Opcodes and sizes from the kernel's `fuse.h`.
const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const SETATTR: u32 = 4;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const FSYNC: u32 = 20;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;
const ASYNC_DIRECT_IO: u32 = 1 << 15;
const CACHED_NODE: u32 = 3;
const FILE_BYTES: u32 = 1 << 20;
const HEADER_BYTES: usize = 40;

impl Fuse {
    /// Mounted for an ordinary user, so the daemon does not take its delays for an outage of the node.
    pub fn slow(path: &Path, delay: Duration) -> Self {
        Self::start(path, delay, crate::ANN)
    }

    /// Mounted for root, so the daemon checks it as one of the node's file systems. Call `unshare_mounts` first.
    pub fn of_node(path: &Path) -> Self {
        Self::start(path, Duration::ZERO, 0)
    }

    /// While it is down it answers nothing at all.
    pub fn set_down(&self, is_down: bool) {
        self.is_down.store(is_down, Ordering::Relaxed);
    }

    fn start(path: &Path, delay: Duration, owner: u32) -> Self {
        let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options = format!("fd={},rootmode=40777,user_id={owner},group_id=0,allow_other", device.as_raw_fd());
        let (mounted, stop) = (Mounted::new(path, "fuse", &options), Arc::new(AtomicBool::new(false)));
        let is_down = Arc::new(AtomicBool::new(false));
        let (stopped, down) = (stop.clone(), is_down.clone());
        Self { mounted, stop, is_down, server: Some(std::thread::spawn(move || serve(device, delay, &stopped, &down))) }
    }

    pub fn dead(path: &Path) -> Self {
        Self::slow(path, Duration::from_hours(24))
    }
}

impl Drop for Fuse {
    /// Closing the device fails every request that still waits.
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.server.take().unwrap().join().unwrap();
    }
}

fn serve(mut device: File, delay: Duration, stop: &AtomicBool, is_down: &AtomicBool) {
    let mut request = vec![0; 1 << 20];
    let mut replies: Vec<(Instant, Vec<u8>)> = Vec::new();
    while !stop.load(Ordering::Relaxed) {
        for (_, reply) in replies.extract_if(.., |(due, _)| *due <= Instant::now() && !is_down.load(Ordering::Relaxed))
        {
            let _ = device.write(&reply);
        }
        if poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], 20u8) != Ok(1) {
            continue;
        }
        let Ok(length) = device.read(&mut request) else { continue };
        let word = |at: usize| u32::from_ne_bytes(*request[at..].first_chunk().unwrap());
        let (opcode, node) = (word(4), word(16));
        let mode = |node| if node == 1 { 0o40777 } else { 0o100_666 };
        let attributes = |node| [&[node, 0, FILE_BYTES][..], &[0; 12], &[mode(node), 1], &[0; 5]].concat();
        let (errno, body): (i32, Vec<u32>) = match opcode {
            FORGET | BATCH_FORGET | INTERRUPT => continue,
            INIT => (0, [&[7, 31, 0, ASYNC_DIRECT_IO, 0, 4096][..], &[0; 10]].concat()),
            LOOKUP if &request[HEADER_BYTES..length] == b"cached\0" => {
                (0, [&[CACHED_NODE][..], &[0; 9], &attributes(CACHED_NODE)].concat())
            }
            LOOKUP => (0, [&[2][..], &[0; 9], &attributes(2)].concat()),
            GETATTR | SETATTR => (0, [&[0; 4][..], &attributes(node)].concat()),
            // Direct I/O, so that a write waits for its answer.
            OPEN => (0, vec![0, 0, u32::from(node != CACHED_NODE), 0]),
            WRITE => (0, vec![word(HEADER_BYTES + 16), 0]),
            FSYNC | FLUSH => (0, Vec::new()),
            _ => (libc::ENOSYS, Vec::new()),
        };
        let is_slow = matches!(opcode, WRITE | FSYNC)
            || (matches!(opcode, READ | FLUSH) && node == CACHED_NODE)
            || (opcode == LOOKUP && &request[HEADER_BYTES..length] == b"slow\0");
        let header = [16 + 4 * body.len() as u32, (-errno) as u32, word(8), word(12)];
        let reply = header.iter().chain(&body).flat_map(|word| word.to_ne_bytes()).collect();
        replies.push((Instant::now() + if is_slow { delay } else { Duration::ZERO }, reply));
    }
}
