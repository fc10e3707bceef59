//! Status, metrics and reports, of the jobs that the caller may see.

use super::scan::SHORTEST_SCAN_SPACING;
use super::{Context, Engine};
use crate::daemon::front::{Caller, Response};
use crate::daemon::job::Job;
use crate::os;
use detector_client::protocol::{JobStatus, Refusal, RefusalKind, Reply};
use detector_client::text::quoted;

use super::requests::{Handled, no_such_job};
use crate::daemon::metrics::{ErrorKind, Snapshot};
use detector_client::protocol::NodeStatus;

impl Engine {
    pub(super) fn status(&mut self, caller: &Caller, name: Option<String>) -> Handled {
        self.refresh();
        let jobs = match name {
            Some(name) => self.statuses([self.visible(caller, &name)?].into_iter(), caller.uid),
            None => self.statuses(self.jobs.values().map(|job| &**job), caller.uid),
        };
        Ok(Response::Now(Reply::Jobs { jobs }))
    }

    pub(super) fn statuses<'a>(&self, jobs: impl Iterator<Item = &'a Job>, uid: u32) -> Vec<JobStatus> {
        let now = os::now();
        let node = self.context.node(now);
        jobs.filter(|job| job.is_visible_to(uid)).map(|job| job.status(&self.context.table, &node, now)).collect()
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
        let lost: std::collections::BTreeSet<&str> = self.jobs.values().flat_map(|job| job.enquiries.lost()).collect();
        Snapshot {
            node: context.node_status(),
            jobs: self.statuses(self.jobs.values().map(|job| &**job), uid),
            counters,
            hooks_failing: context.hooks.failing,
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
    pub(super) fn node_status(&self) -> NodeStatus {
        NodeStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            backend: self.coverage.backend.to_string(),
            fallback: self.coverage.fallback.clone(),
            hooks: self.coverage.hooks.clone(),
            unseen_routes: self.unseen_routes().map(String::from).collect(),
            armed: !self.disarmed,
            dry_run: self.config.dry_run,
            hooks_attached: self.hooks.seeing_since.is_some(),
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
