//! What the daemon keeps in its state directory.
//!
//! Writes are queued for a thread of their own, so a slow or full disk never delays a verdict.

mod history;
mod writer;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use detector_client::protocol::{Event, JobRecord, Reply, Report};
use history::{Appender, HISTORY};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use tracing::error;
use writer::{EVENT_FILES, REPORTS, Writer};

use super::brake::Disarmament;
use super::registration::StoredJob;
use crate::records::{decode, encode};

pub use history::Selection;
pub use writer::MAX_EVENTS;

const JOBS: &str = "jobs";
const DISARMED: &str = "disarmed.json";

#[derive(Default)]
pub struct Saved {
    pub jobs: Vec<StoredJob>,
    pub events: Vec<Event>,
    pub disarmed: Option<Disarmament>,
    /// How many records could not be read.
    pub damaged: u64,
}

/// An embedded detector's store keeps nothing.
#[derive(Clone, Default)]
pub struct Store(Option<Writer>);

/// A file that cannot be read disarms the node for good.
pub fn read_disarmed(dir: &Path) -> Option<Disarmament> {
    let path = dir.join(DISARMED);
    path.exists().then(|| fs::read(&path).ok().and_then(|bytes| decode(&bytes).ok()).unwrap_or_default())
}

impl Store {
    pub fn open(dir: &Path) -> Result<(Self, Saved)> {
        let prepare = || {
            for part in [JOBS, REPORTS] {
                fs::DirBuilder::new().recursive(true).mode(0o700).create(dir.join(part))?;
            }
            File::open(dir)
        };
        let shown = dir.display();
        let lock = prepare()
            .with_context(|| format!("cannot use the state directory {shown}: name another with --state-dir"))?;
        lock.try_lock()
            .map_err(|_| anyhow!("another daemon uses the state directory {shown}: name another with --state-dir"))?;

        let mut saved = Saved { disarmed: read_disarmed(dir), ..Saved::default() };
        saved.read_jobs(&dir.join(JOBS))?;
        let lines_in_newest = EVENT_FILES.map(|name| saved.read_events(&dir.join(name)))[1];
        let history = Appender::open(dir, &saved.events);
        Ok((Self(Some(Writer::start(dir.to_owned(), lock, lines_in_newest, history)?)), saved))
    }

    fn put(&self, path: PathBuf, content: Option<Vec<u8>>) {
        if let Some(writer) = &self.0 {
            writer.put(path, content);
        }
    }

    pub fn save_job(&self, job: &StoredJob) {
        self.put(file_for(JOBS, &job.registration.name), Some(encode(job)));
    }

    /// Only for the daemon's start, since it may wait.
    pub fn set_aside_job(&self, name: &str, why: &str) {
        if let Some(writer) = &self.0 {
            set_aside(&writer.dir().join(file_for(JOBS, name)), why);
        }
    }

    pub fn remove_job(&self, name: &str) {
        self.put(file_for(JOBS, name), None);
    }

    pub fn save_disarmed(&self, order: Option<&Disarmament>) {
        self.put(DISARMED.into(), order.map(encode));
    }

    pub fn append_record(&self, record: &JobRecord) {
        if let Some(writer) = &self.0 {
            writer.append_record(history::encode(record));
        }
    }

    pub async fn read_history(self, selection: Selection, from: Option<u64>) -> Result<Reply> {
        /// All users together search on one thread.
        static USERS_TURN: Semaphore = Semaphore::const_new(1);
        let writer = self.0.context("this detector keeps none")?;
        let _turn = if selection.uid == 0 { None } else { Some(USERS_TURN.acquire().await?) };
        let unwritten = if from.is_none() { writer.flush().await.err() } else { None };
        let read = move || history::read_page(&writer.dir().join(HISTORY), &selection, from.unwrap_or(0));
        let mut page = tokio::task::spawn_blocking(read).await??;
        if let Reply::History { notes, .. } = &mut page {
            notes.extend(unwritten.map(|why| format!("the newest records may be missing: {why}")));
        }
        Ok(page)
    }

    pub fn save_report(&self, name: &str, report: &Report) {
        self.put(file_for(REPORTS, name), Some(encode(report)));
    }

    pub fn append_event(&self, event: &Event) {
        if let Some(writer) = &self.0 {
            writer.append(encode(event));
        }
    }

    /// Reads from the disk, so it may wait.
    pub fn read_report(&self, job: &str) -> Result<Option<Report>> {
        let Some(writer) = &self.0 else { return Ok(None) };
        match writer.read(&file_for(REPORTS, job)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => decode(&bytes?).map(Some),
        }
    }

    /// Waits a short while for what is queued to be written. The error says why it is not.
    pub async fn flush(&self) -> Result<(), String> {
        match &self.0 {
            Some(writer) => writer.flush().await,
            None => Ok(()),
        }
    }

    pub fn failures(&self) -> u64 {
        self.0.as_ref().map_or(0, Writer::failures)
    }
}

/// A job's name is anyone's text, so it is never part of a path.
fn file_for(folder: &str, job: &str) -> PathBuf {
    format!("{folder}/{}.json", hex::encode(&Sha256::digest(job)[..16])).into()
}

fn set_aside(path: &Path, why: &str) {
    let kept = path.with_extension("unreadable");
    error!("cannot read a registration, so its job is not watched: {why}. It is kept as {}", kept.display());
    let _ = fs::rename(path, kept);
}

impl Saved {
    fn read_jobs(&mut self, dir: &Path) -> Result<()> {
        for entry in fs::read_dir(dir).with_context(|| format!("cannot read {}", dir.display()))? {
            let path = entry?.path();
            if path.extension().is_none_or(|extension| extension != "json") {
                continue;
            }
            match fs::read(&path).map_err(Into::into).and_then(|bytes| decode(&bytes)) {
                Ok(job) => self.jobs.push(job),
                Err(cause) => {
                    set_aside(&path, &cause.to_string());
                    self.damaged += 1;
                }
            }
        }
        Ok(())
    }

    /// Returns the number of lines.
    fn read_events(&mut self, path: &Path) -> usize {
        let bytes = fs::read(path).unwrap_or_default();
        let lines: Vec<&[u8]> = bytes.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).collect();
        let before = self.events.len();
        self.events.extend(lines.iter().filter_map(|line| decode(line).ok()));
        let damaged = lines.len() - (self.events.len() - before);
        if damaged > 0 {
            error!("{} has {damaged} lines that cannot be read, which are skipped", path.display());
            self.damaged += damaged as u64;
        }
        lines.len()
    }
}
