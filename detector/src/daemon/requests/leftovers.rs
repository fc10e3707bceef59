//! A guard's request about the processes that its command has left running.

use detector_client::protocol::{Activity, Leftovers, Reply, State};
use detector_core::{JobEvent, JobId};

use super::names::{both_sides, guarded};
use crate::caller::{Caller, Handled, Response};
use crate::daemon::supervisor::Supervisor;
use crate::os;

/// The guard repeats it until they are gone or spared.
pub fn judge(daemon: &mut Supervisor, caller: &Caller, name: &str) -> Handled {
    let id = guarded(daemon, caller, name)?;
    let (job, decided) = both_sides(daemon, id);
    let is_first_request = !job.registration.has_leftovers();
    let command_was_killed =
        is_first_request && matches!(decided.state(), State::Killing | State::Killed | State::Unkillable);
    if is_first_request && !command_was_killed {
        daemon.dispatch_for(id, JobEvent::CommandEnded);
        daemon.apply_policy(id)?;
    }
    let state = both_sides(daemon, id).1.state();
    let spared_because = why_spared(daemon, id);
    Ok(Response::Now(Reply::Leftovers(Leftovers { state, command_was_killed, spared_because })))
}

/// `None` while they are worth waiting for: they may get on, or are about to be killed.
fn why_spared(daemon: &Supervisor, id: JobId) -> Option<String> {
    let (job, decided) = both_sides(daemon, id);
    let now = os::now();
    let activity = decided.activity(now);
    let may_get_on = activity.is_busy()
        || activity == Activity::Progressing
        || decided.is_blocked()
        || daemon.core.node().has_outage();
    if decided.state() != State::Stalled || may_get_on {
        return None;
    }
    let node = daemon.core.view(decided, now);
    let restraint = decided.restraint(job.verdicts.last_reason(), &node)?;
    Some(daemon.resources.brake.annotate(restraint, decided.explain(restraint, &node)))
}
