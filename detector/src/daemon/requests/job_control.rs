//! The requests by which an owner controls the watch on a job, from inside it or by its name.

use std::time::Duration;

use detector_client::duration;
use detector_client::policy::{Settings, Source};
use detector_client::protocol::{LastIo, Length, Refusal, RefusalKind, Reply, State};
use detector_client::text::quoted;
use detector_core::{JobEvent, JobId, MonotonicTime};

use super::names::{addressed, both_sides, changeable, relatives};
use super::once_stored;
use super::policy_changes::{self, ChangeRequest};
use crate::caller::{Caller, Handled, Response};
use crate::daemon::policy::Change;
use crate::daemon::supervisor::Supervisor;
use crate::pauses::name_for_relatives;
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
            let ping = LastIo {
                source: "ping".into(),
                file: None,
                pid: caller.pid,
                comm: comm.clone(),
                script: None,
                seconds_ago: 0.0,
            };
            job.last_ping = Some((os::now(), ping));
        }
        daemon.dispatch_for(id, JobEvent::Pinged);
    }
    Ok(Response::Now(Reply::Done { notes }))
}

pub fn set(daemon: &mut Supervisor, caller: &Caller, name: Option<&str>, settings: &Settings) -> Handled {
    let id = changeable(daemon, caller, addressed(daemon, caller, name)?)?[0];
    let request = ChangeRequest { id, uid: caller.uid, settings: settings.clone(), hops: 0 };
    let notes = policy_changes::change(daemon, request);
    Ok(Response::later(async { Ok(Reply::Done { notes: notes.await? }) }))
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

pub fn change_pause(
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
        policy_changes::apply(daemon, jobs[0], caller.uid, Change::LibraryTimeout { pid: caller.pid, timeout: asked })?;
    }
    Ok(Response::Now(Reply::Timeout { seconds: both_sides(daemon, jobs[0]).1.policy().timeout.as_secs_f64() }))
}
