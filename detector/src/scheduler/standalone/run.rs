//! The daemon's side of `iostall run`: a child of the caller's cgroup. The caller, its guard, stays connected to hear
//! what happens, and a reaper removes the cgroup even if the guard and the daemon both die.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use detector_client::policy::Settings;
use detector_client::protocol::{Part, Refusal, RefusalKind, Reply, State};
use detector_core::Profile;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::process::Child;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::reaper;
use crate::caller::{Caller, Handled, Outbox, Response, no_such_job};
use crate::cgroup::{Cgroup, Hierarchies};
use crate::limits::Limits;
use crate::process::{credentials, process_name};
use crate::scheduler::{
    Announcement, Description, Host, HostCall, NewJob, Notice, Requester, ScheduledJob, Stall, WatchedJob,
};

const MAX_NAME_BYTES: usize = 256;
const MAX_COMMAND_CHARACTERS: usize = 256;
const DISPOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// Tells apart the runs that one process starts.
static NEXT_SUFFIX: AtomicU64 = AtomicU64::new(1);

/// What the guard has said of the run.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Purpose {
    pub name: Option<String>,
    pub learn: bool,
    pub part: Part,
}

/// What the guard is about to start.
pub struct Command<'a> {
    /// Only io-watchdog gives it, since its command is not its child.
    pub pid: Option<u32>,
    pub line: Option<&'a str>,
    pub is_trial: bool,
}

pub struct Run {
    path: PathBuf,
    purpose: Purpose,
    guard: RefCell<Option<Outbox>>,
    reaper: RefCell<Option<Child>>,
    /// Dropped when the kill is over, if the guard has asked to end the run meanwhile.
    kill_in_progress: RefCell<Option<oneshot::Sender<()>>>,
}

impl Run {
    /// After a restart of the daemon, the guard attaches again.
    pub fn unguarded(path: PathBuf, purpose: Purpose) -> Self {
        Self { path, purpose, guard: None.into(), reaper: None.into(), kill_in_progress: None.into() }
    }

    /// Returns whether a guard is there to read it.
    fn tell_guard(&self, reply: Reply) -> bool {
        self.guard.borrow().as_ref().is_some_and(|outbox| outbox.send(reply))
    }
}

impl ScheduledJob for Run {
    fn describe(&self) -> Description {
        Description { title: self.purpose.name.clone(), ..Description::requested_by(Requester::Guard) }
    }

    fn origin(&self) -> Value {
        let Purpose { name, learn, part } = &self.purpose;
        json!({ "kind": "run", "path": self.path, "name": name, "learn": learn, "part": part })
    }

    fn profile(&self) -> Profile {
        Profile { tasks_escape: true, part: self.purpose.part, learns: self.purpose.learn, ..Profile::default() }
    }

    fn cgroup_candidates(&self, _: &Hierarchies) -> Vec<PathBuf> {
        vec![self.path.clone()]
    }

    fn is_imposed(&self, _: &Limits) -> bool {
        false
    }

    fn tell(&mut self, notice: Notice, _: bool) {
        let say = |text| _ = self.tell_guard(Reply::Notice { text });
        match notice {
            Notice::Warning { text, .. } => say(text),
            Notice::Addendum { lines } => lines.into_iter().for_each(say),
            Notice::RunForWarning { report, actions, timeout } => {
                self.tell_guard(Reply::Warning { report, actions, deadline_seconds: timeout.as_secs_f64() });
            }
            Notice::Withdrawn { text } => {
                say(text);
                self.tell_guard(Reply::Spared);
                self.kill_in_progress.take();
            }
            Notice::Killing { within } => _ = self.tell_guard(Reply::Killing { within_seconds: within.as_secs_f64() }),
            Notice::KillFinished => drop(self.kill_in_progress.take()),
            Notice::UnwatchedByRoot => say("root has stopped the watch on this job".into()),
            Notice::CgroupMissing { .. } | Notice::OutputRecovered { .. } => {}
        }
    }

    fn announce(&mut self, Stall { report, actions, action_timeout: timeout, .. }: Stall) -> Announcement {
        let has_actions = !actions.is_empty();
        let verdict =
            Reply::Verdict { report: Box::new(report.clone()), actions, deadline_seconds: timeout.as_secs_f64() };
        Announcement { guard_runs_actions: self.tell_guard(verdict) && has_actions, recording: None }
    }
}

pub fn cgroup_name(job: &str) -> String {
    format!("iostall-{job}")
}

pub fn start(host: &mut dyn Host, caller: &Caller, settings: &Settings, command: Command, purpose: Purpose) -> Handled {
    if purpose.name.as_ref().is_some_and(|name| !(1..=MAX_NAME_BYTES).contains(&name.len())) {
        return Err(RefusalKind::Invalid.because(format!("a run's name has 1 to {MAX_NAME_BYTES} bytes")));
    }
    let site = host.site();
    let parent = own_cgroup(site.hierarchies, caller.uid, caller.pid)?;
    // The name holds the user, so that a reused PID cannot replace someone else's report.
    let stem = format!("run-{}-{}", caller.uid, caller.pid);
    let mut name = stem.clone();
    while host.job(&name).is_some() || parent.join(cgroup_name(&name)).exists() {
        name = format!("{stem}-{}", NEXT_SUFFIX.fetch_add(1, Ordering::Relaxed));
    }
    let path = site.hierarchies.resolve(&parent.join(cgroup_name(&name)))?;
    let scheduled =
        Box::new(Run { guard: Some(caller.outbox.clone()).into(), ..Run::unguarded(path.clone(), purpose) });
    let job = NewJob {
        command: command.line.map(|line| line.chars().take(MAX_COMMAND_CHARACTERS).collect()),
        is_trial: command.is_trial && caller.uid == 0,
        ..NewJob::new(name.clone(), caller.uid, settings.clone(), scheduled)
    };
    if caller.uid != 0 {
        check_room_for(host, caller.uid)?;
        site.check_request(&site.policy(), &job)?;
    }
    // io-watchdog kills nothing.
    let release = command.pid.is_some();
    // A PID from another namespace names some other process here.
    let command_pid =
        command.pid.filter(|&pid| own_cgroup(site.hierarchies, caller.uid, pid).is_ok_and(|it| it == parent));

    let cgroup = Cgroup::create(&path)?;
    let reaper = tokio::process::Command::from(reaper::command(&cgroup, caller.pid, release, command_pid))
        .spawn()
        .map_err(|cause| RefusalKind::Failed.because(format!("cannot start the run's reaper: {cause}")))
        .and_then(|reaper| host.watch(job, "run").map(|()| reaper))
        .inspect_err(|_| _ = cgroup.remove())?;
    own_run(host, caller, &name)?.1.reaper.replace(Some(reaper));
    Ok(host.once_in_force(host.notes_on(&name), Box::new(|notes| Reply::Started { job: name, notes })))
}

/// The cgroup of a process that must be the user's. Its PID may have been reused since it connected.
fn own_cgroup(hierarchies: &Hierarchies, uid: u32, pid: u32) -> Result<PathBuf, Refusal> {
    let cgroups = hierarchies.of_process(pid)?;
    let is_theirs = uid == 0 || credentials(pid).is_some_and(|owner| owner.uid == uid);
    let cgroup = cgroups.into_iter().next().filter(|_| is_theirs);
    cgroup.ok_or_else(|| {
        RefusalKind::Denied.because("the calling process is not yours, or its cgroup is not mounted here")
    })
}

fn check_room_for(host: &dyn Host, uid: u32) -> Result<(), Refusal> {
    let &Limits { max_jobs, max_user_jobs, .. } = host.site().limits;
    let owners = || host.jobs("run-").filter(|job| job.scheduled_as::<Run>().is_some()).map(|job| job.uid);
    if owners().filter(|&owner| owner == uid).count() >= max_user_jobs as usize {
        let advice = format!("you have {max_user_jobs} runs on this node, which is the limit: wait for one to end");
        return Err(RefusalKind::Limit.because(advice));
    }
    if owners().filter(|&owner| owner != 0).count() >= max_jobs as usize / 2 {
        return Err(
            RefusalKind::Limit.because("users' runs have taken their half of this node's limit on jobs: try later")
        );
    }
    Ok(())
}

fn own_run<'a>(host: &'a dyn Host, caller: &Caller, name: &str) -> Result<(WatchedJob<'a>, &'a Run), Refusal> {
    let job = host.job(name).filter(|job| caller.may_see(job.uid));
    job.and_then(|job| job.scheduled_as().map(|run| (job, run))).ok_or_else(|| no_such_job(name))
}

pub fn attach(host: &dyn Host, caller: &Caller, name: &str) -> Handled {
    own_run(host, caller, name)?.1.guard.replace(Some(caller.outbox.clone()));
    Ok(Response::DONE)
}

/// Moves the caller, or its parent, into the run's cgroup.
pub fn join(host: &dyn Host, caller: &Caller, name: &str, parent: bool) -> Handled {
    let (job, _) = own_run(host, caller, name)?;
    let cgroup = job.cgroup.cloned().ok_or_else(|| no_such_job(name))?;
    let pid = if parent { credentials(caller.pid).map_or(0, |it| it.parent) } else { caller.pid };
    // Any other move would take the process out of its limits.
    if Some(own_cgroup(host.site().hierarchies, caller.uid, pid)?.as_path()) != cgroup.path().parent().map(Path::new) {
        return Err(RefusalKind::Denied.because("only a process in the cgroup where a run began can join it"));
    }
    let (remote, id) = (host.remote(), job.id);
    Ok(Response::later(async move {
        spawn_blocking(move || cgroup.adopt(pid)).await.map_err(|cause| RefusalKind::Failed.because(cause))??;
        remote.tell(HostCall::ProcessJoined(id));
        Ok(Reply::DONE)
    }))
}

/// Kills what is left in the run's cgroup, or with `release` moves it out, and removes the cgroup.
pub fn end(host: &dyn Host, caller: &Caller, name: &str, release: bool, exit_status: Option<u8>) -> Handled {
    let (job, run) = own_run(host, caller, name)?;
    // A shell that dies of the first signal must not cut short the grace time of what it started.
    let (sender, kill_is_over) = oneshot::channel();
    run.kill_in_progress.replace((job.state == State::Killing).then_some(sender));
    let (remote, id, cgroup, reaper) = (host.remote(), job.id, job.cgroup.cloned(), run.reaper.take());
    let conventions = host.site().conventions;
    Ok(Response::later(async move {
        let _ = kill_is_over.await;
        // An unkillable run stays in sight until its reaper can remove its cgroup.
        let is_unkillable = remote.ask(|reply| HostCall::RunEnded { id, exit_status, reply }).await;
        let dispose = move || {
            let Some(cgroup) = cgroup.filter(|_| !is_unkillable) else { return (0, false) };
            let is_left =
                |pid: &u32| process_name(*pid).is_some_and(|name| !conventions.is_bystander(cgroup.path(), &name));
            (cgroup.processes().into_iter().filter(is_left).count(), cgroup.dispose(release, DISPOSE_TIMEOUT))
        };
        let (leftovers, is_gone) = spawn_blocking(dispose).await.unwrap_or_default();
        if let Some(mut reaper) = reaper.filter(|_| is_gone) {
            let _ = reaper.kill().await;
        }
        Ok(Reply::Ended { leftovers })
    }))
}
