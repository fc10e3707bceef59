//! A cgroup is held as an open directory, so a new cgroup at the same path is never mistaken for it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::dir::{Dir, Type};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::{Mode, fstat};
use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, fstatfs};
use serde::{Deserialize, Serialize};

use super::CgroupError;

/// A walk holds one descriptor for each level. Deeper cgroups are still attributed, and killed by `cgroup.kill`.
const MAX_WALK_DEPTH: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Version {
    V2,
    V1Freezer,
}

/// Identifies a cgroup by its inode number, which is not reused before a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub version: Version,
    pub id: u64,
}

#[derive(Debug)]
pub struct Cgroup {
    pub(super) dir: OwnedFd,
    path: PathBuf,
    identity: Identity,
}

const DIRECTORY: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);

impl Cgroup {
    pub fn open(path: &Path) -> Result<Self, CgroupError> {
        Self::from_opened(openat(AT_FDCWD, path, DIRECTORY, Mode::empty()), path.to_owned())
    }

    pub fn create(path: &Path) -> Result<Self, CgroupError> {
        nix::unistd::mkdir(path, Mode::from_bits_truncate(0o755)).map_err(|e| CgroupError::io("create", path, e))?;
        Self::open(path)
    }

    pub fn child(&self, name: impl AsRef<Path>) -> Result<Self, CgroupError> {
        Self::from_opened(openat(&self.dir, name.as_ref(), DIRECTORY, Mode::empty()), self.path.join(name))
    }

    pub fn parent(&self) -> Result<Self, CgroupError> {
        let path = self.path.parent().unwrap_or(&self.path).to_owned();
        Self::from_opened(openat(&self.dir, "..", DIRECTORY, Mode::empty()), path)
    }

    fn from_opened(dir: nix::Result<OwnedFd>, path: PathBuf) -> Result<Self, CgroupError> {
        let described = dir.and_then(|dir| Ok((fstatfs(&dir)?.filesystem_type(), fstat(&dir)?.st_ino, dir)));
        let (version, id, dir) = match described {
            Ok((CGROUP2_SUPER_MAGIC, id, dir)) => (Version::V2, id, dir),
            Ok((CGROUP_SUPER_MAGIC, id, dir)) => (Version::V1Freezer, id, dir),
            Ok(_) => return Err(CgroupError::NotACgroup { path, mounts: "/sys/fs/cgroup".into() }),
            Err(Errno::ENOENT | Errno::ENODEV) => return Err(CgroupError::Missing(path)),
            Err(errno) => return Err(CgroupError::io("open", &path, errno)),
        };
        Ok(Self { dir, path, identity: Identity { version, id } })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn name(&self) -> &str {
        self.path.file_name().and_then(OsStr::to_str).unwrap_or_default()
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    pub fn exists(&self) -> bool {
        !matches!(nix::sys::stat::fstatat(&self.dir, "cgroup.procs", nix::fcntl::AtFlags::empty()), Err(Errno::ENOENT))
    }

    /// The cgroups directly below. One that vanishes meanwhile, or cannot be opened, is left out.
    pub fn children(&self) -> impl Iterator<Item = Self> {
        self.child_names().unwrap_or_default().into_iter().filter_map(|name| self.child(name).ok())
    }

    fn child_names(&self) -> Result<Vec<PathBuf>, CgroupError> {
        // A directory has two links, and one more for each subdirectory. Most cgroups have none.
        if fstat(&self.dir).is_ok_and(|stat| stat.st_nlink == 2) {
            return Ok(Vec::new());
        }
        let entries = Dir::openat(&self.dir, ".", DIRECTORY, Mode::empty()).and_then(|dir| dir.into_iter().collect());
        let entries: Vec<nix::dir::Entry> = match entries {
            Err(Errno::ENOENT | Errno::ENODEV) => Vec::new(),
            entries => entries.map_err(|errno| CgroupError::io("list", &self.path, errno))?,
        };
        Ok(entries
            .iter()
            .filter(|entry| entry.file_type() == Some(Type::Directory))
            .map(|entry| PathBuf::from(OsStr::from_bytes(entry.file_name().to_bytes())))
            .filter(|name| name.as_os_str() != "." && name.as_os_str() != "..")
            .collect())
    }

    /// Visits every cgroup below this one that can be reached, children before their parents, and then this one.
    pub fn walk(&self, visit: &mut dyn FnMut(&Self)) {
        let _ = self.try_walk(visit);
    }

    /// Like `walk`, but returns the first error that made it skip a cgroup.
    pub fn try_walk(&self, visit: &mut dyn FnMut(&Self)) -> Result<(), CgroupError> {
        self.walk_within(MAX_WALK_DEPTH, visit)
    }

    fn walk_within(&self, levels: u32, visit: &mut dyn FnMut(&Self)) -> Result<(), CgroupError> {
        let below = self.child_names().and_then(|names| {
            let walk_child = |name| match self.child(name) {
                Err(CgroupError::Missing(_)) => Ok(()),
                Ok(child) if levels == 0 => Err(CgroupError::TooDeep { path: child.path, limit: MAX_WALK_DEPTH }),
                child => child?.walk_within(levels - 1, visit),
            };
            // Not `try_for_each`: the siblings of one that fails must still be visited.
            names.into_iter().map(walk_child).reduce(Result::and).unwrap_or(Ok(()))
        });
        visit(self);
        below
    }

    /// The processes in this cgroup, without those below it. Empty if it is gone.
    pub fn own_processes(&self) -> Vec<u32> {
        // Leave out PID 0: `kill(0)` would signal our own process group.
        self.try_own_processes().unwrap_or_default().into_iter().filter(|&pid| pid != 0).collect()
    }

    /// A process outside the reader's PID namespace is listed as 0.
    pub fn try_own_processes(&self) -> Result<Vec<u32>, CgroupError> {
        match self.read("cgroup.procs") {
            Ok(listed) => Ok(listed.lines().filter_map(|line| line.parse().ok()).collect()),
            // It is gone, or is threaded and has its processes listed further up.
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP)) => {
                Ok(Vec::new())
            }
            Err(error) => Err(CgroupError::io("list the processes of", &self.path, error)),
        }
    }

    pub fn processes(&self) -> Vec<u32> {
        let mut pids = Vec::new();
        self.walk(&mut |cgroup| pids.extend(cgroup.own_processes()));
        pids
    }

    pub fn is_populated(&self) -> bool {
        match self.identity.version {
            Version::V2 => self.has_event("populated 1"),
            Version::V1Freezer => !self.processes().is_empty(),
        }
    }

    /// Frozen or on its way there, by its own setting or an ancestor's.
    pub fn is_freezing(&self) -> bool {
        match self.identity.version {
            Version::V2 => self.has_event("frozen 1") || self.read("cgroup.freeze").is_ok_and(|it| it.trim() == "1"),
            Version::V1Freezer => self.read("freezer.state").is_ok_and(|state| state.trim() != "THAWED"),
        }
    }

    /// Moves a process into this cgroup.
    pub fn adopt(&self, pid: u32) -> Result<(), CgroupError> {
        self.write("cgroup.procs", &pid.to_string()).map_err(|e| CgroupError::io("move a process into", &self.path, e))
    }

    /// For how long in all some task in it wanted a processor and had none. `None` on v1, or without PSI.
    pub fn cpu_stall(&self) -> Option<std::time::Duration> {
        let pressure = self.read("cpu.pressure").ok()?;
        Some(std::time::Duration::from_micros(pressure.lines().next()?.rsplit_once("total=")?.1.parse().ok()?))
    }

    /// The processor time of all its tasks, also those that have ended. `None` on v1.
    pub fn cpu_usage(&self) -> Option<std::time::Duration> {
        let stat = self.read("cpu.stat").ok()?;
        Some(std::time::Duration::from_micros(stat.lines().next()?.strip_prefix("usage_usec ")?.parse().ok()?))
    }

    pub(super) fn has_event(&self, line: &str) -> bool {
        self.read("cgroup.events").is_ok_and(|events| events.lines().any(|event| event == line))
    }

    pub(super) fn read(&self, file: &str) -> io::Result<String> {
        let mut text = String::with_capacity(256);
        // `take` avoids the `statx` and `lseek` with which `File::read_to_string` asks for the size.
        File::from(openat(&self.dir, file, OFlag::O_CLOEXEC, Mode::empty())?)
            .take(u64::MAX)
            .read_to_string(&mut text)?;
        Ok(text)
    }

    pub(super) fn write(&self, file: &str, value: &str) -> io::Result<()> {
        let file = openat(&self.dir, file, OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty())?;
        File::from(file).write_all(value.as_bytes())
    }
}
