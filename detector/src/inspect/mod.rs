//! Looks at a job's processes through `/proc`: are they there, stopped, or waiting on storage, and what are they doing?
//!
//! Some of these reads wait for locks that a task stuck on a dead file system holds. Call this on a thread to spare.

mod groups;
mod storage;
mod task;

use std::collections::HashMap;
use std::sync::Arc;

use detector_client::policy::glob;
use detector_client::protocol::ThreadGroup;
use task::{Counters, Thread};
pub use task::{Credentials, credentials, process_name, program};

use crate::cgroup::Cgroup;
use crate::os;
use crate::probe::Filtering;
use crate::watchdog::{Moment, Presence, Sample};

/// Bounds the time that a look takes, and the size of a report.
const MAX_THREADS: usize = 8192;
const MAX_PIDS: usize = 4096;

pub const WITNESS_NAME: &str = "io-witness";

pub struct Subject {
    pub cgroup: Arc<Cgroup>,
    pub filtering: Filtering,
    pub targets: Vec<String>,
    pub counts_mappings: bool,
    pub doubts_launch: bool,
    pub wants_evidence: bool,
}

/// What the next look compares with.
#[derive(Default)]
pub struct Trace {
    taken: Moment,
    mapped_pages: HashMap<u32, u64>,
    threads: HashMap<u32, ThreadTrace>,
}

struct ThreadTrace {
    cpu_ticks: u64,
    counters: Option<Counters>,
    was_in_storage: bool,
}

#[derive(Default)]
pub struct Evidence {
    pub pids: Vec<u32>,
    pub threads: Vec<ThreadGroup>,
    pub truncated: bool,
}

pub struct Inspection {
    pub sample: Sample,
    pub trace: Trace,
    pub evidence: Option<Evidence>,
    pub mount: Option<String>,
    /// Globs for the kernel's short names of processes that match `target` only by their full name.
    pub more_targets: Vec<String>,
}

impl Inspection {
    pub fn of_nothing(started: Moment) -> Self {
        let sample = Sample {
            started,
            cost: std::time::Duration::ZERO,
            presence: Presence::Empty,
            in_storage: false,
            waiter_counts: false,
            mapped_more: false,
            has_written: false,
            target_seen: false,
            delegates: false,
        };
        let trace = Trace { taken: started, ..Trace::default() };
        Self { sample, trace, evidence: None, mount: None, more_targets: Vec::new() }
    }
}

/// In the job's cgroup, but no part of the job.
pub fn is_bystander(cgroup: &Cgroup, name: &str) -> bool {
    name == WITNESS_NAME || crate::slurm::is_own_process(cgroup, name)
}

/// Whether one of the globs matches the process's `argv[0]`, whole or its base name.
pub fn has_program_named(pid: u32, globs: &[String]) -> bool {
    let program = program(pid);
    let base_name = program.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    globs.iter().any(|it| glob::matches(it, &program) || glob::matches(it, base_name))
}

pub fn inspect(subject: &Subject, before: &Trace) -> Inspection {
    let mut look = Look {
        subject,
        before,
        found: Inspection::of_nothing(os::now()),
        threads: Vec::new(),
        pids: Vec::new(),
        seen: 0,
        stopped: 0,
    };
    let mut frozen = false;
    subject.cgroup.walk(&mut |cgroup| {
        frozen = frozen || (cgroup.is_freezing() && cgroup.is_populated());
        for pid in cgroup.own_processes() {
            look.process(cgroup, pid);
        }
    });
    look.finish(frozen)
}

struct Look<'a> {
    subject: &'a Subject,
    before: &'a Trace,
    found: Inspection,
    /// With each thread, the share of a core that it has used since the look before.
    threads: Vec<(Thread, Option<f64>)>,
    pids: Vec<u32>,
    seen: usize,
    stopped: usize,
}

impl Look<'_> {
    fn process(&mut self, cgroup: &Cgroup, pid: u32) {
        if self.seen >= MAX_THREADS {
            return;
        }
        let Some(name) = process_name(pid) else { return };
        if is_bystander(cgroup, &name) {
            // slurmstepd writes the output of tasks, which then wait for it in a pipe.
            if name == crate::slurm::STEP_DAEMON {
                task::threads(pid).for_each(|thread| self.look_for_storage_wait(&thread, true));
            }
            return;
        }
        self.pids.push(pid);
        let is_ignored = self.subject.filtering.is_ignored(&name);
        let counts = self.subject.filtering.counts(&name) || (!is_ignored && self.learn_target(pid, &name));
        let sample = &mut self.found.sample;
        sample.delegates |= name == "srun";
        if counts {
            sample.target_seen = !self.subject.targets.is_empty();
            sample.has_written = sample.has_written || (self.subject.doubts_launch && task::has_written(pid));
        }
        if let Some(pages) = (counts && self.subject.counts_mappings).then(|| task::mapped_pages(pid)).flatten() {
            sample.mapped_more |= self.before.mapped_pages.get(&pid).is_some_and(|&before| pages > before);
            self.found.trace.mapped_pages.insert(pid, pages);
        }
        for thread in task::threads(pid).take(MAX_THREADS - self.seen) {
            self.thread(thread, is_ignored, counts);
        }
    }

    fn learn_target(&mut self, pid: u32, name: &str) -> bool {
        let matches = has_program_named(pid, &self.subject.targets);
        if matches {
            // The kernel may have cut the name in the middle of a character.
            self.found.more_targets.push(match name.split_once(char::REPLACEMENT_CHARACTER) {
                Some((start, _)) => glob::escape(start) + "*",
                None => glob::escape(name),
            });
        }
        matches
    }

    fn thread(&mut self, thread: Thread, is_ignored: bool, counts: bool) {
        self.seen += 1;
        self.stopped += usize::from(thread.state == 'T');
        if thread.is_held() {
            self.found.sample.presence = Presence::Suspended;
        }
        // A target may be waiting for some other process, so not only the targets' waits are an excuse.
        if is_ignored {
            let trace = ThreadTrace { cpu_ticks: thread.cpu_ticks, counters: None, was_in_storage: false };
            self.found.trace.threads.insert(thread.tid, trace);
        } else {
            self.look_for_storage_wait(&thread, counts);
        }
        if self.subject.wants_evidence {
            let elapsed = self.found.trace.taken.since(self.before.taken).as_secs_f64();
            let before = self.before.threads.get(&thread.tid);
            // `/proc` counts in hundredths of a second, so ticks per second are a percentage.
            let cpu =
                before.map(|before| (thread.cpu_ticks.saturating_sub(before.cpu_ticks) as f64 / elapsed).min(100.0));
            self.threads.push((thread, cpu));
        }
    }

    fn look_for_storage_wait(&mut self, thread: &Thread, counts: bool) {
        let before = self.before.threads.get(&thread.tid);
        let wait = storage::wait_of(thread);
        let counters = (wait.is_some() || thread.state == 'R').then(|| thread.counters()).flatten();
        let change = counters.zip(before.and_then(|before| before.counters));
        let calls_finish = change.is_some_and(|(now, then)| now.calls != then.calls);
        // A running thread shows no stack. Bytes that move while no call finishes give one long call away.
        let in_long_call = change.is_some_and(|(now, then)| now.bytes > then.bytes) && !calls_finish;
        // Calls that finish without being progress, such as failing ones, are no single wait.
        let is_retrying = calls_finish && before.is_some_and(|before| before.was_in_storage);
        if (wait.is_some() && !is_retrying) || in_long_call {
            self.found.sample.in_storage = true;
            self.found.sample.waiter_counts |= counts;
            if self.found.mount.is_none() {
                self.found.mount = wait.as_ref().and_then(|wait| wait.mount(thread));
            }
        }
        let trace = ThreadTrace { cpu_ticks: thread.cpu_ticks, counters, was_in_storage: wait.is_some() };
        self.found.trace.threads.insert(thread.tid, trace);
    }

    fn finish(mut self, frozen: bool) -> Inspection {
        let sample = &mut self.found.sample;
        sample.presence = match self.seen {
            0 => Presence::Empty,
            seen if frozen || self.stopped == seen || sample.presence == Presence::Suspended => Presence::Suspended,
            _ => Presence::Active,
        };
        if self.subject.wants_evidence {
            let (threads, dropped_groups) = groups::group(self.threads);
            let truncated = dropped_groups || self.seen >= MAX_THREADS || self.pids.len() > MAX_PIDS;
            self.pids.truncate(MAX_PIDS);
            self.found.evidence = Some(Evidence { pids: self.pids, threads, truncated });
        }
        sample.cost = os::now().since(sample.started);
        self.found
    }
}
