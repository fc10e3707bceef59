//! The thread that writes the state directory. What it cannot write it keeps, within bounds, and tries again.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::sync::oneshot;
use tracing::{error, info};

use crate::records::write_atomically;

pub const REPORTS: &str = "reports";
/// The older file first.
pub const EVENT_FILES: [&str; 2] = ["events.1.jsonl", "events.jsonl"];
pub const MAX_EVENTS: usize = 10_000;
const MAX_REPORTS: usize = 1000;
const MAX_UNWRITTEN_REPORTS: usize = 64;
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Queue {
    /// `None` removes the file. A later write to a file replaces an earlier one.
    files: BTreeMap<PathBuf, Option<Arc<[u8]>>>,
    events: VecDeque<Vec<u8>>,
    waiting: Vec<oneshot::Sender<Result<(), String>>>,
    has_news: bool,
    failures: u64,
}

struct Shared {
    dir: PathBuf,
    queue: Mutex<Queue>,
    news: Condvar,
    _lock: File,
}

#[derive(Clone)]
pub struct Writer(Arc<Shared>);

impl Writer {
    pub fn start(dir: PathBuf, lock: File, event_lines: usize) -> io::Result<Self> {
        let writer = Self(Arc::new(Shared { dir, queue: Mutex::default(), news: Condvar::new(), _lock: lock }));
        let worker = writer.clone();
        std::thread::Builder::new().name("store".into()).spawn(move || worker.work(event_lines))?;
        Ok(writer)
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue();
        change(&mut queue);
        queue.has_news = true;
        self.0.news.notify_one();
    }

    pub fn put(&self, path: PathBuf, content: Option<Vec<u8>>) {
        self.change(|queue| {
            let reports = || queue.files.range(PathBuf::from(REPORTS)..).map(|(path, _)| path.clone());
            if let Some(dropped) = path.starts_with(REPORTS).then(|| reports().nth(MAX_UNWRITTEN_REPORTS)).flatten() {
                queue.files.remove(&dropped);
                queue.failures += 1;
            }
            queue.files.insert(path, content.map(Arc::from));
        });
    }

    pub fn append(&self, line: Vec<u8>) {
        self.change(|queue| {
            if queue.events.len() >= MAX_EVENTS {
                queue.events.pop_front();
            }
            queue.events.push_back(line);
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
        let answer = tokio::time::timeout(FLUSH_PATIENCE, receiver).await;
        answer.ok().and_then(Result::ok).unwrap_or_else(|| Err(format!("{} is slow to write", self.0.dir.display())))
    }

    pub fn failures(&self) -> u64 {
        self.queue().failures
    }

    fn work(&self, mut event_lines: usize) {
        let mut failing = false;
        loop {
            let patience = if failing { RETRY_AFTER } else { Duration::from_secs(3600) };
            let woken = self.0.news.wait_timeout_while(self.queue(), patience, |queue| !queue.has_news);
            let mut queue = woken.unwrap_or_else(PoisonError::into_inner).0;
            queue.has_news = false;
            let waiting = std::mem::take(&mut queue.waiting);
            drop(queue);

            let result = self.write_files().and(self.write_events(&mut event_lines));
            let result = result.map_err(|cause| format!("cannot write to {}: {cause}", self.0.dir.display()));
            match (&result, std::mem::replace(&mut failing, result.is_err())) {
                (Err(message), false) => error!("{message}. Jobs stay watched, but a restart now would forget changes"),
                (Ok(()), true) => info!("{} can be written again", self.0.dir.display()),
                _ => {}
            }
            self.queue().failures += u64::from(failing);
            for waiter in waiting {
                let _ = waiter.send(result.clone());
            }
        }
    }

    fn write_files(&self) -> io::Result<()> {
        let files = self.queue().files.clone();
        let mut result = Ok(());
        for (name, content) in &files {
            let path = self.0.dir.join(name);
            // Only what lies directly in the directory means anything after a reboot, and is worth a sync.
            let written = match content {
                Some(content) => write_atomically(&path, content, name.components().count() == 1),
                None => fs::remove_file(&path)
                    .or_else(|e| if e.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(e) }),
            };
            let mut queue = self.queue();
            if written.is_ok() && queue.files.get(name) == Some(content) {
                queue.files.remove(name);
            }
            result = result.and(written);
        }
        if files.keys().any(|name| name.starts_with(REPORTS)) { result.and(self.prune_reports()) } else { result }
    }

    fn prune_reports(&self) -> io::Result<()> {
        let mut reports: Vec<_> = fs::read_dir(self.0.dir.join(REPORTS))?.flatten().collect();
        // Pruning a tenth at a time spares most writes the sorting.
        if reports.len() > MAX_REPORTS {
            reports.sort_by_cached_key(|entry| std::cmp::Reverse(entry.metadata().and_then(|it| it.modified()).ok()));
            reports.drain(MAX_REPORTS * 9 / 10..).try_for_each(|entry| fs::remove_file(entry.path()))?;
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

fn append_line(path: &Path, line: &[u8]) -> io::Result<()> {
    let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
    let (length, mut last) = (file.metadata()?.len(), *b"\n");
    if length > 0 {
        file.read_exact_at(&mut last, length - 1)?;
    }
    // A line that a crash tore must not take this one with it.
    let whole = if last == *b"\n" { line.to_vec() } else { [b"\n", line].concat() };
    file.write_all(&whole).inspect_err(|_| drop(file.set_len(length)))
}
