//! Keeps each job tied to its cgroup, which may come and go.

use super::{Context, Engine};
use crate::cgroup::{Cgroup, CgroupError};
use crate::daemon::job::{Job, JobRef, Origin, Registration};
use crate::daemon::metrics::ErrorKind;
use crate::os;
use detector_client::protocol::Refusal;
use detector_client::text::printable;
use nix::sys::inotify::InotifyEvent;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tracing::error;

impl Engine {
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
        if was_bound && job.slurm().is_none() && !job.watch.sigkill_is_sent() {
            job.verdict = None;
            context.table.forget_target(job.slot);
            job.watch.lose_cgroup(os::now());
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
    pub(super) fn places_of(&self, registration: &Registration) -> Vec<PathBuf> {
        match &registration.origin {
            Origin::Watch { path, .. } | Origin::Run { path } => vec![path.clone()],
            Origin::Slurm(job) => job.places(&self.hierarchies),
        }
    }

    pub(super) fn find_cgroup(&self, places: &[PathBuf]) -> Result<Option<Cgroup>, Refusal> {
        let mut opened = places.iter().map(|place| self.hierarchies.open(place));
        Ok(opened.find(|opened| !matches!(opened, Err(CgroupError::Missing(_)))).transpose()?)
    }

    pub(super) fn bind(&mut self, job: &mut Job, cgroup: Cgroup) -> Result<(), Refusal> {
        self.table.bind(cgroup.identity(), job.slot)?;
        job.registration.cgroup = Some(cgroup.identity());
        job.cgroup = Some(Arc::new(cgroup));
        Ok(())
    }

    pub(super) fn unbind(&mut self, job: &mut Job) {
        if let Some(Err(cause)) = job.cgroup.take().map(|cgroup| self.table.unbind(cgroup.identity())) {
            error!("{cause}");
            self.counters.error(ErrorKind::Hooks);
        }
    }
}
