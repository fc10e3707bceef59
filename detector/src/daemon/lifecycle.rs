//! Adds, changes and removes jobs, and keeps each tied to its cgroup, which may come and go.

use std::path::PathBuf;
use std::sync::Arc;

use detector_client::duration;
use detector_client::protocol::{self, Refusal, RefusalKind, State};
use detector_client::text::printable;
use detector_core::{
    CgroupLifetime, Effect, EndCause, Event, FinalState, JobEffect, JobEvent, JobId, JobSpec, Presence, Role,
};
use nix::sys::inotify::InotifyEvent;
use tracing::error;

use super::job::RegisteredJob;
use super::metrics::ErrorKind;
use super::registration::Registration;
use super::resources::Resources;
use super::supervisor::Supervisor;
use crate::cgroup::{Cgroup, CgroupError};
use crate::evidence::content::Content;
use crate::explain::Gap;
use crate::os;
use crate::probe::TableError;
use crate::scheduler::ScheduledJob;

impl From<CgroupError> for Refusal {
    fn from(error: CgroupError) -> Self {
        if matches!(error, CgroupError::Io { .. }) { RefusalKind::Failed } else { RefusalKind::Invalid }.because(error)
    }
}

impl From<TableError> for Refusal {
    fn from(error: TableError) -> Self {
        if matches!(error, TableError::Map(_)) { RefusalKind::Failed } else { RefusalKind::Limit }.because(error)
    }
}

/// Whether the job can be watched while it has no cgroup.
pub fn waits_for_cgroup(scheduled: &dyn ScheduledJob) -> bool {
    scheduled.profile().cgroup != CgroupLifetime::EndsJob
}

impl Supervisor {
    /// Starts to watch a job whose name is free. On an error nothing has changed.
    pub fn register(
        &mut self,
        mut registration: Registration,
        scheduled: Box<dyn ScheduledJob>,
        reason: &str,
        is_starting: bool,
    ) -> Result<(), Refusal> {
        let (candidates, found) = self.locate(&registration.name, &*scheduled)?;
        // A user of the node whose UID a pod happens to have is not its owner.
        if scheduled.describe().tenant.is_some() {
            registration.uid = 0;
        }
        let outer = candidates.iter().find_map(|path| self.jobs.around(path).next());
        registration.within = outer.map(|job| job.name().to_owned()).or(registration.within);
        let (resources, now) = (&mut self.resources, os::now());
        // Prometheus sees no increase in a series whose first sample is above zero.
        resources.counters.partition(scheduled.describe().partition);
        let spec = JobSpec {
            policy: registration.policy(&*scheduled, &resources.config),
            profile: scheduled.profile(),
            persisted: registration.persisted.clone(),
            presence: if found.as_ref().is_some_and(Cgroup::is_populated) { Presence::Active } else { Presence::Empty },
            has_cgroup: found.is_some(),
            had_cgroup: registration.cgroup.is_some(),
            is_starting,
        };
        let (id, table) = (JobId(resources.next_number()), &mut resources.table);
        let slot = table.allocate()?;
        let content = Content::new(table.tap(slot), &resources.listener, now);
        let mut job = RegisteredJob::new(id, registration, scheduled, slot, content, candidates);
        let is_counted =
            job.set_filter(&spec.policy, table).and_then(|()| found.map_or(Ok(()), |it| job.bind(it, table)));
        is_counted.inspect_err(|_| table.release(job.slot))?;

        let stamps = job.stamps(table, now);
        let timeout = duration::format(spec.policy.timeout);
        resources.journal.record(job.event("watched", reason, format!("with a timeout of {timeout}")));
        job.retract_kill("the daemon has restarted");
        self.jobs.insert(job);
        let effects = self.decide(Event::Watch { job: id, spec: Box::new(spec), stamps }, now);
        self.perform(effects, now);
        self.track(id, false);
        Ok(())
    }

    /// Where the job's cgroup may appear, and the cgroup if it is there. Refuses a job that cannot be watched there.
    pub fn locate(&self, name: &str, scheduled: &dyn ScheduledJob) -> Result<(Vec<PathBuf>, Option<Cgroup>), Refusal> {
        let candidates = scheduled.cgroup_candidates(&self.resources.hierarchies);
        self.jobs.check_free(name, &candidates)?;
        let found = self.resources.find_cgroup(&candidates)?;
        if found.is_none() && !waits_for_cgroup(scheduled) {
            return Err(CgroupError::Missing(candidates.first().cloned().unwrap_or_default()).into());
        }
        Ok((candidates, found))
    }

    pub fn restore(&mut self, mut registration: Registration, scheduled: Box<dyn ScheduledJob>) {
        registration.persisted.repair();
        registration.interrupted |= registration.persisted.first_process.is_some();
        let found =
            self.resources.find_cgroup(&scheduled.cgroup_candidates(&self.resources.hierarchies)).ok().flatten();
        let same_cgroup = found.filter(|found| Some(found.identity()) == registration.cgroup);
        let title = scheduled.describe().title;
        let (cause, why) = if registration.boot_id != self.resources.boot_id {
            (EndCause::NodeRebooted, "the node has rebooted")
        } else if same_cgroup.is_none() && !waits_for_cgroup(&*scheduled) {
            (EndCause::CgroupRemoved, "its cgroup went while the daemon was down")
        } else {
            if let (true, Some(cgroup)) = (std::mem::take(&mut registration.may_be_frozen), same_cgroup) {
                for it in scheduled.victims()(&Arc::new(cgroup)).iter() {
                    it.set_frozen(false);
                }
            }
            if let Err(refusal) = self.register(registration.clone(), scheduled, "daemon-restarted", false) {
                self.resources.counters.error(ErrorKind::State);
                let why = format!("it cannot be watched again: {refusal}");
                self.forget(&registration, title, EndCause::NotRestored, &why);
            } else if let Some(id) = self.jobs.named(&registration.name).map(|job| job.id)
                && self.core.job(id).is_some_and(|job| matches!(job.role(), Role::Lead | Role::Scheduled))
            {
                // A follower may have asked while this node was down.
                super::requests::share_policy(self, id, None);
            }
            return;
        };
        self.resources.keep_record(&registration, &*scheduled, cause, None, None);
        self.forget(&registration, title, cause, why);
    }

    fn forget(&mut self, registration: &Registration, title: Option<String>, cause: EndCause, why: &str) {
        let totals = &registration.persisted.totals;
        let gap = Gap { length: totals.longest_gap, error: totals.gap_error };
        let event = registration.ended(cause.name(), cause, why, gap, None);
        self.resources.journal.record(protocol::Event { name: title, ..event });
        self.resources.store.remove_job(&registration.name);
    }

    /// For a stored job that no scheduler recognises, such as one from a later release.
    pub fn set_aside(&mut self, registration: &Registration) {
        self.resources.store.set_aside_job(&registration.name, "no scheduler recognises its origin");
        self.resources.counters.error(ErrorKind::State);
    }

    /// Changes a job's registration, or on an error leaves it as it was.
    pub fn amend(&mut self, id: JobId, change: impl FnOnce(&mut Registration)) -> Result<(), Refusal> {
        // The stamps so far were made under the old policy.
        self.dispatch_for(id, JobEvent::Refresh);
        let Some(job) = self.jobs.get_mut(id) else { return Ok(()) };
        let before = job.registration.clone();
        change(&mut job.registration);
        if job.registration == before {
            return Ok(());
        }
        let applied = self.apply_policy(id);
        if let Some(job) = self.jobs.get_mut(id) {
            match applied {
                Ok(()) => job.save(&self.resources.store),
                Err(_) => job.registration = before,
            }
        }
        applied
    }

    /// Works out the job's policy anew, and puts it into force. On an error the old policy stays.
    pub fn apply_policy(&mut self, id: JobId) -> Result<(), Refusal> {
        let Some((job, decided)) = self.jobs.get_mut(id).zip(self.core.job(id)) else { return Ok(()) };
        let policy = job.registration.policy(&*job.scheduled, &self.resources.config);
        let outdated = (policy.target != decided.policy().target).then(|| std::mem::take(&mut job.found.more_targets));
        if let Err(refusal) = job.set_filter(&policy, &mut self.resources.table) {
            job.found.more_targets.extend(outdated.into_iter().flatten());
            return Err(refusal);
        }
        self.dispatch_for(id, JobEvent::PolicyChanged(Box::new(policy)));
        Ok(())
    }

    /// `cause` and `why` go into the job's last event.
    pub fn remove(&mut self, id: JobId, cause: EndCause, why: &str) -> Option<(Registration, Box<dyn ScheduledJob>)> {
        let (mut job, now) = (self.jobs.remove(id)?, os::now());
        let stamps = job.stamps(&mut self.resources.table, now);
        for effect in self.decide(Event::Unwatch { job: id, stamps }, now) {
            if let Effect::Job(_, JobEffect::Unwatched(last)) = effect {
                self.resources.record_end(&mut job, *last, cause, why);
            }
        }
        self.resources.unbind(&mut job);
        self.resources.table.release(job.slot);
        self.resources.store.remove_job(job.name());
        Some((job.registration, job.scheduled))
    }

    pub fn cgroups_changed(&mut self, changes: &[InotifyEvent]) {
        for change in changes {
            let affected = self.resources.tracker.changed_path(change).map(|path| self.jobs.below(&path));
            for id in affected.into_iter().flatten() {
                self.track(id, true);
            }
        }
    }

    /// Brings a job up to date with the cgroup tree. `tree_changed`: a cgroup of its may have come and gone unseen.
    pub fn track(&mut self, id: JobId, tree_changed: bool) {
        let Some((job, decided)) = self.jobs.get_mut(id).zip(self.core.job(id)) else { return };
        let (resources, had_cgroup) = (&mut self.resources, job.cgroup.is_some());
        if job.directory_watches.is_empty() || !had_cgroup || tree_changed {
            // Add the inotify watches before looking, so that a cgroup created in between is not missed.
            job.directory_watches =
                job.cgroup_candidates.iter().filter_map(|it| resources.tracker.watch_above(it)).collect();
        }
        if job.cgroup.as_ref().is_some_and(|cgroup| cgroup.exists()) {
            return;
        }
        if decided.ends_without_cgroup(os::now()) {
            self.remove(id, EndCause::CgroupRemoved, "its cgroup is gone");
            return;
        }

        resources.unbind(job);
        let found = resources.find_cgroup(&job.cgroup_candidates);
        if let Err(refusal) = found.and_then(|found| found.map_or(Ok(()), |it| job.bind(it, &mut resources.table))) {
            error!("job {} is not watched: {refusal}", printable(job.name()));
            resources.counters.error(ErrorKind::Cgroup);
        }
        let present = job.cgroup.is_some();
        if tree_changed || had_cgroup || present {
            self.dispatch_for(id, JobEvent::CgroupChanged { lost: had_cgroup, present });
        }
    }
}

impl Resources {
    fn find_cgroup(&self, candidates: &[PathBuf]) -> Result<Option<Cgroup>, Refusal> {
        let mut opened = candidates.iter().map(|path| self.hierarchies.open(path));
        Ok(opened.find(|opened| !matches!(opened, Err(CgroupError::Missing(_)))).transpose()?)
    }

    fn unbind(&mut self, job: &mut RegisteredJob) {
        if let Some(Err(cause)) = job.cgroup.take().map(|cgroup| self.table.unbind(cgroup.identity())) {
            error!("{cause}");
            self.counters.error(ErrorKind::Probes);
        }
    }

    fn record_end(&mut self, job: &mut RegisteredJob, last: FinalState, cause: EndCause, why: &str) {
        // A scheduler can remove the cgroup before the kill has reported back.
        if last.state == State::Killing && !job.cgroup.as_ref().is_some_and(|cgroup| cgroup.is_populated()) {
            self.counters.kills[job.verdicts.last_reason() as usize] += u64::from(job.counts_kill());
            let message = "its processes are gone".into();
            self.journal.record(job.event(State::Killed.name(), job.verdicts.cause_of_kill(), message));
        }
        job.scheduled.unwatched(cause, &last);
        if last.state == State::Stalled {
            job.retract_kill("the job ended before it was signalled");
        }
        job.registration.persisted = last.persisted;
        let event = if job.registration.is_trial {
            job.event("ended", "trial", "it was the trial of `iostall doctor`".into())
        } else {
            let killed = match last.state {
                State::Killing | State::Killed => Some(State::Killed),
                State::Unkillable => Some(State::Unkillable),
                _ => None,
            };
            let gap = Gap { length: last.longest_gap, error: last.closing.if_healthy.totals.gap_error };
            if cause != EndCause::Moved {
                self.keep_record(&job.registration, &*job.scheduled, cause, killed, Some(last.closing));
            }
            let end = killed.map_or(cause.name(), State::name);
            let event = job.registration.ended(end, cause, why, gap, Some(os::now()));
            protocol::Event { name: job.scheduled.describe().title, ..event }
        };
        self.journal.record(event);
    }
}
