//! Looks at jobs' processes, a few at a time. A look that gets stuck keeps its thread and delays nobody else.

use std::sync::Arc;
use std::time::Duration;

use detector_client::policy::Source;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{Context, Engine};
use crate::daemon::job::{Job, JobRef};
use crate::inspect::{self, Inspection, Subject};
use crate::os;
use crate::watchdog::{Moment, Presence, Sample};

/// After this long a look gives up its turn.
const TURN: Duration = Duration::from_millis(100);
/// A look that takes this long is waiting behind a task that is stuck in storage.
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
    pub(super) fn take_sample(&mut self, job: &mut Job, wants_evidence: bool, now: Moment) {
        let Some(trace) = job.trace.take() else { return };
        let (engine, reference) = (self.handle.clone(), job.reference());
        let Some(cgroup) = job.cgroup.clone() else {
            return engine.tell(move |engine| engine.sampled(&reference, Inspection::of_nothing(now)));
        };
        let policy = job.watch.policy();
        let subject = Subject {
            cgroup,
            filtering: job.filtering.clone(),
            targets: policy.target.clone(),
            counts_mappings: policy.count.contains(Source::Read) || policy.count.contains(Source::Write),
            doubts_launch: job.watch.doubts_launch(),
            wants_evidence,
        };
        let is_urgent = wants_evidence || !job.askers.is_empty();
        let turns = if is_urgent { &self.sampler.urgent } else { &self.sampler.routine }.clone();
        self.work.spawn(async move {
            let mut turn = turns.acquire_owned().await.ok();
            let mut look = tokio::task::spawn_blocking(move || inspect::inspect(&subject, &trace));
            let mut found = loop {
                match timeout(if turn.is_some() { TURN } else { OVERDUE }, &mut look).await {
                    Ok(found) => break found.expect("a panic ends the daemon"),
                    Err(_) if turn.take().is_some() => {}
                    Err(_) => engine.tell_job(&reference, |job, context| {
                        let nothing = Inspection::of_nothing(os::now()).sample;
                        context.absorb(
                            job,
                            &Sample { presence: Presence::Active, in_storage: true, waiter_counts: true, ..nothing },
                        );
                    }),
                }
            };
            // Whether it has evidence was decided then.
            found.sample.started = now;
            engine.tell(move |engine| engine.sampled(&reference, found));
        });
    }

    fn absorb(&mut self, job: &mut Job, sample: &Sample) {
        // A stamp from during the look outdates it.
        self.step(job);
        // Under Slurm's own hooks the steps that srun starts are part of the job.
        job.watch.sampled(&Sample { delegates: sample.delegates && job.is_run(), ..*sample }, os::now());
        self.answer_askers(job);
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

impl Engine {
    fn sampled(&mut self, reference: &JobRef, found: Inspection) {
        let is_empty = found.sample.presence == Presence::Empty;
        self.update(reference, |job, context| {
            context.absorb(job, &found.sample);
            (job.trace, job.evidence) = (Some(found.trace), found.evidence);
            job.mount = found.mount;
            context.add_targets(job, found.more_targets);
        });
        if is_empty {
            self.track(reference, false);
        }
    }
}
