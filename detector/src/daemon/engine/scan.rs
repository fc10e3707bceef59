//! Reads the stamps, steps the watchdog, and does what it says.

use std::time::Duration;

use detector_client::duration;
use detector_client::policy::Source;
use detector_client::protocol::State;
use tracing::warn;

use super::{Context, Engine};
use crate::core::Route;
use crate::core::{Demand, MonotonicTime, Node, Order, PersistedState, Restraint, Unknown};
use crate::daemon::job::Job;
use crate::daemon::metrics::ErrorKind;
use crate::evidence::Resource;
use crate::explain;
use crate::os;
use crate::probe::Backend;

const LONGEST_SCAN_SPACING: Duration = Duration::from_secs(1);
pub(super) const SHORTEST_SCAN_SPACING: Duration = Duration::from_millis(10);
const IDLE_SCAN_SPACING: Duration = Duration::from_secs(60);
const SHORTEST_SAMPLE_SPACING: Duration = Duration::from_secs(1);
/// With many silent jobs, the node as a whole takes about one sample in this time.
const SAMPLE_SPACING_PER_JOB: Duration = Duration::from_millis(100);

impl Engine {
    pub(super) fn scan(&mut self) {
        let now = os::now();
        self.attend_to_slurm_jobs(now);
        let context = &mut self.context;
        let node = context.node(now);
        let mut demand = Demand::default();
        let mut due = None;
        for job in self.jobs.values_mut() {
            due = due.into_iter().chain(context.step_at(job, &node, now)).min();
            demand.add(&job.watch);
        }
        context.check_routinely(&demand, now);
        let may_rest = context.config.rest && context.coverage.backend == Backend::Syscall;
        let (hooks, plan_again) = context.hooks.planner.plan(demand, may_rest, node.seeing_since, now);
        context.hooks.want(hooks, now);

        let spacing =
            demand.shortest_timeout.map_or(IDLE_SCAN_SPACING, |timeout| (timeout / 10).min(LONGEST_SCAN_SPACING));
        (context.last_scan, context.next_scan) = (now, now + spacing);
        due.into_iter().chain(plan_again).for_each(|at| context.scan_by(at));
        context.counters.scans += 1;
        context.counters.scan_time += os::now().since(now);
        if demand.shortest_timeout.is_some_and(|timeout| node.has_lapsed_for(timeout)) {
            warn!("the daemon was held up for {}, so clocks restart", duration::format(node.lapse));
            context.counters.error(ErrorKind::Lapse);
        }
        // After a long stop of this daemon, hooks have given up on it and only left their files.
        if node.lapse > LONGEST_SCAN_SPACING {
            self.sync_spool();
        }
    }
}

impl Context {
    pub(super) fn node(&self, now: MonotonicTime) -> Node {
        let restraints = [(self.config.dry_run, Restraint::DryRun), (self.disarmed, Restraint::Disarmed)];
        Node {
            // Hooks that cannot be attached must lead to reports, and not restart the clocks for ever.
            seeing_since: self.hooks.seeing_since.or(self.hooks.failure.as_ref().map(|(since, _)| *since)),
            unknown: self.unknown(),
            known_since: self.checks.known_since,
            checked: self.checks.checked,
            slowest_mount: self.checks.slowest_mount,
            lapse: now.since(self.next_scan),
            restraint: restraints.into_iter().find_map(|(applies, restraint)| applies.then_some(restraint)),
            sample_spacing: (SAMPLE_SPACING_PER_JOB * self.job_count as u32).max(SHORTEST_SAMPLE_SPACING),
        }
    }

    /// The node as one job finds it.
    pub(super) fn node_for(&self, job: &Job, node: &Node) -> Node {
        Node { unknown: node.unknown.or(self.unseen_routes_of(job).next().map(|_| Unknown::Route)), ..*node }
    }

    pub(super) fn unseen_routes(&self) -> impl Iterator<Item = Route> {
        self.coverage.unseen.iter().copied().filter(|route| !self.config.waive.contains(route))
    }

    /// Those by which the job could make progress. AIO and io_uring have to be set up first, and that can be seen.
    pub(super) fn unseen_routes_of(&self, job: &Job) -> impl Iterator<Item = Route> {
        let counts = |source| job.watch.policy().count.contains(source);
        self.unseen_routes().filter(move |route| match route {
            Route::Aio => job.seen.async_routes.aio,
            Route::IoUring => job.seen.async_routes.io_uring,
            Route::Net => counts(Source::NetSend) || counts(Source::NetReceive),
            Route::Meta => counts(Source::Meta),
            Route::Listing => counts(Source::Read),
            _ => true,
        })
    }

    /// Brings the next scan forward.
    pub(super) fn scan_by(&mut self, at: MonotonicTime) {
        self.next_scan = self.next_scan.min(at.max(self.last_scan + SHORTEST_SCAN_SPACING).max(os::now()));
    }

    /// Steps one job between scans, after news of it.
    pub(super) fn step(&mut self, job: &mut Job) {
        let now = os::now();
        if let Some(due) = self.step_at(job, &self.node(now), now) {
            self.scan_by(due);
        }
    }

    fn step_at(&mut self, job: &mut Job, node: &Node, now: MonotonicTime) -> Option<MonotonicTime> {
        let mut orders = Vec::new();
        let node = self.node_for(job, node);
        let due = job.watch.step(&self.table.observe(job.slot), &node, now, &mut orders);
        for order in orders {
            self.perform(job, order, now);
        }
        if is_worth_saving(job.watch.memory(), &job.registration.memory) {
            self.save(job);
        }
        self.send_held_notice(job);
        due.into_iter().chain(self.answer_askers(job, &node, now)).min()
    }

    pub(super) fn save(&mut self, job: &mut Job) {
        job.registration.memory = job.watch.memory().clone();
        self.store.save_job(&job.registration);
    }

    fn perform(&mut self, job: &mut Job, order: Order, now: MonotonicTime) {
        match order {
            Order::Sample { evidence } => self.take_sample(job, evidence, now),
            Order::Consult { silence, before_kill } => self.consult(job, silence, before_kill, now),
            Order::CheckNode { after } => self.check_node(after),
            Order::Entered(state) => self.announce(job, state),
            Order::Recovered => self.journal.record(job.event("recovered", "progress", "it is doing I/O again".into())),
            Order::Warn { verdict, left } => self.warn(job, &verdict, left),
            Order::Verdict(verdict) => self.open_verdict(job, &verdict, now),
            Order::Withdrawn(restraint) => self.withdraw(job, restraint),
            Order::Signal(signal) => self.send_signal(job, signal),
            Order::End(outcome) => self.kill(job, outcome),
        }
    }

    fn announce(&mut self, job: &mut Job, state: State) {
        let verdict_reason = job.last_reason.map_or("", |reason| reason.name());
        let place = explain::on(job.seen.resource.as_ref());
        let (reason, message) = match state {
            // These come with the warning and the verdict, which say more.
            State::Questionable | State::Stalled => return,
            State::Pending => ("no-process", "it has no process on this node".into()),
            State::Running => ("active", "its clock is running".into()),
            State::Suspended => ("frozen-or-stopped", "it is frozen, stopped or held by a debugger".into()),
            State::Paused => ("paused-by-owner", "its owner has paused the watch".into()),
            State::Blocked if job.seen.resource == Some(Resource::Memory) => {
                ("blocked-in-storage", format!("it is waiting{place}"))
            }
            State::Blocked => ("blocked-in-storage", format!("it is waiting inside storage I/O{place}")),
            State::Killing => (verdict_reason, self.begin_kill(job)),
            State::Killed => (verdict_reason, "its processes are gone".into()),
            State::Unkillable => (verdict_reason, format!("processes outlived SIGKILL{place}")),
        };
        self.journal.record(job.event(state.name(), reason, message));
    }
}

/// The longest gap creeps up all the time, and is only saved when it has grown by a good part.
fn is_worth_saving(present: &PersistedState, saved: &PersistedState) -> bool {
    present != saved
        && (present.longest_gap > saved.longest_gap.mul_f32(1.25) + Duration::from_secs(1)
            || *present != PersistedState { longest_gap: present.longest_gap, ..saved.clone() })
}
