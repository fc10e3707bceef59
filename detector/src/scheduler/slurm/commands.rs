//! Runs Slurm's own commands, within the node's rate limit. No text passes through a shell.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_client::text::{printable, quoted};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};
use tracing::error;

use super::config::SlurmConfig;
use super::job::SlurmJob;
use super::record::{self, Record};
use crate::os::{self, lock};
use crate::scheduler::rate_limit::RateLimit;
use crate::scheduler::{HostCall, Remote};

const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call that no kill depends on may wait for its turn, and so how long such calls can delay a kill.
const LONGEST_OPTIONAL_WAIT: Duration = Duration::from_mins(2);
const MAX_PROBLEM_CHARACTERS: usize = 200;

/// What all of a node's Slurm jobs share.
#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<SharedState>>);

#[derive(Default)]
pub struct SharedState {
    pub config: SlurmConfig,
    pub rate_limit: RateLimit,
    /// The run of each job that has been decided on and is not watched, so that its owner is told only once.
    pub passed_over: HashMap<u32, String>,
}

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, SharedState> {
        lock(&self.0)
    }
}

/// What came of asking about a job.
#[derive(Clone, Debug)]
pub enum Controller {
    NotAsked,
    Says(Record),
    HasNoSuchJob,
    Unknown(String),
}

/// Slurm's commands, for one job.
pub struct Commands {
    pub job: SlurmJob,
    pub shared: Shared,
    pub remote: Remote,
    longest_wait: Duration,
}

impl Commands {
    pub fn new(job: SlurmJob, shared: Shared, remote: Remote) -> Self {
        Self { job, shared, remote, longest_wait: Duration::MAX }
    }

    /// For calls that are skipped when the node has too many waiting.
    pub fn optional(self) -> Self {
        Self { longest_wait: LONGEST_OPTIONAL_WAIT, ..self }
    }

    /// For calls that are skipped unless they can be made at once.
    pub fn if_idle(self) -> Self {
        Self { longest_wait: Duration::ZERO, ..self }
    }

    /// Returns false if the call is to be skipped.
    pub async fn wait_for_turn(&self) -> bool {
        let wait = self.reserve(self.longest_wait);
        sleep(wait.unwrap_or_default()).await;
        wait.is_some()
    }

    /// For the call that begins a kill, which must follow its confirmation at once. Later calls wait for it instead.
    pub fn skip_queue(&self) {
        self.reserve(Duration::MAX);
    }

    fn reserve(&self, longest_wait: Duration) -> Option<Duration> {
        let SharedState { config, rate_limit, .. } = &mut *self.shared.lock();
        rate_limit.reserve(config.calls_per_minute.get(), longest_wait, os::now())
    }

    /// The caller must have waited for its turn, or skipped the queue.
    pub async fn execute(&self, program: &str, arguments: &[&str]) -> Result<String> {
        self.execute_with_input(program, arguments, "").await
    }

    async fn execute_with_input(&self, program: &str, arguments: &[&str], input: &str) -> Result<String> {
        let search_path = self.shared.lock().config.search_path();
        let mut command = tokio::process::Command::new(program);
        command.args(arguments).env_clear().env("PATH", search_path).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.envs(self.job.conf.as_ref().map(|conf| ("SLURM_CONF", conf)));
        let mut child = command.spawn().context("it cannot be started: set slurm.bin-dir")?;
        let finish = async {
            if let Some(mut pipe) = child.stdin.take() {
                // If it exits without reading, its status says why.
                let _ = pipe.write_all(input.as_bytes()).await;
            }
            child.wait_with_output().await
        };
        let output = timeout(CONTROLLER_TIMEOUT, finish).await.context("the controller did not answer")??;
        ensure!(output.status.success(), "{} ({})", String::from_utf8_lossy(&output.stderr).trim(), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Logs and counts a failure, and returns it as a short line.
    pub fn note_failure(&self, program: &str, cause: &str) -> String {
        let problem = printable(&format!("{program} failed: {cause}"));
        error!("job {}: {problem}", self.job.name());
        self.remote.tell(HostCall::CountError);
        problem.chars().take(MAX_PROBLEM_CHARACTERS).collect()
    }

    /// Returns whether it worked.
    pub async fn run(&self, program: &str, arguments: &[&str]) -> bool {
        let note_failure = |cause| self.note_failure(&format!("{program} {}", arguments[0]), &format!("{cause:#}"));
        self.wait_for_turn().await && self.execute(program, arguments).await.map_err(note_failure).is_ok()
    }

    /// Gives `scontrol` one command on its standard input, where no user can read it. Returns whether it worked.
    pub async fn run_privately(&self, command: &str) -> bool {
        let verb = command.split(' ').next().unwrap_or_default();
        let note_failure = |cause| self.note_failure(&format!("scontrol {verb}"), &format!("{cause:#}"));
        self.wait_for_turn().await
            && self.execute_with_input("scontrol", &[], command).await.map_err(note_failure).is_ok()
    }

    pub async fn query(&self) -> Controller {
        if let Some(problem) = self.shared.lock().rate_limit.recent_failure(os::now()) {
            return Controller::Unknown(problem);
        }
        if !self.wait_for_turn().await {
            return Controller::NotAsked;
        }
        let jobs = format!("--jobs={}", self.job.id);
        let output = self.execute("squeue", &[&jobs, "--noheader", "--all", "--states=all", record::FORMAT]).await;
        let output = match output.map_err(|cause| format!("{cause:#}")) {
            Err(cause) if cause.contains("Invalid job id") => Ok(None),
            output => output.map(Some).map_err(|cause| self.note_failure("squeue", &cause)),
        };
        self.shared.lock().rate_limit.note_query(output.clone().err(), os::now());
        match output {
            Ok(Some(output)) => Record::parse(self.job.id, &output).map_or_else(
                || {
                    Controller::Unknown(
                        self.note_failure("squeue", &format!("cannot read its output {}", quoted(&output))),
                    )
                },
                Controller::Says,
            ),
            Ok(None) => Controller::HasNoSuchJob,
            Err(problem) => Controller::Unknown(problem),
        }
    }
}
