//! What every kind of evidence is given, and what it gives.

use std::fs::read_to_string;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use detector_client::protocol::{Gpu, ThreadGroup, WaitLink};
use detector_core::{Hearing, MemberSockets, MonotonicTime, Reading, Sample, WorkOrder};

use crate::cgroup::Cgroup;
use crate::conventions::Conventions;
use crate::inspect::Queue;
use crate::probe::{Filtering, Skips, Standing, Tap};
use crate::process_name::ProcessName;
use crate::stacks::Inspected;
use crate::waits::Contacts;

pub trait Evidence: Send {
    /// Sets this kind's readings in `findings`. What cannot be read is `Reading::Unknown`, and never "nothing there".
    fn read(&mut self, subject: &Subject, listing: &Listing, findings: &mut Findings);
}

/// The job to be sampled, and which readings are worth their cost this time.
pub struct Subject {
    pub cgroup: Option<Arc<Cgroup>>,
    pub owner: u32,
    pub filtering: Filtering,
    pub conventions: Conventions,
    pub counts_mappings: bool,
    /// A read can be its progress.
    pub counts_reads: bool,
    /// Set for the leftovers of a run, which get only seconds.
    pub counts_light_work: bool,
    /// No peer outside these processes can be a part of the job.
    pub is_whole_job: bool,
    pub other_nodes: OtherNodes,
    pub doubts_launch: bool,
    pub for_report: bool,
    pub work: Option<WorkOrder>,
    pub tap: Tap,
    pub contacts: Contacts,
    pub skips: Skips,
    /// When the probes were attached. `None` while they rest.
    pub seeing_since: Option<MonotonicTime>,
    /// They miss the end of a call that began before that.
    pub misses_open_calls: bool,
    pub inspectors: Queue,
    pub inspect_stacks: Box<dyn Fn() -> StacksReading + Send>,
    /// The processor time that iostall's own processes have spent in the job's cgroup.
    pub own_cpu_time: Box<dyn Fn() -> Duration + Send>,
    /// Changes whenever a reading of the job's stacks starts or ends.
    pub stack_readings: u64,
    /// When the job last asked a scheduler about other jobs.
    pub last_query: MonotonicTime,
    /// Set where the probes do not see AIO or io_uring.
    pub wants_async_io: bool,
    /// Mounts that are known not to answer. They settle which of several a thread waits on.
    pub mounts_down: Vec<PathBuf>,
    /// One of those is down, or a volume of the job's.
    pub has_outage: bool,
    pub surroundings: Surroundings,
    /// Grows as the sample goes on, so that a long one can be told from a stuck one.
    pub progress: Arc<AtomicUsize>,
}

/// What only the job's scheduler can tell.
#[derive(Default)]
pub struct Surroundings {
    /// Where its health checks come from, each with the job's port that they go to.
    pub probes: Vec<SocketAddr>,
    /// Something that it has started runs elsewhere.
    pub has_dependents: bool,
    /// What `ssh` starts through a server of the job's own stays in the job.
    pub keeps_remote_shells: bool,
    /// The IDs of its other containers on this node, which are in the names of their cgroups.
    pub siblings: Vec<String>,
}

type StacksReading = Pin<Box<dyn Future<Output = anyhow::Result<Inspected>> + Send>>;

/// The nodes on which a peer of the job can be one of its own processes.
pub enum OtherNodes {
    /// It has none that are asked before a verdict, so such a peer counts as outside.
    None,
    /// Only a round of votes can tell.
    Unknown,
    /// This node leads the job, and has just had one.
    Known(Arc<MemberSockets>),
}

impl Subject {
    /// Whether the process is in another part of the job on this node, which has a vote of its own.
    pub fn is_sibling(&self, pid: u32) -> bool {
        let siblings = &self.surroundings.siblings;
        let is_among = |cgroups: String| siblings.iter().any(|id| cgroups.contains(id));
        self.has_other_nodes()
            && !siblings.is_empty()
            && read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(is_among)
    }

    pub fn has_other_nodes(&self) -> bool {
        !matches!(self.other_nodes, OtherNodes::None)
    }

    /// Whether the process is an `ssh` that is judged by where its connection leads.
    pub fn follows_shell(&self, process: &Process) -> bool {
        self.surroundings.keeps_remote_shells && self.has_other_nodes() && process.name.short == "ssh"
    }

    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Ordering::Relaxed);
    }
}

/// The processes in the job's cgroup and below it.
#[derive(Default)]
pub struct Listing {
    pub processes: Vec<Process>,
    /// The scheduler's processes that write the job's output.
    pub output_writers: Vec<u32>,
    pub is_frozen: bool,
    /// Why some processes may be missing.
    pub problem: Option<String>,
}

pub struct Process {
    pub pid: u32,
    pub name: ProcessName,
    pub standing: Standing,
    /// It has entered the job's container from outside.
    pub is_visitor: bool,
}

impl Process {
    /// Its I/O is the job's progress.
    pub fn counts(&self) -> bool {
        self.standing == Standing::Counted && !self.is_visitor
    }

    pub fn is_ignored(&self) -> bool {
        self.standing == Standing::Ignored
    }
}

impl Listing {
    pub fn counted(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|process| process.counts())
    }

    pub fn pids(&self) -> Vec<u32> {
        self.processes.iter().map(|process| process.pid).collect()
    }

    /// The reading for whether any process shows something. A "no" is unknown if some may be missing.
    pub fn any(&self, found: bool) -> Reading<bool> {
        self.problem.clone().filter(|_| !found).map_or(Reading::Known(found), Reading::Unknown)
    }
}

pub struct Findings {
    /// What the core decides by.
    pub sample: Sample,
    pub details: Details,
}

/// What goes only into messages, reports and the probes' filter.
#[derive(Default)]
pub struct Details {
    /// Present if the sample was for a report.
    pub threads: Option<ThreadReport>,
    pub waits_for: Option<Resource>,
    /// The scheduler writes the job's output to the mount that the job waits on, or may do so.
    pub output_may_be_stuck: bool,
    /// Globs for the short names of processes that match `target` only by their full name.
    pub more_targets: Vec<String>,
    pub has_relay: bool,
    /// The processes whose short name does not say all.
    pub names: Vec<(u32, ProcessName)>,
    pub work: WorkDetails,
}

/// What goes into advice and reports.
#[derive(Clone, Default)]
pub struct WorkDetails {
    /// The process that the activity is most about.
    pub process: Option<String>,
    pub main: Option<MainProgram>,
    pub unflushed: Option<Unflushed>,
    pub gpus: Vec<Gpu>,
    pub waits: Vec<WaitLink>,
    pub hearing: Hearing,
}

/// The process that has used the processor most since it started.
#[derive(Clone, Debug)]
pub struct MainProgram {
    pub name: String,
    /// The files that are its standard output and error, without their folders.
    pub outputs: Vec<String>,
}

/// A file that a process has open for writing, and has not written to though it has been running.
#[derive(Clone, Debug)]
pub struct Unflushed {
    pub process: String,
    pub file: String,
    /// Where its output is known to wait.
    pub buffer: Option<Buffer>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Buffer {
    /// gfortran's units hold kilobytes, and nothing has switched that off.
    Fortran,
    /// The C library's buffer for standard output is filling.
    Stdio,
}

#[derive(Default)]
pub struct ThreadReport {
    pub pids: Vec<u32>,
    pub groups: Vec<ThreadGroup>,
    pub truncated: bool,
}

/// What a blocked job waits for.
#[derive(Clone, Debug, PartialEq)]
pub enum Resource {
    Mount(String),
    Memory,
}
