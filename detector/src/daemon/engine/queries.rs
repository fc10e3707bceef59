//! Status, metrics and reports, of the jobs that the caller may see.

use super::scan::SHORTEST_SCAN_SPACING;
use super::{Context, Engine};
use crate::core::{MonotonicTime, Node, Restraint, Role, Unknown};
use crate::daemon::job::Job;
use crate::daemon::server::{Caller, Response};
use crate::evidence::Resource;
use crate::scheduler::slurm::SlurmJob;
use crate::{explain, os};
use detector_client::protocol::{JobStatus, NodeStatus, Reason, Refusal, RefusalKind, Reply};
use detector_client::text::quoted;

use super::requests::{Handled, no_such_job};
use crate::daemon::metrics::{ErrorKind, Snapshot};

const RUN_STATUS_STAYS_FRESH: std::time::Duration = std::time::Duration::from_millis(800);

impl Engine {
    pub(super) fn status(&mut self, caller: &Caller, name: Option<String>) -> Handled {
        self.refresh();
        if let Some(run) = name.as_ref().and_then(|name| self.own_run(caller, name).ok()) {
            // Its guard goes by this status to tell whether to give up on what the command left running.
            self.update(&run, |job, context| {
                let stale = os::now() - RUN_STATUS_STAYS_FRESH;
                context.check_node(stale);
                if job.watch.sampled_at() < stale {
                    job.watch.request_sample();
                }
            });
        }
        let jobs = match name {
            Some(name) => self.statuses([self.visible(caller, &name)?].into_iter(), caller.uid),
            None => self.statuses(self.jobs.values().map(|job| &**job), caller.uid),
        };
        Ok(Response::Now(Reply::Jobs { jobs }))
    }

    pub(super) fn statuses<'a>(&self, jobs: impl Iterator<Item = &'a Job>, uid: u32) -> Vec<JobStatus> {
        let now = os::now();
        let node = self.context.node(now);
        jobs.filter(|job| job.is_visible_to(uid)).map(|job| self.context.status_of(job, &node, now)).collect()
    }

    pub(super) fn visible(&self, caller: &Caller, name: &str) -> Result<&Job, Refusal> {
        self.jobs
            .get(name)
            .map(|job| &**job)
            .filter(|job| job.is_visible_to(caller.uid))
            .ok_or_else(|| no_such_job(name))
    }

    pub fn snapshot(&mut self, uid: u32) -> Snapshot {
        self.refresh();
        let (context, now) = (&self.context, os::now());
        let mut counters = context.counters.clone();
        counters.attached_time = context.hooks.attached_time(now);
        counters.errors[ErrorKind::State as usize] += context.store.failures();
        let limit = context.slurm.rate_limit.lock();
        (counters.scheduler_calls, counters.scheduler_calls_skipped) = (limit.made, limit.skipped);
        drop(limit);
        let lost: std::collections::BTreeSet<&str> = self.jobs.values().flat_map(|job| job.enquiries.lost()).collect();
        Snapshot {
            node: context.node_status(),
            jobs: self.statuses(self.jobs.values().map(|job| &**job), uid),
            counters,
            mounts: context
                .checks
                .mounts
                .iter()
                .map(|(point, answers)| (point.display().to_string(), *answers))
                .collect(),
            unreadable_jobs: context.slurm.unreadable.len(),
            lost_nodes: lost.len(),
        }
    }

    /// So that a reader sees the I/O that has just happened.
    fn refresh(&mut self) {
        if os::now().since(self.context.last_scan) >= SHORTEST_SCAN_SPACING {
            self.scan();
        }
    }
}

impl Context {
    fn status_of(&self, job: &Job, node: &Node, now: MonotonicTime) -> JobStatus {
        let (watch, node) = (&job.watch, self.node_for(job, node));
        let (longest_gap, is_follower) = (watch.memory().longest_gap, watch.role() == Role::Follower);
        // That a follower sees only part of the job is no restraint: its lead sees all.
        let restraint =
            watch.restraint_of_verdict(Reason::NoIo, &node).filter(|it| !is_follower || *it != Restraint::PartOfJob);
        JobStatus {
            job: job.name().to_owned(),
            state: watch.state(),
            cgroup: job.cgroup_name(),
            uid: job.registration.uid,
            timeout_seconds: watch.timeout().as_secs_f64(),
            idle_seconds: watch.idle(now).as_secs_f64(),
            longest_gap_seconds: longest_gap.as_secs_f64(),
            suggested_timeout_seconds: explain::suggested_timeout(longest_gap.max(watch.open_gap(now))).as_secs_f64(),
            last_io: job.last_io(&self.table, now),
            report_only: restraint.map(|restraint| self.explain(job, restraint)),
            mount: job.mount().filter(|_| watch.is_blocked()),
            waits_for_memory: watch.is_blocked() && job.seen.resource == Some(Resource::Memory),
            unknown: watch
                .unknown(&node)
                .or(self.checks.is_late(now).then_some(Unknown::Mount))
                .map(|it| it.name().into()),
            decided_by: job.slurm().filter(|_| is_follower).and_then(SlurmJob::lead),
        }
    }

    pub(super) fn node_status(&self) -> NodeStatus {
        NodeStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            backend: self.coverage.backend.to_string(),
            fallback: self.coverage.fallback.clone(),
            hooks: self.coverage.hooks.clone(),
            unseen_routes: self.unseen_routes().map(|route| route.name().to_owned()).collect(),
            armed: !self.disarmed,
            dry_run: self.config.dry_run,
            hooks_attached: self.hooks.seeing_since.is_some(),
            probe_problem: self.probe_problem().cloned(),
            unresponsive_mounts: self.checks.unresponsive().map(|point| point.display().to_string()).collect(),
            scheduler_problem: self.slurm.rate_limit.lock().problem.clone(),
        }
    }

    pub(super) fn find_report(&self, uid: u32, job: String) -> Response {
        let (in_memory, store) = (self.reports.iter().find(|report| report.job == job).cloned(), self.store.clone());
        let missing = format!(
            "you have no report for job {}: one is made at a verdict, and `iostall events` lists those",
            quoted(&job)
        );
        Response::later(async move {
            let found = match in_memory {
                Some(report) => Some(report),
                None => {
                    let read = tokio::task::spawn_blocking(move || store.read_report(&job))
                        .await
                        .map_err(Into::into)
                        .flatten();
                    read.map_err(|cause| RefusalKind::Failed.because(format!("cannot read the report: {cause}")))?
                }
            };
            let report = found
                .filter(|report| uid == 0 || uid == report.uid)
                .ok_or_else(|| RefusalKind::NoJob.because(missing))?;
            Ok(Reply::Report { report: Box::new(report) })
        })
    }
}
