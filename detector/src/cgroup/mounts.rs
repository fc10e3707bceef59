//! Where the hierarchies are mounted, and which cgroups a process is in.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use detector_common::MAX_CGROUP_LEVEL;
use serde::{Deserialize, Serialize};

use super::{Cgroup, CgroupError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Version {
    V2,
    V1Freezer,
}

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

/// They show the kernel's state, and hold no data.
const PSEUDO_FILE_SYSTEMS: &str = "proc sysfs cgroup cgroup2 debugfs tracefs mqueue securityfs bpf configfs resctrl \
    pstore efivarfs selinuxfs binfmt_misc fusectl nsfs devpts rpc_pipefs nfsd";

impl Mount {
    pub fn is_pseudo(&self) -> bool {
        PSEUDO_FILE_SYSTEMS.split(' ').any(|name| name == self.file_system)
    }
}

pub fn read_mounts(process: &str) -> io::Result<Vec<Mount>> {
    Ok(fs::read(format!("/proc/{process}/mountinfo"))?.split(|&byte| byte == b'\n').filter_map(parse_mount).collect())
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

/// The hierarchies in which jobs can be watched, v2 first.
#[derive(Clone, Debug)]
pub struct Hierarchies(Vec<(Version, Mount)>);

impl Hierarchies {
    pub fn find() -> Result<Self, CgroupError> {
        let mounts = read_mounts("self").map_err(|e| CgroupError::io("read", Path::new("/proc/self/mountinfo"), e))?;
        let widest = |version, wanted: fn(&Mount) -> bool| {
            let mount = mounts.iter().filter(|mount| wanted(mount)).min_by_key(|mount| mount.root.components().count());
            Some((version, mount?.clone()))
        };
        let found: Vec<_> = [
            widest(Version::V2, |mount| mount.file_system == "cgroup2"),
            widest(Version::V1Freezer, |mount| mount.file_system == "cgroup" && has_freezer(&mount.options)),
        ]
        .into_iter()
        .flatten()
        .collect();
        if found.is_empty() { Err(CgroupError::NoHierarchy) } else { Ok(Self(found)) }
    }

    pub fn mount_points(&self) -> impl Iterator<Item = (Version, &Path)> {
        self.0.iter().map(|(version, mount)| (*version, mount.point.as_path()))
    }

    pub fn has(&self, version: Version) -> bool {
        self.mount_points().any(|(present, _)| present == version)
    }

    pub fn mode(&self) -> &'static str {
        match (self.has(Version::V2), self.has(Version::V1Freezer)) {
            (true, true) => "hybrid",
            (true, false) => "v2",
            (false, _) => "v1",
        }
    }

    /// The cgroups that a process is in, one for each hierarchy.
    pub fn of_process(&self, pid: u32) -> Result<Vec<PathBuf>, CgroupError> {
        let file = PathBuf::from(format!("/proc/{pid}/cgroup"));
        let text = fs::read(&file).map_err(|cause| CgroupError::io("read", &file, cause))?;
        let text = String::from_utf8_lossy(&text);
        let find = |(version, mount): &(Version, Mount)| {
            text.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                let wanted = if *version == Version::V2 { controllers.is_empty() } else { has_freezer(controllers) };
                wanted.then(|| Some(mount.point.join(Path::new(path).strip_prefix(&mount.root).ok()?)))?
            })
        };
        Ok(self.0.iter().filter_map(find).map(|path| path.components().collect()).collect())
    }

    /// Checks that a path, which need not exist yet, is a place for a job. Returns it without links or `..`.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf, CgroupError> {
        let not_a_cgroup = || CgroupError::NotACgroup {
            path: path.to_owned(),
            mounts: self.mount_points().map(|(_, point)| point.display().to_string()).collect::<Vec<_>>().join(" or "),
        };
        let resolved = path
            .ancestors()
            .filter(|_| path.is_absolute())
            .find_map(|existing| Some(existing.canonicalize().ok()?.join(path.strip_prefix(existing).ok()?)))
            .filter(|path| path.components().all(|part| part != Component::ParentDir))
            .ok_or_else(not_a_cgroup)?;
        let resolved: PathBuf = resolved.components().collect();
        let (mount, below) = self
            .0
            .iter()
            .find_map(|(_, it)| Some((it, resolved.strip_prefix(&it.point).ok()?)))
            .ok_or_else(not_a_cgroup)?;
        if resolved.is_file() {
            return Err(not_a_cgroup());
        }
        match below.components().count() {
            0 => Err(CgroupError::Root(resolved)),
            depth if depth + mount.root.components().count() - 1 > MAX_CGROUP_LEVEL as usize => {
                Err(CgroupError::TooDeep { path: resolved, limit: MAX_CGROUP_LEVEL })
            }
            _ => Ok(resolved),
        }
    }

    /// Opens a job's cgroup, given a path from `resolve`.
    pub fn open(&self, path: &Path) -> Result<Cgroup, CgroupError> {
        let cgroup = Cgroup::open(path)?;
        self.check_unprotected(path)?;
        Ok(cgroup)
    }

    /// Refuses a cgroup whose death would take the node or this daemon with it.
    pub fn check_unprotected(&self, path: &Path) -> Result<(), CgroupError> {
        for (pid, who) in [(1, "process 1"), (std::process::id(), "the iostall daemon")] {
            if self.of_process(pid)?.iter().any(|own| own.starts_with(path)) {
                return Err(CgroupError::Protected { path: path.to_owned(), who });
            }
        }
        Ok(())
    }
}

fn has_freezer(list: &str) -> bool {
    list.split(',').any(|item| item == "freezer")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_mount_with_optional_fields_and_a_space() {
        let mount = parse_mount(br"42 36 0:38 /a /my\040disk rw shared:1 - cgroup cgroup rw,freezer").unwrap();
        assert_eq!((mount.id, mount.point.to_str(), mount.root.to_str()), (42, Some("/my disk"), Some("/a")));
        assert!(mount.file_system == "cgroup" && has_freezer(&mount.options));
    }
}
