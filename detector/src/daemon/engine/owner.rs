//! Tells a job's owner, and says why a job is only reported.

use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::Reply;
use detector_client::text::printable;

use super::Context;
use crate::core::{Restraint, Unknown};
use crate::daemon::job::Job;
use crate::os;
use crate::scheduler::slurm::{Scheduler, SlurmJob, Spool, jittered};

/// An outage ends on all nodes at once, so the messages that it held back are spread over this long.
const LONGEST_SPREAD: Duration = Duration::from_mins(1);
const OUTAGE_POLL: Duration = Duration::from_secs(10);
const MOUNTS_NAMED: usize = 4;

impl Context {
    /// The restraint's explanation, with the particulars of what is unknown.
    pub(super) fn explain(&self, job: &Job, restraint: Restraint) -> String {
        let detail = restraint.unknown().and_then(|unknown| self.particulars(job, unknown));
        restraint.explanation().to_owned() + &detail.map_or_else(String::new, |it| format!(" ({})", printable(&it)))
    }

    fn particulars(&self, job: &Job, unknown: Unknown) -> Option<String> {
        let list = |items: Vec<String>| Some(items.join(", ")).filter(|text| !text.is_empty());
        match unknown {
            Unknown::Route => list(self.unseen_routes_of(job).map(|route| route.name().into()).collect()),
            Unknown::Probes => self.probe_problem().cloned(),
            Unknown::Mount => {
                list(self.checks.unresponsive().take(MOUNTS_NAMED).map(|it| it.display().to_string()).collect())
            }
            Unknown::Processes => job.seen.problem.clone(),
            Unknown::Scheduler => job.enquiries.scheduler_problem.clone(),
            Unknown::OtherNode => job.enquiries.peer_problem.clone(),
            Unknown::NodeLost | Unknown::RemoteProcesses | Unknown::Spool => None,
        }
    }

    /// `scontrol notify` holds one of slurmd's few threads until the message has been written.
    pub(super) fn output_may_be_stuck(&self, job: &Job) -> bool {
        self.checks.has_outage() || (job.watch.is_blocked() && job.seen.output_may_be_stuck)
    }

    /// For calls that no kill depends on. `None` while the job has had its share of those.
    pub(super) fn optional_scheduler(&mut self, job: &mut Job) -> Option<Scheduler> {
        if !job.notices.back_off.allows_call(os::now()) {
            self.slurm.rate_limit.lock().skipped += 1;
            return None;
        }
        Some(self.scheduler(job.slurm()?).optional())
    }

    /// Of a Slurm job's nodes only the lead does, and it keeps the last message until it can be written.
    pub(super) fn tell_owner(&mut self, job: &mut Job, text: String, outcome: Outcome) {
        match job.slurm() {
            None => _ = job.tell_guard(Reply::Notice { text }),
            Some(slurm) if !slurm.wants_to_hear(outcome) || !slurm.is_lead() => {}
            Some(_) if self.output_may_be_stuck(job) => job.notices.held = Some(text),
            Some(_) => self.notify(job, text, Duration::ZERO),
        }
    }

    pub(super) fn send_held_notice(&mut self, job: &mut Job) {
        if job.notices.held.is_some() && !self.output_may_be_stuck(job) {
            let text = format!("while storage did not answer: {}", job.notices.held.take().unwrap_or_default());
            self.notify(job, text, jittered((job.watch.policy().timeout / 4).min(LONGEST_SPREAD)));
        }
    }

    fn notify(&mut self, job: &mut Job, text: String, delay: Duration) {
        if let Some(scheduler) = self.optional_scheduler(job) {
            self.work.spawn(async move {
                tokio::time::sleep(delay).await;
                scheduler.notify(&text).await;
            });
        }
    }

    /// For a job that is about to start, and need not be watched.
    pub(super) fn notify_once_started(&self, job: &SlurmJob, text: String) {
        let (scheduler, hierarchies) = (self.scheduler(job).optional(), self.hierarchies.clone());
        let (engine, spool) = (self.handle.clone(), Spool::beside(&self.config.socket));
        self.work.spawn(async move {
            while engine.ask(|engine| engine.context.checks.has_outage()).await {
                tokio::time::sleep(jittered(OUTAGE_POLL)).await;
            }
            if scheduler.wait_for_start(&hierarchies, &spool).await {
                scheduler.notify(&text).await;
            }
        });
    }

    /// Corrects the `AdminComment` that announced a kill.
    pub(super) fn retract_kill(&mut self, job: &mut Job, why: String) {
        if let (true, Some(slurm)) = (std::mem::take(&mut job.registration.kill_is_announced), job.slurm()) {
            let (scheduler, turn) = (self.scheduler(slurm), job.notices.comment_turn.clone());
            let task = self.work.spawn(async move {
                drop(turn.lock().await);
                scheduler.retract_kill(&why).await;
            });
            job.notices.retraction = Some(task.abort_handle());
            self.save(job);
        }
    }
}
