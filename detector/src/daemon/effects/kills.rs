//! Sends the first signal and SIGKILL, through the scheduler where the core says so.

use detector_client::policy::Outcome;
use detector_client::text::printable;
use nix::sys::signal::Signal;
use tokio::task::spawn_blocking;
use tracing::error;

use super::JobContext;
use crate::cgroup::{Cgroup, Version};
use crate::core::{EndCheck, EndResult, JobEvent};
use crate::daemon::message::JobResult;
use crate::daemon::metrics::ErrorKind;
use crate::scheduler::LastCheck;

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
        if !self.decided.policy().signal_to.is_empty() {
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
        self.set_may_be_frozen(true);
        let (store, timeout) = (self.resources.store.clone(), self.resources.config.kill_timeout.0);
        let (cgroup, find_victims) = (self.job.cgroup.clone(), self.job.scheduled.victims());
        let command = through_scheduler.then(|| self.job.scheduled.end(outcome));
        self.spawn(async move {
            if let Some(command) = command
                && !command.await
            {
                return JobResult::Ended(EndResult::SchedulerFailed);
            }
            let Some(cgroup) = cgroup else { return JobResult::Ended(EndResult::AllDead) };
            // Only cgroup v1 is frozen for a kill.
            if cgroup.identity().version == Version::V1Freezer {
                let _ = store.flush().await;
            }
            let all_dead = spawn_blocking(move || Cgroup::kill_all(|| find_victims(&cgroup), timeout)).await;
            JobResult::Ended(if all_dead.unwrap_or(false) { EndResult::AllDead } else { EndResult::Survivors })
        });
    }

    pub(super) fn ended(&mut self, result: EndResult) -> JobEvent {
        let counts = result != EndResult::SchedulerFailed && !self.job.is_trial;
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
