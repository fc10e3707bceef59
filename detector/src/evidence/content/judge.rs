//! Decides for one job whether each event counts, whether it is new, and whether it is more than a trickle.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use detector_common::tap::{Header, MAPPED_BYTES, PATH_BYTES, record_kind};
use detector_core::MonotonicTime;

use super::lines::{Line, Lines, Write, is_text};
use super::mask::{strip_escapes, strip_probe_details};
use super::noise::{Noise, Source};
use super::novelty::Novelty;
use super::temporary::Held;
use super::volume::{LEAST_BYTES_OF_EVENT, Volume};
use super::writers::Writers;
use crate::conventions::Conventions;
use crate::evidence::launchers::reaches_other_jobs;
use crate::os::{self, lock};
use crate::probe::{Filtering, StampedIo, Standing, name_in};
use crate::process_name::ProcessName;
use crate::waits::{Contacts, speaks_for_job};

/// A job may take this much of the listener's processor time in each second. Beyond that its events count as new.
const TIME_PER_SECOND: Duration = Duration::from_millis(100);

/// When each thing last happened. Zero stands for never.
#[derive(Clone, Copy, Default)]
pub struct Found {
    /// I/O that is the job's own.
    pub last_counted: MonotonicTime,
    /// I/O that the probes have stamped, and that is not.
    pub last_uncounted: MonotonicTime,
    pub last_new: MonotonicTime,
    pub last_bulk: MonotonicTime,
    pub new_events: u64,
    /// A write that was not text.
    pub last_data: MonotonicTime,
    pub last_query: MonotonicTime,
}

/// What a job has lately been doing, the most frequent first.
#[derive(Default)]
pub struct RecentIo {
    /// Since its last new I/O.
    pub repeats: Vec<Source>,
    pub counted: Vec<Source>,
    pub uncounted: Vec<Source>,
}

/// The engine reads `found` at every scan, and must not wait for a line to be judged.
pub struct SharedJudge {
    judge: Mutex<Judge>,
    found: Mutex<Found>,
    pub contacts: Contacts,
}

pub struct Judge {
    conventions: Conventions,
    /// Older records are for the job that had the slot before.
    since: MonotonicTime,
    writers: Writers,
    held: Held,
    lines: Lines,
    findings: Findings,
    has_queried: bool,
    /// When the present second began, and how much of it has gone into this job's events.
    time_used: (MonotonicTime, Duration),
}

#[derive(Default)]
struct Findings {
    novelty: Novelty,
    volume: Volume,
    monitors_volume: Volume,
    counted: Noise,
    uncounted: Noise,
    last_counted: Option<StampedIo>,
    found: Found,
}

/// Gives access to the judge, and publishes what it has found when it is dropped.
pub struct Guard<'a>(MutexGuard<'a, Judge>, &'a Mutex<Found>);

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        *lock(self.1) = self.0.findings.found;
    }
}

impl SharedJudge {
    pub fn new(conventions: Conventions, since: MonotonicTime) -> Self {
        let (writers, held, lines, findings, time_used) = Default::default();
        let judge = Judge { conventions, since, writers, held, lines, findings, has_queried: false, time_used };
        Self { judge: Mutex::new(judge), found: Mutex::default(), contacts: Contacts::default() }
    }

    pub fn lock(&self) -> Guard<'_> {
        Guard(lock(&self.judge), &self.found)
    }

    pub fn found(&self) -> Found {
        *lock(&self.found)
    }

    /// Returns whether it now holds an unfinished line, or events that wait for the fate of a new file.
    pub fn take(&self, header: &Header, payload: &[u8], job_count: usize) -> bool {
        let judge = &mut *self.lock().0;
        if MonotonicTime(header.ns) < judge.since {
            return judge.has_unjudged();
        }
        judge.findings.novelty.share_among(job_count);
        if judge.held.ends_presumption(header) {
            judge.findings.note_new(MonotonicTime(header.ns), 0);
        }
        if header.kind == record_kind::CONTACT {
            let writer = judge.writers.find(header.pid, name_in(&header.comm));
            let counts = speaks_for_job(&writer.name, judge.writers.filtering(), judge.conventions);
            self.contacts.add(header, payload, writer.name.shown(), counts);
        } else if !judge.held.add(header, payload) {
            judge.take_within_time(header, payload, payload);
        } else if judge.held.is_due() {
            judge.take_held();
        }
        judge.has_unjudged()
    }

    /// Judges what has waited since before this time. Returns whether something is left.
    pub fn take_unfinished(&self, before: MonotonicTime) -> bool {
        let judge = &mut *self.lock().0;
        if judge.held.since().is_some_and(|since| since <= before) {
            judge.take_held();
        }
        judge.lines.flush(before, &mut |line| judge.findings.take_line(line));
        judge.has_unjudged()
    }
}

impl Guard<'_> {
    pub fn configure(&mut self, filtering: &Filtering, timeout: Duration) {
        self.0.writers.configure(filtering);
        self.0.findings.volume.configure(timeout);
        self.0.findings.monitors_volume.configure(timeout);
    }

    pub fn writers(&mut self) -> &mut Writers {
        &mut self.0.writers
    }

    pub fn last_counted(&self) -> Option<StampedIo> {
        self.0.findings.last_counted.clone()
    }

    pub fn recent_io(&self, since: MonotonicTime) -> RecentIo {
        let Findings { counted, uncounted, found, .. } = &self.0.findings;
        RecentIo {
            repeats: counted.since(found.last_new),
            counted: counted.since(since.max(found.last_bulk)),
            uncounted: uncounted.since(since),
        }
    }
}

impl Judge {
    fn has_unjudged(&self) -> bool {
        self.lines.has_unjudged() || self.held.since().is_some()
    }

    fn take_held(&mut self) {
        for (header, payload, compared) in self.held.release() {
            self.take_within_time(&header, &payload, &compared);
        }
    }

    /// `compared` is the payload without the names of temporary files.
    fn take_within_time(&mut self, header: &Header, payload: &[u8], compared: &[u8]) {
        let (at, started) = (MonotonicTime(header.ns), os::thread_time());
        if at > self.time_used.0 + Duration::from_secs(1) {
            self.time_used = (at, Duration::ZERO);
        }
        if self.time_used.1 > TIME_PER_SECOND {
            return self.findings.note_heavy_io(at);
        }
        if header.kind == record_kind::EXEC {
            self.take_exec(header, payload, compared);
        } else {
            self.take_io(header, payload, compared);
        }
        self.time_used.1 += os::thread_time() - started;
    }

    fn take_exec(&mut self, header: &Header, arguments: &[u8], compared: &[u8]) {
        let (at, name) = (MonotonicTime(header.ns), name_in(&header.comm));
        // A script that asks only once, as for its host list, is not waiting for other jobs.
        if reaches_other_jobs(&name, self.conventions) && std::mem::replace(&mut self.has_queried, true) {
            self.findings.found.last_query = at;
        }
        self.writers.note_start(header.pid, ProcessName::new(name.clone(), arguments), at);
        let writer = self.writers.find(header.pid, name);
        if writer.standing == Standing::Counted {
            self.findings.counted.add(header.pid, writer.name.shown(), header.subscribers.activity(), "", at);
            self.findings.take_event(header, (header.identity, &writer.name.short, compared));
        }
    }

    fn take_io(&mut self, header: &Header, payload: &[u8], compared: &[u8]) {
        let Self { writers, lines, findings, .. } = self;
        let (at, activity) = (MonotonicTime(header.ns), header.subscribers.activity());
        let (writer, file) = (writers.find(header.pid, name_in(&header.comm)), file_name(header, payload));
        let is_ignored_file = writers.filtering().ignores_file(&file);
        if is_ignored_file || writer.standing != Standing::Counted {
            findings.found.last_uncounted = at;
            findings.uncounted.add(header.pid, writer.name.shown(), activity, &file, at);
            if writer.standing == Standing::Monitor && !is_ignored_file {
                findings.take_monitors_io(header, payload);
            }
            return;
        }

        findings.found.last_counted = findings.found.last_counted.max(at);
        findings.counted.add(header.pid, writer.name.shown(), activity, &file, at);
        findings.last_counted = Some(StampedIo { at, pid: header.pid, activity, comm: writer.name.short, file });
        match header.kind {
            kind if is_operation(kind) => findings.take_event(header, header.identity),
            kind if has_paths(kind) => {
                findings.take_event(header, (header.identity, Vec::from_iter(paths_in(compared))))
            }
            _ if sets_up_sqlite_index(header) || pages_in_code(header) => {
                findings.take_event(header, name_in(&header.name))
            }
            kind if kind == record_kind::DATA || !is_text(payload) => {
                findings.note_new(at, header.bytes + payload.len() as u64);
                findings.found.last_data = at;
            }
            _ => lines.add(&Write { header, text: compared, starts_line: false }, &mut |line| findings.take_line(line)),
        }
    }
}

/// Every reader of a database with a write-ahead log does so anew: it adds single bytes to the file, and maps it.
fn sets_up_sqlite_index(header: &Header) -> bool {
    header.kind == record_kind::DATA
        && [1, MAPPED_BYTES].contains(&header.bytes)
        && name_in(&header.name).ends_with("-shm")
}

/// A node that is short of memory drops a program's code again and again, and a loop that starts it reads it back.
fn pages_in_code(header: &Header) -> bool {
    let is_code = |name: String| name.ends_with(".so") || name.contains(".so.") || name == name_in(&header.comm);
    header.kind == record_kind::DATA && header.bytes == MAPPED_BYTES && is_code(name_in(&header.name))
}

fn is_operation(kind: u16) -> bool {
    matches!(kind, record_kind::OPERATION | record_kind::CREATION | record_kind::UNLINKING | record_kind::RENAMING)
}

fn has_paths(kind: u16) -> bool {
    matches!(kind, record_kind::PATHS | record_kind::UNLINKING_PATHS | record_kind::LOOKUP)
}

fn paths_in(payload: &[u8]) -> impl Iterator<Item = &[u8]> {
    payload.chunks(PATH_BYTES).filter_map(|it| it.split(|&byte| byte == 0).next())
}

/// Without its folder.
fn file_name(header: &Header, payload: &[u8]) -> String {
    match paths_in(payload).next().filter(|_| has_paths(header.kind)) {
        Some(path) => name_in(path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()),
        None => name_in(&header.name),
    }
}

impl Findings {
    fn note_new(&mut self, at: MonotonicTime, bytes: u64) {
        self.found.last_new = self.found.last_new.max(at);
        self.found.new_events += 1;
        if self.volume.add(bytes.max(LEAST_BYTES_OF_EVENT), at) {
            self.found.last_bulk = self.found.last_bulk.max(at);
        }
    }

    /// It counts whoever has done it, and closes the tap.
    fn note_heavy_io(&mut self, at: MonotonicTime) {
        self.note_new(at, u64::MAX);
        self.found.last_counted = self.found.last_counted.max(at);
        self.found.last_data = at;
    }

    fn take_monitors_io(&mut self, header: &Header, payload: &[u8]) {
        let bytes = match header.kind {
            kind if has_paths(kind) || pages_in_code(header) => 0,
            kind if is_operation(kind) && !self.novelty.is_new((header.kind, header.identity)) => 0,
            _ => header.bytes + payload.len() as u64,
        };
        if self.monitors_volume.add(bytes, MonotonicTime(header.ns)) {
            self.note_heavy_io(MonotonicTime(header.ns));
        }
    }

    fn take_event(&mut self, header: &Header, identity: impl std::hash::Hash) {
        if self.novelty.is_new((header.kind, identity)) {
            self.note_new(MonotonicTime(header.ns), header.bytes);
        }
    }

    fn take_line(&mut self, line: Line) {
        let text = strip_escapes(line.text);
        let text = strip_probe_details(&text);
        if !text.trim_ascii().is_empty() && self.novelty.is_new_line(&Line { text: &text, ..line }, None) {
            self.note_new(MonotonicTime(line.header.ns), text.len() as u64);
        }
    }
}
