//! Sends the first signal and SIGKILL, through the scheduler where the core says so.

use std::collections::BTreeMap;
use std::time::Duration;

use detector_client::policy::Outcome;
use detector_client::protocol::State;
use detector_client::text::printable;
use nix::sys::signal::Signal;
use tokio::task::spawn_blocking;
use tokio::time::Instant;
use tracing::error;

use super::JobContext;
use crate::cgroup::{Cgroup, Version};
use crate::cluster::{self, Order};
use crate::core::{EndCheck, EndResult, JobEvent};
use crate::daemon::message::JobResult;
use crate::daemon::metrics::ErrorKind;
use crate::scheduler::{LastCheck, Task};

/// The wait before the nodes that have not ended the job are told again.
const ORDER_SPACING: Duration = Duration::from_secs(1);

impl JobContext<'_> {
    /// Whether process 1 or this daemon has come into the job's cgroup since it was registered.
    pub(super) fn is_protected(&mut self) -> bool {
        let check = self.job.cgroup.as_ref().map(|cgroup| self.resources.hierarchies.check_unprotected(cgroup.path()));
        let Some(Err(cause)) = check else { return false };
        error!("job {} is not killed: {cause}", printable(self.job.name()));
        self.resources.counters.error(ErrorKind::Cgroup);
        true
    }

    pub(super) fn send_signal(&mut self, signal: Signal) {
        let is_up_to_daemons =
            self.job.scheduled.peers().is_some_and(|it| !it.scheduler_signals && !it.nodes.is_empty());
        if is_up_to_daemons || !self.decided.policy().signal_to.is_empty() {
            let send = self.signal_all_nodes(signal, false);
            return self.spawn(async {
                send.await;
                JobResult::SignalSent
            });
        }
        self.set_may_be_frozen(true);
        let (store, victims) =
            (self.resources.store.clone(), self.job.scheduled.signal(self.job.cgroup.clone(), signal));
        self.spawn(async move {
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

    pub(super) fn end(&mut self, outcome: Outcome, through_scheduler: bool) {
        let command = through_scheduler.then(|| self.job.scheduled.end(outcome));
        let (here, elsewhere) = (self.kill_here(), self.end_on_other_nodes());
        let ending = self.job.cgroup.clone().filter(|_| through_scheduler && self.job.scheduled.ends_slowly());
        let timeout = self.resources.config.kill_timeout.0;
        self.spawn(async move {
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
    fn end_on_other_nodes(&self) -> Task<()> {
        let peers = self.job.scheduled.peers().filter(|peers| !peers.scheduler_ends);
        let (mut left, cluster) = (peers.map(|peers| peers.nodes).unwrap_or_default(), self.resources.cluster.clone());
        let (timeout, report) = (self.resources.config.kill_timeout.0, self.reporter());
        Box::pin(async move {
            let (deadline, mut why) = (Instant::now() + timeout, "this site has no [cluster] table".to_owned());
            while let Some(cluster) = cluster.as_ref().filter(|_| !left.is_empty() && Instant::now() < deadline) {
                let mut failed = BTreeMap::new();
                let take = |node: &str, outcome: anyhow::Result<_>| {
                    failed.extend(outcome.err().map(|it| (node.to_owned(), it)))
                };
                cluster.order(left.clone(), &Order::End, deadline + ORDER_SPACING, take).await;
                left.retain(|peer| failed.contains_key(&peer.name));
                if let Some(first) = left.first() {
                    why = format!("{:#}", failed[&first.name]);
                    tokio::time::sleep(ORDER_SPACING).await;
                }
            }
            if let Some(first) = left.first() {
                let note =
                    format!("it is not ended on {} of its nodes, such as {}, because {why}", left.len(), first.name);
                report(JobResult::SignalNote(printable(&note)));
            }
        })
    }

    /// The lead gets its answer before the processes are gone, since they may be stuck.
    pub(super) fn end_for_lead(&mut self) -> Task<cluster::Outcome> {
        let policy = self.decided.policy();
        let only_reports = [policy.on_stall, policy.on_blocked, policy.repeat_outcome()] == [Outcome::Report; 3];
        if only_reports || !self.may_obey() {
            return Box::pin(async { cluster::Outcome::refused("it is disarmed, or may only report the job") });
        }
        let lead = printable(&self.job.scheduled.lead().unwrap_or_else(|| "its lead".into()));
        self.record(State::Killing.name(), "lead", format!("ending it now, by the verdict of {lead}"));
        let (kill, signalled) = (self.kill_here(), Some(self.job.cgroup.as_ref().map_or(0, |it| it.processes().len())));
        self.spawn(async { JobResult::EndedForLead { all_dead: kill.await } });
        Box::pin(async move { cluster::Outcome { signalled, ..cluster::Outcome::default() } })
    }

    pub(super) fn ended_for_lead(&mut self, all_dead: bool) {
        self.set_may_be_frozen(false);
        if !all_dead {
            self.record(State::Unkillable.name(), "lead", "processes outlived SIGKILL".into());
        }
    }

    pub(super) fn ended(&mut self, result: EndResult) -> JobEvent {
        let counts = result != EndResult::SchedulerFailed && !self.job.registration.is_trial;
        self.resources.counters.kills[self.job.verdicts.last_reason() as usize] += u64::from(counts);
        self.set_may_be_frozen(false);
        JobEvent::Ended(result)
    }

    /// It must be on disk before the freeze, so that a daemon that dies in between does not leave the job frozen.
    fn set_may_be_frozen(&mut self, may_be_frozen: bool) {
        self.job.registration.may_be_frozen = may_be_frozen;
        self.save();
    }
}
