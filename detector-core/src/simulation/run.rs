//! One run of a job as it truly is. A requeued job has several.

use std::time::Duration;

use detector_client::policy::{Policy, Scope};
use detector_client::protocol;

use super::facts::{Facts, Kind};
use crate::{CgroupLifetime, MonotonicTime, Nesting, Placement, Profile, Stamps};

/// A run's index in `Cluster::runs`. It is also its `JobId` on each node.
pub type RunId = usize;

/// The pattern that a job's `Match` or `FatalLine` matches. Any other matches nothing.
pub const MATCHING: &str = "matching";

/// What sets a job apart. Each has one at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quirk {
    None,
    /// Its I/O goes through a mapping.
    Maps,
    /// It has a `launch-timeout`, reads a lot, and writes once or never.
    MostlyReads,
    UsesIoUring,
    /// The actions make it do I/O, even when it hangs.
    DumpsOnAction,
    HasTarget,
    MistypedTarget,
    HasSteps,
    IsStep,
    EscapingTasks,
    RemoteShell,
    /// It is one component of a larger job, and its nodes know that from the start.
    KnownComponent,
    /// Only the scheduler knows that it is one.
    HiddenComponent,
    UnreadableNodeList,
    /// Its nodes begin with a wrong idea of the others, and of which one leads.
    NodesInDoubt,
    UnwatchedNode,
    EmptyFirstNode,
    SlowProlog,
    /// Its second node has another configuration.
    OtherPolicy,
    /// It is one task of a parallel job, under an `iostall run` of its own.
    PartialRun,
    /// Its command ends and leaves processes running.
    LeavesProcesses,
}

/// I/O that goes on when the job hangs.
#[derive(Clone, Copy)]
pub struct Noise {
    /// `Repeat`, `Chatter` or `UnreadText`.
    pub kind: Kind,
    pub longest_gap: Duration,
    /// The part that makes it. With `None` they all do.
    pub part: Option<usize>,
    pub begins: MonotonicTime,
    pub ends: MonotonicTime,
}

pub struct Run {
    /// The scheduler's ID, which all runs of a job share.
    pub job: usize,
    pub quirk: Quirk,
    pub has_scheduler: bool,
    /// Killing its cgroup on the first node would not end it.
    pub needs_cancelling: bool,
    pub can_requeue: bool,
    /// No scheduler signals or kills it on its other nodes, so the lead gives them orders.
    pub is_ended_by_orders: bool,
    /// The first is the true lead.
    pub parts: Vec<Part>,
    pub facts: Facts,
    /// The timeout that it was submitted with, to which its behaviour is scaled.
    pub timeout: Duration,

    pub starts: MonotonicTime,
    /// `NEVER` if it is going to finish.
    pub hangs: MonotonicTime,
    /// I/O before this time is reading.
    pub first_write: MonotonicTime,
    /// Some of its gaps are longer than its timeout.
    pub is_erratic: bool,
    /// The part that does the I/O. With `None` they all do.
    pub writer: Option<usize>,
    pub noise: Option<Noise>,
    pub has_io_planned: bool,
    pub has_changed_timeout: bool,
    /// When the owner last changed `fatal`.
    pub fatal_set: MonotonicTime,
    /// Its processes are gone.
    pub is_over: bool,

    // What its owner has been told, and when last.
    pub was_told_of_failed_start: bool,
    pub last_verdict: MonotonicTime,
    /// That verdict was a report, because of text that went unread.
    pub unread_text_reported: bool,
    /// By a notice or a verdict.
    pub told_of_repeats: MonotonicTime,
    /// When a node last heard of a change in its nodes, which restarts the clock. That can be long after the change.
    pub nodes_corrected: MonotonicTime,
    pub silence_reported: MonotonicTime,
    pub fatal_reported: MonotonicTime,
}

/// A run on one of its nodes.
pub struct Part {
    pub node: usize,
    pub policy: Policy,
    pub gets_processes: bool,
    pub is_released: bool,
    /// What the probes have recorded.
    pub stamps: Stamps,
    /// Until then the daemon does not look at the I/O, and takes all of it for new.
    pub tap_opens: MonotonicTime,
    /// The daemon has been shown a line that matches the present `progress`.
    pub has_shown_match: bool,
    pub has_written: bool,
    /// A process matches `target` under a name that the probes have not been told.
    pub new_target_since: Option<MonotonicTime>,
}

impl Run {
    pub fn lead(&self) -> usize {
        self.parts[0].node
    }

    /// The lead's, which is the one that decides.
    pub fn policy(&self) -> &Policy {
        &self.parts[0].policy
    }

    pub fn part(&self, node: usize) -> &Part {
        self.parts.iter().find(|part| part.node == node).expect("a node of this run")
    }

    pub fn part_mut(&mut self, node: usize) -> &mut Part {
        self.parts.iter_mut().find(|part| part.node == node).expect("a node of this run")
    }

    pub fn has_processes(&self, node: usize, time: MonotonicTime) -> bool {
        let part = self.part(node);
        part.gets_processes && !part.is_released && time >= self.starts && !self.is_over
    }

    /// The node of that part, or of the next one that has processes.
    pub fn node_with_processes(&self, part: usize, time: MonotonicTime) -> usize {
        let mut nodes = self.parts[part..].iter().chain(&self.parts).map(|part| part.node);
        nodes.find(|&node| self.has_processes(node, time)).expect("a run has processes somewhere")
    }

    /// The parts that the lead has to ask, and its own.
    pub fn parts_that_count(&self) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(|part| self.counts(Some(part.node)) && !part.is_released)
    }

    /// It is an ordinary job, and nothing but its own I/O and work has happened to it since then.
    pub fn is_undisturbed_since(&self, time: MonotonicTime) -> bool {
        use Kind::*;
        let is_own = |kind| {
            matches!(kind, Io | Ping | Match | Repeat | Chatter | FatalLine | Launched)
                || matches!(kind, Computing | Transferring | Delegating | Waiting | UnknownWork | Spinning | NoProcess)
        };
        let is_ordinary = self.quirk == Quirk::None && self.nodes_corrected < time;
        is_ordinary && self.facts.0.iter().all(|fact| fact.to < time || is_own(fact.kind))
    }

    /// Whether what happens on `node` counts for the job.
    pub fn counts(&self, node: Option<usize>) -> bool {
        self.parts[0].policy.scope == Scope::Job || node.is_none_or(|node| node == self.lead())
    }

    pub fn longest_timeout(&self) -> Duration {
        self.parts.iter().map(|part| part.policy.timeout).fold(self.timeout, Duration::max)
    }

    /// What the scheduler would say of it to `node`.
    pub fn profile(&self, node: usize) -> Profile {
        let released = self.parts.iter().filter(|part| part.is_released).count();
        // Half of the jobs get an idle node for each that they give up, so their count shows nothing.
        let replaced = if self.job.is_multiple_of(2) { released } else { 0 };
        let node_count = self.parts.len() - released + replaced;
        let placement = Placement {
            node_count: (self.quirk != Quirk::UnreadableNodeList).then_some(node_count),
            membership: replaced as u64,
            nodes_in_doubt: false,
            leads: node == self.lead(),
            is_component: self.quirk == Quirk::KnownComponent,
        };
        Profile {
            placement: self.has_scheduler.then_some(placement),
            cgroup: if self.has_scheduler { CgroupLifetime::ComesAndGoes } else { CgroupLifetime::EndsJob },
            nesting: match self.quirk {
                Quirk::HasSteps => Some(Nesting::Job(self.job.to_string())),
                Quirk::IsStep => Some(Nesting::Step(self.job.to_string())),
                _ => None,
            },
            can_requeue: self.has_scheduler,
            tasks_escape: self.quirk == Quirk::EscapingTasks,
            part: match self.quirk {
                Quirk::PartialRun if self.job.is_multiple_of(2) => protocol::Part::First,
                Quirk::PartialRun => protocol::Part::Other,
                _ => protocol::Part::Whole,
            },
            learns: false,
            volumes: None,
        }
    }
}

impl Part {
    pub fn read_stamps(&mut self) -> Stamps {
        self.has_shown_match |= self.stamps.last_match.is_some();
        Stamps { first_progress: self.stamps.first_progress.take(), ..self.stamps }
    }

    pub fn new(node: usize, policy: Policy) -> Self {
        Self {
            node,
            policy,
            gets_processes: true,
            is_released: false,
            stamps: Stamps::default(),
            tap_opens: MonotonicTime::default(),
            has_shown_match: false,
            has_written: false,
            new_target_since: None,
        }
    }
}
