//! What a job's processes hold open: devices, and files whose output may be sitting in a buffer.

use std::collections::BTreeSet;
use std::path::PathBuf;

use crate::descriptor::{Open, access, open_files};
use crate::evidence::interface::{Listing, Subject};

const MAX_WRITTEN_FILES: usize = 64;
/// A job with a mount namespace of its own can put anything below `/dev`.
const MAX_DEVICES: usize = 1024;
const MAX_DEVICE_PATH_BYTES: usize = 128;

#[derive(Default)]
pub struct OpenFiles {
    pub devices: BTreeSet<PathBuf>,
    /// The process and the file.
    written: Vec<(u32, PathBuf)>,
}

impl OpenFiles {
    /// It reads only the links in `/proc`, so that a file's own file system cannot keep it waiting.
    pub fn of(subject: &Subject, listing: &Listing) -> Self {
        let mut files = Self::default();
        for process in listing.processes.iter().filter(|process| !process.is_ignored()) {
            for (descriptor, open) in open_files(process.pid) {
                subject.note_progress();
                let Open::Path(path) = open else { continue };
                if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
                    files.add_device(path);
                } else if descriptor > 2
                    && files.written.len() < MAX_WRITTEN_FILES
                    && is_ordinary(&path)
                    && access(process.pid, descriptor).writes
                {
                    files.written.push((process.pid, path));
                }
            }
        }
        files
    }

    fn add_device(&mut self, path: PathBuf) {
        let is_terminal = path.starts_with("/dev/pts");
        if !is_terminal && self.devices.len() < MAX_DEVICES && path.as_os_str().len() <= MAX_DEVICE_PATH_BYTES {
            self.devices.insert(path);
        }
    }

    /// The processes that have had a file open for writing all through the period, each with that file's name.
    pub fn written_since(&self, before: &Self) -> impl Iterator<Item = (u32, String)> {
        let held = self.written.iter().filter(|file| before.written.contains(file));
        held.filter_map(|(pid, path)| Some((*pid, path.file_name()?.to_string_lossy().into_owned())))
    }
}

/// Not shared memory, a lock, or a file that nobody can look at.
fn is_ordinary(path: &std::path::Path) -> bool {
    let text = path.to_string_lossy();
    !["/dev/shm/", "/memfd:", "/proc/", "/sys/"].iter().any(|start| text.starts_with(start))
        && ![" (deleted)", "lock"].iter().any(|end| text.ends_with(end))
}
