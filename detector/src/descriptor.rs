//! What a process has open. Nothing here asks a file system's server.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};

use crate::process::descriptors;

#[derive(Clone, Debug, PartialEq)]
pub enum Open {
    /// These two hold the inode.
    Pipe(u64),
    Socket(u64),
    Path(PathBuf),
    /// A pidfd.
    Process,
    /// Such as an eventfd.
    Other,
}

pub fn link(pid: u32, descriptor: u64) -> String {
    format!("/proc/{pid}/fd/{descriptor}")
}

pub fn open_as(pid: u32, descriptor: u64) -> Option<Open> {
    let target = fs::read_link(link(pid, descriptor)).ok()?;
    let text = target.to_string_lossy();
    let inode = |start: &str| text.strip_prefix(start)?.strip_suffix(']')?.parse().ok();
    Some(match (inode("pipe:["), inode("socket:[")) {
        (Some(inode), _) => Open::Pipe(inode),
        (_, Some(inode)) => Open::Socket(inode),
        _ if target.is_absolute() => Open::Path(target),
        _ if text.contains("pidfd") => Open::Process,
        _ => Open::Other,
    })
}

pub fn open_files(pid: u32) -> impl Iterator<Item = (u64, Open)> {
    descriptors(pid).filter_map(move |number| Some((number, open_as(pid, number)?)))
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Access {
    pub reads: bool,
    pub writes: bool,
}

/// The link's own permissions show how the file was opened.
pub fn access(pid: u32, descriptor: u64) -> Access {
    let mode = fs::symlink_metadata(link(pid, descriptor)).map_or(0, |it| it.permissions().mode());
    Access { reads: mode & 0o400 != 0, writes: mode & 0o200 != 0 }
}

/// The type and the inode of what a link in `/proc` leads to. `DONT_SYNC` answers from the cache, where a plain `stat`
/// would wait for a dead server.
pub fn cached_status(link: &str) -> Option<(FileType, u64)> {
    let status = statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE | StatxFlags::INO).ok()?;
    Some((FileType::from_raw_mode(status.stx_mode.into()), status.stx_ino))
}

/// The value of each line of `fdinfo` that has this key. `procfs_core` has no parser for that file.
pub fn info_values(pid: u32, descriptor: u64, key: &str) -> impl Iterator<Item = String> {
    let lines = crate::process::lines(&format!("/proc/{pid}/fdinfo/{descriptor}")).into_iter().flatten();
    lines
        .map_while(Result::ok)
        .filter_map(move |line| Some(str::from_utf8(&line).ok()?.strip_prefix(key)?.trim().to_owned()))
}

pub fn mount_id(pid: u32, descriptor: u64) -> Option<u64> {
    info_values(pid, descriptor, "mnt_id:").next()?.parse().ok()
}
