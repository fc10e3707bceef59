//! Answers the control socket's requests, within what the caller may see and do.

use std::path::Path;

use detector_client::policy::Settings;
use detector_client::protocol::{JobStatus, Refusal, RefusalKind, Reply, Request};
use detector_client::text::quoted;
use tracing::warn;

use super::{Context, Engine};
use crate::daemon::front::{Caller, Response};
use crate::daemon::job::{Job, JobRef, Origin, Registration};
use crate::os;

const MAX_NAME_BYTES: usize = 256;

pub(super) type Answer = Result<Response, Refusal>;

const DONE: Answer = Ok(Response::Now(Reply::DONE));

/// The same for a job that is another user's, whose existence is not theirs to learn.
pub(super) fn no_such_job(name: &str) -> Refusal {
    RefusalKind::NoJob
        .because(format!("you have no job {} on this node: `iostall status` lists your jobs", quoted(name)))
}

impl Engine {
    pub(in crate::daemon) fn handle(&mut self, caller: &Caller, request: Request) -> Answer {
        let is_roots = matches!(
            request,
            Request::Watch { .. }
                | Request::Unwatch { .. }
                | Request::Arm
                | Request::Disarm
                | Request::SlurmSync { .. }
                | Request::SlurmStep { .. }
        );
        if is_roots && caller.uid != 0 {
            return Err(RefusalKind::Denied
                .because("only root may do this: use sudo, or `iostall run` for a command of your own"));
        }
        match request {
            Request::Watch { job, cgroup, wait, uid, policy } => self.watch(job, &cgroup, wait, uid, &policy),
            Request::Unwatch { job } => {
                if let Some(job) = self.remove(&job, "unwatched", "root has stopped the watch") {
                    job.tell_guard(Reply::Notice { text: "root has stopped the watch on this job".into() });
                }
                Ok(self.context.once_stored(Vec::new()))
            }
            Request::Arm => self.set_disarmed(false),
            Request::Disarm => self.set_disarmed(true),

            Request::Status { job } => self.status(caller, job),
            Request::Events { job, follow } => {
                Ok(Response::Now(Reply::Events { events: self.context.journal.select(caller, job, follow) }))
            }
            Request::Report { job } => Ok(self.context.find_report(caller.uid, job)),
            Request::Metrics => {
                let snapshot = self.snapshot(caller.uid);
                Ok(Response::Render(Box::new(move || Reply::Metrics { text: snapshot.render() })))
            }
            Request::Node => Ok(Response::Now(Reply::Node(self.context.node_status()))),

            Request::Ping { job } => self.ping(caller, job),
            Request::Set { job, policy } => self.set(caller, job, &policy),
            Request::Pause { job, seconds } => self.pause(caller, job, seconds),
            Request::Resume { job } => self.resume(caller, job),
            Request::Timeout { seconds } => self.library_timeout(caller, seconds),

            Request::Run { policy, command_pid } => self.start_run(caller, policy, command_pid),
            Request::Join { job, parent } => self.join_run(caller, &job, parent),
            Request::Attach { job } => {
                self.update(&self.own_run(caller, &job)?, |job, _| job.guard.outbox = Some(caller.outbox.clone()));
                DONE
            }
            Request::ActionsDone { job, results } => {
                self.update(&self.own_run(caller, &job)?, |job, context| context.guard_actions_done(job, results));
                DONE
            }
            Request::End { job, release } => self.end_run(caller, &job, release),

            Request::SlurmSync { job } => {
                self.sync_slurm_job(job);
                DONE
            }
            Request::SlurmStep { job, step, option, nodes } => {
                Ok(Response::Now(self.slurm_step(job, step, option, nodes)))
            }
        }
    }

    fn watch(&mut self, name: String, cgroup: &Path, wait: bool, uid: Option<u32>, settings: &Settings) -> Answer {
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains('\0') {
            return Err(
                RefusalKind::Invalid.because(format!("a job's name must be 1 to {MAX_NAME_BYTES} bytes, with no NUL"))
            );
        }
        let path = self.context.hierarchies.resolve(cgroup)?;
        if path.to_str().is_none() {
            return Err(RefusalKind::Invalid.because("the cgroup's path must be UTF-8"));
        }
        let origin = Origin::Watch { path: path.clone(), wait };
        if let Some(known) = self.jobs.get(&name).map(|job| job.reference()) {
            self.track(&known, false);
        }
        let job = match self.jobs.get_mut(&name) {
            None => {
                let registration =
                    Registration::new(name, uid.unwrap_or(0), &self.context.boot_id, origin, settings.clone());
                self.register(registration, "watch")?
            }
            Some(job) => {
                let Origin::Watch { path: old_path, .. } = &job.registration.origin else {
                    return Err(RefusalKind::Invalid
                        .because(format!("the name {} is a run's or Slurm's: choose another", quoted(&name))));
                };
                let mut updated =
                    Registration { origin, uid: uid.unwrap_or(job.registration.uid), ..job.registration.clone() };
                updated.settings.update(settings);
                if *old_path == path && (wait || job.cgroup.is_some()) {
                    self.context.amend(job, updated)?;
                    job.reference()
                } else {
                    self.move_job(updated, &path)?
                }
            }
        };
        let notes = self.job_mut(&job).map(|(job, context)| context.notes_on(job)).unwrap_or_default();
        Ok(self.context.once_in_force(notes))
    }

    /// A failure leaves the job on its old cgroup.
    fn move_job(&mut self, moved: Registration, path: &Path) -> Result<JobRef, Refusal> {
        self.check_places(&moved.name, &[path.to_owned()])?;
        if !moved.waits_for_cgroup() {
            self.context.hierarchies.open(path)?;
        }
        let old = self.remove(&moved.name, "moved", "it is watched in another cgroup from now on");
        self.register(Registration { memory: Default::default(), ..moved }, "watch").inspect_err(|_| {
            old.into_iter().for_each(|old| self.restore(old.registration));
        })
    }

    fn set_disarmed(&mut self, disarmed: bool) -> Answer {
        warn!("root has {} the daemon", if disarmed { "disarmed" } else { "armed" });
        self.context.disarmed = disarmed;
        self.context.store.save_disarmed(disarmed);
        self.scan();
        let in_dry_run = !disarmed && self.context.config.dry_run;
        Ok(self
            .context
            .once_stored(in_dry_run.then(|| "the daemon is still in a dry run".into()).into_iter().collect()))
    }

    fn status(&mut self, caller: &Caller, name: Option<String>) -> Answer {
        self.refresh();
        let jobs = match name {
            Some(name) => self.statuses([self.visible(caller, &name)?].into_iter(), caller.uid),
            None => self.statuses(self.jobs.values().map(|job| &**job), caller.uid),
        };
        Ok(Response::Now(Reply::Jobs { jobs }))
    }

    pub(super) fn statuses<'a>(&self, jobs: impl Iterator<Item = &'a Job>, uid: u32) -> Vec<JobStatus> {
        let now = os::now();
        let node = self.context.node(now);
        jobs.filter(|job| job.is_visible_to(uid)).map(|job| job.status(&self.context.table, &node, now)).collect()
    }

    pub(super) fn visible(&self, caller: &Caller, name: &str) -> Result<&Job, Refusal> {
        self.jobs
            .get(name)
            .map(|job| &**job)
            .filter(|job| job.is_visible_to(caller.uid))
            .ok_or_else(|| no_such_job(name))
    }
}

impl Context {
    /// Changes a registration, or leaves it as it was.
    pub(super) fn amend(&mut self, job: &mut Job, updated: Registration) -> Result<(), Refusal> {
        if updated == job.registration {
            return Ok(());
        }
        self.step(job);
        let before = std::mem::replace(&mut job.registration, updated);
        self.apply_policy(job).inspect_err(|_| job.registration = before)?;
        self.save(job);
        Ok(())
    }

    /// Replies when the change would survive the daemon's death, or says that it would not.
    pub(super) fn once_stored(&self, mut notes: Vec<String>) -> Response {
        let store = self.store.clone();
        Response::later(async move {
            notes.extend(store.flush().await.err().map(not_stored));
            Ok(Reply::Done { notes })
        })
    }

    /// The same, and only when the job's I/O is being seen.
    fn once_in_force(&self, mut notes: Vec<String>) -> Response {
        let (store, attached) = (self.store.clone(), self.hooks.until_attached());
        Response::later(async move {
            notes.extend(attached.await);
            notes.extend(store.flush().await.err().map(not_stored));
            Ok(Reply::Done { notes })
        })
    }

    fn find_report(&self, uid: u32, job: String) -> Response {
        let (in_memory, store) = (self.reports.iter().find(|report| report.job == job).cloned(), self.store.clone());
        let missing = format!(
            "you have no report for job {}: one is made at a verdict, and `iostall events` lists those",
            quoted(&job)
        );
        Response::later(async move {
            let found = match in_memory {
                Some(report) => Some(report),
                None => {
                    let read = tokio::task::spawn_blocking(move || store.read_report(&job))
                        .await
                        .map_err(Into::into)
                        .flatten();
                    read.map_err(|cause| RefusalKind::Failed.because(format!("cannot read the report: {cause}")))?
                }
            };
            let report = found
                .filter(|report| uid == 0 || uid == report.uid)
                .ok_or_else(|| RefusalKind::NoJob.because(missing))?;
            Ok(Reply::Report { report: Box::new(report) })
        })
    }
}

pub(super) fn not_stored(why: String) -> String {
    format!("this is in force, but a restart of the daemon would forget it: {why}")
}
