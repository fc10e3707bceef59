//! Users know an array's task as `5_0` and a heterogeneous job's component as `5+1`. A prolog is told only the job ID.

use std::process::{Command, Stdio};

/// The job, and `.STEP` if there is one.
fn split(name: &str) -> (&str, &str) {
    name.split_at(name.find('.').unwrap_or(name.len()))
}

pub fn is_alias(name: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    split(name).0.split_once(['_', '+']).is_some_and(|(id, part)| is_number(id) && is_number(part))
}

/// The name by which the daemon knows the job or step.
pub fn resolve(alias: &str) -> Option<String> {
    let (job, step) = split(alias);
    Some(format!("{}{step}", job_id(job)?))
}

fn job_id(name: &str) -> Option<u32> {
    // A component's ID is the first one's plus its offset.
    if let Some((first, offset)) = name.split_once('+') {
        return first.parse::<u32>().ok()?.checked_add(offset.parse().ok()?);
    }
    let mut squeue = Command::new("squeue");
    squeue.args([&format!("--jobs={name}"), "--noheader", "--all", "--states=all", "--Format=JobID:"]);
    str::from_utf8(&squeue.stderr(Stdio::null()).output().ok()?.stdout).ok()?.trim().parse().ok()
}
