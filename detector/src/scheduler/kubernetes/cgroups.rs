//! Where the kubelet and the container runtimes put a container's cgroup, and which of its processes is the first.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use super::container::Container;
use crate::cgroup::{Cgroup, Hierarchies};
use crate::process::namespace_ids;

/// Guaranteed pods have no level for their class.
const CLASSES: [Option<&str>; 3] = [None, Some("burstable"), Some("besteffort")];

/// The kubelet's `cgroupRoot`, if this process is in a pod. It must have entered the node's cgroup namespace.
pub static OWN_ROOT: LazyLock<PathBuf> =
    LazyLock::new(|| root_in(&std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default()).unwrap_or_default());

fn root_in(memberships: &str) -> Option<PathBuf> {
    let (_, path) = memberships.lines().find(|line| line.contains("kubepods"))?.split_once(":/")?;
    let levels = path.split('/').take_while(|level| !level.contains("kubepods"));
    levels.map(|level| level.strip_suffix(".slice").map_or(Some(level), |name| name.rsplit('-').next())).collect()
}

/// Every path at which it may be. The sandbox and the sidecars are beside it.
pub fn candidates(container: &Container, root: &Path, hierarchies: &Hierarchies) -> Vec<PathBuf> {
    let below = paths(&container.pod.uid, &container.id, root);
    hierarchies.mount_points().flat_map(|(_, mount)| below.iter().map(|path| mount.join(path))).collect()
}

fn paths(pod_uid: &str, id: &str, root: &Path) -> Vec<PathBuf> {
    // Whoever may patch a pod's status chooses the ID, and must not be able to name another cgroup with it.
    if [pod_uid, id].iter().any(|it| it.is_empty() || !it.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'))
    {
        return Vec::new();
    }
    let root = root.components().filter(|part| matches!(part, Component::Normal(_)));
    let root: Vec<_> = root.map(|part| part.as_os_str().to_string_lossy()).collect();
    let (pod, mut paths) = (format!("pod{pod_uid}"), Vec::new());
    for class in CLASSES {
        let levels: Vec<&str> = root.iter().map(|it| &**it).chain(["kubepods"]).chain(class).chain([&*pod]).collect();
        let plain = PathBuf::from_iter(&levels);
        paths.extend([plain.join(id), plain.join(format!("crio-{id}"))]);

        // systemd spells out a slice's ancestors in its name, with dashes between them.
        let escaped: Vec<String> = levels.iter().map(|level| level.replace('-', "_")).collect();
        let slices: PathBuf = (1..=escaped.len()).map(|depth| escaped[..depth].join("-") + ".slice").collect();
        paths.extend(["cri-containerd", "crio", "docker"].map(|runtime| slices.join(format!("{runtime}-{id}.scope"))));
    }
    paths
}

pub struct MainProcess {
    pub pid: u32,
    /// The inode of the PID namespace whose first process it is.
    pub namespace: Option<u32>,
}

/// `has_own_namespace`: the pod shares none with its other containers, or with the node.
pub fn main_process(cgroup: &Cgroup, has_own_namespace: bool) -> Option<MainProcess> {
    let pids = cgroup.processes();
    let ids = |&pid: &u32| namespace_ids(pid).map(|ids| (pid, ids));
    // The container can make namespaces of its own, which are deeper.
    let first = pids.iter().filter_map(ids).filter(|(_, ids)| ids.last() == Some(&1)).min_by_key(|(_, ids)| ids.len());
    match first.filter(|(_, ids)| has_own_namespace && ids.len() == 2) {
        Some((pid, _)) => {
            let inode = std::fs::metadata(format!("/proc/{pid}/ns/pid")).ok().and_then(|it| it.ino().try_into().ok());
            Some(MainProcess { pid, namespace: inode })
        }
        None => Some(MainProcess { pid: pids.into_iter().min()?, namespace: None }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_drivers_and_every_class_are_covered() {
        let expected = [
            ("/", "kubepods/besteffort/pod1-2/ab"),
            ("", "kubepods/pod1-2/crio-ab"),
            ("/", "kubepods.slice/kubepods-pod1_2.slice/docker-ab.scope"),
            ("/", "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice/crio-ab.scope"),
            ("/kubelet", "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod1_2.slice/cri-containerd-ab.scope"),
        ];
        for (root, path) in expected {
            assert!(paths("1-2", "ab", Path::new(root)).contains(&path.into()), "{path}");
            assert_eq!(root_in(&format!("0::/{path}\n")).unwrap(), Path::new(root.trim_start_matches('/')));
        }
    }

    #[test]
    fn an_id_cannot_name_another_cgroup() {
        for id in ["", ".", "../pod3/cd", "ab/.."] {
            assert_eq!(paths("1-2", id, Path::new("/")), [] as [PathBuf; 0]);
        }
    }
}
