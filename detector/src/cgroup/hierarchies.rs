//! Where the hierarchies are mounted, and which cgroups a process is in.

use std::fs;
use std::path::{Component, Path, PathBuf};

use detector_common::MAX_CGROUP_LEVEL;
use procfs_core::{FromBufRead, ProcessCGroup, ProcessCGroups};

use super::{Cgroup, CgroupError, Mount, Version, read_mounts};

/// The hierarchies in which jobs can be watched, v2 first.
#[derive(Clone, Debug)]
pub struct Hierarchies(Vec<(Version, Mount)>);

impl Hierarchies {
    pub fn find() -> Result<Self, CgroupError> {
        let mounts = read_mounts().map_err(|e| CgroupError::io("read", Path::new("/proc/self/mountinfo"), e))?;
        let widest = |version, wanted: fn(&Mount) -> bool| {
            let depths = |mount: &&Mount| [&mount.root, &mount.point].map(|path| path.components().count());
            let mount = mounts.iter().filter(|mount| wanted(mount)).min_by_key(depths);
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
        let listed: Vec<_> = memberships(&String::from_utf8_lossy(&text)).collect();
        let find = |(version, mount): &(Version, Mount)| {
            let is_wanted = |it: &&ProcessCGroup| match version {
                Version::V2 => it.controllers.is_empty(),
                Version::V1Freezer => it.controllers.iter().any(|name| name == "freezer"),
            };
            let below =
                listed.iter().filter(is_wanted).find_map(|it| Path::new(&it.pathname).strip_prefix(&mount.root).ok());
            Some(mount.point.join(below?))
        };
        Ok(self.0.iter().filter_map(find).map(|path| path.components().collect()).collect())
    }

    /// Checks that a path, which need not exist yet, can be a job's cgroup. Returns it without links or `..`.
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

    /// Refuses a cgroup that holds init or this daemon, since a kill would end them too.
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

/// Parses `/proc/PID/cgroup` line by line, so that a line that is not understood cannot hide the others.
pub fn memberships(text: &str) -> impl Iterator<Item = ProcessCGroup> {
    text.lines().flat_map(|line| ProcessCGroups::from_buf_read(line.as_bytes())).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_line_hides_no_membership_and_a_path_may_hold_colons() {
        let found: Vec<_> = memberships("?\n7:cpu,freezer:/a:b c\n0::/d\n").collect();
        let found: Vec<_> = found.iter().map(|it| (it.controllers.len(), it.pathname.as_str())).collect();
        assert_eq!(found, [(2, "/a:b c"), (0, "/d")]);
    }
}
