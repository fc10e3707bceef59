//! Runs Slurm's own commands, within the node's rate limit. No text passes through a shell.

use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_client::text::{printable, quoted};
use tokio::time::{sleep, timeout};
use tracing::error;

use super::rate_limit::RateLimit;
use super::record::{self, Record};
use super::{SlurmConfig, SlurmJob};
use crate::os;

const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call that no kill depends on may wait for its turn, and so how long such calls can delay a kill.
const LONGEST_OPTIONAL_WAIT: Duration = Duration::from_mins(2);
const MAX_PROBLEM_CHARACTERS: usize = 200;

#[derive(Clone, Default)]
pub struct SharedRateLimit(Arc<Mutex<RateLimit>>);

impl SharedRateLimit {
    pub fn lock(&self) -> MutexGuard<'_, RateLimit> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What came of asking about a job.
#[derive(Clone, Debug, Default)]
pub enum Controller {
    #[default]
    NotAsked,
    Says(Record),
    HasNoSuchJob,
    Unknown(String),
}

pub struct Scheduler {
    pub job: SlurmJob,
    pub(super) max_requeues: u32,
    search_path: String,
    limit: SharedRateLimit,
    calls_per_minute: u32,
    longest_wait: Duration,
    on_error: Box<dyn Fn() + Send + Sync>,
}

impl Scheduler {
    pub fn new(
        job: SlurmJob,
        config: &SlurmConfig,
        limit: SharedRateLimit,
        on_error: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        Self {
            job,
            max_requeues: config.max_requeues,
            search_path: config.search_path(),
            limit,
            calls_per_minute: config.calls_per_minute.get(),
            longest_wait: Duration::MAX,
            on_error: Box::new(on_error),
        }
    }

    /// For calls that are skipped when the node has too many waiting.
    pub fn optional(self) -> Self {
        Self { longest_wait: LONGEST_OPTIONAL_WAIT, ..self }
    }

    /// Returns false if the call is to be skipped.
    pub(super) async fn wait_for_turn(&self) -> bool {
        let wait = self.limit.lock().reserve(self.calls_per_minute, self.longest_wait, os::now());
        sleep(wait.unwrap_or_default()).await;
        wait.is_some()
    }

    /// For the call that begins a kill, which must follow its confirmation at once. Later calls wait for it instead.
    pub(super) fn skip_queue(&self) {
        self.limit.lock().reserve(self.calls_per_minute, Duration::MAX, os::now());
    }

    /// The caller has had its turn.
    pub(super) async fn execute(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).env_clear().env("PATH", &self.search_path).stdin(Stdio::null()).kill_on_drop(true);
        command.envs(self.job.conf.as_ref().map(|conf| ("SLURM_CONF", conf)));
        let output = timeout(CONTROLLER_TIMEOUT, command.output()).await.context("the controller did not answer")?;
        let output = output.context("it cannot be started: set slurm.bin-dir")?;
        ensure!(output.status.success(), "{} ({})", String::from_utf8_lossy(&output.stderr).trim(), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Logs and counts a failure, and returns it as a short line.
    pub(super) fn complain(&self, program: &str, cause: &str) -> String {
        let problem = printable(&format!("{program} failed: {cause}"));
        error!("job {}: {problem}", self.job.name());
        (self.on_error)();
        problem.chars().take(MAX_PROBLEM_CHARACTERS).collect()
    }

    /// Returns whether it worked.
    pub(super) async fn run(&self, program: &str, arguments: &[&str]) -> bool {
        let complain = |cause| self.complain(&format!("{program} {}", arguments[0]), &format!("{cause:#}"));
        self.wait_for_turn().await && self.execute(program, arguments).await.map_err(complain).is_ok()
    }

    pub async fn query(&self) -> Controller {
        if let Some(problem) = self.limit.lock().recent_failure(os::now()) {
            return Controller::Unknown(problem);
        }
        if !self.wait_for_turn().await {
            return Controller::NotAsked;
        }
        let jobs = format!("--jobs={}", self.job.id);
        let output = self.execute("squeue", &[&jobs, "--noheader", "--all", "--states=all", record::FORMAT]).await;
        let output = match output.map_err(|cause| format!("{cause:#}")) {
            Err(cause) if cause.contains("Invalid job id") => Ok(None),
            output => output.map(Some).map_err(|cause| self.complain("squeue", &cause)),
        };
        self.limit.lock().note_query(output.clone().err(), os::now());
        match output {
            Ok(Some(output)) => Record::parse(self.job.id, &output).map_or_else(
                || Controller::Unknown(self.complain("squeue", &format!("cannot read its output {}", quoted(&output)))),
                Controller::Says,
            ),
            Ok(None) => Controller::HasNoSuchJob,
            Err(problem) => Controller::Unknown(problem),
        }
    }
}
