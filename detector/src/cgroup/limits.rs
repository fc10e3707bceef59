//! The cgroups that limit a process, for a helper that is to run within the same limits.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use procfs_core::ProcessCGroup;

use super::hierarchies::memberships;
use super::mounts::read_mounts;

/// The process's cgroup in every hierarchy, since any of them can hold its limits.
pub fn directories_of(pid: u32) -> Result<Vec<PathBuf>> {
    let mounts = read_mounts()?;
    let directory = |ProcessCGroup { controllers, pathname, .. }| {
        let mount = mounts.iter().find(|mount| match mount.file_system.as_str() {
            "cgroup2" => controllers.is_empty(),
            "cgroup" if !controllers.is_empty() => {
                controllers.iter().all(|wanted| mount.options.split(',').any(|option| option == wanted))
            }
            _ => false,
        })?;
        Some(mount.point.join(Path::new(&pathname).strip_prefix(&mount.root).ok()?))
    };
    Ok(memberships(&fs::read_to_string(format!("/proc/{pid}/cgroup"))?).filter_map(directory).collect())
}
