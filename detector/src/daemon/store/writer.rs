//! The thread that writes the state directory. Failed writes stay in a bounded queue, and are retried.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;
use tracing::{error, info};

use super::history::Appender;
use crate::os::lock;
use crate::records::{append_line, write_atomically};

pub const REPORTS: &str = "reports";
/// The older file first.
pub const EVENT_FILES: [&str; 2] = ["events.1.jsonl", "events.jsonl"];
pub const MAX_EVENTS: usize = 10_000;
/// This many of the newest reports are always kept. Older ones stay while they are `RECENT` and fit in
/// `MAX_REPORT_BYTES`, for when all of a node's jobs stall at once.
const KEPT_REPORTS: usize = 1000;
const RECENT: Duration = Duration::from_hours(24);
const MAX_REPORT_BYTES: u64 = 256 << 20;
/// A smaller report is counted as this size, so that the size limit also bounds their number.
const SMALLEST_REPORT_BYTES: u64 = 16 << 10;
const PRUNE_EVERY: usize = 100;
const MAX_UNWRITTEN_REPORT_BYTES: usize = 64 << 20;
/// More than the jobs that can end at once.
const MAX_UNWRITTEN_RECORDS: usize = 65_536;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Queue {
    /// `None` removes the file. A later write to a file replaces an earlier one.
    files: BTreeMap<PathBuf, Option<Arc<[u8]>>>,
    /// The size of the reports among `files`.
    report_bytes: usize,
    events: VecDeque<Vec<u8>>,
    records: VecDeque<Vec<u8>>,
    /// How many reports, events and records were dropped from a full queue since that was last logged.
    dropped: u64,
    waiting: Vec<oneshot::Sender<Result<(), String>>>,
    has_changed: bool,
    failures: u64,
}

impl Queue {
    fn remove(&mut self, path: &Path) {
        if let Some(content) = self.files.remove(path) {
            self.report_bytes -= report_size(path, content.as_deref());
        }
    }

    fn note_drop(&mut self, what: &str) {
        if self.dropped == 0 {
            error!("{what} is lost, because too much is waiting to be written to the state directory");
        }
        self.dropped += 1;
        self.failures += 1;
    }
}

fn report_size(path: &Path, content: Option<&[u8]>) -> usize {
    content.filter(|_| path.starts_with(REPORTS)).map_or(0, <[u8]>::len)
}

struct Shared {
    dir: PathBuf,
    queue: Mutex<Queue>,
    changed: Condvar,
    _lock: File,
}

#[derive(Clone)]
pub struct Writer(Arc<Shared>);

impl Writer {
    pub fn dir(&self) -> &Path {
        &self.0.dir
    }

    pub fn start(dir: PathBuf, lock: File, event_lines: usize, history: Appender) -> io::Result<Self> {
        let writer = Self(Arc::new(Shared { dir, queue: Mutex::default(), changed: Condvar::new(), _lock: lock }));
        let worker = writer.clone();
        std::thread::Builder::new().name("store".into()).spawn(move || worker.work(event_lines, history))?;
        Ok(writer)
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        lock(&self.0.queue)
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue();
        change(&mut queue);
        queue.has_changed = true;
        self.0.changed.notify_one();
    }

    pub fn put(&self, path: PathBuf, content: Option<Vec<u8>>) {
        self.change(|queue| {
            let size = report_size(&path, content.as_deref());
            if queue.report_bytes + size > MAX_UNWRITTEN_REPORT_BYTES {
                return queue.note_drop("a report");
            }
            queue.remove(&path);
            queue.report_bytes += size;
            queue.files.insert(path, content.map(Arc::from));
        });
    }

    pub fn append(&self, line: Vec<u8>) {
        self.change(|queue| {
            if queue.events.len() >= MAX_EVENTS {
                queue.events.pop_front();
                queue.note_drop("an event");
            }
            queue.events.push_back(line);
        });
    }

    pub fn append_record(&self, line: Vec<u8>) {
        self.change(|queue| {
            if queue.records.len() >= MAX_UNWRITTEN_RECORDS {
                return queue.note_drop("a job's record");
            }
            queue.records.push_back(line);
        });
    }

    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let unwritten = self.queue().files.get(path).cloned().flatten();
        unwritten.map_or_else(|| fs::read(self.0.dir.join(path)), |content| Ok(content.to_vec()))
    }

    pub async fn flush(&self) -> Result<(), String> {
        let (sender, receiver) = oneshot::channel();
        self.change(|queue| {
            queue.waiting.retain(|waiter| !waiter.is_closed());
            queue.waiting.push(sender);
        });
        let answer = tokio::time::timeout(FLUSH_TIMEOUT, receiver).await;
        answer.ok().and_then(Result::ok).unwrap_or_else(|| Err(format!("{} is slow to write", self.0.dir.display())))
    }

    pub fn failures(&self) -> u64 {
        self.queue().failures
    }

    fn work(&self, mut event_lines: usize, mut history: Appender) {
        let (mut failing, mut unpruned) = (false, PRUNE_EVERY);
        loop {
            let timeout = if failing { RETRY_AFTER } else { Duration::from_secs(3600) };
            let woken = self.0.changed.wait_timeout_while(self.queue(), timeout, |queue| !queue.has_changed);
            let mut queue = woken.unwrap_or_else(PoisonError::into_inner).0;
            queue.has_changed = false;
            let waiting = std::mem::take(&mut queue.waiting);
            drop(queue);

            let result = self.write_files(&mut unpruned).and(self.write_events(&mut event_lines));
            let result = result.and(self.write_records(&mut history));
            let result = result.map_err(|cause| format!("cannot write to {}: {cause}", self.0.dir.display()));
            match (&result, std::mem::replace(&mut failing, result.is_err())) {
                (Err(message), false) => error!("{message}. Jobs stay watched, but a restart now would forget changes"),
                (Ok(()), true) => info!("{} can be written again", self.0.dir.display()),
                _ => {}
            }
            self.queue().failures += u64::from(failing);
            let dropped = if failing { 0 } else { std::mem::take(&mut self.queue().dropped) };
            if dropped > 0 {
                error!(
                    "{dropped} reports, events and records were lost while {} was full or slow",
                    self.0.dir.display()
                );
            }
            for waiter in waiting {
                let _ = waiter.send(result.clone());
            }
        }
    }

    /// `unpruned` counts the reports that were written since the last pruning.
    fn write_files(&self, unpruned: &mut usize) -> io::Result<()> {
        let files = self.queue().files.clone();
        let mut result = Ok(());
        for (name, content) in &files {
            let path = self.0.dir.join(name);
            // Only top-level files are needed after a reboot, so only they are synced.
            let written = match content {
                Some(content) => write_atomically(&path, content, name.components().count() == 1),
                None => fs::remove_file(&path)
                    .or_else(|e| if e.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(e) }),
            };
            let mut queue = self.queue();
            if written.is_ok() && queue.files.get(name) == Some(content) {
                queue.remove(name);
                *unpruned += usize::from(name.starts_with(REPORTS));
            }
            result = result.and(written);
        }
        if *unpruned >= PRUNE_EVERY {
            result = result.and(prune_reports(&self.0.dir.join(REPORTS)).map(|()| *unpruned = 0));
        }
        result
    }

    fn write_records(&self, history: &mut Appender) -> io::Result<()> {
        history.begin()?;
        while let Some(line) = { self.queue().records.pop_front() } {
            history.append(&line).inspect_err(|_| self.queue().records.push_front(line.clone()))?;
        }
        Ok(())
    }

    fn write_events(&self, lines: &mut usize) -> io::Result<()> {
        let [older, newest] = EVENT_FILES.map(|name| self.0.dir.join(name));
        while let Some(line) = { self.queue().events.pop_front() } {
            let mut write = || {
                if *lines >= MAX_EVENTS / 2 && newest.exists() {
                    fs::rename(&newest, &older)?;
                    *lines = 0;
                }
                append_line(&newest, &line)
            };
            write().inspect_err(|_| self.queue().events.push_front(line.clone()))?;
            *lines += 1;
        }
        Ok(())
    }
}

fn prune_reports(dir: &Path) -> io::Result<()> {
    let described = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?.elapsed().unwrap_or_default(), metadata.len(), entry.path()))
    };
    let mut reports: Vec<_> = fs::read_dir(dir)?.flatten().filter_map(described).collect();
    reports.sort();
    let mut bytes = 0;
    for (newer, (age, size, path)) in reports.into_iter().enumerate() {
        bytes += size.max(SMALLEST_REPORT_BYTES);
        if newer >= KEPT_REPORTS && (age > RECENT || bytes > MAX_REPORT_BYTES) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn unwritten_reports_are_bounded_by_size_and_a_loss_is_counted() {
        let dir = tempfile::tempdir().unwrap();
        let (queue, changed, _lock) = (Mutex::default(), Condvar::new(), File::open(&dir).unwrap());
        let writer = Writer(Arc::new(Shared { dir: dir.path().into(), queue, changed, _lock }));
        let put = |number: usize| writer.put(format!("{REPORTS}/{number}").into(), Some(vec![0; 64 << 10]));
        (0..1000).chain(0..1024).for_each(put);
        assert_eq!(writer.failures(), 0);
        put(1024);
        assert_eq!((writer.failures(), writer.queue().files.len()), (1, 1024));
    }

    #[test]
    fn pruning_keeps_a_recent_burst_as_far_as_it_fits() {
        let left_of = |count: usize, size: u64, age: Duration| {
            let dir = tempfile::tempdir().unwrap();
            for number in 0..count {
                let file = File::create(dir.path().join(number.to_string())).unwrap();
                file.set_len(size).and_then(|()| file.set_modified(SystemTime::now() - age)).unwrap();
            }
            prune_reports(dir.path()).unwrap();
            fs::read_dir(&dir).unwrap().count()
        };
        assert_eq!(left_of(1100, 0, Duration::ZERO), 1100);
        assert_eq!(left_of(1100, 256 << 10, Duration::ZERO), 1024);
        assert_eq!(left_of(1100, 0, 2 * RECENT), 1000);
    }
}
