//! What a job's scheduler says about it, and what is kept of it across a restart of the daemon.

use std::time::Duration;

use detector_client::duration::LONGEST;
use detector_client::policy::Scope;
use detector_client::protocol::Part;
use serde::{Deserialize, Serialize};

use super::{MonotonicTime, Totals};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// `None` if there is no scheduler to ask, and so no other node.
    pub placement: Option<Placement>,
    pub cgroup: CgroupLifetime,
    pub nesting: Option<Nesting>,
    pub can_requeue: bool,
    /// The tasks that a launcher such as `srun` starts for it run outside its cgroup.
    pub tasks_escape: bool,
    pub part: Part,
    /// Its owner wants its gaps measured, so the probes must not rest.
    pub learns: bool,
    /// The name under which it holds network mounts that are not the whole node's.
    pub volumes: Option<String>,
}

/// The job's nodes, as far as this one knows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Placement {
    /// `None` if the list of them cannot be read.
    pub node_count: Option<usize>,
    /// Changes when one of them is replaced, for a scheduler that does so while a job runs.
    pub membership: u64,
    /// The list may be incomplete until the scheduler has confirmed it.
    pub nodes_in_doubt: bool,
    /// This is the node that decides.
    pub leads: bool,
    /// It is one component of a larger job, whose other nodes are not in the list.
    pub is_component: bool,
}

/// What it means when a job's cgroup is not there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CgroupLifetime {
    /// The job has ended.
    #[default]
    EndsJob,
    /// Nothing runs. A cgroup that takes its name will hold a new program.
    Reused,
    /// The job has no process on this node just now, and goes on until its scheduler ends it.
    ComesAndGoes,
}

/// A step can be watched by itself, inside a job that is watched too. Both hold the same key.
#[derive(Clone, Debug, PartialEq)]
pub enum Nesting {
    Job(String),
    Step(String),
}

/// This node's part in a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It decides by itself.
    Alone,
    /// It judges the job by this node alone, and asks the scheduler before it decides.
    Scheduled,
    /// It decides for several nodes, and asks them and the scheduler.
    Lead,
    /// Another node decides, and asks this one.
    Follower,
    /// It would decide for several nodes but cannot ask them, so it only reports.
    Isolated,
}

impl Profile {
    pub fn role(&self, scope: Scope, can_ask_peers: bool) -> Role {
        let Some(placement) = self.placement else { return Role::Alone };
        match placement.node_count {
            None => Role::Isolated,
            _ if !placement.leads => Role::Follower,
            _ if scope == Scope::Lead => Role::Scheduled,
            _ if placement.is_component => Role::Isolated,
            Some(1) if !placement.nodes_in_doubt => Role::Scheduled,
            _ if can_ask_peers => Role::Lead,
            _ => Role::Isolated,
        }
    }

    pub fn knows_its_nodes(&self) -> bool {
        self.placement.is_none_or(|placement| placement.node_count.is_some() && !placement.nodes_in_doubt)
    }

    pub fn nodes_in_doubt(&self) -> bool {
        self.placement.is_some_and(|placement| placement.nodes_in_doubt)
    }
}

/// What is still true after the daemon has restarted. The clocks are not part of it, since that time was not observed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PersistedState {
    /// When the job first had a process here. `startup` counts from then.
    pub first_process: Option<MonotonicTime>,
    pub paused_until: Option<MonotonicTime>,
    /// It has written something, so `launch-timeout` no longer applies.
    pub launched: bool,
    /// A process has matched `target`.
    pub target_seen: bool,
    /// A line has matched `progress`.
    pub pattern_matched: bool,
    /// It has started tasks outside its cgroup.
    pub delegates: bool,
    /// It is a run whose command has ended.
    pub command_ended: bool,
    /// Only in stored jobs that predate this figure in `totals`. `repair` moves it there.
    #[serde(skip_serializing)]
    longest_gap: Duration,
    pub totals: Totals,
}

impl PersistedState {
    /// For a job that was read from the store. No stored figure may overflow a deadline.
    pub fn repair(&mut self) {
        let totals = &mut self.totals;
        totals.longest_gap = totals.longest_gap.max(std::mem::take(&mut self.longest_gap)).min(LONGEST);
        totals.longest_idle = totals.longest_idle.min(LONGEST);
    }

    /// The longest times grow a little all the time, so one is worth a write only when it has grown by a quarter.
    pub(super) fn differs_much_from(&self, saved: &Self) -> bool {
        let has_grown = |now: Duration, before: Duration| now > before.mul_f32(1.25) + Duration::from_secs(1);
        let without_totals = |it: &Self| Self { totals: Totals::default(), ..*it };
        self != saved
            && (has_grown(self.totals.longest_gap, saved.totals.longest_gap)
                || has_grown(self.totals.longest_idle, saved.totals.longest_idle)
                || self.totals.verdicts != saved.totals.verdicts
                || without_totals(self) != without_totals(saved))
    }
}
