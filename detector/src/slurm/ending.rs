//! Signals, requeues and cancels a job through the controller. Each call is preceded by a query, because a job ID
//! outlives the run that was judged.

use std::sync::Arc;
use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::text::printable;
use nix::sys::signal::Signal;
use tokio::time::sleep;
use tracing::info;

use super::Record;
use super::commands::{Controller, Scheduler};
use super::job::StepKind;
use super::notices::NOTIFY_DELAY;
use crate::cgroup::Cgroup;
use crate::watchdog::Restraint;

/// Seconds between queries while a job is completing. Until it is done, Slurm does not show why it has ended.
const COMPLETION_POLLS: [u64; 11] = [1, 1, 2, 2, 4, 4, 8, 8, 15, 15, 30];

/// Fails if the job is to be spared after all. It is asked last thing before a step that cannot be undone.
pub trait LastCheck: Sync {
    fn passes(&self) -> impl Future<Output = Result<(), Restraint>> + Send;
}

/// For a job that has already exited.
impl LastCheck for () {
    async fn passes(&self) -> Result<(), Restraint> {
        Ok(())
    }
}

impl Scheduler {
    fn user_cgroups(&self, cgroup: Option<&Arc<Cgroup>>) -> Vec<(StepKind, Arc<Cgroup>)> {
        let mut found = cgroup.map(|cgroup| self.job.user_cgroups(cgroup)).unwrap_or_default();
        found.retain(|(_, cgroup)| cgroup.is_populated());
        found
    }

    /// `JOB` or `JOB.STEP`, as `scancel` takes it.
    fn target(&self, record: &Record) -> String {
        self.job.step.map_or_else(|| record.handle.clone(), |step| format!("{}.{step}", record.handle))
    }

    /// `None` if the job has gone on to another run, or is forgotten.
    async fn this_run(&self) -> Result<Option<Record>, Restraint> {
        match self.query().await {
            Controller::Says(record) => Ok(Some(record).filter(|it| !it.is_another_run_than(&self.job))),
            Controller::HasNoSuchJob => Ok(None),
            Controller::NotAsked | Controller::Unknown(_) => Err(Restraint::SchedulerFailed),
        }
    }

    /// Signals the job's steps on every node. Returns the cgroups that are still to be signalled here.
    ///
    /// As with `sbatch --signal`, the script is spared while a step runs: its death would end the step's grace.
    pub async fn signal_steps(&self, cgroup: Option<&Arc<Cgroup>>, signal: Signal) -> Vec<Arc<Cgroup>> {
        let mut local = self.user_cgroups(cgroup);
        if local.iter().any(|(kind, _)| *kind == StepKind::Other) {
            local.retain(|(kind, _)| *kind == StepKind::Other);
        }
        if self.job.spans_nodes()
            && let Ok(Some(record)) = self.this_run().await
            && self.wait_for_turn().await
            && self.execute("scancel", &[&format!("--signal={}", signal as i32), &self.target(&record)]).await.is_ok()
        {
            local.retain(|(kind, _)| *kind == StepKind::Batch);
        }
        local.into_iter().map(|(_, cgroup)| cgroup).collect()
    }

    /// Does what the kill on this node cannot. On an error the job goes on.
    pub async fn end(
        &self,
        cgroup: Option<&Arc<Cgroup>>,
        outcome: Outcome,
        check: &impl LastCheck,
    ) -> Result<(), Restraint> {
        if outcome == Outcome::Requeue && self.requeue(check).await? {
            return Ok(());
        }
        // The end of the batch script ends the job everywhere.
        let has_script = self.user_cgroups(cgroup).iter().any(|(kind, _)| *kind == StepKind::Batch);
        if has_script || (self.job.step.is_some() && !self.job.spans_nodes()) {
            return check.passes().await;
        }
        let Some(record) = self.this_run().await? else { return check.passes().await };
        self.wait_for_turn().await;
        check.passes().await?;
        let target = self.target(&record);
        let arguments: Vec<&str> = self.job.step.map(|_| "--signal=KILL").into_iter().chain([&*target]).collect();
        self.execute("scancel", &arguments).await.map(drop).map_err(|cause| {
            self.complain("scancel", &format!("{cause:#}"));
            Restraint::SchedulerFailed
        })
    }

    async fn this_run_once_settled(&self) -> Result<Option<Record>, Restraint> {
        for seconds in COMPLETION_POLLS {
            match self.this_run().await {
                Ok(record) if record.as_ref().is_none_or(|it| it.state != "COMPLETING") => return Ok(record),
                _ => sleep(Duration::from_secs(seconds)).await,
            }
        }
        self.this_run().await
    }

    /// Returns whether Slurm ends the run, and it can run the job again even after that. One that someone has
    /// cancelled since the verdict stays cancelled.
    pub async fn requeue(&self, check: &impl LastCheck) -> Result<bool, Restraint> {
        let Some(record) = self.this_run_once_settled().await?.filter(|record| record.state != "CANCELLED") else {
            return check.passes().await.map(|()| true);
        };
        let obstacle = if self.job.step.is_some() {
            "a step cannot be requeued".to_owned()
        } else if self.job.restarts >= self.max_requeues {
            format!("it has reached the limit of {} requeues", self.max_requeues)
        } else if !record.is_batch {
            "only a batch job can be requeued".to_owned()
        } else {
            self.wait_for_turn().await;
            check.passes().await?;
            match self.execute("scontrol", &["requeue", &record.handle]).await {
                Ok(_) => return Ok(true),
                Err(cause) => printable(&format!("Slurm does not requeue it: {cause:#}")),
            }
        };
        info!("job {} is killed instead of requeued: {obstacle}", self.job.name());
        self.notify(&format!("killing the job instead, because {obstacle}")).await;
        sleep(NOTIFY_DELAY).await;
        Ok(false)
    }
}
