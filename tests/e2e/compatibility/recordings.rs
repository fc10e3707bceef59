//! Reads the recordings, and fills in what differs from one machine or test to the next.

use std::fs;
use std::path::PathBuf;

use iostall_tests::*;
use serde_json::Value;

use crate::slurm_site::Site;

/// The folder with one release's recordings.
#[derive(Clone, Copy)]
pub struct Release(&'static str);

pub const C274325: Release = Release("release-0.1");
pub const R88F9974: Release = Release("release-88f9974");

impl Release {
    pub fn path(self, name: &str) -> PathBuf {
        source("tests/fixtures").join(self.0).join(name)
    }

    pub fn read(self, site: &Site, name: &str) -> String {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
        fs::read_to_string(self.path(name))
            .unwrap()
            .replace("@BOOT_ID@", boot_id.trim())
            .replace("@CGROUP@", site.job.cgroup.name())
            .replace("@SLICE@", site.job.cgroup.path.file_name().unwrap().to_str().unwrap())
            .replace("@SLURM_CONF@", site.commands.join("slurm.conf").to_str().unwrap())
    }

    /// Copies a recorded folder into the node's folder. Returns the new files, relative to that.
    pub fn copy(self, site: &Site, from: &str, to: &str) -> Vec<String> {
        let mut files = Vec::new();
        for entry in fs::read_dir(self.path(from)).unwrap().map(Result::unwrap) {
            let [from, to] = [from, to].map(|dir| format!("{dir}/{}", entry.file_name().display()));
            if entry.path().is_dir() {
                files.extend(self.copy(site, &from, &to));
            } else {
                site.node().dir.write(&to, self.read(site, &from));
                files.push(to);
            }
        }
        files
    }

    pub fn copy_spool(self, site: &Site, from: &str) {
        self.copy(site, from, "socket.jobs");
    }
}

#[track_caller]
pub fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|cause| panic!("{cause} in {text:?}"))
}
