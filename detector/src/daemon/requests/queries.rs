//! Status, metrics, reports and stacks, of the jobs that the caller may see.

use std::collections::BTreeSet;

use detector_client::protocol::{JobStatus, NodeStatus, Reason, RefusalKind, Reply, SlowStart, State};
use detector_client::text::quoted;
use detector_core::{MonotonicTime, Restraint, Role, Unknown};

use super::names::{addressed, is_owner, obvious, visible};
use crate::caller::{Caller, Handled, Response};
use crate::daemon::job::RegisteredJob;
use crate::daemon::metrics::{ErrorKind, Snapshot};
use crate::daemon::privacy::Owner;
use crate::daemon::store::Selection;
use crate::daemon::supervisor::Supervisor;
use crate::evidence::Resource;
use crate::scheduler::{Description, Health};
use crate::{explain, os};

pub fn status(daemon: &mut Supervisor, caller: &Caller, name: Option<&str>) -> Handled {
    refresh(daemon);
    let Some(name) = name else {
        let jobs = statuses(daemon, caller.uid);
        // Where there are jobs, each says so itself.
        let brake = daemon.resources.brake.describe().filter(|_| jobs.is_empty());
        let notes = Vec::from_iter(brake.map(|why| format!("this node is disarmed ({why})")));
        return Ok(Response::Now(Reply::Jobs { jobs, notes }));
    };
    let status = status_of(daemon, visible(daemon, caller, name)?, caller.uid, os::now());
    Ok(Response::Now(Reply::jobs(status)))
}

pub fn here(daemon: &mut Supervisor, caller: &Caller) -> Handled {
    refresh(daemon);
    let around = addressed(daemon, caller, None)?.into_iter().filter_map(|id| daemon.jobs.get(id));
    let jobs = around
        .filter(|job| is_owner(caller, job))
        .filter_map(|job| status_of(daemon, job, if job.tenant().is_some() { 0 } else { caller.uid }, os::now()));
    Ok(Response::Now(Reply::jobs(jobs)))
}

pub fn stacks(daemon: &mut Supervisor, caller: &Caller, name: Option<&str>) -> Handled {
    refresh(daemon);
    let id = name.map_or_else(|| obvious(daemon, caller), |name| Ok(visible(daemon, caller, name)?.id))?;
    if daemon.resources.config.stack_timeout.0.is_zero() {
        return Err(RefusalKind::Denied.because("this site reads no stacks: its stack-timeout is 0"));
    }
    let now = os::now();
    let context = daemon.context(id, now).expect("the job has just been found");
    let (job, idle_seconds) = (context.job.name().to_owned(), context.decided.idle(now).as_secs_f64());
    let stacks = context.gather_stacks(context.resources.stacks_on_request.clone());
    Ok(Response::later(async move { Ok(Reply::Stacks { job, idle_seconds, stacks: stacks.await }) }))
}

pub fn snapshot(daemon: &mut Supervisor, health: Health, uid: u32) -> Snapshot {
    refresh(daemon);
    let (node, resources) = (daemon.core.node(), &daemon.resources);
    let mut counters = resources.counters.clone();
    counters.attached_time = node.probes().attached_time(os::now());
    counters.errors[ErrorKind::State as usize] += resources.store.failures();
    counters.scheduler_calls = health.calls;
    counters.scheduler_calls_skipped = health.calls_skipped;
    let decided = daemon.jobs.iter().filter_map(|job| daemon.core.job(job.id));
    Snapshot {
        node: node_status(daemon, health.problem),
        jobs: statuses(daemon, uid),
        counters,
        mounts: node.checks().mounts.iter().map(|(point, answers)| (point.display().to_string(), *answers)).collect(),
        unreadable_jobs: health.unreadable_jobs,
        lost_nodes: decided.flat_map(|job| job.lost_nodes()).collect::<BTreeSet<_>>().len(),
    }
}

/// So that a reader sees the I/O that has just happened.
fn refresh(daemon: &mut Supervisor) {
    if !daemon.core.node().has_just_scanned(os::now()) {
        daemon.scan();
    }
}

fn statuses(daemon: &Supervisor, uid: u32) -> Vec<JobStatus> {
    let (visible, now) = (daemon.jobs.with_prefix("").filter(|job| uid == 0 || uid == job.registration.uid), os::now());
    visible.filter_map(|job| status_of(daemon, job, uid, now)).collect()
}

fn status_of(daemon: &Supervisor, job: &RegisteredJob, reader: u32, now: MonotonicTime) -> Option<JobStatus> {
    let decided = daemon.core.job(job.id)?;
    let node = daemon.core.view(decided, now);
    let (longest_gap, is_follower) = (decided.longest_gap(), decided.role() == Role::Follower);
    // That a follower sees only part of the job is no restraint: its lead sees all.
    let restraint = decided.restraint(Reason::NoIo, &node).filter(|it| !is_follower || *it != Restraint::PartOfJob);
    // Until it has been measured, every job counts as busy. A verdict would wait for that.
    let is_measured = decided.work_order(now).is_some() && decided.has_measured_work();
    let restraint = restraint.filter(|it| *it != Restraint::Busy || is_measured || decided.state() == State::Stalled);
    let unknown = decided.unknown(&node).or(daemon.core.node().checks().is_late(now).then_some(Unknown::Mount));
    let Description { title, alias, partition, .. } = job.scheduled.describe();
    Some(JobStatus {
        job: job.name().to_owned(),
        name: title,
        alias,
        partition,
        slow_start: decided.slow_start().map(|(start, later)| SlowStart {
            seconds: start.as_secs_f64(),
            longest_gap_since_seconds: later.as_secs_f64(),
        }),
        state: decided.state(),
        activity: decided.activity(now),
        cgroup: job.cgroup_name(),
        uid: job.registration.uid,
        timeout_seconds: decided.timeout().as_secs_f64(),
        idle_seconds: decided.idle(now).as_secs_f64(),
        longest_gap_seconds: longest_gap.as_secs_f64(),
        gap_error_seconds: decided.persisted().totals.gap_error.as_secs_f64(),
        suggested_timeout_seconds: explain::suggested_timeout(longest_gap.max(decided.open_gap())).as_secs_f64(),
        last_io: job.last_io(&daemon.resources.table, now).map(|io| Owner(reader).view_of_io(io)),
        report_only: restraint.map(|it| daemon.resources.brake.annotate(it, decided.explain(it, &node))),
        mount: job.mount().filter(|_| decided.is_blocked()),
        waits_for_memory: decided.is_blocked() && job.details.waits_for == Some(Resource::Memory),
        unknown: unknown.map(|it| it.name().into()),
        decided_by: is_follower.then(|| job.lead_name()).flatten(),
        waits: if is_measured { job.details.work.waits.clone() } else { Vec::new() },
    })
}

pub fn node_status(daemon: &Supervisor, scheduler_problem: Option<String>) -> NodeStatus {
    let (node, coverage) = (daemon.core.node(), &daemon.resources.coverage);
    NodeStatus {
        version: env!("CARGO_PKG_VERSION").into(),
        backend: coverage.backend.to_string(),
        fallback: coverage.fallback.clone(),
        hooks: coverage.probes.clone(),
        unseen_routes: node.unseen_routes().iter().map(|route| route.name().to_owned()).collect(),
        armed: !node.is_disarmed(),
        dry_run: daemon.resources.config.dry_run,
        hooks_attached: node.probes().are_attached(),
        probe_problem: node.probes().problem().map(String::from),
        unresponsive_mounts: node.checks().mounts_down().map(|point| point.display().to_string()).collect(),
        scheduler_problem,
        brake: daemon.resources.brake.describe(),
        brake_problem: daemon.resources.brake.problem(),
        config: daemon.resources.config.hashes(),
        config_file: daemon.resources.config.file.clone(),
        relay: false,
    }
}

pub fn report(daemon: &Supervisor, caller: &Caller, name: Option<String>) -> Handled {
    let stalled = daemon.resources.journal.last_stalled(caller, name.as_deref()).map(String::from);
    let none = "none of your jobs has stalled on this node: `iostall history` lists those that have ended";
    // A report can outlast its job's events.
    let job = stalled.or(name).ok_or_else(|| RefusalKind::NoJob.because(none))?;
    let missing = format!(
        "you have no report for job {}: one is made at a verdict, and `iostall events` lists those. \
         For a job on several nodes, ask on the one that decides, which `iostall status` names, or on a login node",
        quoted(&job)
    );
    let (found, caller) = (daemon.resources.reports.find(job), caller.clone());
    Ok(Response::later(async move {
        let found =
            found.await.map_err(|cause| RefusalKind::Failed.because(format!("cannot read the report: {cause}")))?;
        let report =
            found.filter(|report| caller.may_see(report.uid)).ok_or_else(|| RefusalKind::NoJob.because(missing))?;
        Ok(Reply::Report { report: Box::new(report) })
    }))
}

pub fn history(
    daemon: &Supervisor,
    caller: &Caller,
    job: Option<String>,
    since: Option<String>,
    from: Option<u64>,
) -> Handled {
    let since = since.map(|it| it.parse()).transpose();
    let since =
        since.map_err(|cause| RefusalKind::Invalid.because(format!("since is not an RFC 3339 time: {cause}")))?;
    let page = daemon.resources.store.clone().read_history(Selection { uid: caller.uid, job, since }, from);
    Ok(Response::later(async move {
        page.await.map_err(|cause| RefusalKind::Failed.because(format!("cannot read the history: {cause}")))
    }))
}
