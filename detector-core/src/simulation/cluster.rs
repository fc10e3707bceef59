//! The simulated cluster, and the loop that moves its time on.

use std::time::Duration;

use super::agenda::Agenda;
use super::daemon::{Daemon, Work};
use super::facts::{Fact, Facts, Kind};
use super::log::Entry;
use super::network::Question;
use super::oracle::{self, Harm};
use super::random::Random;
use super::run::{Run, RunId};
use super::tally::Tally;
use crate::MonotonicTime;

pub const NODES: usize = 4;
pub const JOBS_PER_SEED: usize = 50;
const START: MonotonicTime = MonotonicTime(1_000_000_000_000);

pub struct Cluster {
    pub now: MonotonicTime,
    pub random: Random,
    pub agenda: Agenda<Task>,
    pub site: Site,
    pub daemons: Vec<Daemon>,
    pub runs: Vec<Run>,
    /// The run that each of the scheduler's IDs means now.
    pub live_runs: Vec<Option<RunId>>,
    /// What holds for a node or for the scheduler. Each run that it touches has a copy.
    pub conditions: Facts,
    /// Indexed by `QuestionId`.
    pub questions: Vec<Question>,
    pub tally: Tally,
    pub log: Option<Vec<Entry>>,
    /// The first thing that the oracle has objected to.
    pub violation: Option<String>,
    /// Lets all other kinds of harm pass.
    pub looks_only_for: Option<Harm>,
}

/// What stays the same for a whole seed.
pub struct Site {
    /// Jobs' timeouts are close to this.
    pub timeout: Duration,
    pub mount_timeout: Duration,
    pub has_cluster_key: bool,
    /// This node's probes do not see io_uring.
    pub old_kernel: usize,
}

pub enum Task {
    Submit,
    /// Start another run of this job.
    Rerun(usize),
    Io(RunId),
    Noise(RunId),
    FatalLine(RunId),
    CommandEnds(RunId),
    Finish(RunId),
    Thaw(RunId, usize),
    NodeIncident,
    JobIncident(RunId),
    /// Something goes wrong with this run or one of its nodes, just as it is being judged.
    BadTiming(RunId),
    Audit(RunId),
    /// The line that was written on this node at this time is due for its verdict.
    AuditFatalLine(RunId, usize, MonotonicTime),
    Boot(usize),
    /// `boot` is the start of the daemon that the work belongs to. With `None`, any that is running takes it.
    Daemon {
        node: usize,
        boot: Option<u32>,
        work: Work,
    },
}

impl Cluster {
    pub fn new(seed: u64) -> Self {
        let mut random = Random(seed);
        // The probes rest only with long timeouts, which take many more scans.
        let timeout = Duration::from_secs(if random.percent(3) { 70 } else { 10 });
        let site = Site {
            timeout,
            mount_timeout: random.share(timeout, 20, 150),
            has_cluster_key: random.percent(95),
            old_kernel: random.below(NODES),
        };
        let mut agenda = Agenda::new();
        for node in 0..NODES {
            agenda.add(START, Task::Boot(node));
        }
        agenda.add(START, Task::Submit);
        agenda.add(START + timeout, Task::NodeIncident);
        Self {
            now: START,
            random,
            agenda,
            site,
            daemons: (0..NODES).map(|_| Daemon::default()).collect(),
            runs: Vec::new(),
            live_runs: Vec::new(),
            conditions: Facts::default(),
            questions: Vec::new(),
            tally: Tally::default(),
            log: None,
            violation: None,
            looks_only_for: None,
        }
    }

    /// Plays until every job is over, or the oracle objects.
    pub fn play(&mut self) {
        while let Some(next_task) = self.agenda.next_time().filter(|_| self.violation.is_none()) {
            let scans = self.daemons.iter().map(Daemon::next_scan).zip(0..);
            let (next_scan, node) = scans.min().expect("there are nodes");
            self.now = self.now.max(next_scan.min(next_task));
            if next_scan <= next_task {
                self.scan(node);
            } else if let Some(task) = self.agenda.pop() {
                self.carry_out(task);
            }
        }
    }

    fn carry_out(&mut self, task: Task) {
        match task {
            Task::Submit => self.submit(),
            Task::Rerun(job) => self.start_run(job),
            Task::Io(run) => self.work_on(run),
            Task::Noise(run) => self.make_noise(run),
            Task::FatalLine(run) => self.write_fatal_line(run),
            Task::CommandEnds(run) => self.end_command(run),
            Task::Finish(run) => self.finish(run),
            Task::Thaw(run, node) => self.runs[run].part_mut(node).stamps.resumed = Some(self.now),
            Task::NodeIncident => self.routine_node_incident(),
            Task::JobIncident(run) => self.job_incident(run),
            Task::BadTiming(run) => self.bad_timing(run),
            Task::Audit(run) => self.audit(run),
            Task::AuditFatalLine(run, node, at) => {
                self.enforce(run, Harm::MissedHang, oracle::fatal_line_is_heeded(&self.runs[run], node, at));
            }
            Task::Boot(node) => self.boot(node),
            Task::Daemon { node, boot, work } => self.hand_to_daemon(node, boot, work),
        }
    }

    pub fn after(&mut self, delay: Duration, task: Task) {
        self.agenda.add(self.now + delay, task);
    }

    /// Records a fact about a run, which holds from now for `length`.
    pub fn record(&mut self, run: RunId, kind: Kind, node: Option<usize>, length: Duration) {
        self.add_fact(run, Fact { kind, node, from: self.now, to: self.now + length });
    }

    pub fn add_fact(&mut self, run: RunId, fact: Fact) {
        self.tally.facts[fact.kind as usize] += 1;
        self.runs[run].facts.add(fact);
        if let Some(log) = &mut self.log {
            log.push(Entry::Fact { run, fact });
        }
    }

    /// Stops the simulation if the oracle has objected.
    pub fn enforce(&mut self, run: RunId, harm: Harm, ruling: Result<(), String>) {
        if let Err(objection) = ruling
            && self.looks_only_for.is_none_or(|wanted| wanted == harm)
        {
            let (time, quirk) = (self.now.0, self.runs[run].quirk);
            let description = format!("at {time}, JobId({run}) with quirk {quirk:?}: {harm:?}: {objection}");
            self.violation.get_or_insert(description);
        }
    }
}
