//! A file for each job on this node, written by the prolog and removed by the epilog. It is how a daemon that was down
//! learns what happened. It lies beside the socket, so a reboot clears it.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::job::SlurmJob;
use crate::records::{decode, encode, write_atomically};

pub struct Spool(PathBuf);

impl Spool {
    pub fn beside(socket: &Path) -> Self {
        Self(socket.with_added_extension("jobs"))
    }

    fn file(&self, id: u32) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }

    pub fn write(&self, job: &SlurmJob) -> Result<()> {
        let write = || {
            // Users must be able to reach the socket in the folder above.
            DirBuilder::new().recursive(true).mode(0o755).create(self.0.parent().unwrap_or(&self.0))?;
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            write_atomically(&self.file(job.id), &encode(job), false)
        };
        write().with_context(|| format!("cannot write to {}", self.0.display()))
    }

    pub fn remove(&self, id: u32) -> Result<()> {
        match fs::remove_file(self.file(id)) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).context(format!("cannot change {}", self.0.display()))
            }
            _ => Ok(()),
        }
    }

    pub fn read(&self, id: u32) -> Result<Option<SlurmJob>> {
        match fs::read(self.file(id)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => bytes
                .map_err(Into::into)
                .and_then(|it| decode(&it))
                .context(format!("cannot read {}", self.file(id).display())),
        }
    }

    pub fn jobs(&self) -> Result<Vec<u32>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.with_context(|| format!("cannot list {}", self.0.display()))?,
        };
        Ok(entries
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".json")?.parse().ok())
            .collect())
    }
}
