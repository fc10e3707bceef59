//! The files, pipes and sockets that the exercises use. They are made first, so that making them is not taken for an
//! exercise's I/O. Only mappings and reflinks need a disk.

use std::ffi::c_void;
use std::fs::{self, File};
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::ptr::NonNull;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap};

use crate::cgroup::read_mounts;
use crate::os;

/// Local, so that a server's outage cannot hold up the start, and with a page cache that is written back.
const DISK_FILE_SYSTEMS: [&str; 4] = ["ext4", "ext3", "xfs", "btrfs"];
/// A whole number of blocks on any of them.
const DISK_FILE_BYTES: u64 = 64 * 1024;

pub struct Fixture {
    pub file: File,
    pub other: File,
    /// The first page of `file`.
    pub page: NonNull<c_void>,
    pub pipes: [(io::PipeReader, io::PipeWriter); 2],
    pub sockets: (UnixStream, UnixStream),
    dir: Option<PathBuf>,
    disk: Option<Disk>,
}

/// Unnamed sparse files, so they leave nothing behind and are read without waiting for the device.
pub struct Disk {
    pub files: [File; 2],
    /// The mapped first page of a third file.
    pub page: NonNull<c_void>,
}

/// The error for an exercise that cannot be tried on this node. It is skipped, and does not fail the self-test.
pub fn unsupported(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, why)
}

impl Fixture {
    pub fn new() -> io::Result<Self> {
        let memory_file = || memfd_create("iostall-self-test", MFdFlags::empty()).map(File::from);
        let (file, other) = (memory_file()?, memory_file()?);
        let name = format!("iostall-self-test-{}", os::random_hex::<8>());
        let candidates = ["/dev/shm", "/run", "/tmp"].map(|parent| PathBuf::from(parent).join(&name));
        Ok(Self {
            page: map_page(&file)?,
            file,
            other,
            pipes: [io::pipe()?, io::pipe()?],
            sockets: UnixStream::pair()?,
            disk: Disk::find(),
            dir: candidates.into_iter().find(|dir| fs::create_dir(dir).is_ok()),
        })
    }

    /// A name in the fixture's own folder.
    pub fn path(&self, name: &str) -> io::Result<PathBuf> {
        Ok(self.dir.as_ref().ok_or_else(|| io::Error::other("cannot write to /dev/shm, /run or /tmp"))?.join(name))
    }

    pub fn disk(&self) -> io::Result<&Disk> {
        self.disk.as_ref().ok_or_else(|| unsupported("no local disk is at hand"))
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if let Some(dir) = &self.dir {
            let _ = fs::remove_dir_all(dir);
        }
    }
}

impl Disk {
    fn find() -> Option<Self> {
        // Use mountinfo, because even `statfs` waits for a dead server. Of two mounts at one point, the last is on top.
        let mounts = read_mounts().ok()?;
        let is_on_disk = |dir: &PathBuf| {
            let above = mounts.iter().filter(|mount| dir.starts_with(&mount.point));
            let mount = above.max_by_key(|mount| mount.point.as_os_str().len());
            mount.is_some_and(|mount| DISK_FILE_SYSTEMS.contains(&mount.file_system.as_str()))
        };
        let candidates = ["/var/tmp", "/tmp"].map(PathBuf::from).into_iter().chain(std::env::current_dir());
        candidates.filter(is_on_disk).find_map(|dir| {
            let sparse_file = || {
                let flags = libc::O_TMPFILE | libc::O_NOFOLLOW;
                let file = File::options().read(true).write(true).mode(0o600).custom_flags(flags).open(&dir).ok()?;
                file.set_len(DISK_FILE_BYTES).ok().map(|()| file)
            };
            Some(Self { files: [sparse_file()?, sparse_file()?], page: map_page(&sparse_file()?).ok()? })
        })
    }
}

/// The mapping lasts as long as the process.
fn map_page(file: &File) -> io::Result<NonNull<c_void>> {
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: a new mapping at an address that the kernel chooses overlaps nothing.
    Ok(unsafe { mmap(None, NonZeroUsize::MIN, access, MapFlags::MAP_SHARED, file, 0) }?)
}
