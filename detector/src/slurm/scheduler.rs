//! Talks to the controller about one job, through Slurm's own commands. No text passes through a shell.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_client::policy::Outcome;
use detector_client::text::printable;
use nix::sys::signal::Signal;
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::job::StepKind;
use super::{SlurmConfig, SlurmJob, Spool};
use crate::cgroup::{Cgroup, Hierarchies};

const CONTROLLER_PATIENCE: Duration = Duration::from_secs(10);
/// `scontrol notify` returns before the message has reached the job's output, which a kill would close.
const NOTIFY_DELAY: Duration = Duration::from_secs(3);
const START_POLL: Duration = Duration::from_millis(500);
const COMPLETION_POLL: Duration = Duration::from_secs(1);
const COMPLETION_POLLS: u32 = 90;

/// What the controller knows of a running job.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// `123_7` for a task of an array. One task has the array's own ID, and that alone would mean all of them.
    handle: String,
    state: String,
    pub nodes: String,
    pub is_batch: bool,
    pub is_heterogeneous: bool,
    /// It is not heterogeneous, or is the first component.
    pub leads: bool,
    admin_comment: String,
}

const RECORD_FORMAT: &str =
    "--Format=JobID:|,JobArrayID:|,State:|,BatchFlag:|,HetJobID:|,NodeList:|,admin_comment:|iostall-end";

impl Record {
    fn parse(id: u32, output: &str) -> Option<Self> {
        let rows = output.split("|iostall-end\n").map(|row| row.splitn(7, '|').collect::<Vec<_>>());
        let row = rows.filter(|row| row.len() == 7).find(|row| row[0].trim() == id.to_string())?;
        let is_task = row[1].split_once('_').is_some_and(|(_, task)| task.trim().parse::<u32>().is_ok());
        let leader = row[4].trim().parse::<u32>().ok().filter(|&leader| leader != 0);
        Some(Self {
            handle: if is_task { row[1].trim().to_owned() } else { id.to_string() },
            state: row[2].trim().to_owned(),
            nodes: row[5].trim().to_owned(),
            is_batch: row[3].trim() != "0",
            is_heterogeneous: leader.is_some(),
            leads: leader.is_none_or(|leader| leader == id),
            admin_comment: if row[6] == "(null)" { String::new() } else { row[6].to_owned() },
        })
    }

    pub fn is_running(&self) -> bool {
        self.state == "RUNNING"
    }
}

pub struct Scheduler {
    pub job: SlurmJob,
    search_path: String,
    max_requeues: u32,
    on_error: Box<dyn Fn() + Send + Sync>,
}

impl Scheduler {
    pub fn new(job: SlurmJob, config: &SlurmConfig, on_error: impl Fn() + Send + Sync + 'static) -> Self {
        Self { job, search_path: config.search_path(), max_requeues: config.max_requeues, on_error: Box::new(on_error) }
    }

    async fn try_run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).env_clear().env("PATH", &self.search_path).stdin(Stdio::null()).kill_on_drop(true);
        command.envs(self.job.conf.as_ref().map(|conf| ("SLURM_CONF", conf)));
        let output = timeout(CONTROLLER_PATIENCE, command.output()).await.context("the controller did not answer")?;
        let output = output.context("it cannot be started: set slurm.bin-dir")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    async fn run(&self, program: &str, arguments: &[&str]) -> Option<String> {
        let failed = |cause: &anyhow::Error| {
            error!("{}", printable(&format!("job {}: {program} {} failed: {cause:#}", self.job.name(), arguments[0])));
            (self.on_error)();
        };
        self.try_run(program, arguments).await.inspect_err(failed).ok()
    }

    pub async fn record(&self) -> Option<Record> {
        let jobs = format!("--jobs={}", self.job.id);
        Record::parse(
            self.job.id,
            &self.run("squeue", &[&jobs, "--noheader", "--all", "--states=all", RECORD_FORMAT]).await?,
        )
    }

    fn label(&self) -> String {
        self.job.step.map_or_else(|| "iostall:".to_owned(), |step| format!("iostall: step {step}:"))
    }

    /// Reaches the batch output or the allocating srun. slurmstepd writes it, so it is not the job's progress.
    pub async fn notify(&self, text: &str) {
        self.run("scontrol", &["notify", &self.job.id.to_string(), &format!("{} {text}", self.label())]).await;
    }

    /// A message sent before the job has started would be lost.
    pub async fn notify_once_started(&self, text: &str, hierarchies: &Hierarchies, spool: &Spool) {
        while spool.read(self.job.id).is_ok_and(|spooled| spooled.is_some_and(|it| it.run == self.job.run)) {
            if self.job.has_processes(hierarchies) {
                return self.notify(text).await;
            }
            sleep(START_POLL).await;
        }
    }

    pub async fn announce_verdict(&self, message: &str, outcome: Outcome, record: Option<&Record>) {
        self.notify(message).await;
        if outcome == Outcome::Report {
            return;
        }
        let annotate = async {
            let Some(record) = record else { return };
            let kept =
                if record.admin_comment.is_empty() { String::new() } else { format!("{}; ", record.admin_comment) };
            let comment = format!("AdminComment={kept}{} {message}", self.label());
            self.run("scontrol", &["update", &format!("JobId={}", record.handle), &comment]).await;
        };
        tokio::join!(annotate, sleep(NOTIFY_DELAY));
    }

    fn user_cgroups(&self, cgroup: Option<&Arc<Cgroup>>) -> Vec<(StepKind, Arc<Cgroup>)> {
        let mut found = cgroup.map(|cgroup| self.job.user_cgroups(cgroup)).unwrap_or_default();
        found.retain(|(_, cgroup)| cgroup.is_populated());
        found
    }

    /// `JOB` or `JOB.STEP`, as `scancel` takes it.
    fn target(&self, record: &Record) -> String {
        self.job.step.map_or_else(|| record.handle.clone(), |step| format!("{}.{step}", record.handle))
    }

    /// Signals the job's steps on every node. Returns the cgroups that are still to be signalled here.
    ///
    /// As with `sbatch --signal`, the script is spared while a step runs: its death would end the step's grace.
    pub async fn signal_steps(&self, cgroup: Option<&Arc<Cgroup>>, signal: Signal) -> Vec<Arc<Cgroup>> {
        let mut local = self.user_cgroups(cgroup);
        if local.iter().any(|(kind, _)| *kind == StepKind::Other) {
            local.retain(|(kind, _)| *kind == StepKind::Other);
        }
        if !self.job.other_nodes().is_empty()
            && let Some(record) = self.record().await
            && self.try_run("scancel", &[&format!("--signal={}", signal as i32), &self.target(&record)]).await.is_ok()
        {
            local.retain(|(kind, _)| *kind == StepKind::Batch);
        }
        local.into_iter().map(|(_, cgroup)| cgroup).collect()
    }

    /// Does what the kill on this node cannot. Returns false if the job will therefore go on.
    pub async fn end(&self, cgroup: Option<&Arc<Cgroup>>, outcome: Outcome, record: Option<&Record>) -> bool {
        if outcome == Outcome::Requeue && self.requeue(record).await {
            return true;
        }
        // The end of the batch script ends the job everywhere.
        let has_script = self.user_cgroups(cgroup).iter().any(|(kind, _)| *kind == StepKind::Batch);
        match (self.job.step, record) {
            _ if has_script => true,
            (Some(_), _) if self.job.other_nodes().is_empty() => true,
            (Some(_), Some(record)) => self.run("scancel", &["--signal=KILL", &self.target(record)]).await.is_some(),
            (None, Some(record)) => self.run("scancel", &[&self.target(record)]).await.is_some(),
            (_, None) => false,
        }
    }

    /// While a job is completing, Slurm does not show why it has ended.
    async fn was_cancelled(&self) -> bool {
        for _ in 0..COMPLETION_POLLS {
            match self.record().await.map(|record| record.state).as_deref() {
                Some("COMPLETING") => sleep(COMPLETION_POLL).await,
                state => return state == Some("CANCELLED"),
            }
        }
        false
    }

    /// Returns whether Slurm ends the job, which it can run again even after that. One that someone has cancelled
    /// since the verdict stays cancelled.
    pub async fn requeue(&self, record: Option<&Record>) -> bool {
        if self.was_cancelled().await {
            return true;
        }
        let obstacle = match record {
            _ if self.job.step.is_some() => "a step cannot be requeued".to_owned(),
            _ if self.job.restarts >= self.max_requeues => {
                format!("it has reached the limit of {} requeues", self.max_requeues)
            }
            Some(record) if record.is_batch => match self.try_run("scontrol", &["requeue", &record.handle]).await {
                Ok(_) => return true,
                Err(cause) => printable(&format!("Slurm does not requeue it: {cause:#}")),
            },
            _ => "only a batch job can be requeued".to_owned(),
        };
        info!("job {} is killed instead of requeued: {obstacle}", self.job.name());
        self.notify(&format!("killing the job instead, because {obstacle}")).await;
        sleep(NOTIFY_DELAY).await;
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_task_with_the_arrays_own_id_is_named_alone() {
        let output = "8|7_0|RUNNING|1|N/A|n1|(null)|iostall-end\n7|7_1|RUNNING|1|N/A|n[1-2]|a|b\nc|iostall-end\n";
        let record = Record::parse(7, output).unwrap();
        assert_eq!((record.handle.as_str(), record.admin_comment.as_str()), ("7_1", "a|b\nc"));
        assert!(record.is_running() && record.nodes == "n[1-2]" && record.is_batch && !record.is_heterogeneous);
        assert_eq!(Record::parse(9, output), None);
        let component = Record::parse(8, "8|8|RUNNING|1|7|n1|(null)|iostall-end\n").unwrap();
        assert!(record.leads && component.is_heterogeneous && !component.leads);
    }
}
