//! What `/proc` says of one process. One that has gone gives `None`, and is no error.

use std::fs::File;
use std::io::{self, Read};

use detector_client::policy::glob;

pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub parent: u32,
}

/// The kernel gives each of these files whole to one call, if there is room.
fn read(path: &str) -> io::Result<Vec<u8>> {
    let mut bytes = [0; 4096];
    let length = File::open(path)?.read(&mut bytes)?;
    Ok(bytes[..length].to_vec())
}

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

/// The first number on the line that starts with `key`.
pub fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

pub fn process_name(pid: u32) -> Option<String> {
    try_process_name(pid).ok()?
}

pub fn try_process_name(pid: u32) -> io::Result<Option<String>> {
    let line = try_read_text(format!("/proc/{pid}/comm"))?;
    Ok(line.map(|line| line.strip_suffix('\n').unwrap_or(&line).to_owned()))
}

pub fn credentials(pid: u32) -> Option<Credentials> {
    let status = read_text(format!("/proc/{pid}/status"))?;
    let number = |key| field(&status, key)?.try_into().ok();
    Some(Credentials { uid: number("Uid:")?, gid: number("Gid:")?, parent: number("PPid:")? })
}

/// `argv[0]`.
pub fn program(pid: u32) -> Vec<u8> {
    read(&format!("/proc/{pid}/cmdline")).unwrap_or_default().into_iter().take_while(|&byte| byte != 0).collect()
}

/// Whether one of the globs matches the process's `argv[0]`, whole or its base name.
pub fn has_program_named(pid: u32, globs: &[String]) -> bool {
    let program = program(pid);
    let base_name = program.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    globs.iter().any(|it| glob::matches(it, &program) || glob::matches(it, base_name))
}
