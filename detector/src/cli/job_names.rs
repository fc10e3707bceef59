//! Lets a command name a job as its scheduler shows it to users.

use std::path::Path;

use detector_client::connection::{self, ClientError};
use detector_client::protocol::{RefusalKind, Reply, Request};

use super::REPLY_TIMEOUT;
use super::args::{Addressed, Command};
use crate::scheduler::slurm::job_names;

/// Replaces an alias by the job's ID, unless the daemon knows the name as it is.
pub fn resolve(socket: &Path, command: &mut Command) {
    let is_report = matches!(command, Command::Report { .. });
    let Some(name) = name_in(command) else { return };
    let is_unknown = || {
        let job = Some(name.clone());
        let request = if is_report { Request::Report { job } } else { Request::Status { job } };
        let reply = connection::call(socket, REPLY_TIMEOUT, &request);
        matches!(reply, Err(ClientError::Refused(refusal)) if refusal.kind == RefusalKind::NoJob)
    };
    // A relay asks the scheduler itself, and knows jobs that `squeue` has forgotten.
    let is_relay =
        || matches!(connection::call(socket, REPLY_TIMEOUT, &Request::Node), Ok(Reply::Node(it)) if it.relay);
    if let Some(id) =
        (job_names::is_alias(name) && !is_relay() && is_unknown()).then(|| job_names::resolve(name)).flatten()
    {
        *name = id;
    }
}

fn name_in(command: &mut Command) -> Option<&mut String> {
    match command {
        Command::Unwatch { job } => Some(job),
        Command::Status { job, .. }
        | Command::Report { job, .. }
        | Command::Stacks { job, .. }
        | Command::History { job, .. }
        | Command::Events { job, .. }
        | Command::Ping(Addressed { job })
        | Command::Resume { job: Addressed { job }, .. }
        | Command::Set { job: Addressed { job }, .. }
        | Command::Pause { job: Addressed { job }, .. } => job.as_mut(),
        _ => None,
    }
}
