//! Sends the first signal and SIGKILL, through the scheduler where there is one.

use super::{Context, EngineHandle};
use crate::cgroup::{Cgroup, Version};
use crate::core::Restraint;
use crate::daemon::job::{Job, Origin, Registration};
use crate::daemon::metrics::ErrorKind;
use crate::os;
use crate::scheduler::slurm::{Record, Scheduler};
use detector_client::duration;
use detector_client::policy::Outcome;
use detector_client::protocol::{Reason, Reply};
use detector_client::text::printable;
use nix::sys::signal::Signal;
use std::sync::Arc;
use std::time::Duration;
use tracing::error;

/// The cgroups through which a job is killed.
pub(super) fn victims(registration: &Registration, cgroup: &Arc<Cgroup>) -> Vec<Arc<Cgroup>> {
    match &registration.origin {
        Origin::Slurm(job) => job.user_cgroups(cgroup).into_iter().map(|(_, cgroup)| cgroup).collect(),
        _ => vec![cgroup.clone()],
    }
}

/// Does what the kill on this node cannot. On an error the job goes on.
async fn end_through_slurm(
    scheduler: Scheduler,
    cgroup: Option<&Arc<Cgroup>>,
    outcome: Outcome,
    fresh: Option<Record>,
    engine: &EngineHandle,
) -> Result<(), Restraint> {
    if outcome != Outcome::Requeue && !scheduler.needs_cancelling(cgroup) {
        return Ok(());
    }
    let record = match fresh {
        Some(record) => Some(record),
        None => {
            let record = scheduler.record_after_grace().await?;
            // That may have taken minutes.
            engine.ask(|engine| engine.context.node(os::now()).brake()).await.map_or(Ok(record), Err)?
        }
    };
    match (record, outcome) {
        (Some(record), Outcome::Requeue) => scheduler.requeue(&record).await,
        (Some(record), _) => {
            scheduler.cancel(&record).await?;
            tokio::spawn(async move { scheduler.cancel_other_components(&record).await });
            Ok(())
        }
        (None, _) => Ok(()),
    }
}

impl Context {
    /// Returns the message for the event.
    pub(super) fn begin_kill(&mut self, job: &mut Job) -> String {
        let policy = job.watch.policy();
        let grace = policy.signal.map_or(Duration::ZERO, |_| policy.grace);
        job.tell_guard(Reply::Killing { within_seconds: (grace + self.config.kill_timeout.0).as_secs_f64() });
        match policy.signal {
            Some(signal) => format!("sending {signal}, and SIGKILL in {}", duration::format(grace)),
            None => "ending it now".into(),
        }
    }

    /// Notes that the job may get frozen, and returns its cgroup, unless process 1 or this daemon has come into it
    /// since it was registered.
    fn prepare_to_signal(&mut self, job: &mut Job) -> Result<Option<Arc<Cgroup>>, ()> {
        if let Some(Err(cause)) = job.cgroup.as_ref().map(|cgroup| self.hierarchies.check_unprotected(cgroup.path())) {
            error!("job {} is not killed: {cause}", printable(job.name()));
            self.counters.error(ErrorKind::Cgroup);
            return Err(());
        }
        job.registration.may_be_frozen = true;
        self.save(job);
        Ok(job.cgroup.clone())
    }

    pub(super) fn send_signal(&mut self, job: &mut Job, signal: Signal) {
        let Ok(cgroup) = self.prepare_to_signal(job) else { return job.watch.signal_sent(os::now()) };
        let record = job.enquiries.record.clone();
        let (store, scheduler) = (self.store.clone(), job.slurm().map(|slurm| self.scheduler(slurm)));
        let (engine, reference) = (self.handle.clone(), job.reference());
        self.work.spawn(async move {
            let _ = store.flush().await;
            let victims = match scheduler {
                Some(scheduler) => scheduler.signal_steps(cgroup.as_ref(), signal, record.as_ref()).await,
                None => cgroup.into_iter().collect(),
            };
            let _ = tokio::task::spawn_blocking(move || Cgroup::signal_all(&victims, signal)).await;
            engine.tell_job(&reference, |job, context| {
                job.watch.signal_sent(os::now());
                Self::thawed(job, context);
            });
        });
    }

    pub(super) fn kill(&mut self, job: &mut Job, outcome: Outcome) {
        let target = self.prepare_to_signal(job);
        let (store, scheduler) = (self.store.clone(), job.slurm().map(|slurm| self.scheduler(slurm)));
        let (engine, reference, registration) = (self.handle.clone(), job.reference(), job.registration.clone());
        let patience = self.config.kill_timeout.0;
        let fresh = job.enquiries.record.clone().filter(|_| job.watch.policy().signal.is_none());
        let outcome = if job.cannot_requeue.is_some() { Outcome::Kill } else { outcome };
        self.work.spawn(async move {
            let is_carried_out = target.is_ok();
            let mut all_dead = is_carried_out;
            if let (Some(scheduler), Ok(cgroup)) = (scheduler, &target)
                && let Err(restraint) = end_through_slurm(scheduler, cgroup.as_ref(), outcome, fresh, &engine).await
            {
                return engine.tell_job(&reference, move |job, context| {
                    job.requeue_has_failed |= outcome == Outcome::Requeue && restraint == Restraint::SchedulerFailed;
                    context.withdraw(job, restraint);
                    job.watch.drop_verdict(os::now());
                    Self::thawed(job, context);
                });
            }
            if let Ok(Some(cgroup)) = target {
                if cgroup.identity().version == Version::V1Freezer {
                    let _ = store.flush().await;
                }
                let kill = move || Cgroup::kill_all(|| victims(&registration, &cgroup), patience);
                all_dead &= tokio::task::spawn_blocking(kill).await.unwrap_or(false);
            }
            engine.tell_job(&reference, move |job, context| {
                let counts = is_carried_out && !job.is_trial;
                context.counters.kills[job.last_reason.unwrap_or(Reason::NoIo) as usize] += u64::from(counts);
                job.registration.kill_is_announced = false;
                context.table.forget_target(job.slot);
                job.watch.kill_done(!all_dead, os::now());
                Self::thawed(job, context);
                job.guard.awaits_kill = None;
            });
        });
    }

    fn thawed(job: &mut Job, context: &mut Self) {
        job.registration.may_be_frozen = false;
        context.save(job);
    }
}
