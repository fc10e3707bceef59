//! Users know an array's task as `5_0` and a heterogeneous job's component as `5+1`. A prolog is told only the job ID.

use std::process::{Command, Stdio};

/// The job, and `.STEP` if there is one.
pub fn split(name: &str) -> (&str, &str) {
    name.split_at(name.find('.').unwrap_or(name.len()))
}

fn is_number(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit()) && text.parse::<u32>().is_ok()
}

pub fn is_alias(name: &str) -> bool {
    split(name).0.split_once(['_', '+']).is_some_and(|(id, part)| is_number(id) && is_number(part))
}

pub fn is_id(name: &str) -> bool {
    let (job, step) = split(name);
    (is_number(job) || is_alias(job)) && step.strip_prefix('.').is_none_or(is_number)
}

/// A component's ID is the first one's plus its offset.
pub fn component_id(name: &str) -> Option<u32> {
    let (first, offset) = name.split_once('+')?;
    first.parse::<u32>().ok()?.checked_add(offset.parse().ok()?)
}

/// The name by which the daemon knows the job or step.
pub fn resolve(alias: &str) -> Option<String> {
    let (job, step) = split(alias);
    Some(format!("{}{step}", job_id(job)?))
}

fn job_id(name: &str) -> Option<u32> {
    if name.contains('+') {
        return component_id(name);
    }
    let mut squeue = Command::new("squeue");
    squeue.args([&format!("--jobs={name}"), "--noheader", "--all", "--states=all", "--Format=JobID:"]);
    str::from_utf8(&squeue.stderr(Stdio::null()).output().ok()?.stdout).ok()?.trim().parse().ok()
}
