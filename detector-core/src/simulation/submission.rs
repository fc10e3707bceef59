//! Makes up jobs: their nodes, their policies, and whether they are going to hang.

use std::time::Duration;

use detector_client::policy::Signal;
use detector_client::policy::{BlockedTimeout, Outcome, Policy, Scope};

use super::cluster::{Cluster, JOBS_PER_SEED, NODES, Task};
use super::daemon::{Stored, Work};
use super::facts::{Fact, Facts, Kind};
use super::rules::draw_rules;
use super::run::{Part, Quirk, Run, RunId};
use crate::MonotonicTime;

const ANY_QUIRK: &[Quirk] = &[
    Quirk::Maps,
    Quirk::MostlyReads,
    Quirk::MostlyReads,
    Quirk::UsesIoUring,
    Quirk::DumpsOnAction,
    Quirk::HasTarget,
    Quirk::MistypedTarget,
    Quirk::HasSteps,
];
const SCHEDULED_QUIRKS: &[Quirk] =
    &[Quirk::KnownComponent, Quirk::HiddenComponent, Quirk::UnreadableNodeList, Quirk::NodesInDoubt];
const PARALLEL_QUIRKS: &[Quirk] = &[
    Quirk::RemoteShell,
    Quirk::UnwatchedNode,
    Quirk::EmptyFirstNode,
    Quirk::SlowProlog,
    Quirk::NodesInDoubt,
    Quirk::OtherPolicy,
];

impl Cluster {
    pub fn submit(&mut self) {
        self.live_runs.push(None);
        self.tally.jobs += 1;
        self.start_run(self.live_runs.len() - 1);
        if self.live_runs.len() < JOBS_PER_SEED {
            let delay = self.random.up_to(self.site.timeout);
            self.after(delay, Task::Submit);
        }
    }

    pub fn start_run(&mut self, job: usize) {
        let run = self.draw_run(job);
        let (timeout, starts, hangs) = (run.timeout, run.starts, run.hangs);
        let id = self.admit(run);
        self.live_runs[job] = Some(id);
        self.record_circumstances(id);
        self.plan_io(id, starts);
        self.plan_activity(id);
        if hangs == MonotonicTime::NEVER {
            self.agenda.add(starts + self.random.share(timeout, 100, 400), Task::Finish(id));
        } else {
            self.agenda.add(hangs, Task::Audit(id));
        }
        if self.runs[id].quirk == Quirk::LeavesProcesses {
            let startup = self.runs[id].policy().startup.unwrap_or_default();
            self.agenda.add(starts + startup + self.random.share(timeout, 0, 150), Task::CommandEnds(id));
        }
        for _ in 0..self.random.below(3) {
            self.agenda.add(starts + self.random.share(timeout, 0, 250), Task::JobIncident(id));
        }
    }

    /// Starts a silent step, which ends within its own timeout but not within its job's.
    pub fn start_step(&mut self, parent: RunId, node: usize) {
        if self.runs[parent].facts.end_of(&[Kind::Step, Kind::Suspended], None, self.now).is_some() {
            return;
        }
        let (job, timeout) = (self.runs[parent].job, self.runs[parent].timeout);
        let length = self.random.share(timeout, 120, 190);
        let policy = Policy { timeout: timeout * 2, ..Policy::default() };
        let step = self.admit(self.new_run(job, Quirk::IsStep, vec![Part::new(node, policy)]));
        self.after(length, Task::Finish(step));
        self.do_io(parent, node);
        self.record(parent, Kind::Step, Some(node), length);
    }

    fn new_run(&self, job: usize, quirk: Quirk, parts: Vec<Part>) -> Run {
        Run {
            job,
            quirk,
            has_scheduler: false,
            needs_cancelling: false,
            can_requeue: false,
            is_ended_by_orders: false,
            timeout: parts[0].policy.timeout,
            parts,
            facts: Facts::default(),
            starts: self.now,
            hangs: MonotonicTime::NEVER,
            first_write: self.now,
            is_erratic: false,
            writer: None,
            noise: None,
            has_io_planned: false,
            has_changed_timeout: false,
            fatal_set: MonotonicTime::default(),
            is_over: false,
            was_told_of_failed_start: false,
            last_verdict: MonotonicTime::default(),
            unread_text_reported: false,
            told_of_repeats: MonotonicTime::default(),
            nodes_corrected: MonotonicTime::default(),
            silence_reported: MonotonicTime::default(),
            fatal_reported: MonotonicTime::default(),
        }
    }

    fn draw_run(&mut self, job: usize) -> Run {
        let has_scheduler = self.random.percent(75);
        let node_count = if has_scheduler { self.random.pick(&[1, 1, 2, 2, 3]) } else { 1 };
        let quirk = match self.random.below(10) {
            0..3 => self.random.pick(ANY_QUIRK),
            3 if has_scheduler => self.random.pick(SCHEDULED_QUIRKS),
            3 => self.random.pick(&[Quirk::EscapingTasks, Quirk::PartialRun]),
            4 if !has_scheduler => Quirk::LeavesProcesses,
            4 | 5 if node_count > 1 && self.site.has_cluster_key => self.random.pick(PARALLEL_QUIRKS),
            _ => Quirk::None,
        };
        let (policy, first_node) = (self.draw_policy(quirk, has_scheduler), self.random.below(NODES));
        let policy = draw_rules(policy, has_scheduler, &mut self.random);
        let mut parts: Vec<_> =
            (0..node_count).map(|it| Part::new((first_node + it) % NODES, policy.clone())).collect();
        match quirk {
            Quirk::EmptyFirstNode => parts[0].gets_processes = false,
            Quirk::RemoteShell | Quirk::SlowProlog => parts[1].gets_processes = false,
            Quirk::OtherPolicy => parts[1].policy.ignore = vec!["solver".into()],
            _ => {}
        }

        let (run, random, timeout) = (self.new_run(job, quirk, parts), &mut self.random, policy.timeout);
        let starts = self.now + if random.percent(10) { random.share(timeout, 0, 200) } else { random.delay() };
        Run {
            has_scheduler,
            needs_cancelling: has_scheduler && random.percent(50),
            can_requeue: random.percent(80),
            is_ended_by_orders: node_count > 1 && self.site.has_cluster_key && random.percent(50),
            starts,
            hangs: if random.percent(50) { starts + random.share(timeout, 0, 200) } else { MonotonicTime::NEVER },
            first_write: starts
                + if quirk == Quirk::MostlyReads { random.share(timeout, 0, 300) } else { Duration::ZERO },
            is_erratic: random.percent(20),
            writer: random.percent(60).then(|| random.below(node_count)),
            ..run
        }
    }

    fn draw_policy(&mut self, quirk: Quirk, has_scheduler: bool) -> Policy {
        let random = &mut self.random;
        let timeout = random.share(self.site.timeout, 80, 120);
        let has_target = matches!(quirk, Quirk::HasTarget | Quirk::MistypedTarget);
        let may_trust_lead = matches!(quirk, Quirk::None | Quirk::NodesInDoubt | Quirk::KnownComponent);
        let has_actions = quirk == Quirk::DumpsOnAction || random.percent(40);
        Policy {
            timeout,
            startup: random.percent(8).then(|| random.share(timeout, 100, 250)),
            launch_timeout: (quirk == Quirk::MostlyReads).then(|| random.share(timeout, 100, 200)),
            warn_at: random.percent(50).then_some(0.8),
            warn_signal: random.percent(20).then_some(Signal::SIGUSR1),
            blocked_timeout: BlockedTimeout::TimesTimeout(2.0),
            on_stall: match random.below(20) {
                0 => Outcome::Report,
                1..4 if has_scheduler => Outcome::Requeue,
                _ => Outcome::Kill,
            },
            on_blocked: random.pick(&[Outcome::Report, Outcome::Kill]),
            scope: if may_trust_lead && random.percent(10) { Scope::Lead } else { Scope::Job },
            signal: random.percent(35).then_some(Signal::SIGTERM),
            grace: if random.percent(25) { timeout * 3 } else { random.share(timeout, 10, 50) },
            target: has_target.then(|| "solver".into()).into_iter().collect(),
            action: has_actions.then(|| "stacks".into()).into_iter().collect(),
            ..Policy::default()
        }
    }

    /// Runs the prolog on each of the run's nodes.
    fn admit(&mut self, run: Run) -> RunId {
        let id = self.runs.len();
        let nodes: Vec<_> = run.parts.iter().map(|part| part.node).collect();
        self.runs.push(run);
        self.conditions.0.retain(|fact| fact.to > self.now);
        for fact in self.conditions.0.clone() {
            self.apply_condition(id, fact);
        }
        for (index, node) in nodes.into_iter().enumerate() {
            let run = &self.runs[id];
            if run.quirk == Quirk::UnwatchedNode && index == 1 {
                continue;
            }
            let (mut profile, starts) = (run.profile(node), run.starts);
            if let Some(placement) = profile.placement.as_mut().filter(|_| run.quirk == Quirk::NodesInDoubt) {
                placement.node_count = Some(1);
                placement.nodes_in_doubt = true;
                placement.leads |= self.random.percent(30);
            }
            self.daemons[node].store.insert(id, Stored { profile, persisted: Default::default() });
            self.request(node, self.now, Work::Register(id));
            self.request(node, starts, Work::CgroupCreated(id));
        }
        id
    }

    /// Records what follows from a new run's policy, its quirk and its nodes.
    fn record_circumstances(&mut self, id: RunId) {
        let run = &self.runs[id];
        let (policy, lead, second) = (&run.parts[0].policy, run.lead(), run.parts.get(1).map(|part| part.node));
        let (now, starts) = (self.now, run.starts);
        let always = |kind, node| Fact { kind, node, from: now, to: MonotonicTime::NEVER };
        let mut facts = vec![Fact { kind: Kind::NoProcess, node: None, from: now, to: starts }];
        facts.extend(policy.startup.map(|it| Fact { kind: Kind::Startup, node: None, from: starts, to: starts + it }));
        if policy.on_stall == Outcome::Report {
            facts.push(always(Kind::ReportPolicy, Some(lead)));
        }
        for part in &run.parts {
            if run.quirk == Quirk::UsesIoUring && part.node == self.site.old_kernel {
                facts.push(always(Kind::UnseenRoute, Some(part.node)));
            }
        }
        if second.is_some() && !self.site.has_cluster_key && policy.scope == Scope::Job {
            facts.push(always(Kind::PartlyVisible, Some(lead)));
        }
        facts.extend(match run.quirk {
            Quirk::KnownComponent if policy.scope == Scope::Lead => None,
            Quirk::KnownComponent
            | Quirk::HiddenComponent
            | Quirk::UnreadableNodeList
            | Quirk::EscapingTasks
            | Quirk::PartialRun => Some(always(Kind::PartlyVisible, Some(lead))),
            Quirk::MistypedTarget => Some(always(Kind::MistypedTarget, None)),
            Quirk::RemoteShell => Some(always(Kind::RemoteShell, None)),
            Quirk::OtherPolicy => Some(always(Kind::OtherPolicy, second)),
            Quirk::UnwatchedNode => Some(always(Kind::Unwatched, second)),
            Quirk::SlowProlog => {
                Some(Fact { to: starts + self.random.share(run.timeout, 100, 300), ..always(Kind::Prolog, second) })
            }
            _ => None,
        });
        for fact in facts {
            self.add_fact(id, fact);
        }
    }
}
