//! Signals, requeues and cancels a job through the controller. A job ID outlives the run that was judged, so each of
//! these goes by a record that has just been read, and does not wait in between.

use std::sync::Arc;
use std::time::Duration;

use detector_core::EndCheck;
use nix::sys::signal::Signal;
use tokio::time::sleep;

use super::admin_comment;
use super::commands::{Commands, Controller};
use super::job::{MAX_COMPONENTS, StepKind};
use super::record::Record;
use crate::cgroup::Cgroup;
use crate::scheduler::FinalStatus;
use crate::scheduler::rate_limit::jittered;

/// Seconds between queries while a job is completing. Until it is done, Slurm does not show why it has ended.
pub const COMPLETION_POLLS: [u64; 11] = [1, 1, 2, 2, 4, 4, 8, 8, 15, 15, 30];
/// The same for a record, which can wait. Slurm forgets a job five minutes after its end.
const FINAL_STATUS_POLLS: [u64; 4] = [4, 15, 60, 180];
const COMPONENT_EXIT: Duration = Duration::from_secs(2);
/// The restarts beyond `max-requeues` that are taken for preemptions. A site that overwrites the `AdminComment` at each
/// start erases our count, and would otherwise have a job requeued for ever.
const MAX_OTHER_RESTARTS: u32 = 50;

impl Commands {
    fn user_cgroups(&self, cgroup: Option<&Arc<Cgroup>>) -> Vec<(StepKind, Arc<Cgroup>)> {
        let mut found = cgroup.map(|cgroup| self.job.user_cgroups(cgroup)).unwrap_or_default();
        found.retain(|(_, cgroup)| cgroup.is_populated());
        found
    }

    /// Signals the job's steps on every node. Returns the cgroups that are still to be signalled here.
    ///
    /// As with `sbatch --signal`, the script is spared while a step runs: its death would end the step's grace.
    pub async fn signal_steps(
        &self,
        cgroup: Option<&Arc<Cgroup>>,
        signal: Signal,
        record: Option<&Record>,
    ) -> Vec<Arc<Cgroup>> {
        let mut local = self.user_cgroups(cgroup);
        if local.iter().any(|(kind, _)| *kind == StepKind::Other) {
            local.retain(|(kind, _)| *kind == StepKind::Other);
        }
        if let Some(record) = record.filter(|_| self.job.spans_nodes()) {
            self.skip_queue();
            if self
                .execute("scancel", &[&format!("--signal={}", signal as i32), &record.name_of(&self.job)])
                .await
                .is_ok()
            {
                local.retain(|(kind, _)| *kind == StepKind::Batch);
            }
        }
        local.into_iter().map(|(_, cgroup)| cgroup).collect()
    }

    /// The record of the judged run, read afresh. There is none if someone has cancelled the job, or it has gone on to
    /// another run.
    pub async fn live_record(&self) -> Result<Record, EndCheck> {
        let mut polls = COMPLETION_POLLS.into_iter();
        loop {
            match (self.query().await, polls.next()) {
                (Controller::HasNoSuchJob, _) => return Err(EndCheck::RunIsOver),
                (Controller::Says(record), next) if record.state != "COMPLETING" || next.is_none() => {
                    let is_live = record.state != "CANCELLED" && !record.is_another_run_than(&self.job);
                    return if is_live { Ok(record) } else { Err(EndCheck::RunIsOver) };
                }
                (_, Some(seconds)) => sleep(Duration::from_secs(seconds)).await,
                (_, None) => return Err(EndCheck::SchedulerUnreachable),
            }
        }
    }

    /// How the run has ended. Slurm shows that once all of its epilogs have run.
    pub async fn final_status(&self) -> FinalStatus {
        for seconds in FINAL_STATUS_POLLS {
            sleep(jittered(Duration::from_secs(seconds))).await;
            let Controller::Says(record) = self.query().await else { break };
            if record.state != "COMPLETING" {
                let is_requeued = record.is_another_run_than(&self.job);
                return FinalStatus {
                    succeeded: (is_requeued || record.has_ended()).then(|| !is_requeued && record.state == "COMPLETED"),
                    alias: record.alias_of(&self.job),
                    is_exempt: !self.job.asked && !record.is_batch,
                };
            }
        }
        FinalStatus::default()
    }

    pub fn obstacle_to_requeue(&self, record: &Record) -> Option<String> {
        if self.job.step.is_some() {
            Some("a step cannot be requeued".into())
        } else if let Some(limit) = self.limit_reached(record, self.may_annotate(record)) {
            Some(limit)
        } else if !record.is_batch {
            Some("only a batch job can be requeued".into())
        } else {
            (!record.may_requeue).then(|| "Slurm does not requeue it (--no-requeue)".into())
        }
    }

    /// Our requeues are counted in the `AdminComment`, which follows the job to other nodes. One that is not counted
    /// there goes by Slurm's count of all restarts, so that the requeues still come to an end.
    fn limit_reached(&self, record: &Record, is_counted: bool) -> Option<String> {
        let max_requeues = self.shared.lock().config.max_requeues;
        let restarts = self.job.restarts;
        let limit = format!("it has reached the limit of {max_requeues} requeues");
        if admin_comment::own_requeues(&record.admin_comment, restarts) >= max_requeues {
            Some(limit)
        } else if !is_counted && restarts >= max_requeues {
            Some(format!("{limit} (every restart counts, since iostall cannot keep count in its AdminComment)"))
        } else if restarts >= max_requeues.saturating_add(MAX_OTHER_RESTARTS) {
            Some(format!("Slurm has restarted it {restarts} times"))
        } else {
            None
        }
    }

    /// Slurm ends the run itself, and can run the job again even if it has already exited. Returns whether it worked.
    ///
    /// `is_counted`: the verdict is in the `AdminComment`.
    pub async fn requeue(self, record: Record, is_counted: bool, suspect_node: Option<String>) -> bool {
        if !is_counted && let Some(limit) = self.limit_reached(&record, false) {
            self.note_failure("the requeue", &limit);
            return false;
        }
        let has_worked = self.end_with("scontrol", &["requeue", &record.handle]).await;
        if let Some(node) = suspect_node.filter(|_| has_worked && self.shared.lock().config.avoid_suspect_node) {
            tokio::spawn(async move { self.avoid(&node, &record).await });
        }
        has_worked
    }

    /// Whether the kill on this node leaves the job running on others. The end of the batch script ends it everywhere.
    pub fn needs_cancelling(&self, cgroup: Option<&Arc<Cgroup>>) -> bool {
        let has_script = self.user_cgroups(cgroup).iter().any(|(kind, _)| *kind == StepKind::Batch);
        !has_script && (self.job.step.is_none() || self.job.spans_nodes())
    }

    /// Returns whether it worked.
    pub async fn cancel(self, record: Record) -> bool {
        let target = record.name_of(&self.job);
        let arguments: Vec<&str> = self.job.step.map(|_| "--signal=KILL").into_iter().chain([&*target]).collect();
        let has_worked = self.end_with("scancel", &arguments).await;
        if has_worked {
            tokio::spawn(async move { self.cancel_other_components(&record).await });
        }
        has_worked
    }

    /// Each `scancel` of a heterogeneous step ends only the first component that is left, and fails once none is.
    /// Slurm 26.05 does not show which steps have components.
    async fn cancel_other_components(&self, record: &Record) {
        for _ in (0..MAX_COMPONENTS).filter(|_| self.job.step.is_some() && self.job.spans_nodes()) {
            sleep(COMPONENT_EXIT).await;
            self.skip_queue();
            if self.execute("scancel", &["--signal=KILL", &record.name_of(&self.job)]).await.is_err() {
                break;
            }
        }
    }

    async fn end_with(&self, program: &str, arguments: &[&str]) -> bool {
        self.skip_queue();
        self.execute(program, arguments)
            .await
            .map_err(|cause| self.note_failure(program, &format!("{cause:#}")))
            .is_ok()
    }
}
