//! The programs by which a scheduler tells a job's owner and ends the job: `iostall watch --notify` and `--end`.

use std::sync::Arc;
use std::time::Duration;

use detector_client::protocol::{Refusal, RefusalKind};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::actions::{self, RunAs};
use crate::scheduler::{HostCall, Remote, Task};

const MAX_PROGRAM_BYTES: usize = 4096;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hooks {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notify: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<String>,
}

impl Hooks {
    pub fn check(&self) -> Result<(), Refusal> {
        for (flag, program) in [("notify", &self.notify), ("end", &self.end)] {
            let Some(program) = program else { continue };
            // An empty command line would succeed, and pass for the end of the job.
            if program.trim().is_empty() || program.len() > MAX_PROGRAM_BYTES || program.contains('\0') {
                let advice = format!("{flag}: give a program or a command line, of 1 to {MAX_PROGRAM_BYTES} bytes");
                return Err(RefusalKind::Invalid.because(advice));
            }
            let checked = actions::check_program(program, &RunAs::Site);
            checked.map_err(|cause| RefusalKind::Invalid.because(format!("{flag}: {cause}")))?;
        }
        Ok(())
    }
}

/// Runs one job's programs, one at a time, so that its owner gets the messages in order.
pub struct Runner {
    pub remote: Remote,
    pub timeout: Duration,
    pub turn: Arc<Mutex<()>>,
}

impl Runner {
    /// The task returns whether the program worked.
    pub fn run(&self, program: String, job: String, mut variables: Vec<(&'static str, String)>) -> Task<bool> {
        let (remote, timeout, turn) = (self.remote.clone(), self.timeout, self.turn.clone());
        variables.push(("IOSTALL_JOB", job.clone()));
        Box::pin(async move {
            let _turn = turn.lock().await;
            let run = move || actions::log(&job, &mut actions::run_program(&program, &variables, timeout));
            let worked = spawn_blocking(run).await.unwrap_or(false);
            if !worked {
                remote.tell(HostCall::CountError);
            }
            worked
        })
    }
}
