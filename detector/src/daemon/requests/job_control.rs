//! The requests by which an owner controls the watch on a job, from inside it or by its name.

use std::time::Duration;

use detector_client::duration;
use detector_client::policy::{Key, SHORTEST_TIMEOUT, Settings, SettingsError, Source};
use detector_client::protocol::{LastIo, Refusal, RefusalKind, Reply, State};

use super::{once_stored, visible};
use crate::caller::{Caller, Handled, Response};
use crate::core::{self, JobEvent, JobId};
use crate::daemon::job::Job;
use crate::daemon::registration::Registration;
use crate::daemon::supervisor::Supervisor;
use crate::scheduler::Host;
use crate::{os, process};

/// Any process in a job may ping it, since it could as well do I/O.
pub fn ping(daemon: &mut Supervisor, caller: &Caller, name: Option<&str>) -> Handled {
    let comm = process::process_name(caller.pid).unwrap_or_default();
    let mut notes = Vec::new();
    for id in addressed(daemon, caller, name)? {
        if !both_sides(daemon, id).1.policy().count.contains(Source::Ping) {
            notes.push("this job's count leaves out ping, so it had no effect".into());
        } else if let Some(job) = daemon.jobs.get_mut(id) {
            let ping =
                LastIo { source: "ping".into(), file: None, pid: caller.pid, comm: comm.clone(), seconds_ago: 0.0 };
            job.last_ping = Some((os::now(), ping));
        }
        daemon.dispatch_for(id, JobEvent::Pinged);
    }
    Ok(Response::Now(Reply::Done { notes }))
}

pub fn set(daemon: &mut Supervisor, caller: &Caller, name: Option<&str>, settings: &Settings) -> Handled {
    let id = changeable(daemon, caller, addressed(daemon, caller, name)?)?[0];
    let (job, _) = both_sides(daemon, id);
    if settings.has(Key::Action) && !job.has_guard() && caller.uid != 0 {
        return Err(RefusalKind::Denied.because(SettingsError::ActionWithoutProcess));
    }
    let name = job.name().to_owned();
    amend_within_limits(daemon, caller, id, |registration| {
        registration.settings.update(settings);
        registration.library_timeout.take_if(|_| settings.has(Key::Timeout));
    })?;
    Ok(once_stored(daemon, daemon.notes_on(&name)))
}

pub fn pause(daemon: &mut Supervisor, caller: &Caller, name: Option<&str>, seconds: f64) -> Handled {
    let length = duration::from_seconds(seconds)
        .ok_or_else(|| RefusalKind::Invalid.because("a pause lasts from 0 to 365 days"))?;
    if caller.uid != 0 {
        daemon.resources.config.limits.check_pause(length)?;
    }
    let addressed = addressed(daemon, caller, name)?;
    let (around, own) = (addressed.len(), changeable(daemon, caller, addressed)?);
    own.iter().for_each(|&id| daemon.dispatch_for(id, JobEvent::Paused { until: os::now() + length }));
    let note = "an enclosing job belongs to another user, and is not paused: only I/O or `iostall ping` holds it";
    Ok(once_stored(daemon, Vec::from_iter((own.len() < around).then(|| note.into()))))
}

pub fn resume(daemon: &mut Supervisor, caller: &Caller, name: Option<&str>) -> Handled {
    for id in changeable(daemon, caller, addressed(daemon, caller, name)?)? {
        daemon.dispatch_for(id, JobEvent::Resumed);
    }
    Ok(once_stored(daemon, Vec::new()))
}

/// Sets the timeout if `seconds` is given, and replies with the one in force.
pub fn library_timeout(daemon: &mut Supervisor, caller: &Caller, seconds: Option<f64>) -> Handled {
    let invalid = || RefusalKind::Invalid.because("a timeout lasts from 100ms to 365 days");
    let parse = |seconds| duration::from_seconds(seconds).filter(|it| !it.is_zero()).ok_or_else(invalid);
    let asked: Option<Duration> = seconds.map(parse).transpose()?;
    let mut jobs = addressed(daemon, caller, None)?;
    if let Some(asked) = asked {
        jobs = changeable(daemon, caller, jobs)?;
        amend_within_limits(daemon, caller, jobs[0], |it| it.library_timeout = Some(asked.max(SHORTEST_TIMEOUT)))?;
    }
    Ok(Response::Now(Reply::Timeout { seconds: both_sides(daemon, jobs[0]).1.policy().timeout.as_secs_f64() }))
}

/// The named job, or else all that the caller is in, innermost first. Never empty.
fn addressed(daemon: &Supervisor, caller: &Caller, name: Option<&str>) -> Result<Vec<JobId>, Refusal> {
    if let Some(name) = name {
        return Ok(vec![visible(daemon, caller, name)?.id]);
    }
    let cgroups = daemon.resources.hierarchies.of_process(caller.pid)?;
    let jobs: Vec<JobId> = cgroups.iter().flat_map(|cgroup| daemon.jobs.around(cgroup)).map(|job| job.id).collect();
    if jobs.is_empty() {
        let advice = "this process is not in a watched job: run this inside one, or name one with --job";
        return Err(RefusalKind::NoJob.because(advice));
    }
    Ok(jobs)
}

/// The caller's own among `jobs`. Never empty.
fn changeable(daemon: &Supervisor, caller: &Caller, mut jobs: Vec<JobId>) -> Result<Vec<JobId>, Refusal> {
    jobs.retain(|&id| caller.may_see(both_sides(daemon, id).0.registration.uid));
    if jobs.is_empty() {
        return Err(
            RefusalKind::Denied.because("this job belongs to another user: root names the owner with `watch --uid`")
        );
    }
    if jobs.iter().any(|&id| both_sides(daemon, id).1.state() == State::Killing) {
        return Err(
            RefusalKind::Denied.because("it is too late: the job is being ended, and `iostall report` says why")
        );
    }
    Ok(jobs)
}

fn amend_within_limits(
    daemon: &mut Supervisor,
    caller: &Caller,
    id: JobId,
    change: impl Fn(&mut Registration),
) -> Result<(), Refusal> {
    if caller.uid != 0 {
        let ((job, decided), config) = (both_sides(daemon, id), &daemon.resources.config);
        let mut changed = job.registration.clone();
        change(&mut changed);
        let wanted = changed.policy(&*job.scheduled, config.site_policy());
        config.limits.check_policy(decided.policy(), &wanted, job.scheduled.is_imposed(&config.limits))?;
    }
    daemon.amend(id, change)
}

fn both_sides(daemon: &Supervisor, id: JobId) -> (&Job, &core::Job) {
    daemon.jobs.get(id).zip(daemon.core.job(id)).expect("none of these requests removes a job")
}
