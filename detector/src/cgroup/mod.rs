//! Finds, identifies, inspects and kills cgroups, on v2 and on v1's freezer hierarchy.

mod handle;
mod hierarchies;
mod kill;
mod limits;
mod mounts;

use std::io;
use std::path::{Path, PathBuf};

pub use handle::{Cgroup, Identity, Version};
pub use hierarchies::Hierarchies;
pub use kill::Recipients;
pub use limits::directories_of;
pub use mounts::{Mount, mounts_of, read_mounts};

use detector_client::text::quoted;

#[derive(Debug, thiserror::Error)]
pub enum CgroupError {
    #[error("the cgroup {} does not exist: check the path, or add --wait if it will appear later", shown(.0))]
    Missing(PathBuf),
    #[error("{} is not a cgroup that can be watched: name a directory below {mounts}", shown(path))]
    NotACgroup { path: PathBuf, mounts: String },
    #[error("{} is the root cgroup, which holds the whole node: name the job's own cgroup", shown(.0))]
    Root(PathBuf),
    #[error("the cgroup {} holds {who}: name the job's own cgroup", shown(path))]
    Protected { path: PathBuf, who: &'static str },
    #[error("the cgroup {} is more than {limit} levels deep, which is the limit", shown(path))]
    TooDeep { path: PathBuf, limit: u32 },
    #[error("neither cgroup v2 nor the v1 freezer is mounted: mount one of them under /sys/fs/cgroup")]
    NoHierarchy,
    #[error("cannot {verb} {}: {cause}", shown(path))]
    Io { verb: &'static str, path: PathBuf, cause: io::Error },
}

impl CgroupError {
    fn io(verb: &'static str, path: &Path, cause: impl Into<io::Error>) -> Self {
        Self::Io { verb, path: path.to_owned(), cause: cause.into() }
    }
}

fn shown(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.len() > 400 { quoted(&text) } else { detector_client::text::printable(&text) }
}
