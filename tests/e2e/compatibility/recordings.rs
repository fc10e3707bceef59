//! Reads the recordings, and fills in what differs from one machine or test to the next.

use std::fs;
use std::path::PathBuf;

use iostall_tests::*;
use serde_json::Value;

use crate::slurm_site::Site;

pub fn path(name: &str) -> PathBuf {
    source("tests/fixtures/release-0.1").join(name)
}

pub fn read(site: &Site, name: &str) -> String {
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    fs::read_to_string(path(name))
        .unwrap()
        .replace("@BOOT_ID@", boot_id.trim())
        .replace("@CGROUP@", site.job.cgroup.name())
        .replace("@SLICE@", site.job.cgroup.path.file_name().unwrap().to_str().unwrap())
        .replace("@SLURM_CONF@", site.commands.join("slurm.conf").to_str().unwrap())
}

/// Copies a recorded folder into the node's folder. Returns the new files, relative to that.
pub fn copy(site: &Site, from: &str, to: &str) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(path(from)).unwrap().map(Result::unwrap) {
        let [from, to] = [from, to].map(|dir| format!("{dir}/{}", entry.file_name().display()));
        if entry.path().is_dir() {
            files.extend(copy(site, &from, &to));
        } else {
            site.node().dir.write(&to, read(site, &from));
            files.push(to);
        }
    }
    files
}

pub fn copy_spool(site: &Site, from: &str) {
    copy(site, from, "socket.jobs");
}

#[track_caller]
pub fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|cause| panic!("{cause} in {text:?}"))
}
