//! Takes a change of a job's policy to all of its nodes. A follower passes it to the lead, which makes it and then shares
//! all changes so far. A node that has missed them asks when it starts to watch the job, or is given them when its vote
//! shows another policy. Until then its vote is unknown.
//!
//! A lead takes no changes from its followers, since theirs may be those of the job's last run.

use std::io::ErrorKind;
use std::time::Duration;

use detector_client::policy::{Key, Settings};
use detector_client::protocol::{Refusal, RefusalKind, Reply};
use detector_client::text::printable;
use detector_core::{JobEvent, JobId, Role};
use tokio::time::{Instant, sleep};

use super::names::{both_sides, changeable};
use super::not_stored;
use crate::caller::Caller;
use crate::cluster::{Answer, Changes, NodesByRemark, Order, Peer, PeerGroup};
use crate::daemon::policy::{Change, Layers};
use crate::daemon::supervisor::Supervisor;
use crate::os;
use crate::scheduler::{Host, ScheduledJob, Task};

/// The C library and the Python package wait five seconds for their reply.
const LEAD_TIMEOUT: Duration = Duration::from_secs(4);
const SHARE_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_SPACING: Duration = Duration::from_millis(250);
const MAX_HOPS: u8 = 2;
/// Every rank may make the same change. Within this time it is sent to all nodes only once.
const REPEAT_WINDOW: Duration = Duration::from_secs(5);

/// Remarks for whoever made the change, or why it has failed.
type Notes = Result<Vec<String>, Refusal>;

pub struct ChangeRequest {
    pub id: JobId,
    pub uid: u32,
    pub settings: Settings,
    /// How many nodes have passed it on.
    pub hops: u8,
}

pub fn change(daemon: &mut Supervisor, request: ChangeRequest) -> Task<Notes> {
    // A node that knows only some of the job's nodes may wrongly take itself for the lead.
    let is_in_doubt = |job: &dyn ScheduledJob| !job.profile().knows_its_nodes() || job.obstacle_to_change().is_some();
    let Some(job) = daemon.jobs.get_mut(request.id).filter(|job| is_in_doubt(&*job.scheduled)) else {
        return route(daemon, request);
    };
    let (confirmation, mailbox) = (job.scheduled.confirm(true), daemon.resources.mailbox.clone());
    Box::pin(async move {
        confirmation.await;
        let go_on = move |daemon: &mut Supervisor| {
            if let Some(job) = daemon.jobs.get(request.id) {
                daemon.dispatch_for(request.id, JobEvent::ProfileChanged(job.scheduled.profile()));
            }
            route(daemon, request)
        };
        mailbox.call(go_on).await.await
    })
}

fn route(daemon: &mut Supervisor, request: ChangeRequest) -> Task<Notes> {
    let obstacle = daemon.jobs.get(request.id).and_then(|job| job.scheduled.obstacle_to_change());
    let task = match daemon.core.job(request.id) {
        _ if let Some(obstacle) = obstacle => Err(failed(&format!("{obstacle}, so nothing was changed"))),
        Some(job) if !job.profile().knows_its_nodes() => {
            Err(failed("the scheduler cannot tell the job's nodes, so nothing was changed"))
        }
        Some(job) if job.role() == Role::Follower => pass_to_lead(daemon, request),
        _ => change_as_lead(daemon, request),
    };
    Box::pin(async { task?.await })
}

fn failed(message: &str) -> Refusal {
    RefusalKind::Failed.because(printable(message))
}

fn pass_to_lead(daemon: &Supervisor, request: ChangeRequest) -> Result<Task<Notes>, Refusal> {
    let ChangeRequest { id, uid, settings, hops } = request;
    let lead = both_sides(daemon, id).0.scheduled.peers().and_then(|peers| peers.lead).filter(|_| hops < MAX_HOPS);
    let lead = lead.ok_or_else(|| failed("the job's lead is not known just now, so nothing was changed"))?;
    let name = lead.name.clone();
    if let Some((key, _)) = settings.only(Key::is_action).iter().next() {
        let message =
            format!("{} must be set on the job's lead, {name}: no node takes a program from another", key.name());
        return Err(RefusalKind::Denied.because(printable(&message)));
    }
    let group = PeerGroup { cluster: daemon.resources.cluster.clone(), peers: vec![lead] };
    let (order, mailbox) = (Order::ChangePolicy { uid, settings, hops: hops + 1 }, daemon.resources.mailbox.clone());
    let turns = both_sides(daemon, id).0.turns_to_ask_lead.clone();
    Ok(Box::pin(async move {
        let deadline = Instant::now() + LEAD_TIMEOUT;
        let _turn = turns.acquire().await;
        let mut may_have_arrived = false;
        loop {
            let mut result = Ok(Answer::NotWatched);
            group.order(&order, deadline, |_, answer| result = answer).await;
            let cause = match result {
                Ok(Answer::Changed { changes, notes }) => {
                    return mailbox.call(move |daemon| take(daemon, id, &changes)).await.map(|_| notes);
                }
                Ok(Answer::Reply(ref reply)) if let Reply::Error(refusal) = &**reply => return Err(refusal.clone()),
                Ok(other) => other.into_error(),
                Err(cause) => {
                    let kind = cause.root_cause().downcast_ref().map(std::io::Error::kind);
                    may_have_arrived |= kind != Some(ErrorKind::ConnectionRefused);
                    cause
                }
            };
            // The lead may be restarting, or be a little later than this node to start the job.
            if group.cluster.is_none() || Instant::now() + SHARE_TIMEOUT >= deadline {
                let state = if may_have_arrived { "it may still be made" } else { "nothing was changed" };
                let cause = cause.root_cause();
                return Err(failed(&format!(
                    "a change goes through the job's lead, {name}, which has not confirmed it ({cause}), so {state}"
                )));
            }
            sleep(RETRY_SPACING).await;
        }
    }))
}

fn change_as_lead(daemon: &mut Supervisor, request: ChangeRequest) -> Result<Task<Notes>, Refusal> {
    let (id, now) = (request.id, os::now());
    let is_news = apply(daemon, id, request.uid, Change::Set(&request.settings))?;
    let job = daemon.jobs.get_mut(id).ok_or_else(has_ended)?;
    let mut peers = Vec::new();
    if is_news || job.changes_shared_at.is_none_or(|at| now >= at + REPEAT_WINDOW) {
        job.changes_shared_at = Some(now);
        peers = job.scheduled.peers().unwrap_or_default().nodes;
    }
    let sharing = send(daemon, id, peers);
    let mut notes = daemon.notes_on(both_sides(daemon, id).0.name());
    let (mailbox, store) = (daemon.resources.mailbox.clone(), daemon.resources.store.clone());
    Ok(Box::pin(async move {
        let Answers { changes, refused, silent } = sharing.await;
        let is_complete = refused.is_empty() && silent.is_empty();
        let finish = move |daemon: &mut Supervisor| {
            let job = daemon.jobs.get_mut(id)?;
            if !is_complete {
                job.changes_shared_at = None;
            }
            Some(changes.later_than(job.registration.layers.changes()))
        };
        let only_theirs = mailbox.call(finish).await.unwrap_or_default();
        if !refused.is_empty() {
            let refusals = refused.lines(" refused it").join("; ");
            return Err(failed(&format!("the job is only reported until this change is undone, because {refusals}")));
        }
        if !only_theirs.is_empty() {
            let keys = key_names(&only_theirs);
            notes.push(format!(
                "other nodes have a `set` that the lead has not, so the job may be only reported until you set {keys} again"
            ));
        }
        notes.extend(silent.lines(" did not answer, and gets the change later"));
        notes.extend(store.flush().await.err().map(not_stored));
        Ok(notes)
    }))
}

fn key_names(settings: &Settings) -> String {
    settings.iter().map(|(key, _)| key.name()).collect::<Vec<_>>().join(", ")
}

/// Makes a user's change on this node. Returns whether it has altered a key.
pub fn apply(daemon: &mut Supervisor, id: JobId, uid: u32, change: Change) -> Result<bool, Refusal> {
    let job = daemon.jobs.get(id).ok_or_else(has_ended)?;
    changeable(daemon, &Caller::remote(uid), vec![id])?;
    let layers = job.registration.layers.changed(change, uid, &*job.scheduled, &daemon.resources.config)?;
    replace_layers(daemon, id, layers)
}

/// Takes the lead's changes. Returns all that this node then has.
pub fn take(daemon: &mut Supervisor, id: JobId, changes: &Changes) -> Result<Changes, Refusal> {
    changes.set.refuse_actions().map_err(|cause| RefusalKind::Denied.because(cause))?;
    let mut layers = daemon.jobs.get(id).ok_or_else(has_ended)?.registration.layers.clone();
    layers.merge(changes);
    replace_layers(daemon, id, layers)?;
    own(daemon, id)
}

/// All of the changes that this node has.
pub fn own(daemon: &Supervisor, id: JobId) -> Result<Changes, Refusal> {
    Ok(daemon.jobs.get(id).ok_or_else(has_ended)?.registration.layers.changes().clone())
}

fn replace_layers(daemon: &mut Supervisor, id: JobId, layers: Layers) -> Result<bool, Refusal> {
    let (old, new) = (both_sides(daemon, id).0.registration.layers.settings(), layers.settings());
    daemon.amend(id, |registration| registration.layers = layers)?;
    let altered = new.differing_from(&old);
    if !altered.is_empty()
        && let Some(mut job) = daemon.context(id, os::now())
    {
        // The values are the owner's, and the log is not.
        job.record("changed", "set", format!("these keys have been set: {}", key_names(&altered)));
    }
    Ok(!altered.is_empty())
}

fn has_ended() -> Refusal {
    RefusalKind::NoJob.because("the job has just ended")
}

/// A follower asks its lead for the changes. A lead gives them to all nodes, or `only` to those. If that fails, the next
/// round of votes asks for it again.
pub fn share_policy(daemon: &Supervisor, id: JobId, only: Option<&[String]>) {
    let Some(mut peers) = daemon.jobs.get(id).and_then(|job| job.scheduled.peers()) else { return };
    if let Some(lead) = peers.lead {
        let (answers, mailbox) = (exchange(daemon, vec![lead], Changes::default()), daemon.resources.mailbox.clone());
        tokio::spawn(async move {
            let changes = answers.await.changes;
            mailbox.call(move |daemon| take(daemon, id, &changes)).await
        });
        return;
    }
    if let Some(names) = only {
        let names = std::collections::HashSet::<&String>::from_iter(names);
        peers.nodes.retain(|peer| names.contains(&peer.name));
    }
    tokio::spawn(send(daemon, id, peers.nodes));
}

#[derive(Default)]
struct Answers {
    /// Those of all that have answered, together.
    changes: Changes,
    refused: NodesByRemark,
    silent: NodesByRemark,
}

/// Gives the peers this node's changes, if there are any.
fn send(daemon: &Supervisor, id: JobId, mut peers: Vec<Peer>) -> Task<Answers> {
    let own = both_sides(daemon, id).0.registration.layers.changes().clone();
    if own.set.is_empty() {
        peers.clear();
    }
    exchange(daemon, peers, own)
}

fn exchange(daemon: &Supervisor, peers: Vec<Peer>, changes: Changes) -> Task<Answers> {
    let group = PeerGroup { cluster: daemon.resources.cluster.clone(), peers };
    Box::pin(async move {
        let mut answers = Answers::default();
        if group.cluster.is_none() || group.peers.is_empty() {
            return answers;
        }
        let note = |node: &str, answer| match answer {
            Ok(Answer::Changes(theirs)) => answers.changes.merge(&theirs),
            Ok(Answer::NotWatched) => {}
            Ok(other) => answers.refused.add_failure(node, &other.into_error()),
            Err(cause) => answers.silent.add_failure(node, &cause),
        };
        group.order(&Order::SharePolicy(changes), Instant::now() + SHARE_TIMEOUT, note).await;
        answers
    })
}
