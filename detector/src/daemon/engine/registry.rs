//! Adds and removes jobs, gives them their policy, and keeps each tied to its cgroup.

use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use detector_client::policy::{Outcome, Policy};
use detector_client::protocol::{Reason, Refusal, RefusalKind, State};
use detector_client::text::{printable, quoted};
use nix::sys::inotify::InotifyEvent;
use tracing::error;

use super::{Context, Engine};
use crate::cgroup::{Cgroup, CgroupError};
use crate::daemon::job::{Job, JobRef, Origin, Registration};
use crate::daemon::metrics::ErrorKind;
use crate::inspect::Trace;
use crate::os;
use crate::probe::{Filtering, MAX_FILTERS, TableError};
use crate::watchdog::{Presence, Restraint, Role, Watch};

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
            evidence: None,
            mount: None,
            last_ping: None,
            verdict: None,
            last_reason: None,
            guard: Default::default(),
            enquiries: Default::default(),
            askers: Vec::new(),
        });
        let prepared = context.configure(&mut job).and_then(|()| found.map_or(Ok(()), |it| context.bind(&mut job, it)));
        prepared.inspect_err(|_| context.table.release(job.slot))?;

        let timeout = detector_client::duration::format(job.watch.policy().timeout);
        context.journal.record(job.event("watched", why, format!("with a timeout of {timeout}")));
        context.job_count += 1;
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
        let found = self.context.find_cgroup(&self.context.places_of(&registration)).ok().flatten();
        let is_same = found.as_ref().is_some_and(|found| Some(found.identity()) == registration.cgroup);
        let ending = if registration.boot_id != self.context.boot_id {
            Some(("node-rebooted", "the node has rebooted".into()))
        } else if !is_same && !registration.waits_for_cgroup() {
            Some(("cgroup-removed", "its cgroup went while the daemon was down".into()))
        } else {
            if let (true, Some(cgroup)) = (std::mem::take(&mut registration.may_be_frozen) && is_same, found) {
                super::verdicts::victims(&registration, &Arc::new(cgroup)).iter().for_each(|it| it.set_frozen(false));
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
            let reason = job.last_reason.unwrap_or(Reason::NoIo).name();
            context.journal.record(job.event(State::Killed.name(), reason, "its processes are gone".into()));
        }
        // The job has made its checkpoint and exited within the grace time.
        if let Some(slurm) = job.slurm().filter(|_| job.watch.awaits_requeue() && reason == "epilog") {
            let (scheduler, record) = (context.scheduler(slurm), job.enquiries.record.clone());
            context.work.spawn(async move { scheduler.requeue(record.as_ref()).await });
        }
        job.watch.finish(&context.table.observe(job.slot), now);
        job.registration.memory = job.watch.memory().clone();
        context.journal.record(job.registration.ended(reason, why));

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

    pub(in crate::daemon) fn cgroups_changed(&mut self, events: &[InotifyEvent]) {
        for event in events {
            let Some(changed) = self.context.tracker.changed_path(event) else { continue };
            let below = self.places.range::<Path, _>((Bound::Included(changed.as_path()), Bound::Unbounded));
            let names = below.take_while(|(place, _)| place.starts_with(&changed)).map(|(_, name)| name);
            let affected: Vec<JobRef> = names.filter_map(|name| Some(self.jobs.get(name)?.reference())).collect();
            affected.iter().for_each(|job| self.track(job, true));
        }
    }

    /// Brings a job up to date with the cgroup tree. `stirred`: a cgroup of its may have come and gone unseen.
    pub(super) fn track(&mut self, reference: &JobRef, stirred: bool) {
        let Some((job, context)) = self.job_mut(reference) else { return };
        let was_bound = job.cgroup.is_some();
        if job.directory_watches.is_empty() || !was_bound || stirred {
            // Watch first and look then, so that no change falls between the two.
            job.directory_watches = job.places.iter().filter_map(|place| context.tracker.watch_above(place)).collect();
        }
        if job.cgroup.as_ref().is_some_and(|cgroup| cgroup.exists()) {
            return;
        }
        if !job.registration.waits_for_cgroup() || job.is_finished_step(os::now()) {
            self.remove(&reference.name, "cgroup-removed", "its cgroup is gone");
            return;
        }

        // A verdict was on the cgroup that has gone, and not on one that takes its name.
        if was_bound && job.slurm().is_none() && !job.watch.is_being_killed() {
            job.verdict = None;
            job.watch.drop_verdict(os::now());
        }
        context.unbind(job);
        let found = context.find_cgroup(&job.places);
        let bound = found.and_then(|found| found.map_or(Ok(()), |cgroup| context.bind(job, cgroup)));
        if let Err(refusal) = bound {
            error!("job {} is not watched: {refusal}", printable(job.name()));
            context.counters.error(ErrorKind::Cgroup);
        }
        if stirred || was_bound || job.cgroup.is_some() {
            job.watch.missed_something(os::now());
            context.changed(job);
        }
    }
}

impl Context {
    fn places_of(&self, registration: &Registration) -> Vec<PathBuf> {
        match &registration.origin {
            Origin::Watch { path, .. } | Origin::Run { path } => vec![path.clone()],
            Origin::Slurm(job) => job.places(&self.hierarchies),
        }
    }

    fn find_cgroup(&self, places: &[PathBuf]) -> Result<Option<Cgroup>, Refusal> {
        let mut opened = places.iter().map(|place| self.hierarchies.open(place));
        Ok(opened.find(|opened| !matches!(opened, Err(CgroupError::Missing(_)))).transpose()?)
    }

    fn bind(&mut self, job: &mut Job, cgroup: Cgroup) -> Result<(), Refusal> {
        self.table.bind(cgroup.identity(), job.slot)?;
        job.registration.cgroup = Some(cgroup.identity());
        job.cgroup = Some(Arc::new(cgroup));
        Ok(())
    }

    fn unbind(&mut self, job: &mut Job) {
        if let Some(Err(cause)) = job.cgroup.take().map(|cgroup| self.table.unbind(cgroup.identity())) {
            error!("{cause}");
            self.counters.error(ErrorKind::Hooks);
        }
    }

    /// The site's policy for a job, before the job's own settings.
    pub(super) fn base_policy(&self, origin: &Origin) -> Policy {
        match origin {
            Origin::Slurm(job) => self.config.slurm.policy_for(job, self.config.site_policy()),
            _ => self.config.site_policy(),
        }
    }

    /// The job's policy, and the site's actions, which a job cannot replace.
    pub(super) fn policy_of(&self, registration: &Registration) -> (Policy, Vec<String>) {
        let mut base = self.base_policy(&registration.origin);
        let site_actions = std::mem::take(&mut base.action);
        let mut policy = base.with(&registration.settings);
        if let Some(asked) = registration.library_timeout {
            // A program written for io-watchdog expects no kill, so it may not bring one nearer.
            let kills = policy.on_stall != Outcome::Report || policy.on_blocked != Outcome::Report;
            policy.timeout = if kills { policy.timeout.max(asked) } else { asked };
        }
        (policy, site_actions)
    }

    fn configure(&mut self, job: &mut Job) -> Result<(), Refusal> {
        let (policy, site_actions) = self.policy_of(&job.registration);
        if policy.target != job.watch.policy().target {
            job.more_targets.clear();
        }
        // Users' own runs get half of the filters at most.
        let reserve = if job.is_run() && job.registration.uid != 0 { MAX_FILTERS / 2 } else { 0 };
        job.filtering = self.table.configure(job.slot, &policy, &job.more_targets, reserve)?;
        job.site_actions = site_actions;
        let role = job.slurm().map_or(Role::Alone, |slurm| slurm.role(policy.scope, self.cluster.is_some()));
        job.watch.set_role(role, os::now());
        job.watch.set_policy(policy, os::now());
        Ok(())
    }

    /// Puts the job's registration into force. On an error the old policy stays.
    pub(super) fn apply_policy(&mut self, job: &mut Job) -> Result<(), Refusal> {
        let before = job.watch.policy().clone();
        self.configure(job)?;
        if *job.watch.policy() != before {
            self.changed(job);
        }
        Ok(())
    }

    pub(super) fn changed(&mut self, job: &mut Job) {
        let now = os::now();
        self.save(job);
        self.hooks.wake(now);
        self.scan_by(now + (job.watch.policy().timeout / 10).min(std::time::Duration::from_secs(1)));
        self.step(job);
    }

    /// What someone who registers or changes a job should know and might not expect.
    pub(super) fn notes_on(&self, job: &Job) -> Vec<String> {
        let (policy, mut notes) = (job.watch.policy(), Vec::new());
        let restraint = job.watch.restraint(Reason::NoIo, &self.node(os::now()));
        if let Some(restraint) = restraint.filter(|it| !matches!(it, Restraint::Policy | Restraint::TargetUnmatched)) {
            notes.push(format!("a stall will only be reported, because {}", restraint.explanation()));
        }
        if policy.on_stall == Outcome::Requeue && job.slurm().is_none() {
            notes.push("only a Slurm batch job can be requeued, so a stall will kill this one".into());
        }
        notes
    }
}
