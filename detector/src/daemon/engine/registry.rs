//! Adds, restores and removes jobs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use detector_client::duration::LONGEST;
use detector_client::policy::SHORTEST_TIMEOUT;
use detector_client::protocol::{Reason, Refusal, RefusalKind, State};
use detector_client::text::{printable, quoted};

use super::Engine;
use crate::cgroup::{Cgroup, CgroupError};
use crate::core::{Presence, Role, Watch};
use crate::daemon::job::{Job, JobRef, Registration};
use crate::daemon::metrics::ErrorKind;
use crate::evidence::Trace;
use crate::os;
use crate::probe::{Filtering, TableError};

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

impl Engine {
    /// Starts to watch a job under a name that is free. On an error nothing has changed.
    pub(super) fn register(&mut self, registration: Registration, why: &str) -> Result<JobRef, Refusal> {
        let places = self.context.places_of(&registration);
        self.check_places(&registration.name, &places)?;
        let found = self.context.find_cgroup(&places)?;
        if found.is_none() && !registration.waits_for_cgroup() {
            return Err(CgroupError::Missing(places[0].clone()).into());
        }

        let (context, now) = (&mut self.context, os::now());
        let (policy, _) = context.policy_of(&registration);
        let presence =
            if found.as_ref().is_some_and(Cgroup::is_populated) { Presence::Active } else { Presence::Empty };
        let mut job = Box::new(Job {
            serial: context.next_serial(),
            watch: Watch::new(policy, Role::Alone, registration.memory.clone(), presence, now),
            registration,
            site_actions: Vec::new(),
            slot: context.table.allocate()?,
            filtering: Filtering::default(),
            more_targets: Vec::new(),
            places,
            cgroup: None,
            directory_watches: Vec::new(),
            trace: Some(Trace::default()),
            seen: Default::default(),
            last_ping: None,
            verdict: None,
            last_reason: None,
            last_actions: Vec::new(),
            is_trial: false,
            cannot_requeue: None,
            requeue_has_failed: false,
            cgroup_due: None,
            guard: Default::default(),
            enquiries: Default::default(),
            askers: Vec::new(),
            notices: Default::default(),
        });
        let prepared = context.configure(&mut job).and_then(|()| found.map_or(Ok(()), |it| context.bind(&mut job, it)));
        prepared.inspect_err(|_| context.table.release(job.slot))?;

        let timeout = detector_client::duration::format(job.watch.policy().timeout);
        context.journal.record(job.event("watched", why, format!("with a timeout of {timeout}")));
        context.job_count += 1;
        context.retract_kill(&mut job, "the daemon has restarted".into());
        context.changed(&mut job);
        let reference = job.reference();
        self.places.extend(job.places.iter().map(|place| (place.clone(), reference.name.clone())));
        self.jobs.insert(reference.name.clone(), job);
        self.track(&reference, false);
        Ok(reference)
    }

    pub(super) fn check_places(&self, name: &str, places: &[PathBuf]) -> Result<(), Refusal> {
        for place in places {
            if let Some(other) = self.places.get(place).filter(|other| *other != name) {
                let (place, other) = (printable(&place.to_string_lossy()), quoted(other));
                return Err(RefusalKind::Invalid
                    .because(format!("{place} is already watched as job {other}: unwatch that first")));
            }
        }
        Ok(())
    }

    /// The jobs whose cgroup is this one or above it, innermost first.
    pub(super) fn jobs_around<'a>(&'a self, cgroup: &'a Path) -> impl Iterator<Item = &'a Job> {
        cgroup.ancestors().filter_map(|path| self.jobs.get(self.places.get(path)?)).map(|job| &**job)
    }

    pub(super) fn restore(&mut self, mut registration: Registration) {
        // No stored figure may overflow a deadline, or the daemon would abort at every start.
        registration.library_timeout = registration.library_timeout.map(|it| it.clamp(SHORTEST_TIMEOUT, LONGEST));
        registration.memory.longest_gap = registration.memory.longest_gap.min(LONGEST);
        let found = self.context.find_cgroup(&self.context.places_of(&registration)).ok().flatten();
        let is_same = found.as_ref().is_some_and(|found| Some(found.identity()) == registration.cgroup);
        let ending = if registration.boot_id != self.context.boot_id {
            Some(("node-rebooted", "the node has rebooted".into()))
        } else if !is_same && !registration.waits_for_cgroup() {
            Some(("cgroup-removed", "its cgroup went while the daemon was down".into()))
        } else {
            if let (true, Some(cgroup)) = (std::mem::take(&mut registration.may_be_frozen) && is_same, found) {
                super::kills::victims(&registration, &Arc::new(cgroup)).iter().for_each(|it| it.set_frozen(false));
            }
            self.register(registration.clone(), "daemon-restarted").err().map(|refusal| {
                self.context.counters.error(ErrorKind::State);
                ("not-restored", format!("it cannot be watched again: {refusal}"))
            })
        };
        if let Some((reason, why)) = ending {
            self.context.journal.record(registration.ended(reason, &why));
            self.context.store.remove_job(&registration.name);
        }
    }

    pub(super) fn remove(&mut self, name: &str, reason: &str, why: &str) -> Option<Box<Job>> {
        let mut job = self.jobs.remove(name)?;
        let (context, now) = (&mut self.context, os::now());
        // A scheduler can remove the cgroup before the kill has reported back.
        if job.watch.state() == State::Killing && !job.cgroup.as_ref().is_some_and(|cgroup| cgroup.is_populated()) {
            let reason = job.last_reason.unwrap_or(Reason::NoIo);
            context.counters.kills[reason as usize] += u64::from(!job.is_trial);
            context.journal.record(job.event(State::Killed.name(), reason.name(), "its processes are gone".into()));
        }
        // The job has made its checkpoint and exited within the grace time.
        if let Some(slurm) =
            job.slurm().filter(|_| job.watch.awaits_requeue() && job.cannot_requeue.is_none() && reason == "epilog")
        {
            let scheduler = context.scheduler(slurm);
            context.work.spawn(async move {
                let Some(record) = scheduler.record_after_grace().await? else { return Ok(()) };
                scheduler.requeue(&record).await
            });
        }
        if job.watch.state() == State::Stalled {
            context.retract_kill(&mut job, "the job ended before it was signalled".into());
        }
        job.watch.finish(&context.table.observe(job.slot), now);
        job.registration.memory = job.watch.memory().clone();
        context.journal.record(match job.is_trial {
            true => job.event("ended", "trial", "it was the trial of `iostall doctor`".into()),
            false => job.registration.ended(reason, why),
        });

        for place in &job.places {
            self.places.remove(place);
        }
        context.unbind(&mut job);
        context.table.release(job.slot);
        context.store.remove_job(name);
        context.job_count -= 1;
        if self.jobs.is_empty() {
            context.scan_by(now);
        }
        Some(job)
    }
}
