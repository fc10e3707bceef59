//! What each of a job's threads is doing: whether the job is there at all, is suspended, or waits for storage.

mod files;
mod groups;
mod open_calls;
mod task;
mod waits;

use std::collections::HashMap;

use detector_core::{MonotonicTime, Presence, Reading, StorageWait};
use files::Files;
use open_calls::OpenCalls;
use task::{Counters, Thread};
use waits::Wait;

use super::interface::{Evidence, Findings, Listing, Process, Resource, Subject, ThreadReport};
use crate::cgroup::Mount;
use crate::os;

/// Bounds the time that a sample takes.
const MAX_THREADS: usize = 131_072;
const MAX_THREADS_IN_REPORT: usize = 8192;
const MAX_PIDS: usize = 4096;
const MAX_WAITS_NAMED: usize = 16;

/// The threads as they were at the previous sample.
#[derive(Default)]
pub struct Threads {
    taken: MonotonicTime,
    by_id: HashMap<u32, Previous>,
    open_calls: OpenCalls,
}

#[derive(Clone, Copy)]
struct Previous {
    cpu_ticks: u64,
    counters: Option<Counters>,
    /// For storage or memory.
    was_waiting: bool,
}

impl Evidence for Threads {
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings) {
        let mut open_calls = std::mem::take(&mut self.open_calls);
        open_calls.begin_pass(subject.seeing_since.filter(|_| subject.misses_open_calls));
        let mut pass = Pass {
            subject,
            before: self,
            now: Self { taken: os::now(), by_id: HashMap::new(), open_calls },
            files: Files::default(),
            problem: listing.problem.clone(),
            seen: 0,
            stopped: 0,
            is_held: listing.is_frozen,
            wait: StorageWait::None,
            resource: None,
            stuck_mounts: Vec::new(),
            for_report: Vec::new(),
        };
        // While the scheduler's writer of their output waits for storage, tasks only show a wait for a pipe.
        for thread in listing.output_writers.iter().flat_map(|&pid| task::threads(pid)) {
            if let Some(thread) = pass.noting(thread) {
                pass.classify_wait(&thread, true);
            }
        }
        let threads = listing.processes.iter().flat_map(|it| task::threads(it.pid).map(move |thread| (thread, it)));
        for (thread, process) in threads {
            if pass.seen >= MAX_THREADS {
                pass.problem.get_or_insert_with(|| format!("it has over {MAX_THREADS} threads"));
                break;
            }
            if let Some(thread) = pass.noting(thread) {
                pass.add(thread, process);
            }
        }
        *self = pass.finish(listing, findings);
    }
}

/// One pass over the threads.
struct Pass<'a> {
    subject: &'a Subject,
    before: &'a Threads,
    now: Threads,
    files: Files,
    problem: Option<String>,
    seen: usize,
    stopped: usize,
    is_held: bool,
    wait: StorageWait,
    resource: Option<Resource>,
    /// The mount behind each of the first waits, if it could be told.
    stuck_mounts: Vec<Option<Mount>>,
    /// With each thread, its percentage of a core since the previous sample.
    for_report: Vec<(Thread, Option<f64>)>,
}

impl Pass<'_> {
    /// Keeps the first error as the pass's problem.
    fn noting<T>(&mut self, result: std::io::Result<T>) -> Option<T> {
        result.map_err(|problem| self.problem.get_or_insert_with(|| problem.to_string())).ok()
    }

    fn add(&mut self, thread: Thread, process: &Process) {
        self.subject.note_progress();
        self.seen += 1;
        self.stopped += usize::from(thread.state == 'T');
        self.is_held = self.is_held || thread.is_held();
        // The job may be waiting for any of its processes, even for one that is ignored.
        let Previous { counters, was_waiting, .. } = self.classify_wait(&thread, process.counts());
        if !process.is_ignored() {
            self.now.open_calls.see(&thread, counters, was_waiting);
        }
        if self.subject.for_report && self.for_report.len() < MAX_THREADS_IN_REPORT {
            let elapsed = self.now.taken.since(self.before.taken).as_secs_f64();
            let ticks = self.before.by_id.get(&thread.tid).map(|it| thread.cpu_ticks.saturating_sub(it.cpu_ticks));
            // `/proc` counts in hundredths of a second, so ticks per second are a percentage.
            self.for_report.push((thread, ticks.map(|ticks| (ticks as f64 / elapsed).min(100.0))));
        }
    }

    /// Returns what it keeps of the thread for the next pass.
    fn classify_wait(&mut self, thread: &Thread, counts: bool) -> Previous {
        let before = self.before.by_id.get(&thread.tid);
        let wait = waits::wait_of(thread, &self.files);
        let counters = (wait.is_some() || thread.state == 'R').then(|| thread.counters()).flatten();
        let change = counters.zip(before.and_then(|before| before.counters));
        let calls_finish = change.is_some_and(|(now, then)| now.calls != then.calls);
        // A running thread shows no stack. If it moves bytes and finishes no call, it is inside one long call.
        let in_long_call = change.is_some_and(|(now, then)| now.bytes > then.bytes) && !calls_finish;
        // Calls that finish without being progress, such as failing ones, are a retry loop and not a wait.
        let is_retrying = calls_finish && wait != Some(Wait::Memory) && before.is_some_and(|it| it.was_waiting);
        if (wait.is_some() && !is_retrying) || in_long_call {
            self.wait = self.wait.max(if counts { StorageWait::Counted } else { StorageWait::Uncounted });
            if let Some(wait) = &wait {
                self.name_resource(thread, wait);
            }
        }
        let kept = Previous { cpu_ticks: thread.cpu_ticks, counters, was_waiting: wait.is_some() };
        self.now.by_id.insert(thread.tid, kept);
        kept
    }

    fn name_resource(&mut self, thread: &Thread, wait: &Wait) {
        match wait {
            Wait::Memory => _ = self.resource.get_or_insert(Resource::Memory),
            Wait::Storage { object, file_system } if self.stuck_mounts.len() < MAX_WAITS_NAMED => {
                let mount = files::mount_of(thread, object, file_system, &self.subject.mounts_down);
                if let (Some(mount), None | Some(Resource::Memory)) = (&mount, &self.resource) {
                    self.resource = Some(Resource::Mount(mount.point.to_string_lossy().into_owned()));
                }
                self.stuck_mounts.push(mount);
            }
            Wait::Storage { .. } => {}
        }
    }

    /// Returns what the next pass compares with.
    fn finish(mut self, listing: &Listing, findings: &mut Findings) -> Threads {
        let Findings { sample, details } = findings;
        sample.presence = match (self.seen, &self.problem) {
            (1.., _) if self.is_held || self.stopped == self.seen => Reading::Known(Presence::Suspended),
            (_, Some(problem)) => Reading::Unknown(problem.clone()),
            (0, None) => Reading::Known(Presence::Empty),
            (_, None) => Reading::Known(Presence::Active),
        };
        sample.missed_open_call = Reading::Known(self.now.open_calls.end_pass(self.problem.is_none()));
        let problem = self.problem.filter(|_| self.wait == StorageWait::None);
        sample.storage_wait = problem.map_or(Reading::Known(self.wait), Reading::Unknown);

        let has_output_on = |mount: &Mount| listing.output_writers.iter().any(|&pid| files::has_file_on(pid, mount));
        details.output_may_be_stuck = self.stuck_mounts.iter().any(|it| it.as_ref().is_none_or(has_output_on));
        details.waits_for = self.resource;
        if self.subject.for_report && self.subject.cgroup.is_some() {
            let (groups, dropped_groups) = groups::group(self.for_report, listing);
            let truncated = dropped_groups || self.seen > MAX_THREADS_IN_REPORT || listing.processes.len() > MAX_PIDS;
            let pids = listing.processes.iter().map(|process| process.pid).take(MAX_PIDS).collect();
            details.threads = Some(ThreadReport { pids, groups, truncated });
        }
        self.now
    }
}
