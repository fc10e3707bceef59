//! The daemon's side of `iostall run`: a child of the caller's cgroup, and a keeper that removes it in any case.

use std::path::{Path, PathBuf};
use std::time::Duration;

use detector_client::policy::Settings;
use detector_client::protocol::{Refusal, RefusalKind, Reply, State};
use tokio::sync::oneshot;

use super::Engine;
use super::requests::{Handled, no_such_job};
use crate::cgroup::Cgroup;
use crate::daemon::job::{JobRef, Origin, Registration};
use crate::daemon::server::{Caller, Response};
use crate::process::{credentials, process_name};
use crate::scheduler::CONVENTIONS;
use crate::scheduler::standalone::{cgroup_name, reaper};

const DISPOSE_PATIENCE: Duration = Duration::from_secs(2);

impl Engine {
    pub(super) fn start_run(&mut self, caller: &Caller, settings: Settings, command_pid: Option<u32>) -> Handled {
        let parent = self.own_cgroup(caller.uid, caller.pid)?;
        // With the user in it, a reused PID cannot replace someone else's report.
        let stem = format!("run-{}-{}", caller.uid, caller.pid);
        let mut name = stem.clone();
        while self.jobs.contains_key(&name) || parent.join(cgroup_name(&name)).exists() {
            name = format!("{stem}-{}", self.context.next_serial());
        }
        let path = self.context.hierarchies.resolve(&parent.join(cgroup_name(&name)))?;
        let origin = Origin::Run { path: path.clone() };
        let registration = Registration::new(name, caller.uid, &self.context.boot_id, origin, settings);
        if caller.uid != 0 {
            self.check_room_for(caller.uid)?;
            let granted = self.context.base_policy(&registration.origin);
            self.context.config.limits.check_policy(&granted, &self.context.policy_of(&registration).0, false)?;
        }
        // io-watchdog names its command, and kills nothing.
        let release = command_pid.is_some();
        // A PID from another namespace names some other process here.
        let command_pid = command_pid.filter(|&pid| self.own_cgroup(caller.uid, pid).is_ok_and(|it| it == parent));

        let cgroup = Cgroup::create(&path)?;
        let started = tokio::process::Command::from(reaper::command(&cgroup, caller.pid, release, command_pid))
            .spawn()
            .map_err(|cause| RefusalKind::Failed.because(format!("cannot start the run's keeper: {cause}")))
            .and_then(|keeper| Ok((keeper, self.register(registration, "run")?)));
        let (keeper, reference) = started.inspect_err(|_| _ = cgroup.remove())?;
        let (job, context) = self.job_mut(&reference).ok_or_else(|| no_such_job(&reference.name))?;
        (job.guard.outbox, job.guard.keeper) = (Some(caller.outbox.clone()), Some(keeper));

        Ok(context.once_in_force(context.notes_on(job), |notes| Reply::Started { job: reference.name, notes }))
    }

    /// The cgroup of a process that must be the user's. Its PID may have been reused since it connected.
    fn own_cgroup(&self, uid: u32, pid: u32) -> Result<PathBuf, Refusal> {
        let cgroups = self.context.hierarchies.of_process(pid)?;
        let is_theirs = uid == 0 || credentials(pid).is_some_and(|owner| owner.uid == uid);
        let cgroup = cgroups.into_iter().next().filter(|_| is_theirs);
        cgroup.ok_or_else(|| {
            RefusalKind::Denied.because("the calling process is not yours, or its cgroup is not mounted here")
        })
    }

    fn check_room_for(&self, uid: u32) -> Result<(), Refusal> {
        let limits = &self.context.config.limits;
        let owners = || self.jobs.values().filter(|job| job.is_run()).map(|job| job.registration.uid);
        if owners().filter(|&owner| owner == uid).count() >= limits.max_user_jobs as usize {
            let limit = limits.max_user_jobs;
            return Err(RefusalKind::Limit
                .because(format!("you have {limit} runs on this node, which is the limit: wait for one to end")));
        }
        if owners().filter(|&owner| owner != 0).count() >= limits.max_jobs as usize / 2 {
            return Err(
                RefusalKind::Limit.because("users' runs have taken their half of this node's limit on jobs: try later")
            );
        }
        Ok(())
    }

    pub(super) fn own_run(&self, caller: &Caller, name: &str) -> Result<JobRef, Refusal> {
        let job = self.visible(caller, name)?;
        if job.is_run() { Ok(job.reference()) } else { Err(no_such_job(name)) }
    }

    pub(super) fn join_run(&mut self, caller: &Caller, name: &str, parent: bool) -> Handled {
        let reference = self.own_run(caller, name)?;
        let cgroup = self.jobs[name].cgroup.clone().ok_or_else(|| no_such_job(name))?;
        let pid = if parent { credentials(caller.pid).map_or(0, |it| it.parent) } else { caller.pid };
        // Any other move would take the process out of its limits.
        if Some(self.own_cgroup(caller.uid, pid)?.as_path()) != cgroup.path().parent().map(Path::new) {
            return Err(RefusalKind::Denied.because("only a process in the cgroup where a run began can join it"));
        }
        let engine = self.context.handle.clone();
        Ok(Response::later(async move {
            tokio::task::spawn_blocking(move || cgroup.adopt(pid))
                .await
                .map_err(|cause| RefusalKind::Failed.because(cause))??;
            engine.tell_job(&reference, |job, _| job.watch.request_sample());
            Ok(Reply::DONE)
        }))
    }

    pub(super) fn end_run(&mut self, caller: &Caller, name: &str, release: bool) -> Handled {
        let reference = self.own_run(caller, name)?;
        let (job, context) = self.job_mut(&reference).ok_or_else(|| no_such_job(name))?;
        // A shell that dies of the first signal must not cut short the grace of what it started.
        let (sender, kill_is_over) = oneshot::channel();
        job.guard.awaits_kill = (job.watch.state() == State::Killing).then_some(sender);
        let (engine, cgroup, keeper) = (context.handle.clone(), job.cgroup.clone(), job.guard.keeper.take());
        Ok(Response::later(async move {
            let _ = kill_is_over.await;
            let is_unkillable = engine.ask(move |engine| engine.close_run(&reference)).await;
            let dispose = move || {
                let Some(cgroup) = cgroup.filter(|_| !is_unkillable) else { return (0, false) };
                let is_left =
                    |pid: &u32| process_name(*pid).is_some_and(|name| !CONVENTIONS.is_bystander(cgroup.path(), &name));
                (cgroup.processes().into_iter().filter(is_left).count(), cgroup.dispose(release, DISPOSE_PATIENCE))
            };
            let (leftovers, is_gone) = tokio::task::spawn_blocking(dispose).await.unwrap_or_default();
            if let Some(mut keeper) = keeper.filter(|_| is_gone) {
                let _ = keeper.kill().await;
            }
            Ok(Reply::Ended { leftovers })
        }))
    }

    /// An unkillable run stays in sight until its keeper can remove its cgroup. Returns whether this is one.
    fn close_run(&mut self, reference: &JobRef) -> bool {
        let state = self.job_mut(reference).map(|(job, _)| job.watch.state());
        if state.is_some_and(|state| state != State::Unkillable) {
            self.remove(&reference.name, "exited", "its command has ended");
        }
        state == Some(State::Unkillable)
    }
}
