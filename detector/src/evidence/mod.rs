//! Looks at a job's processes through `/proc`: are they there, stopped, or waiting on storage, and what are they doing?
//!
//! Some of these reads wait for locks that a task stuck on a dead file system holds. Call this on a thread to spare.

mod files;
mod groups;
mod launchers;
mod look;
mod task;
mod waits;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use detector_client::protocol::ThreadGroup;
pub use files::AsyncRoutes;
pub use look::inspect;
use task::Counters;

use crate::cgroup::Cgroup;
use crate::conventions::Conventions;
use crate::core::{MonotonicTime, Presence, Sample};
use crate::probe::Filtering;

pub struct Subject {
    pub cgroup: Arc<Cgroup>,
    pub filtering: Filtering,
    pub conventions: Conventions,
    pub targets: Vec<String>,
    pub counts_mappings: bool,
    pub doubts_launch: bool,
    pub wants_evidence: bool,
    /// Set where the probes do not see AIO or io_uring.
    pub wants_async_routes: bool,
    /// Mounts that are known not to answer. They settle which of several a thread waits on.
    pub unresponsive: Vec<PathBuf>,
    /// Grows as the look goes on, so that a long look can be told from a stuck one.
    pub threads_seen: Arc<AtomicUsize>,
}

/// What a blocked job waits for.
#[derive(Clone, Debug, PartialEq)]
pub enum Resource {
    Mount(String),
    Memory,
}

/// What the next look compares with.
#[derive(Default)]
pub struct Trace {
    taken: MonotonicTime,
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
    pub resource: Option<Resource>,
    /// The scheduler's own processes have a file open where the job waits, or that is not known.
    pub output_may_be_stuck: bool,
    pub async_routes: AsyncRoutes,
    /// Why the sample is incomplete.
    pub problem: Option<String>,
    /// Globs for the kernel's short names of processes that match `target` only by their full name.
    pub more_targets: Vec<String>,
}

impl Inspection {
    pub fn of_nothing(started: MonotonicTime) -> Self {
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
            has_remote_shell: false,
            incomplete: false,
        };
        let trace = Trace { taken: started, ..Trace::default() };
        Self {
            sample,
            trace,
            evidence: None,
            resource: None,
            output_may_be_stuck: false,
            async_routes: AsyncRoutes::default(),
            problem: None,
            more_targets: Vec::new(),
        }
    }

    pub fn note_problem(&mut self, problem: impl ToString) {
        self.sample.incomplete = true;
        self.problem.get_or_insert_with(|| problem.to_string());
    }
}
