//! Which job a request means.

use std::collections::BTreeSet;

use detector_client::protocol::{Refusal, RefusalKind, State};
use detector_client::text::{printable, quoted};
use detector_core::JobId;

use crate::caller::{Caller, TENANT, no_such_job};
use crate::daemon::job::RegisteredJob;
use crate::daemon::supervisor::Supervisor;

const JOBS_LISTED: usize = 8;

/// By its ID, or else by the name that its owner gave it.
pub fn visible<'a>(daemon: &'a Supervisor, caller: &Caller, name: &str) -> Result<&'a RegisteredJob, Refusal> {
    if let Some(job) = daemon.jobs.named(name).filter(|job| caller.may_see(job.registration.uid)) {
        return Ok(job);
    }
    let has_title = |job: &RegisteredJob| job.scheduled.describe().title.as_deref() == Some(name);
    the_one(daemon, caller, has_title, &format!("several jobs are called {}", quoted(name)))?
        .ok_or_else(|| no_such_job(name))
}

/// For a job that the caller is in, or may see.
pub fn is_owner(caller: &Caller, job: &RegisteredJob) -> bool {
    caller.may_see(job.registration.uid) || (caller.uid == TENANT && job.tenant().is_some())
}

/// The one that the caller is in, or else the caller's only one.
pub fn obvious(daemon: &Supervisor, caller: &Caller) -> Result<JobId, Refusal> {
    let is_visible = |id: &JobId| daemon.jobs.get(*id).is_some_and(|job| is_owner(caller, job));
    if let Some(id) = addressed(daemon, caller, None).unwrap_or_default().into_iter().find(is_visible) {
        return Ok(id);
    }
    let only = the_one(daemon, caller, |_| true, "you have several jobs on this node")?;
    only.map(|job| job.id).ok_or_else(|| RefusalKind::NoJob.because("you have no job on this node"))
}

fn the_one<'a>(
    daemon: &'a Supervisor,
    caller: &Caller,
    is_meant: impl Fn(&RegisteredJob) -> bool,
    if_several: &str,
) -> Result<Option<&'a RegisteredJob>, Refusal> {
    let mut meant = daemon.jobs.iter().filter(|job| caller.may_see(job.registration.uid) && is_meant(job));
    match meant.by_ref().take(JOBS_LISTED).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [job] => Ok(Some(job)),
        ref several => {
            let ids = printable(&several.iter().map(|job| job.name()).collect::<Vec<_>>().join(", "));
            let more = if meant.next().is_some() { ", ..." } else { "" };
            Err(RefusalKind::Invalid.because(format!("{if_several}: name one of {ids}{more}")))
        }
    }
}

pub fn guarded(daemon: &Supervisor, caller: &Caller, name: &str) -> Result<JobId, Refusal> {
    let job = daemon.jobs.named(name).filter(|job| caller.may_see(job.registration.uid) && job.has_guard());
    job.map(|job| job.id).ok_or_else(|| no_such_job(name))
}

/// The named job, or else all that the caller is in, innermost first. Never empty.
pub fn addressed(daemon: &Supervisor, caller: &Caller, name: Option<&str>) -> Result<Vec<JobId>, Refusal> {
    if let Some(name) = name {
        return Ok(vec![visible(daemon, caller, name)?.id]);
    }
    let cgroups = daemon.resources.hierarchies.of_process(caller.pid)?;
    let jobs: Vec<JobId> = cgroups.iter().flat_map(|cgroup| daemon.jobs.around(cgroup)).map(|job| job.id).collect();
    if jobs.is_empty() {
        let advice = match caller.uid {
            TENANT => "this container is not watched: only a pod's ordinary containers are, if it or the site asks",
            _ => "this process is not in a watched job: run this inside one, or name one with --job",
        };
        return Err(RefusalKind::NoJob.because(advice));
    }
    Ok(jobs)
}

/// The caller's other jobs around this one, and with `inside` those in it. A kill of any of them would hit it too.
pub fn relatives(daemon: &Supervisor, caller: &Caller, id: JobId, inside: bool) -> BTreeSet<JobId> {
    let paths = || daemon.jobs.get(id).into_iter().flat_map(|job| &job.cgroup_candidates);
    let around = paths().flat_map(|path| daemon.jobs.around(path));
    let below =
        paths().filter(|_| inside).flat_map(|path| daemon.jobs.below(path)).filter_map(|it| daemon.jobs.get(it));
    around.chain(below).filter(|job| job.id != id && caller.may_see(job.registration.uid)).map(|job| job.id).collect()
}

/// The daemon's side of a job that a request has just found, and the core's.
pub fn both_sides(daemon: &Supervisor, id: JobId) -> (&RegisteredJob, detector_core::JobView<'_>) {
    daemon.jobs.get(id).zip(daemon.core.job(id)).expect("none of these requests removes a job")
}

/// The caller's own among `jobs`. Never empty.
pub fn changeable(daemon: &Supervisor, caller: &Caller, mut jobs: Vec<JobId>) -> Result<Vec<JobId>, Refusal> {
    jobs.retain(|&id| is_owner(caller, both_sides(daemon, id).0));
    if jobs.is_empty() {
        return Err(
            RefusalKind::Denied.because("this job belongs to another user: root names the owner with `watch --uid`")
        );
    }
    if jobs.iter().any(|&id| both_sides(daemon, id).1.state() == State::Killing) {
        return Err(
            RefusalKind::Denied.because("it is too late: the job is being ended, and `iostall report` says why")
        );
    }
    Ok(jobs)
}
