//! Sends the first signal and SIGKILL, through the scheduler where the core says so.

use std::collections::BTreeMap;
use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::State;
use detector_client::text::printable;
use detector_core::{EndCheck, EndResult, JobEvent, MonotonicTime};
use nix::sys::signal::Signal;
use tokio::task::spawn_blocking;
use tokio::time::Instant;
use tracing::error;

use super::JobContext;
use crate::cgroup::{Cgroup, Version};
use crate::cluster::{Answer, Order};
use crate::daemon::message::JobResult;
use crate::daemon::metrics::ErrorKind;
use crate::scheduler::{LastCheck, Task};

/// The wait before the nodes that have not ended the job are told again.
const ORDER_SPACING: Duration = Duration::from_secs(1);

impl JobContext<'_> {
    /// Whether process 1 or this daemon has come into the job's cgroup since it was registered.
    pub fn is_protected(&mut self) -> bool {
        let check = self.job.cgroup.as_ref().map(|cgroup| self.resources.hierarchies.check_unprotected(cgroup.path()));
        let Some(Err(cause)) = check else { return false };
        error!("job {} is not killed: {cause}", printable(self.job.name()));
        self.resources.counters.error(ErrorKind::Cgroup);
        true
    }

    pub(super) fn send_signal(&mut self, signal: Signal, judged: MonotonicTime) {
        let question = self.ask_jvms();
        let is_up_to_daemons =
            self.job.scheduled.peers().is_some_and(|it| !it.scheduler_signals && !it.nodes.is_empty());
        if is_up_to_daemons || !self.decided.policy().signal_to.is_empty() {
            let send = self.signal_all_nodes(signal, false, judged);
            return self.spawn(async {
                question.await;
                send.await;
                JobResult::SignalSent
            });
        }
        self.set_may_be_frozen(true);
        let (store, victims) =
            (self.resources.store.clone(), self.job.scheduled.signal(self.job.cgroup.clone(), signal));
        self.spawn(async move {
            question.await;
            let _ = store.flush().await;
            let victims = victims.await;
            let _ = spawn_blocking(move || Cgroup::signal_all(&victims, signal)).await;
            JobResult::SignalSent
        });
    }

    pub(super) fn signal_sent(&mut self) -> JobEvent {
        self.set_may_be_frozen(false);
        JobEvent::SignalSent
    }

    pub(super) fn prepare_end(&mut self, outcome: Outcome, after_grace: bool) -> Option<JobEvent> {
        match self.job.scheduled.last_check(self.job.cgroup.as_ref(), outcome, after_grace) {
            LastCheck::Now(check) => return Some(self.last_check_done(check)),
            LastCheck::Later(check) => self.spawn(async { JobResult::LastCheck(check.await) }),
        }
        None
    }

    pub(super) fn last_check_done(&mut self, check: EndCheck) -> JobEvent {
        JobEvent::EndPrepared(if self.is_protected() { EndCheck::Protected } else { check })
    }

    pub(super) fn end(&mut self, outcome: Outcome, through_scheduler: bool, judged: MonotonicTime) {
        let command = through_scheduler.then(|| self.job.scheduled.end(outcome));
        let (here, elsewhere) = (self.kill_here(), self.end_on_other_nodes(judged));
        let ending = self.job.cgroup.clone().filter(|_| through_scheduler && self.job.scheduled.describe().ends_slowly);
        // If the question crashed the job, the scheduler could take that for its own end, and requeue nothing.
        let question = (outcome != Outcome::Requeue).then(|| self.ask_nccl());
        let (timeout, jvms) = (self.resources.config.kill_timeout.0, self.ask_jvms());
        self.spawn(async move {
            jvms.await;
            if let Some(question) = question {
                question.await;
            }
            if let Some(command) = command
                && !command.await
            {
                return JobResult::Ended(EndResult::SchedulerFailed);
            }
            if let Some(cgroup) = ending {
                let empties = move || crate::os::wait_until(timeout, || cgroup.processes().is_empty());
                if spawn_blocking(empties).await.unwrap_or(false) {
                    return JobResult::Ended(EndResult::AllDead);
                }
            }
            let (all_dead, ()) = tokio::join!(here, elsewhere);
            JobResult::Ended(if all_dead { EndResult::AllDead } else { EndResult::Survivors })
        });
    }

    /// The task returns whether all of the job's processes on this node are gone.
    fn kill_here(&mut self) -> Task<bool> {
        self.set_may_be_frozen(true);
        let (store, timeout) = (self.resources.store.clone(), self.resources.config.kill_timeout.0);
        let (cgroup, find_victims) = (self.job.cgroup.clone(), self.job.scheduled.victims());
        Box::pin(async move {
            let Some(cgroup) = cgroup else { return true };
            // Only cgroup v1 is frozen for a kill.
            if cgroup.identity().version == Version::V1Freezer {
                let _ = store.flush().await;
            }
            spawn_blocking(move || Cgroup::kill_all(|| find_victims(&cgroup), timeout)).await.unwrap_or(false)
        })
    }

    /// Does nothing if that is the scheduler's work.
    fn end_on_other_nodes(&self, judged: MonotonicTime) -> Task<()> {
        if self.job.scheduled.peers().is_none_or(|peers| peers.scheduler_ends) {
            return Box::pin(async {});
        }
        let mut left = self.other_nodes();
        let (timeout, report) = (self.resources.config.kill_timeout.0, self.reporter());
        Box::pin(async move {
            let deadline = Instant::now() + timeout;
            loop {
                let mut failed = BTreeMap::new();
                let take = |node: &str, answer: anyhow::Result<Answer>| {
                    if let Err(cause) = answer.and_then(Answer::into_signalled) {
                        failed.insert(node.to_owned(), cause);
                    }
                };
                left.order(&Order::End { judged }, deadline + ORDER_SPACING, take).await;
                left.peers.retain(|peer| failed.contains_key(&peer.name));
                let Some((node, cause)) = failed.first_key_value() else { return };
                if left.cluster.is_none() || Instant::now() + ORDER_SPACING >= deadline {
                    let note =
                        format!("it is not ended on {} of its nodes, such as {node}, because {cause:#}", failed.len());
                    return report(JobResult::SignalNote(printable(&note)));
                }
                tokio::time::sleep(ORDER_SPACING).await;
            }
        })
    }

    /// Returns how many processes there are. It does not wait until they are gone, since they may be stuck.
    pub fn kill_for_lead(&mut self) -> usize {
        self.record_leads_order("ending it now");
        let count = self.job.cgroup.as_ref().map_or(0, |it| it.processes().len());
        let kill = self.kill_here();
        self.spawn(async { JobResult::Ended(if kill.await { EndResult::AllDead } else { EndResult::Survivors }) });
        count
    }

    pub fn record_leads_order(&mut self, what: &str) {
        self.job.verdicts.is_leads_kill = true;
        let lead = printable(&self.job.lead_name().unwrap_or_else(|| "its lead".into()));
        self.record(
            State::Killing.name(),
            self.job.verdicts.cause_of_kill(),
            format!("{what}, by the verdict of {lead}"),
        );
    }

    pub(super) fn ended(&mut self, result: EndResult) -> JobEvent {
        let counts = result != EndResult::SchedulerFailed && self.job.counts_kill();
        self.resources.counters.kills[self.job.verdicts.last_reason() as usize] += u64::from(counts);
        self.job.verdicts.lethal = None;
        self.set_may_be_frozen(false);
        JobEvent::Ended(result)
    }

    /// It must be on disk before the freeze, so that a daemon that dies in between does not leave the job frozen.
    fn set_may_be_frozen(&mut self, may_be_frozen: bool) {
        self.job.registration.may_be_frozen = may_be_frozen;
        self.save();
    }
}
