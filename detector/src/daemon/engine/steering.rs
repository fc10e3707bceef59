//! The requests with which an owner steers a job, from inside it or by its name.

use detector_client::duration;
use detector_client::policy::{Key, SHORTEST_TIMEOUT, Settings, SettingsError};
use detector_client::protocol::{LastIo, Refusal, RefusalKind, Reply};

use super::requests::{Handled, no_such_job};
use super::{Context, Engine};
use crate::daemon::job::{Job, JobRef, Registration};
use crate::daemon::server::{Caller, Response};
use crate::{os, process};

impl Engine {
    /// The named job, or else all that the caller is in, innermost first.
    fn addressed(&self, caller: &Caller, name: Option<String>) -> Result<Vec<&Job>, Refusal> {
        if let Some(name) = name {
            return Ok(vec![self.visible(caller, &name)?]);
        }
        let cgroups = self.context.hierarchies.of_process(caller.pid)?;
        let names = cgroups.iter().flat_map(|cgroup| self.jobs_around(cgroup)).map(Job::name);
        let jobs: Vec<&Job> = names.filter_map(|name| self.jobs.get(name)).map(|job| &**job).collect();
        if jobs.is_empty() {
            return Err(RefusalKind::NoJob
                .because("this process is not in a watched job: run this inside one, or name one with --job"));
        }
        Ok(jobs)
    }

    fn changeable(caller: &Caller, mut jobs: Vec<&Job>) -> Result<Vec<JobRef>, Refusal> {
        jobs.retain(|job| job.is_visible_to(caller.uid));
        if jobs.is_empty() {
            return Err(RefusalKind::Denied
                .because("this job belongs to another user: root names the owner with `watch --uid`"));
        }
        if jobs.iter().any(|job| job.watch.is_signalled()) {
            return Err(
                RefusalKind::Denied.because("it is too late: the job is being ended, and `iostall report` says why")
            );
        }
        Ok(jobs.into_iter().map(Job::reference).collect())
    }

    /// Any process in a job may ping it, since it could as well do I/O.
    pub(super) fn ping(&mut self, caller: &Caller, name: Option<String>) -> Handled {
        let jobs: Vec<JobRef> = self.addressed(caller, name)?.into_iter().map(Job::reference).collect();
        let comm = process::process_name(caller.pid).unwrap_or_default();
        let mut notes = Vec::new();
        for job in jobs {
            self.update(&job, |job, context| {
                context.step(job);
                let now = os::now();
                if job.watch.ping(now) {
                    job.last_ping = Some((
                        now,
                        LastIo { source: "ping".into(), pid: caller.pid, comm: comm.clone(), seconds_ago: 0.0 },
                    ));
                } else {
                    notes.push("this job's count leaves out ping, so it had no effect".into());
                }
            });
        }
        Ok(Response::Now(Reply::Done { notes }))
    }

    fn innermost(&mut self, caller: &Caller, name: Option<String>) -> Result<(&mut Job, &mut Context), Refusal> {
        let job = Self::changeable(caller, self.addressed(caller, name)?)?.swap_remove(0);
        self.job_mut(&job).ok_or_else(|| no_such_job(&job.name))
    }

    pub(super) fn set(&mut self, caller: &Caller, name: Option<String>, settings: &Settings) -> Handled {
        let (job, context) = self.innermost(caller, name)?;
        if settings.has(Key::Action) && !job.is_run() && caller.uid != 0 {
            return Err(RefusalKind::Denied.because(SettingsError::ActionWithoutProcess));
        }
        let mut updated = job.registration.clone();
        updated.settings.update(settings);
        updated.library_timeout = updated.library_timeout.filter(|_| !settings.has(Key::Timeout));
        context.amend_for(caller, job, updated)?;
        Ok(context.once_stored(context.notes_on(job)))
    }

    pub(super) fn pause(&mut self, caller: &Caller, name: Option<String>, seconds: f64) -> Handled {
        let length = duration::from_seconds(seconds)
            .ok_or_else(|| RefusalKind::Invalid.because("a pause lasts from 0 to 365 days"))?;
        if caller.uid != 0 {
            self.context.config.limits.check_pause(length)?;
        }
        let addressed = self.addressed(caller, name)?;
        let (around, own) = (addressed.len(), Self::changeable(caller, addressed)?);
        for job in &own {
            self.update(job, |job, _| job.watch.pause(os::now() + length, os::now()));
        }
        let note = "an enclosing job belongs to another user, and is not paused: only I/O or `iostall ping` holds it";
        Ok(self.context.once_stored((own.len() < around).then(|| note.into()).into_iter().collect()))
    }

    pub(super) fn resume(&mut self, caller: &Caller, name: Option<String>) -> Handled {
        for job in Self::changeable(caller, self.addressed(caller, name)?)? {
            self.update(&job, |job, _| job.watch.resume(os::now()));
        }
        Ok(self.context.once_stored(Vec::new()))
    }

    pub(super) fn library_timeout(&mut self, caller: &Caller, seconds: Option<f64>) -> Handled {
        let timeout = match seconds {
            None => self.addressed(caller, None)?[0].watch.policy().timeout,
            Some(seconds) => {
                let asked = duration::from_seconds(seconds).filter(|asked| !asked.is_zero());
                let asked =
                    asked.ok_or_else(|| RefusalKind::Invalid.because("a timeout lasts from 100ms to 365 days"))?;
                let (job, context) = self.innermost(caller, None)?;
                let updated =
                    Registration { library_timeout: Some(asked.max(SHORTEST_TIMEOUT)), ..job.registration.clone() };
                context.amend_for(caller, job, updated)?;
                job.watch.policy().timeout
            }
        };
        Ok(Response::Now(Reply::Timeout { seconds: timeout.as_secs_f64() }))
    }
}
