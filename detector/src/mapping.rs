//! The lines of `/proc/PID/maps`.

use std::io;
use std::ops::Range;

use crate::process::lines;

/// In the order of their addresses.
pub fn mappings(pid: u32) -> io::Result<impl Iterator<Item = io::Result<Mapping>>> {
    let parse = |line: Vec<u8>| Mapping::parse(&String::from_utf8_lossy(&line));
    Ok(lines(&format!("/proc/{pid}/maps"))?.filter_map(move |line| line.map(parse).transpose()))
}

pub struct Mapping {
    pub addresses: Range<u64>,
    pub offset: u64,
    pub is_writable: bool,
    pub is_executable: bool,
    is_shared: bool,
    /// The major and the minor number.
    pub device: (u32, u32),
    pub inode: u64,
    pub path: String,
}

impl Mapping {
    /// Takes a line of `maps`. procfs refuses the whole list for one path that is not UTF-8.
    pub fn parse(line: &str) -> Option<Self> {
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let access = fields.next()?;
        let offset = hex(fields.next()?)?;
        let (major, minor) = fields.next()?.split_once(':')?;
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            offset,
            is_writable: access.contains('w'),
            is_executable: access.contains('x'),
            is_shared: access.contains('s'),
            device: (hex(major)? as u32, hex(minor)? as u32),
            inode: fields.next()?.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_start().to_owned(),
        })
    }

    /// Other processes can write to it. Every worker of a Python pool maps named semaphores, which hold no data.
    pub fn is_shared_data(&self) -> bool {
        self.is_shared && self.is_writable && !self.file_name().starts_with("sem.")
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}
