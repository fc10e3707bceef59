//! Keeps a job's names from other users, and other users' names from its owner.

use std::path::Path;

use detector_client::protocol::{Failure, LastIo, ThreadGroup};

use crate::cgroup::{Mount, read_mounts};
use crate::evidence::content::{RecentIo, Source};
use crate::process::credentials;

const ANOTHER_USERS: &str = "another user's process";

/// The mounts that root has made on the node. The path of any other, such as a user's FUSE mount or a container's bind
/// mount, was chosen by a user.
pub struct SiteMounts(Vec<Mount>);

impl SiteMounts {
    /// If the mounts cannot be read, none is the site's.
    pub fn read() -> Self {
        let mut mounts = read_mounts().unwrap_or_default();
        mounts
            .retain(|mount| mount.options.split(',').filter_map(|it| it.strip_prefix("user_id=")).all(|it| it == "0"));
        Self(mounts)
    }

    pub fn contains(&self, point: &str) -> bool {
        self.0.iter().any(|mount| mount.point == Path::new(point))
    }
}

/// A job's owner. Their cgroup can hold the processes of others, such as those that `sudo` starts.
#[derive(Clone, Copy)]
pub struct Owner(pub u32);

impl Owner {
    /// The user of a process that has exited cannot be told, and it is taken for the owner's.
    fn may_see(self, pid: u32) -> bool {
        self.0 == 0 || credentials(pid).is_none_or(|user| user.uid == self.0)
    }

    pub fn view_of_io(self, io: LastIo) -> LastIo {
        if self.may_see(io.pid) { io } else { LastIo { comm: ANOTHER_USERS.into(), script: None, file: None, ..io } }
    }

    pub fn view_of_recent_io(self, io: RecentIo) -> RecentIo {
        let view = |source: Source| if self.may_see(source.pid) { source } else { source.anonymous(ANOTHER_USERS) };
        let [repeats, counted, uncounted] =
            [io.repeats, io.counted, io.uncounted].map(|sources| sources.into_iter().map(view).collect());
        RecentIo { repeats, counted, uncounted }
    }

    pub fn view_of_failure(self, failure: Failure) -> Failure {
        if self.may_see(failure.pid) {
            failure
        } else {
            Failure { comm: ANOTHER_USERS.into(), script: None, ..failure }
        }
    }

    pub fn view_of_threads(self, group: ThreadGroup) -> ThreadGroup {
        if group.tids.iter().any(|&tid| self.may_see(tid)) {
            group
        } else {
            ThreadGroup { comm: ANOTHER_USERS.into(), script: None, ..group }
        }
    }
}
