//! Users know an array's task as `5_0` and a heterogeneous job's component as `5+1`. A prolog is told only the job ID.

use std::path::Path;
use std::process::{Command as Process, Stdio};

use detector_client::connection::{self, ClientError};
use detector_client::protocol::{RefusalKind, Request};

use super::PATIENCE;
use super::args::{Addressed, Command};

/// Replaces such a name by the job's ID, unless the daemon knows it as it is.
pub fn resolve(socket: &Path, command: &mut Command) {
    let is_report = matches!(command, Command::Report { .. });
    let Some(name) = name_in(command) else { return };
    let is_unknown = || {
        let job = name.clone();
        let request = if is_report { Request::Report { job } } else { Request::Status { job: Some(job) } };
        let reply = connection::call(socket, PATIENCE, &request);
        matches!(reply, Err(ClientError::Refused(refusal)) if refusal.kind == RefusalKind::NoJob)
    };
    let (job, step) = name.split_at(name.find('.').unwrap_or(name.len()));
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_slurms = job.split_once(['_', '+']).is_some_and(|(id, part)| is_number(id) && is_number(part));
    if let Some(id) = (is_slurms && is_unknown()).then(|| job_id(job)).flatten() {
        *name = format!("{id}{step}");
    }
}

fn name_in(command: &mut Command) -> Option<&mut String> {
    match command {
        Command::Report { job, .. } | Command::Unwatch { job } => Some(job),
        Command::Status { job, .. }
        | Command::Events { job, .. }
        | Command::Ping(Addressed { job })
        | Command::Resume(Addressed { job })
        | Command::Set { job: Addressed { job }, .. }
        | Command::Pause { job: Addressed { job }, .. } => job.as_mut(),
        _ => None,
    }
}

fn job_id(name: &str) -> Option<u32> {
    // A component's ID is the first one's plus its offset.
    if let Some((first, offset)) = name.split_once('+') {
        return first.parse::<u32>().ok()?.checked_add(offset.parse().ok()?);
    }
    let mut squeue = Process::new("squeue");
    squeue.args([&format!("--jobs={name}"), "--noheader", "--all", "--states=all", "--Format=JobID:"]);
    str::from_utf8(&squeue.stderr(Stdio::null()).output().ok()?.stdout).ok()?.trim().parse().ok()
}
