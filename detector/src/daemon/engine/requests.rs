//! Checks who may make each request of the control socket, and hands it on.

use detector_client::protocol::{Refusal, RefusalKind, Reply, Request};
use detector_client::text::quoted;
use tracing::warn;

use super::{Context, Engine};
use crate::daemon::server::{Caller, Response};

pub(super) type Handled = Result<Response, Refusal>;

const DONE: Handled = Ok(Response::Now(Reply::DONE));

/// The same for a job that is another user's, whose existence is not theirs to learn.
pub(super) fn no_such_job(name: &str) -> Refusal {
    RefusalKind::NoJob
        .because(format!("you have no job {} on this node: `iostall status` lists your jobs", quoted(name)))
}

impl Engine {
    pub(in crate::daemon) fn handle(&mut self, caller: &Caller, request: Request) -> Handled {
        let is_roots = matches!(
            request,
            Request::Watch { .. }
                | Request::Unwatch { .. }
                | Request::Trial { .. }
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
            Request::Trial { job } => {
                self.update(&self.own_run(caller, &job)?, |job, _| job.is_trial = true);
                DONE
            }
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

    fn set_disarmed(&mut self, disarmed: bool) -> Handled {
        warn!("root has {} the daemon", if disarmed { "disarmed" } else { "armed" });
        self.context.disarmed = disarmed;
        self.context.store.save_disarmed(disarmed);
        self.scan();
        let in_dry_run = !disarmed && self.context.config.dry_run;
        Ok(self
            .context
            .once_stored(in_dry_run.then(|| "the daemon is still in a dry run".into()).into_iter().collect()))
    }
}

impl Context {
    /// Replies when the change would survive the daemon's death, or says that it would not.
    pub(super) fn once_stored(&self, mut notes: Vec<String>) -> Response {
        let store = self.store.clone();
        Response::later(async move {
            notes.extend(store.flush().await.err().map(not_stored));
            Ok(Reply::Done { notes })
        })
    }

    /// The same, and only when the job's I/O is being seen.
    pub(super) fn once_in_force(
        &self,
        mut notes: Vec<String>,
        reply: impl FnOnce(Vec<String>) -> Reply + Send + 'static,
    ) -> Response {
        let (store, attached) = (self.store.clone(), self.hooks.until_attached());
        Response::later(async move {
            notes.extend(attached.await);
            notes.extend(store.flush().await.err().map(not_stored));
            Ok(reply(notes))
        })
    }
}

fn not_stored(why: String) -> String {
    format!("this is in force, but a restart of the daemon would forget it: {why}")
}
