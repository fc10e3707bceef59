//! Reads `/proc/PID/mountinfo`. `procfs_core` cannot: it leaves `\040` escaped, and refuses paths that are not UTF-8.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use crate::process::lines;

/// A line of `mountinfo`.
#[derive(Clone, Debug)]
pub struct Mount {
    pub id: u32,
    /// The major and minor number, which all mounts of one file system share.
    pub device: (u32, u32),
    pub root: PathBuf,
    pub point: PathBuf,
    pub file_system: String,
    pub options: String,
}

/// File systems that show the kernel's state and store no data.
const PSEUDO_FILE_SYSTEMS: &str = "proc sysfs cgroup cgroup2 debugfs tracefs mqueue securityfs bpf configfs resctrl \
    pstore efivarfs selinuxfs binfmt_misc fusectl nsfs devpts rpc_pipefs nfsd";

/// Any other type may have a server.
const LOCAL_FILE_SYSTEMS: &str = "ext2 ext3 ext4 xfs btrfs zfs f2fs vfat exfat tmpfs ramfs rootfs devtmpfs hugetlbfs \
    squashfs erofs iso9660 overlay autofs";

impl Mount {
    pub fn may_have_server(&self) -> bool {
        !self.is_pseudo() && !LOCAL_FILE_SYSTEMS.split(' ').any(|name| name == self.file_system)
    }

    pub fn is_pseudo(&self) -> bool {
        PSEUDO_FILE_SYSTEMS.split(' ').any(|name| name == self.file_system)
    }
}

/// This process's own.
pub fn read_mounts() -> io::Result<Vec<Mount>> {
    let all: Vec<Vec<u8>> = lines("/proc/self/mountinfo")?.collect::<io::Result<_>>()?;
    Ok(all.iter().filter_map(|line| parse_mount(line)).collect())
}

/// One at a time, since a job with a mount namespace can have very many. A process that has gone has none.
pub fn mounts_of(pid: u32) -> impl Iterator<Item = Mount> {
    let all = lines(&format!("/proc/{pid}/mountinfo")).into_iter().flatten();
    all.map_while(Result::ok).filter_map(|line| parse_mount(&line))
}

fn parse_mount(line: &[u8]) -> Option<Mount> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let dash = fields.iter().position(|field| *field == b"-")?;
    let text = |index: usize| Some(String::from_utf8_lossy(fields.get(index)?).into_owned());
    let device = text(2)?;
    let (major, minor) = device.split_once(':')?;
    Some(Mount {
        id: text(0)?.parse().ok()?,
        device: (major.parse().ok()?, minor.parse().ok()?),
        root: unescape(fields.get(3)?),
        point: unescape(fields.get(4)?),
        file_system: text(dash + 1)?,
        options: text(dash + 3)?,
    })
}

/// The kernel writes spaces and the like as `\040`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    loop {
        let (byte, rest) = match field {
            [] => return OsString::from_vec(bytes).into(),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                (((a - b'0') << 6) | ((b - b'0') << 3) | (c - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
        };
        bytes.push(byte);
        field = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_mount_with_optional_fields_and_a_space() {
        let mount = parse_mount(br"42 36 0:38 /a /my\040disk rw shared:1 - cgroup cgroup rw,freezer").unwrap();
        assert_eq!((mount.id, mount.point.to_str(), mount.root.to_str()), (42, Some("/my disk"), Some("/a")));
        assert!(mount.file_system == "cgroup" && mount.options == "rw,freezer");
    }

    #[test]
    fn a_mount_point_need_not_be_utf8() {
        let mount = parse_mount(b"42 36 0:38 / /caf\xe9 rw - nfs server:/ rw").unwrap();
        assert_eq!(mount.point.into_os_string().into_vec(), b"/caf\xe9");
    }
}
