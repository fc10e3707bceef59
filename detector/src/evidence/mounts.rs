//! Finds out whether the node's network mounts answer. `statfs` goes to the server, and changes nothing there.

use std::collections::BTreeMap;
use std::io;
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

type Device = (u32, u32);
type Call = JoinHandle<nix::Result<Duration>>;

/// Remembers the mounts whose `statfs` has not returned. Each holds a thread, so they get no second call.
#[derive(Clone, Default)]
pub struct MountChecker {
    stuck: Arc<Mutex<BTreeMap<Device, PathBuf>>>,
}

impl MountChecker {
    /// Returns how long each mount took to answer. `on_late_answer` is called when one answers after `timeout`.
    pub async fn check(
        &self,
        disregarded: &[String],
        timeout: Duration,
        on_late_answer: impl Fn() + Clone + Send + 'static,
    ) -> BTreeMap<PathBuf, Reading<Duration>> {
        let mut mounts = match network_mounts(disregarded) {
            Ok(mounts) => mounts,
            Err(cause) => return [("/proc/self/mountinfo".into(), Reading::Unknown(cause.to_string()))].into(),
        };
        let stuck = self.stuck().clone();
        // `umount -l` takes a mount off the list, but whoever waits for it goes on waiting.
        mounts.extend(stuck.clone().into_iter().filter(|(_, point)| !is_disregarded(point, disregarded)));
        let deadline = tokio::time::Instant::now() + timeout;
        let start = |(device, point): (Device, PathBuf)| {
            let path = point.clone();
            (device, point, (!stuck.contains_key(&device)).then(|| spawn_blocking(move || try_mount(&path))))
        };
        let mut answers = BTreeMap::new();
        for (device, point, call) in mounts.into_iter().map(start).collect::<Vec<_>>() {
            let mut answer = Reading::Unknown("it does not answer".into());
            if let Some(mut call) = call {
                match timeout_at(deadline, &mut call).await {
                    Ok(returned) => answer = returned.expect("a panic ends the daemon").into(),
                    Err(_) => self.await_late_answer(device, point.clone(), call, on_late_answer.clone()),
                }
            }
            // Two file systems can be mounted on one point, and the worse answer counts.
            let delay = |answer: &Reading<Duration>| answer.known().copied().unwrap_or(Duration::MAX);
            if answers.get(&point).is_none_or(|other| delay(&answer) > delay(other)) {
                answers.insert(point, answer);
            }
        }
        answers
    }

    fn await_late_answer(&self, device: Device, point: PathBuf, call: Call, then: impl Fn() + Send + 'static) {
        self.stuck().insert(device, point);
        let checker = self.clone();
        tokio::spawn(async move {
            let _ = call.await;
            checker.stuck().remove(&device);
            then();
        });
    }

    fn stuck(&self) -> MutexGuard<'_, BTreeMap<Device, PathBuf>> {
        lock(&self.stuck)
    }
}

/// One mount point for each file system.
fn network_mounts(disregarded: &[String]) -> io::Result<BTreeMap<Device, PathBuf>> {
    let mounts = read_mounts()?.into_iter().rev().filter(|mount| is_the_nodes(mount, disregarded));
    Ok(mounts.map(|mount| (mount.device, mount.point)).collect())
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
}
