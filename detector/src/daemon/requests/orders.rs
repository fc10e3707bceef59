//! What a node does when another gives it an order about a job.

use std::time::Duration;

use detector_client::protocol::Reply;
use detector_core::{Effect, JobEffect, JobEvent, JobId, LeadOrder, MonotonicTime, OrderedAction};
use nix::sys::signal::Signal;

use super::policy_changes::{self, ChangeRequest};
use crate::cgroup::Recipients;
use crate::cluster::{Answer, Order};
use crate::daemon::supervisor::Supervisor;
use crate::os;
use crate::scheduler::Task;

/// `on_own_clock` converts a time of the sender's.
pub fn obey(
    daemon: &mut Supervisor,
    id: JobId,
    order: Order,
    on_own_clock: impl Fn(MonotonicTime) -> MonotonicTime,
) -> Task<Answer> {
    daemon.track(id, false);
    let Some(job) = daemon.context(id, os::now()) else { return ready(Answer::NotWatched) };
    match order {
        Order::ReadStacks { within_ms } => {
            let stacks = job.read_stacks_for_peer(Duration::from_millis(within_ms));
            Box::pin(async { Answer::Stacks(stacks.await) })
        }
        Order::Signal { signal, recipients, judged } => {
            let action = match Signal::try_from(signal) {
                Ok(signal) if recipients.is_warning => OrderedAction::WarningSignal(signal),
                Ok(signal) => OrderedAction::FirstSignal(signal),
                Err(_) => return ready(Answer::Refusal(format!("it has no signal {signal}"))),
            };
            enforce(daemon, id, action, on_own_clock(judged), recipients)
        }
        Order::End { judged } => enforce(daemon, id, OrderedAction::Kill, on_own_clock(judged), Recipients::default()),
        Order::ChangePolicy { uid, settings, hops } => {
            let notes = policy_changes::change(daemon, ChangeRequest { id, uid, settings, hops });
            let mailbox = daemon.resources.mailbox.clone();
            Box::pin(async move {
                let changed = async {
                    let notes = notes.await?;
                    let own = move |daemon: &mut Supervisor| policy_changes::own(daemon, id);
                    Ok(Answer::Changed { changes: mailbox.call(own).await?, notes })
                };
                changed.await.unwrap_or_else(|refusal| Answer::Reply(Box::new(Reply::Error(refusal))))
            })
        }
        Order::SharePolicy(changes) => {
            let own = policy_changes::take(daemon, id, &changes);
            ready(own.map_or_else(|refusal| Answer::Refusal(refusal.message), Answer::Changes))
        }
        Order::Request { .. } => ready(Answer::Refusal("a request is for a node, not for a job".into())),
    }
}

fn ready(answer: Answer) -> Task<Answer> {
    Box::pin(async { answer })
}

/// Signals or kills the job's processes on this node, if the core agrees.
fn enforce(
    daemon: &mut Supervisor,
    id: JobId,
    action: OrderedAction,
    judged: MonotonicTime,
    recipients: Recipients,
) -> Task<Answer> {
    let now = os::now();
    let is_protected = daemon.context(id, now).is_some_and(|mut job| job.is_protected());
    let mut answer = ready(Answer::NotWatched);
    let mut other_effects = Vec::new();
    for effect in daemon.decide_for(id, JobEvent::Ordered(LeadOrder { action, judged, is_protected }), now) {
        match (effect, daemon.context(id, now)) {
            (Effect::Job(_, JobEffect::Obey(OrderedAction::Kill)), Some(mut job)) => {
                answer = ready(Answer::Signalled(job.kill_for_lead()));
            }
            (
                Effect::Job(
                    _,
                    JobEffect::Obey(OrderedAction::WarningSignal(signal) | OrderedAction::FirstSignal(signal)),
                ),
                Some(mut job),
            ) => {
                if matches!(action, OrderedAction::FirstSignal(_)) {
                    job.record_leads_order(&format!("sending it {signal}"));
                }
                let count = job.signal_here(signal, recipients.clone());
                answer = Box::pin(async { Answer::Signalled(count.await) });
            }
            (Effect::Job(_, JobEffect::Decline(why)), _) => {
                answer = ready(why.map_or(Answer::Signalled(0), Answer::Refusal))
            }
            (effect, _) => other_effects.push(effect),
        }
    }
    daemon.perform(other_effects, now);
    answer
}
