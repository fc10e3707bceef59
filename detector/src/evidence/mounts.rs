//! Finds out whether the node's network mounts answer. `statfs` goes to the server, and changes nothing there.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use detector_client::policy::glob;
use detector_core::Reading;
use nix::errno::Errno;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout_at;

use crate::cgroup::{Mount, read_mounts};
use crate::os::lock;

/// What a soft mount, or a client that has lost its server, fails with. Any other error is an answer.
const NO_ANSWER: [Errno; 9] = [
    Errno::EIO,
    Errno::ETIMEDOUT,
    Errno::ENOTCONN,
    Errno::ESHUTDOWN,
    Errno::ECONNREFUSED,
    Errno::EHOSTDOWN,
    Errno::EHOSTUNREACH,
    Errno::ENETUNREACH,
    Errno::ECOMM,
];

/// Every job's verdict waits for the check, so one tenant's volume gets little time. If it is late, its pods' clocks restart.
const VOLUME_TIMEOUT: Duration = Duration::from_secs(1);

type Device = (u32, u32);
type Call = JoinHandle<nix::Result<Duration>>;

/// A file system to try.
#[derive(Clone)]
struct Target {
    point: PathBuf,
    /// The UIDs of the pods whose volume it is. `None` if it is the node's.
    pods: Option<BTreeSet<String>>,
}

#[derive(Default)]
pub struct Answers {
    /// How long each of the node's mounts took.
    pub mounts: BTreeMap<PathBuf, Reading<Duration>>,
    /// The pods that have a volume which does not answer.
    pub volumes_down: BTreeSet<String>,
}

/// Remembers the mounts whose `statfs` has not returned. Each holds a thread, so they get no second call.
#[derive(Clone, Default)]
pub struct MountChecker {
    stuck: Arc<Mutex<BTreeMap<Device, Target>>>,
}

impl MountChecker {
    /// `on_late_answer` is called when a mount answers after its timeout.
    pub async fn check(
        &self,
        disregarded: &[String],
        timeout: Duration,
        on_late_answer: impl Fn() + Clone + Send + 'static,
    ) -> Answers {
        let mut answers = Answers::default();
        let mut targets = match read_mounts() {
            Ok(mounts) => targets(mounts, disregarded),
            Err(cause) => {
                answers.mounts.insert("/proc/self/mountinfo".into(), Reading::Unknown(cause.to_string()));
                return answers;
            }
        };
        let stuck = self.stuck().clone();
        // `umount -l` takes a mount off the list, but whoever waits for it goes on waiting.
        for (device, target) in stuck.iter().filter(|(_, it)| !is_disregarded(&it.point, disregarded)) {
            targets.entry(*device).or_insert_with(|| target.clone());
        }
        let started = tokio::time::Instant::now();
        let start = |(device, target): (Device, Target)| {
            let path = target.point.clone();
            (device, target, (!stuck.contains_key(&device)).then(|| spawn_blocking(move || try_mount(&path))))
        };
        for (device, target, call) in targets.into_iter().map(start).collect::<Vec<_>>() {
            let mut answer = Reading::Unknown("it does not answer".into());
            if let Some(mut call) = call {
                let limit = if target.pods.is_some() { timeout.min(VOLUME_TIMEOUT) } else { timeout };
                match timeout_at(started + limit, &mut call).await {
                    Ok(returned) => answer = returned.expect("a panic ends the daemon").into(),
                    Err(_) => self.await_late_answer(device, target.clone(), call, on_late_answer.clone()),
                }
            }
            // Two file systems can be mounted on one point, and the worse answer counts.
            let delay = |answer: &Reading<Duration>| answer.known().copied().unwrap_or(Duration::MAX);
            if let Some(pods) = target.pods {
                answers.volumes_down.extend(pods.into_iter().filter(|_| delay(&answer) > VOLUME_TIMEOUT));
            } else if answers.mounts.get(&target.point).is_none_or(|other| delay(&answer) > delay(other)) {
                answers.mounts.insert(target.point, answer);
            }
        }
        answers
    }

    fn await_late_answer(&self, device: Device, target: Target, call: Call, then: impl Fn() + Send + 'static) {
        self.stuck().insert(device, target);
        let checker = self.clone();
        tokio::spawn(async move {
            let _ = call.await;
            checker.stuck().remove(&device);
            then();
        });
    }

    fn stuck(&self) -> MutexGuard<'_, BTreeMap<Device, Target>> {
        lock(&self.stuck)
    }
}

/// One for each file system. It is the node's unless only the kubelet has mounted it.
fn targets(mounts: Vec<Mount>, disregarded: &[String]) -> BTreeMap<Device, Target> {
    let mut targets = BTreeMap::<Device, Target>::new();
    for mount in mounts.into_iter().filter(|mount| is_the_nodes(mount, disregarded)) {
        let found = Target { pods: pods_with_volume_at(&mount.point), point: mount.point };
        let target = targets.entry(mount.device).or_insert_with(|| found.clone());
        match (&mut target.pods, &found.pods) {
            (Some(pods), Some(more)) => pods.extend(more.clone()),
            (Some(_), None) => *target = found,
            (None, _) => {}
        }
    }
    targets
}

/// `None` unless the path is one of the kubelet's. It is empty for the place at which a driver stages a volume.
fn pods_with_volume_at(point: &Path) -> Option<BTreeSet<String>> {
    let point = point.to_string_lossy();
    point.split('/').collect::<Vec<_>>().windows(4).find_map(|parts| match parts {
        ["pods", uid, "volumes", plugin] if plugin.starts_with("kubernetes.io~") => Some([(*uid).to_owned()].into()),
        ["pods", uid, "volume-subpaths", _] => Some([(*uid).to_owned()].into()),
        [_, "plugins", "kubernetes.io", _] | ["kubelet", "plugins", ..] | ["var", "lib", "juicefs", _] => {
            Some(BTreeSet::new())
        }
        _ => None,
    })
}

/// A user's own FUSE mount is left out, or anyone could stop all kills on the node.
fn is_the_nodes(mount: &Mount, disregarded: &[String]) -> bool {
    let owner = mount.options.split(',').find_map(|option| option.strip_prefix("user_id="));
    mount.may_have_server() && owner.is_none_or(|uid| uid == "0") && !is_disregarded(&mount.point, disregarded)
}

fn is_disregarded(point: &Path, disregarded: &[String]) -> bool {
    let point = point.as_os_str().as_encoded_bytes();
    // Tab completion ends a path with a slash.
    disregarded.iter().any(|it| glob::matches(it, point) || glob::matches(it.trim_end_matches('/'), point))
}

/// Returns how long the answer took. On a hard mount it does not return until there is one.
fn try_mount(point: &Path) -> Result<Duration, Errno> {
    let start = Instant::now();
    match nix::sys::statfs::statfs(point) {
        Err(errno) if NO_ANSWER.contains(&errno) => Err(errno),
        _ => Ok(start.elapsed()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mount_that_may_have_a_server_is_tried_but_a_users_own() {
        let cases = [
            ("nfs4", "/home", "rw,hard", true),
            ("newfs", "/scratch", "rw", true),
            ("fuse.glusterfs", "/data", "rw,user_id=0,group_id=0", true),
            ("fuse.sshfs", "/home/ann/far", "rw,user_id=1000,group_id=0", false),
            ("nfs", "/archive/2019", "rw", false),
            ("nfs", "/tape", "rw", false),
            ("xfs", "/", "rw", false),
            ("autofs", "/net", "rw", false),
            ("nfsd", "/proc/fs/nfsd", "rw", false),
        ];
        for (file_system, point, options, is_tried) in cases {
            let (file_system, options) = (file_system.into(), options.into());
            let mount = Mount { id: 1, device: (0, 1), root: "/".into(), point: point.into(), file_system, options };
            assert_eq!(is_the_nodes(&mount, &["/archive/*".into(), "/tape/".into()]), is_tried, "{point}");
        }
    }

    #[test]
    fn a_file_system_is_the_nodes_unless_only_the_kubelet_has_mounted_it() {
        let pods = |points: &[&str]| {
            let mount = |point: &&str| Mount {
                id: 1,
                device: (0, 1),
                root: "/".into(),
                point: point.into(),
                file_system: "nfs4".into(),
                options: "rw".into(),
            };
            targets(points.iter().map(mount).collect(), &[]).remove(&(0, 1)).unwrap().pods.map(Vec::from_iter)
        };
        let staged = "/var/lib/kubelet/plugins/kubernetes.io/csi/nfs/1f/globalmount";
        let [a, b] =
            ["/var/lib/kubelet/pods/a/volumes/kubernetes.io~csi/data/mount", "/k/pods/b/volume-subpaths/data/main/0"];
        assert_eq!(pods(&[staged, a, b]), Some(vec!["a".into(), "b".into()]));
        assert_eq!([pods(&[a, "/home"]), pods(&["/home", a]), pods(&["/pods/a/volumes/data"])], [None, None, None]);
    }
}
