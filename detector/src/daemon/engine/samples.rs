//! Looks at jobs' processes, a few at a time. A look that gets stuck keeps its thread and delays nobody else.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use detector_client::policy::Source;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Context, Engine};
use crate::cgroup::Cgroup;
use crate::core::Route;
use crate::core::{MonotonicTime, Presence, Role, Sample};
use crate::daemon::job::{Job, JobRef, Seen};
use crate::evidence::{self, Inspection, Subject, Trace};
use crate::os;
use crate::scheduler::slurm::SlurmJob;
use crate::scheduler::slurm::strays::{self, Stray};

/// After this long a look gives up its turn.
const TURN: Duration = Duration::from_millis(100);
/// A look that gets no further in this time is waiting behind a task that is stuck in storage.
const OVERDUE: Duration = Duration::from_secs(3);
const MAX_MORE_TARGETS: usize = 32;

/// Looks that a verdict or another node waits for do not queue behind routine ones.
pub struct Sampler {
    routine: Arc<Semaphore>,
    urgent: Arc<Semaphore>,
}

impl Default for Sampler {
    fn default() -> Self {
        Self { routine: Arc::new(Semaphore::new(1)), urgent: Arc::new(Semaphore::new(4)) }
    }
}

impl Context {
    pub(super) fn take_sample(&mut self, job: &mut Job, wants_evidence: bool, now: MonotonicTime) {
        let Some(trace) = job.trace.take() else { return };
        let (engine, reference) = (self.handle.clone(), job.reference());
        let is_urgent = wants_evidence || !job.askers.is_empty();
        // Going through all of the node's processes is dear, so it is done only when a verdict may depend on it.
        let is_in_doubt = is_urgent || job.seen.problem.is_some();
        let searched = job.slurm().filter(|_| is_in_doubt && job.watch.role() != Role::Scheduled).cloned();
        let subject = job.cgroup.clone().map(|cgroup| self.subject(job, cgroup, wants_evidence));
        if subject.is_none() && searched.is_none() {
            return engine.tell(move |engine| engine.sampled(&reference, Inspection::of_nothing(now), false));
        }
        let threads_seen = subject.as_ref().map(|it| it.threads_seen.clone()).unwrap_or_default();
        let turns = if is_urgent { &self.sampler.urgent } else { &self.sampler.routine }.clone();
        self.work.spawn(async move {
            let (mut turn, mut seen_before) = (turns.acquire_owned().await.ok(), 0);
            let mut look = tokio::task::spawn_blocking(move || look(subject.as_ref(), &trace, searched.as_ref()));
            let (mut found, in_prolog) = loop {
                if let Ok(found) = timeout(if turn.is_some() { TURN } else { OVERDUE }, &mut look).await {
                    break found.expect("a panic ends the daemon");
                }
                let seen = threads_seen.load(Ordering::Relaxed);
                let has_moved = std::mem::replace(&mut seen_before, seen) != seen;
                if turn.take().is_none() && !has_moved {
                    engine.tell_job(&reference, |job, context| context.absorb_stuck_look(job));
                }
            };
            // Whether it has evidence was decided then.
            found.sample.started = now;
            engine.tell(move |engine| engine.sampled(&reference, found, in_prolog));
        });
    }

    fn subject(&self, job: &Job, cgroup: Arc<Cgroup>, wants_evidence: bool) -> Subject {
        let policy = job.watch.policy();
        Subject {
            cgroup,
            conventions: crate::scheduler::CONVENTIONS,
            filtering: job.filtering.clone(),
            targets: policy.target.clone(),
            counts_mappings: policy.count.contains(Source::Read) || policy.count.contains(Source::Write),
            doubts_launch: job.watch.doubts_launch(),
            wants_evidence,
            wants_async_routes: self.unseen_routes().any(|route| matches!(route, Route::Aio | Route::IoUring)),
            unresponsive: self.checks.unresponsive().cloned().collect(),
            threads_seen: Arc::default(),
        }
    }

    fn absorb(&mut self, job: &mut Job, sample: &Sample) {
        // A stamp from during the look outdates it.
        self.step(job);
        // Under Slurm's own hooks the steps that srun starts are part of the job.
        job.watch.sampled(&Sample { delegates: sample.delegates && job.is_run(), ..*sample }, os::now());
    }

    fn absorb_stuck_look(&mut self, job: &mut Job) {
        job.seen.problem = Some("reading one of them in /proc does not return".into());
        job.seen.output_may_be_stuck = true;
        let nothing = Inspection::of_nothing(os::now()).sample;
        let stuck =
            Sample { presence: Presence::Active, in_storage: true, waiter_counts: true, incomplete: true, ..nothing };
        self.absorb(job, &stuck);
    }

    /// The kernel side knows only short names. What these processes did before it knew theirs went unseen.
    fn add_targets(&mut self, job: &mut Job, mut found: Vec<String>) {
        found.sort();
        found.dedup();
        found.retain(|name| !job.more_targets.contains(name));
        if found.is_empty() {
            return;
        }
        let known = job.more_targets.len();
        job.more_targets.extend(found);
        if job.more_targets.len() <= MAX_MORE_TARGETS && self.apply_policy(job).is_ok() {
            job.watch.missed_something(os::now());
        } else {
            job.more_targets.truncate(known);
            job.watch.target_overflows();
        }
    }
}

/// Also returns whether the job's Prolog is still running here.
fn look(subject: Option<&Subject>, trace: &Trace, searched: Option<&SlurmJob>) -> (Inspection, bool) {
    let mut found = subject.map_or_else(|| Inspection::of_nothing(os::now()), |it| evidence::inspect(it, trace));
    let stray = searched.and_then(|job| strays::find(job, subject.is_some()));
    if let Some(Stray::Process(description)) = &stray {
        found.note_problem(description);
    }
    (found, matches!(stray, Some(Stray::Prolog)))
}

impl Engine {
    fn sampled(&mut self, reference: &JobRef, found: Inspection, in_prolog: bool) {
        let Inspection {
            sample,
            trace,
            evidence,
            resource,
            output_may_be_stuck,
            mut async_routes,
            problem,
            more_targets,
        } = found;
        self.update(reference, |job, context| {
            context.learn_from_cgroup(job);
            context.absorb(job, &sample);
            async_routes.add(job.seen.async_routes);
            job.trace = Some(trace);
            job.seen = Seen { evidence, resource, output_may_be_stuck, problem, in_prolog, async_routes };
            context.add_targets(job, more_targets);
        });
        if sample.presence == Presence::Empty {
            self.track(reference, false);
        }
    }
}
