//! The requests of the control socket that are the same under every scheduler, and the orders of other nodes.

mod arming;
mod job_control;
mod leftovers;
mod names;
mod orders;
mod policy_changes;
mod queries;

use detector_client::protocol::{ActionResult, Refusal, RefusalKind, Reply, Request};
pub use job_control::change_pause;
use names::guarded;
pub use orders::obey;
pub use policy_changes::share_policy;
pub use queries::snapshot;

use super::metrics::Reader;
use super::supervisor::Supervisor;
use crate::caller::{Caller, Handled, Response};
use crate::os;
use crate::scheduler::{Health, Notice};
use detector_core::EndCause;

pub fn handle(daemon: &mut Supervisor, health: Health, caller: &Caller, request: Request) -> Handled {
    match request {
        Request::Unwatch { job } => unwatch(daemon, caller, &job),
        Request::Arm => arming::arm(daemon, caller),
        Request::Disarm { seconds, reason } => arming::disarm(daemon, caller, seconds, reason),
        Request::Leftovers { job } => leftovers::judge(daemon, caller, &job),
        Request::ActionsDone { job, results } => actions_done(daemon, caller, &job, results),

        Request::Status { job } => queries::status(daemon, caller, job.as_deref()),
        Request::Events { job, follow } => {
            Ok(Response::Now(Reply::events(daemon.resources.journal.select(caller, job, follow))))
        }
        Request::Here => queries::here(daemon, caller),
        Request::Report { job } => queries::report(daemon, caller, job),
        Request::Stacks { job } => queries::stacks(daemon, caller, job.as_deref()),
        Request::History { job, since, from } => queries::history(daemon, caller, job, since, from),
        Request::Metrics => {
            let snapshot = snapshot(daemon, health, caller.uid);
            Ok(Response::Render(Box::new(move || Reply::Metrics { text: snapshot.render(Reader::Owner) })))
        }
        Request::Node => Ok(Response::Now(Reply::Node(queries::node_status(daemon, health.problem)))),

        Request::Ping { job } => job_control::ping(daemon, caller, job.as_deref()),
        Request::Set { job, policy } => job_control::set(daemon, caller, job.as_deref(), &policy),
        Request::Pause { job, seconds, name } => {
            job_control::pause(daemon, caller, job.as_deref(), &seconds, name.as_deref())
        }
        Request::Resume { job, name } => job_control::resume(daemon, caller, job.as_deref(), name.as_deref()),
        Request::Timeout { seconds } => job_control::library_timeout(daemon, caller, seconds),

        _ => Err(RefusalKind::Invalid.because("no scheduler on this node takes this request")),
    }
}

/// Refuses all but the requests about the job that the caller is in.
pub fn from_tenant(request: Request) -> Result<Request, Refusal> {
    match request {
        Request::Status { job: None } => Ok(Request::Here),
        Request::Here
        | Request::Timeout { .. }
        | Request::Stacks { job: None }
        | Request::Ping { job: None }
        | Request::Set { job: None, .. }
        | Request::Pause { job: None, .. }
        | Request::Resume { job: None, .. } => Ok(request),
        _ => Err(RefusalKind::Denied.because(
            "a pod can only ping, pause, resume or set its own job, and get its status and stacks. \
             `kubectl get stallreports` has the verdicts",
        )),
    }
}

/// What the holder of the cluster key may ask of a node. None of it starts a program.
pub fn may_come_from_afar(request: &Request) -> bool {
    match request {
        Request::Set { job, policy } => job.is_some() && policy.refuse_actions().is_ok(),
        Request::Stacks { job } | Request::Ping { job } | Request::Pause { job, .. } | Request::Resume { job, .. } => {
            job.is_some()
        }
        Request::Events { follow, .. } => !follow,
        Request::Status { .. } | Request::Report { .. } | Request::History { .. } | Request::Node => true,
        Request::Arm | Request::Disarm { .. } => true,
        _ => false,
    }
}

fn unwatch(daemon: &mut Supervisor, caller: &Caller, name: &str) -> Handled {
    caller.require_root()?;
    let id = daemon.jobs.named(name).map(|job| job.id);
    if let Some((_, mut scheduled)) =
        id.and_then(|id| daemon.remove(id, EndCause::Unwatched, "root has stopped the watch"))
    {
        scheduled.tell(Notice::UnwatchedByRoot, daemon.core.node().has_outage());
    }
    Ok(once_stored(daemon, Vec::new()))
}

fn actions_done(daemon: &mut Supervisor, caller: &Caller, name: &str, results: Vec<ActionResult>) -> Handled {
    let id = guarded(daemon, caller, name)?;
    if let Some(event) = daemon.context(id, os::now()).and_then(|mut context| context.guard_actions_done(results)) {
        daemon.dispatch_for(id, event);
    }
    Ok(Response::DONE)
}

/// Replies when the change would survive the daemon's death, or says that it would not.
fn once_stored(daemon: &Supervisor, mut notes: Vec<String>) -> Response {
    let store = daemon.resources.store.clone();
    Response::later(async move {
        notes.extend(store.flush().await.err().map(not_stored));
        Ok(Reply::Done { notes })
    })
}

pub fn not_stored(why: String) -> String {
    format!("this is in force, but a restart of the daemon would forget it: {why}")
}
