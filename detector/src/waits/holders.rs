//! Finds the processes that have a pipe, a socket or a file open.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use detector_common::tap::FILE_NAME_BYTES;

use crate::descriptor::{Access, Open, access, cached_status, info_values, link, open_files};

/// For each object. A pool's workers can share one pipe.
pub const MAX_HOLDERS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Object {
    /// These two hold the inode.
    Pipe(u64),
    Socket(u64),
    /// Its name stands in for its device, which differs from one view of a file to another on btrfs and overlayfs.
    File {
        name: String,
        inode: u64,
    },
}

impl Object {
    /// `name` is without its folder.
    pub fn file(name: &str, inode: u64) -> Self {
        Self::File { name: as_the_probes_have_it(name).to_owned(), inode }
    }

    /// `name` is empty unless it is a named pipe.
    pub fn pipe(name: &str, inode: u64) -> Self {
        if name.is_empty() { Self::Pipe(inode) } else { Self::file(name, inode) }
    }

    pub fn of(pid: u32, descriptor: u64, open: &Open) -> Option<Self> {
        match open {
            Open::Pipe(inode) => Some(Self::Pipe(*inode)),
            Open::Socket(inode) => Some(Self::Socket(*inode)),
            Open::Path(path) => Some(Self::file(&file_name(path), cached_status(&link(pid, descriptor))?.1)),
            Open::Process | Open::Other => None,
        }
    }

    pub fn name(&self) -> Option<&str> {
        if let Self::File { name, .. } = self { Some(name) } else { None }
    }
}

fn as_the_probes_have_it(name: &str) -> &str {
    let name = name.trim_end_matches(char::REPLACEMENT_CHARACTER);
    &name[..name.floor_char_boundary(FILE_NAME_BYTES - 1)]
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(" (deleted)").to_owned()
}

#[derive(Clone, Debug)]
pub struct Holder {
    pub pid: u32,
    pub descriptor: u64,
    pub access: Access,
    pub lock: Option<Lock>,
}

#[derive(Clone, Copy, Debug)]
pub struct Lock {
    /// A POSIX lock belongs to a process, which it never holds up. The other kinds belong to an open file.
    pub is_posix: bool,
    /// The process that took it. `None` for an OFD lock.
    pub taker: Option<u32>,
}

impl Lock {
    /// From a line such as `1: FLOCK  ADVISORY  WRITE 812 fe:01:1234 0 EOF`.
    fn parse(line: &str) -> Option<Self> {
        let [_, kind, _, _, taker, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        Some(Self { is_posix: kind == "POSIX", taker: taker.parse().ok().filter(|&pid| pid != 0) })
    }
}

pub type Holders = HashMap<Object, Vec<Holder>>;

/// Of each object, the first holders that read, the first that write, and the first that have a lock.
pub fn find_holders(
    pids: impl IntoIterator<Item = u32>,
    wanted: &HashSet<Object>,
    deadline: Instant,
    note_progress: &dyn Fn(),
) -> Result<Holders> {
    if wanted.is_empty() {
        return Ok(Holders::new());
    }
    let names: HashSet<&str> = wanted.iter().filter_map(Object::name).collect();
    let mut found = Holders::new();
    for pid in pids {
        for (descriptor, open) in open_files(pid) {
            ensure!(Instant::now() < deadline, "there are too many open files to search");
            note_progress();
            if matches!(&open, Open::Path(path) if !names.contains(as_the_probes_have_it(&file_name(path)))) {
                continue;
            }
            let Some(object) = Object::of(pid, descriptor, &open).filter(|it| wanted.contains(it)) else { continue };
            let lock = object.name().and_then(|_| Lock::parse(&info_values(pid, descriptor, "lock:").next()?));
            let is_socket = matches!(object, Object::Socket(_));
            let access = if is_socket { Access { reads: true, writes: true } } else { access(pid, descriptor) };
            let holder = Holder { pid, descriptor, access, lock };
            let role = |it: &Holder| (it.access.reads, it.access.writes, it.lock.is_some());
            let holders = found.entry(object).or_default();
            if holders.iter().filter(|it| role(it) == role(&holder)).count() < MAX_HOLDERS {
                holders.push(holder);
            }
        }
    }
    Ok(found)
}
