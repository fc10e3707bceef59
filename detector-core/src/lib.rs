//! Every decision that the daemon makes. Nothing here does I/O or reads a clock.
//!
//! [`Core::handle`] takes an [`Event`] and the time, and returns the [`Effect`]s that the daemon is to perform. Their
//! results come back as further events. `job/` has the decisions about one job, and `node/` those about the node.

mod effect;
mod event;
mod hearing;
mod job;
mod mutation;
mod node;
mod policy;
mod profile;
mod readings;
mod route;
#[cfg(test)]
mod simulation;
mod time;
mod unknown;
mod verdict;
mod vote;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use detector_client::protocol::State;
pub use effect::{Effect, EndCause, FinalState, JobEffect, NodeChange};
pub use event::{EndCheck, EndResult, Event, JobEvent, JobId, JobSpec, NodeConfig, QuestionId};
pub use hearing::{Hearing, MemberSockets, count_outside_peers};
pub use job::{Closing, Silences, Totals};
use job::{Job, Output};
pub use job::{JobView, most_active};
use node::Demand;
pub use node::{Node, NodeView};
pub use policy::{LEFTOVERS_TIMEOUT, PolicyId, effective_policy, policy_for_leftovers};
pub use profile::{CgroupLifetime, Nesting, PersistedState, Placement, Profile, Role};
pub use readings::{
    AsyncIo, Launchers, NodeCheck, Presence, ProbeCoverage, Sample, Stamps, StorageWait, Work, WorkOrder,
};
pub use route::{ProbeMode, Route};
pub use time::MonotonicTime;
pub use unknown::{Reading, Unknown};
pub use verdict::{Restraint, Verdict};
pub use vote::{LeadOrder, LiveRun, OrderedAction, RunStatus, UnwatchedJob, Vote};

/// One node, and the jobs that it watches.
pub struct Core {
    node: Node,
    jobs: BTreeMap<JobId, Box<Job>>,
}

impl Core {
    pub fn new(config: NodeConfig, coverage: ProbeCoverage, disarmed: bool, now: MonotonicTime) -> Self {
        Self { node: Node::new(config, coverage, disarmed, now), jobs: BTreeMap::new() }
    }

    /// `now` must be from before the event's stamps were read, or I/O in between would pass for silence.
    pub fn handle(&mut self, event: Event, now: MonotonicTime) -> Vec<Effect> {
        let mut effects = Vec::new();
        match event {
            Event::Scan(stamps) => self.scan(&stamps, now, &mut effects),
            Event::Configured(config) => self.node.configure(config, now),
            Event::Disarmed(disarmed) => self.node.set_disarmed(disarmed, now),
            Event::ProbesSet { request, result } => self.node.probes_set(request, result, now, &mut effects),
            Event::NodeChecked(check) => self.node.checked(check, now, &mut effects),
            Event::StuckMountAnswered => self.node.request_check(now, now, &mut effects),
            Event::Watch { job, spec, stamps } => {
                let node = self.node.view(&spec.profile, self.jobs.len() + 1, now);
                let (started, output) = Job::start(*spec, &stamps, &node, now);
                self.jobs.insert(job, Box::new(started));
                self.pass_on(job, output, now, &mut effects);
            }
            Event::Job { job, stamps, event } => self.handle_for_job(job, &stamps, event, now, &mut effects),
            Event::Unwatch { job, stamps } => {
                if let Some(removed) = self.jobs.remove(&job) {
                    let view = self.node.view(removed.view().profile(), self.jobs.len() + 1, now);
                    effects.push(Effect::Job(job, JobEffect::Unwatched(Box::new(removed.finish(&stamps, &view, now)))));
                }
                if self.jobs.is_empty() {
                    self.node.scan_by(now, now);
                }
            }
        }
        effects
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The node as this job finds it at this time.
    pub fn view(&self, job: JobView, now: MonotonicTime) -> NodeView<'_> {
        self.node.view(job.profile(), self.jobs.len(), now)
    }

    pub fn job(&self, job: JobId) -> Option<JobView<'_>> {
        self.jobs.get(&job).map(|job| job.view())
    }

    fn handle_for_job(
        &mut self,
        id: JobId,
        stamps: &Stamps,
        event: JobEvent,
        now: MonotonicTime,
        effects: &mut Vec<Effect>,
    ) {
        // A step that has begun since the last scan holds off a kill too.
        let allowance = self.job(id).filter(|job| job.state() == State::Stalled).and_then(|job| {
            let Some(Nesting::Job(key)) = &job.profile().nesting else { return None };
            self.step_allowances().remove(key)
        });
        let job_count = self.jobs.len();
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let view = self.node.view(job.view().profile(), job_count, now);
        if let Some(allowance) = allowance {
            job.set_step_allowance(allowance, now);
        }
        let output = job.handle(event, stamps, &view, now);
        self.pass_on(id, output, now, effects);
    }

    fn scan(&mut self, stamps: &[(JobId, Stamps)], now: MonotonicTime, effects: &mut Vec<Effect>) {
        let allowances = self.step_allowances();
        let job_count = self.jobs.len();
        let (mut demand, mut next_step, mut outputs) = (Demand::default(), MonotonicTime::NEVER, Vec::new());
        for (id, stamps) in stamps {
            let Some(job) = self.jobs.get_mut(id) else { continue };
            if let Some(Nesting::Job(key)) = &job.view().profile().nesting {
                job.set_step_allowance(allowances.get(key).copied().unwrap_or_default(), now);
            }
            let view = self.node.view(job.view().profile(), job_count, now);
            let mut output = job.handle(JobEvent::Refresh, stamps, &view, now);
            job.view().add_to(&mut demand);
            next_step = next_step.min(output.next_step.take().unwrap_or(MonotonicTime::NEVER));
            if !output.is_empty() {
                outputs.push((*id, output));
            }
        }
        for (id, output) in outputs {
            self.pass_on(id, output, now, effects);
        }
        self.node.scanned(demand, job_count, now, effects);
        self.node.scan_by(next_step, now);
    }

    /// For each job that has steps with a policy of their own, the longest silence that one of them is allowed.
    fn step_allowances(&self) -> HashMap<String, Duration> {
        let mut allowances = HashMap::<String, Duration>::new();
        for (key, allowance) in self.jobs.values().filter_map(|job| job.view().allowance_as_step()) {
            let longest = allowances.entry(key.clone()).or_default();
            *longest = allowance.max(*longest);
        }
        allowances
    }

    /// Hands a job's effects to the daemon, and its requests to the node.
    fn pass_on(&mut self, id: JobId, output: Output, now: MonotonicTime, effects: &mut Vec<Effect>) {
        if output.wakes_probes {
            self.node.wake_probes(now, effects);
        }
        effects.extend(output.effects.into_iter().map(|effect| Effect::Job(id, effect)));
        if let Some(after) = output.check_node_after {
            self.node.request_check(after, now, effects);
        }
        if let Some(at) = output.next_step {
            self.node.scan_by(at, now);
        }
    }
}
