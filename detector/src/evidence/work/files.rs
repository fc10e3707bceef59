//! What a job's processes hold open: devices, and files whose output may be sitting in a buffer.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::symbols::Symbols;
use crate::evidence::interface::{Buffer, Listing, Subject, Unflushed};
use crate::process::descriptors;

const MAX_WRITTEN_FILES: usize = 64;

#[derive(Default)]
pub struct OpenFiles {
    pub devices: BTreeSet<PathBuf>,
    /// The process, its name and the file.
    written: Vec<(u32, String, PathBuf)>,
}

impl OpenFiles {
    /// It reads only the links in `/proc`, so that a file's own file system cannot keep it waiting.
    pub fn of(subject: &Subject, listing: &Listing) -> Self {
        let mut files = Self::default();
        for process in listing.processes.iter().filter(|process| !process.is_ignored) {
            for descriptor in descriptors(process.pid).inspect(|_| subject.note_progress()) {
                let link = format!("/proc/{}/fd/{descriptor}", process.pid);
                let Some(path) = fs::read_link(&link).ok().filter(|path| path.is_absolute()) else { continue };
                // The link's own permissions show how the file was opened.
                let is_written = || fs::symlink_metadata(&link).is_ok_and(|it| it.permissions().mode() & 0o200 != 0);
                if path.starts_with("/dev") && !path.starts_with("/dev/shm") {
                    files.devices.insert(path);
                } else if descriptor > 2
                    && files.written.len() < MAX_WRITTEN_FILES
                    && is_ordinary(&path)
                    && is_written()
                {
                    files.written.push((process.pid, process.name.clone(), path));
                }
            }
        }
        files
    }

    pub fn unflushed_since(&self, before: &Self, has_run: impl Fn(u32) -> bool) -> Option<Unflushed> {
        let (pid, process, path) = self.written.iter().find(|file| before.written.contains(file) && has_run(file.0))?;
        let file = path.file_name()?.to_string_lossy().into_owned();
        Some(Unflushed {
            process: process.clone(),
            file,
            buffer: buffers_fortran_units(*pid).then_some(Buffer::Fortran),
        })
    }
}

/// Not shared memory, a lock, or a file that nobody can look at.
fn is_ordinary(path: &std::path::Path) -> bool {
    let text = path.to_string_lossy();
    !["/dev/shm/", "/memfd:", "/proc/", "/sys/"].iter().any(|start| text.starts_with(start))
        && ![" (deleted)", "lock"].iter().any(|end| text.ends_with(end))
}

fn buffers_fortran_units(pid: u32) -> bool {
    let is_switched_off =
        |entry: &[u8]| matches!(entry.strip_prefix(b"GFORTRAN_UNBUFFERED_ALL="), Some([b'y' | b'Y' | b'1', ..]));
    Symbols::read(&format!("/proc/{pid}/exe")).imports("_gfortran_st_write")
        && !fs::read(format!("/proc/{pid}/environ")).unwrap_or_default().split(|&byte| byte == 0).any(is_switched_off)
}
