//! What befalls nodes and jobs: faults, and what owners, operators and the scheduler do.

use std::time::Duration;

use super::cluster::{Cluster, JOBS_PER_SEED, NODES, Task};
use super::daemon::Work;
use super::facts::{Fact, Kind};
use super::run::{Quirk, RunId};
use crate::JobEvent;

const NODE_INCIDENTS: &[Kind] = &[
    Kind::Lapse,
    Kind::DaemonDown,
    Kind::Unreachable,
    Kind::Outage,
    Kind::Outage,
    Kind::BlindProbes,
    Kind::AttachFails,
    Kind::SchedulerDown,
    Kind::SchedulerSlow,
    Kind::DryRun,
    Kind::Disarmed,
];

impl Cluster {
    pub fn routine_node_incident(&mut self) {
        let node = self.random.below(NODES);
        self.node_incident(node);
        if self.live_runs.len() < JOBS_PER_SEED {
            let delay = self.random.share(self.site.timeout, 0, 600);
            self.after(delay, Task::NodeIncident);
        }
    }

    /// The steps from a verdict to the kill are short, so incidents at random times would seldom fall between them.
    pub fn maybe_add_incident(&mut self, id: RunId, within: Duration) {
        if self.random.percent(15) {
            let delay = self.random.up_to(within);
            self.after(delay, Task::BadTiming(id));
        }
    }

    pub fn bad_timing(&mut self, id: RunId) {
        let parts = &self.runs[id].parts;
        let node = parts[self.random.below(parts.len())].node;
        match self.random.below(12) {
            0 | 1 => self.node_incident(node),
            2..5 => self.wake(id),
            5 => self.start_bout(id, self.now),
            _ => self.job_incident(id),
        }
    }

    fn node_incident(&mut self, node: usize) {
        let kind = self.random.pick(NODE_INCIDENTS);
        self.start_incident(node, kind);
    }

    pub fn start_incident(&mut self, node: usize, kind: Kind) {
        let timeout = self.site.timeout;
        if !self.daemons[node].is_responsive(self.now) || self.conditions.on(node, self.now).has(kind) {
            return;
        }
        let length = match kind {
            // A shorter lapse passes for a late scan.
            Kind::Lapse => Duration::from_secs(3) + self.random.share(timeout, 0, 150),
            // Long enough to show that a fault which does not end is reported.
            _ if self.random.percent(12) => self.random.share(timeout, 700, 1000),
            // Probes that go blind and recover between two checks cannot be noticed.
            Kind::BlindProbes => self.random.share(timeout, 80, 200),
            _ => self.random.share(timeout, 1, 150),
        };
        let is_on_node = !matches!(kind, Kind::SchedulerDown | Kind::SchedulerSlow);
        self.add_condition(kind, is_on_node.then_some(node), length);
        match kind {
            Kind::Lapse => self.daemons[node].frozen_until = self.now + length,
            Kind::DaemonDown => self.restart_daemon(node, length),
            // Probes are attached when the daemon starts, so that is when it can fail.
            Kind::AttachFails => {
                let downtime = self.random.delay();
                self.add_condition(Kind::DaemonDown, Some(node), downtime);
                self.restart_daemon(node, downtime);
            }
            Kind::BlindProbes => self.daemons[node].has_other_back_end = self.random.percent(25),
            Kind::DryRun | Kind::Disarmed => {
                self.read_switches(node);
                self.request(node, self.now + length, Work::ReadSwitches);
            }
            _ => {}
        }
    }

    fn add_condition(&mut self, kind: Kind, node: Option<usize>, length: Duration) {
        let fact = Fact { kind, node, from: self.now, to: self.now + length };
        self.conditions.add(fact);
        for id in 0..self.runs.len() {
            self.apply_condition(id, fact);
        }
    }

    pub fn apply_condition(&mut self, id: RunId, fact: Fact) {
        let run = &self.runs[id];
        let touches = fact.node.map_or(run.has_scheduler, |node| run.parts.iter().any(|part| part.node == node));
        if touches && !run.is_over {
            self.add_fact(id, fact);
        }
    }

    /// A job that seemed to hang goes on after all.
    fn wake(&mut self, id: RunId) {
        let run = &mut self.runs[id];
        if run.hangs <= self.now {
            run.hangs = self.now + self.random.share(run.timeout, 0, 300);
            self.plan_io(id, self.now);
        }
    }

    pub fn job_incident(&mut self, id: RunId) {
        let run = &self.runs[id];
        let node = run.parts[self.random.below(run.parts.len())].node;
        let (lead, timeout, holding) = (run.lead(), run.timeout, run.facts.on(node, self.now));
        if !run.has_processes(node, self.now) || run.quirk == Quirk::IsStep || holding.has(Kind::Replaced) {
            return;
        }
        let is_listening = self.is_listening(node, id);
        let length = if self.random.percent(15) { timeout * 10 } else { self.random.share(timeout, 1, 200) };
        let short = length.min(timeout * 2);
        match self.random.below(19) {
            0..10 if run.quirk == Quirk::HasSteps => self.start_step(id, node),
            0..6 if run.quirk == Quirk::HasTarget => {
                self.runs[id].part_mut(node).new_target_since.get_or_insert(self.now);
            }
            6..9 if run.quirk == Quirk::HasTarget => self.record(id, Kind::TargetOverflow, Some(node), Duration::MAX),
            0 | 1 if is_listening && !holding.has(Kind::Paused) => {
                self.record(id, Kind::Paused, Some(node), short);
                self.tell_job(node, id, JobEvent::Paused { until: self.now + short });
                if self.runs[id].policy().fatal.is_some() {
                    let delay = self.random.up_to(short);
                    self.after(delay, Task::FatalLine(id));
                }
            }
            2 => {
                self.record(id, Kind::Suspended, Some(node), short);
                self.after(short, Task::Thaw(id, node));
            }
            3 | 4 => self.record(id, Kind::StorageWait, Some(node), length),
            5 => self.record(id, Kind::StuckWait, Some(node), length),
            6 => self.record(id, Kind::HelperWait, Some(node), length),
            7 => self.record(id, Kind::UnreadableProcesses, Some(node), length),
            8 if run.has_scheduler => self.record(id, Kind::NotRunning, None, short),
            9 | 10 if is_listening => self.change_timeout_or_outcome(id, node),
            11 if node == lead && self.random.percent(50) => {
                self.record(id, Kind::Protected, Some(lead), Duration::MAX)
            }
            12 if run.has_scheduler => self.replace(id),
            13 | 14 => self.release_last_node(id),
            15 if is_listening && run.quirk != Quirk::MostlyReads => {
                self.record(id, Kind::Ping, Some(node), Duration::ZERO);
                self.tell_job(node, id, JobEvent::Pinged);
            }
            16..19 => self.change_rules(id, node),
            _ => {}
        }
    }

    /// The scheduler requeues the job. On its first node no epilog runs, and some processes are left.
    fn replace(&mut self, id: RunId) {
        self.record(id, Kind::Replaced, None, Duration::MAX);
        self.requeue(id);
        for index in 1..self.runs[id].parts.len() {
            self.release(id, index);
        }
        self.runs[id].parts[0].gets_processes = true;
    }

    /// The job shrinks. Its lead finds out only when it asks the scheduler.
    fn release_last_node(&mut self, id: RunId) {
        let run = &self.runs[id];
        let last = run.parts.iter().rposition(|part| !part.is_released).unwrap_or_default();
        if last > 0 && run.quirk == Quirk::None && self.site.has_cluster_key {
            self.release(id, last);
        }
    }

    fn release(&mut self, id: RunId, index: usize) {
        let part = &mut self.runs[id].parts[index];
        part.is_released = true;
        let node = part.node;
        self.record(id, Kind::Released, Some(node), Duration::ZERO);
        self.epilog(id, node, Duration::ZERO);
    }
}
