//! The requests by which an owner controls the watch on a job, from inside it or by its name.

use std::time::Duration;

use detector_client::duration;
use detector_client::policy::{Key, SHORTEST_TIMEOUT, Settings, Source};
use detector_client::protocol::{LastIo, Length, Refusal, RefusalKind, Reply, State};
use detector_client::text::quoted;

use super::names::{addressed, both_sides, relatives};
use super::{not_stored, once_stored, other_nodes};
use crate::caller::{Caller, Handled, Response};
use crate::core::{JobEvent, JobId, MonotonicTime};
use crate::daemon::pauses::name_for_relatives;
use crate::daemon::registration::Registration;
use crate::daemon::supervisor::Supervisor;
use crate::scheduler::Host;
use crate::{os, process};

/// Any process in a job may ping it, since it could as well do I/O.
pub fn ping(daemon: &mut Supervisor, caller: &Caller, name: Option<&str>) -> Handled {
    let comm = process::process_name(caller.pid).unwrap_or_default();
    let (mut jobs, mut notes) = (addressed(daemon, caller, name)?, Vec::new());
    if name.is_some() {
        jobs.extend(relatives(daemon, caller, jobs[0], false));
    }
    for id in jobs {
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
    if !job.has_guard() && caller.uid != 0 {
        settings.refuse_actions().map_err(|cause| RefusalKind::Denied.because(cause))?;
    }
    let mut changed = job.registration.clone();
    changed.update_settings(settings, caller.uid == 0, &*job.scheduled);
    if settings.has(Key::Timeout) {
        changed.library_timeout = None;
    }
    let name = job.name().to_owned();
    let plan = other_nodes::plan(daemon, caller, id, settings, &changed)?;
    amend_within_limits(daemon, caller, id, |registration| {
        registration.settings = changed.settings.clone();
        registration.roots_settings = changed.roots_settings.clone();
        registration.library_timeout = changed.library_timeout;
    })?;
    let mut notes = daemon.notes_on(&name);
    notes.extend(plan.note);
    let store = daemon.resources.store.clone();
    Ok(Response::later(async move {
        if let Some(for_lead) = plan.for_lead {
            notes.extend(for_lead.send().await?);
        }
        notes.extend(store.flush().await.err().map(not_stored));
        Ok(Reply::Done { notes })
    }))
}

pub fn pause(
    daemon: &mut Supervisor,
    caller: &Caller,
    job: Option<&str>,
    length: &Length,
    name: Option<&str>,
) -> Handled {
    let length = match length {
        Length::Seconds(seconds) => duration::from_seconds(*seconds).ok_or("a pause lasts from 0 to 365 days".into()),
        Length::Text(text) => duration::parse(text).map_err(|cause| cause.to_string()),
    };
    let length = length.map_err(|cause| RefusalKind::Invalid.because(cause))?;
    let addressed = addressed(daemon, caller, job)?;
    if caller.uid != 0 {
        daemon.resources.config.limits.check_pause(length)?;
    }
    let (around, own) = (addressed.len(), changeable(daemon, caller, addressed)?);
    let until = Some(os::now() + length);
    own.iter().try_for_each(|&id| change_pause(daemon, id, name, until))?;
    if job.is_some() {
        change_pause_of_relatives(daemon, caller, own[0], name, until)?;
    }
    let note = "an enclosing job belongs to another user, and is not paused: only I/O or `iostall ping` holds it";
    Ok(once_stored(daemon, Vec::from_iter((own.len() < around).then(|| note.into()))))
}

pub fn resume(daemon: &mut Supervisor, caller: &Caller, job: Option<&str>, name: Option<&str>) -> Handled {
    let own = changeable(daemon, caller, addressed(daemon, caller, job)?)?;
    own.iter().try_for_each(|&id| change_pause(daemon, id, name, None))?;
    if job.is_some() {
        change_pause_of_relatives(daemon, caller, own[0], name, None)?;
    }
    let other = both_sides(daemon, own[0]).0.registration.pauses.names().next().filter(|_| name.is_none());
    let note =
        other.map(|other| format!("the job is still paused: `iostall resume --name {}` ends that", quoted(other)));
    Ok(once_stored(daemon, Vec::from_iter(note)))
}

fn change_pause_of_relatives(
    daemon: &mut Supervisor,
    caller: &Caller,
    id: JobId,
    name: Option<&str>,
    until: Option<MonotonicTime>,
) -> Result<(), Refusal> {
    let name = name_for_relatives(both_sides(daemon, id).0.name(), name);
    let mut others = relatives(daemon, caller, id, true);
    others.retain(|&other| {
        let (job, decided) = both_sides(daemon, other);
        decided.state() != State::Killing && (until.is_some() || job.registration.pauses.names().any(|it| it == name))
    });
    others.into_iter().try_for_each(|other| change_pause(daemon, other, Some(&name), until))
}

fn change_pause(
    daemon: &mut Supervisor,
    id: JobId,
    name: Option<&str>,
    until: Option<MonotonicTime>,
) -> Result<(), Refusal> {
    let Some((job, decided)) = daemon.jobs.get_mut(id).zip(daemon.core.job(id)) else { return Ok(()) };
    let pauses = job.registration.pauses.changed(name, until, decided.persisted().paused_until, os::now());
    job.registration.pauses = pauses.map_err(|cause| RefusalKind::Limit.because(cause))?;
    let event = job.registration.pauses.end().map_or(JobEvent::Resumed, |until| JobEvent::Paused { until });
    job.save(&daemon.resources.store);
    daemon.dispatch_for(id, event);
    Ok(())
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
        let (job, _) = both_sides(daemon, id);
        let (scheduled, config) = (&*job.scheduled, &daemon.resources.config);
        let mut changed = job.registration.clone();
        change(&mut changed);
        let granted = job.registration.granted_policy(scheduled, config.site_policy());
        let present = job.registration.policy_as_set(scheduled, config.site_policy());
        let wanted = changed.policy_as_set(scheduled, config.site_policy());
        config.limits.check_policy(&[&granted, &present], &wanted, scheduled.is_imposed(&config.limits))?;
    }
    daemon.amend(id, change)
}
