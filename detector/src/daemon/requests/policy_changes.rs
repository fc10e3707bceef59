//! Takes a change of a job's policy to all of its nodes. A follower passes it to the lead, which makes it and then shares
//! all changes so far. A node that has missed them asks when it starts to watch the job, or is given them when its vote
//! shows another policy. Until then its vote is unknown.

use std::time::Duration;

use detector_client::policy::Key;
use detector_client::protocol::{Refusal, RefusalKind, Reply};
use detector_client::text::printable;
use detector_core::{JobEvent, JobId, Role};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::names::{both_sides, changeable};
use super::not_stored;
use crate::caller::Caller;
use crate::cluster::{Answer, Change, Changes, NodesByRemark, Order, PeerGroup};
use crate::daemon::supervisor::Supervisor;
use crate::scheduler::{Host, Task};

/// The C library and the Python package wait five seconds for their reply.
const LEAD_TIMEOUT: Duration = Duration::from_secs(4);
const SHARE_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_SPACING: Duration = Duration::from_millis(250);
const MAX_HOPS: u8 = 2;
const MAX_ATTEMPTS: usize = 3;

/// Every rank may make the same change, and the lead should not get them all at once.
static TURNS_TO_ASK: Semaphore = Semaphore::const_new(2);

/// Remarks for whoever made the change, or why it has failed.
type Notes = Result<Vec<String>, Refusal>;

#[derive(Clone)]
pub struct ChangeRequest {
    pub id: JobId,
    pub uid: u32,
    pub change: Change,
    /// How many nodes have passed it on.
    pub hops: u8,
}

pub fn change(daemon: &mut Supervisor, request: ChangeRequest) -> Task<Notes> {
    let Some(job) = daemon.jobs.get_mut(request.id).filter(|job| !job.scheduled.profile().knows_its_nodes()) else {
        return route(daemon, request);
    };
    // A node that knows only some of the job's nodes may wrongly take itself for the lead.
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
    let task = match daemon.core.job(request.id) {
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
    let ChangeRequest { id, uid, change, hops } = request;
    let lead = both_sides(daemon, id).0.scheduled.peers().and_then(|peers| peers.lead).filter(|_| hops < MAX_HOPS);
    let lead = lead.ok_or_else(|| failed("the job's lead is not known just now, so nothing was changed"))?;
    let name = lead.name.clone();
    if let Change::Set(settings) = &change
        && let Some((key, _)) = settings.only(Key::is_action).iter().next()
    {
        let message =
            format!("{} must be set on the job's lead, {name}: no node takes a program from another", key.name());
        return Err(RefusalKind::Denied.because(printable(&message)));
    }
    let group = PeerGroup { cluster: daemon.resources.cluster.clone(), peers: vec![lead] };
    let order = Order::ChangePolicy { uid, change, hops: hops + 1 };
    Ok(Box::pin(async move {
        let deadline = Instant::now() + LEAD_TIMEOUT;
        let _turn = TURNS_TO_ASK.acquire().await;
        loop {
            let mut result = Ok(Answer::NotWatched);
            group.order(&order, deadline, |_, answer| result = answer).await;
            let cause = match result {
                Ok(Answer::Reply(reply)) => match *reply {
                    Reply::Done { notes } => return Ok(notes),
                    Reply::Error(refusal) => return Err(refusal),
                    other => Answer::Reply(Box::new(other)).into_error(),
                },
                Ok(other) => other.into_error(),
                Err(cause) => cause,
            };
            // The lead may be restarting, or be a little later than this node to start the job.
            if group.cluster.is_none() || Instant::now() + SHARE_TIMEOUT >= deadline {
                let cause = cause.root_cause();
                return Err(failed(&format!(
                    "a change goes through the job's lead, {name}, and it did not answer ({cause})"
                )));
            }
            sleep(RETRY_SPACING).await;
        }
    }))
}

fn change_as_lead(daemon: &mut Supervisor, request: ChangeRequest) -> Result<Task<Notes>, Refusal> {
    let mut sharing = apply(daemon, &request)?;
    let mut notes = daemon.notes_on(both_sides(daemon, request.id).0.name());
    let (mailbox, store) = (daemon.resources.mailbox.clone(), daemon.resources.store.clone());
    Ok(Box::pin(async move {
        for _ in 0..MAX_ATTEMPTS {
            let shared = sharing.await;
            if shared.was_behind {
                let request = request.clone();
                sharing = mailbox.call(move |daemon| apply(daemon, &request)).await?;
                continue;
            }
            if !shared.refused.is_empty() {
                let refusals = shared.refused.lines(" refused it").join("; ");
                return Err(failed(&format!(
                    "the job is only reported until this change is undone, because {refusals}"
                )));
            }
            notes.extend(shared.silent.lines(" did not answer, and gets the change later"));
            if matches!(request.change, Change::Set(_)) {
                notes.extend(store.flush().await.err().map(not_stored));
            }
            return Ok(notes);
        }
        Err(failed("the job's policy is being changed on another node too: try again"))
    }))
}

/// Makes the change on this node. The task gives it to the others.
fn apply(daemon: &mut Supervisor, request: &ChangeRequest) -> Result<Task<Sharing>, Refusal> {
    let id = request.id;
    let job = daemon.jobs.get(id).ok_or_else(has_ended)?;
    changeable(daemon, &Caller::remote(request.uid), vec![id])?;
    let layers =
        job.registration.layers.changed(&request.change, request.uid, &*job.scheduled, &daemon.resources.config)?;
    let revision = Some(layers.changes().revision);
    daemon.amend(id, |registration| registration.layers = layers)?;
    let job = daemon.jobs.get_mut(id).ok_or_else(has_ended)?;
    let is_repeated = std::mem::replace(&mut job.shared_revision, revision) == revision;
    let peers = if is_repeated { Vec::new() } else { job.scheduled.peers().unwrap_or_default().nodes };
    Ok(exchange(daemon, id, PeerGroup { cluster: daemon.resources.cluster.clone(), peers }, true))
}

fn has_ended() -> Refusal {
    RefusalKind::NoJob.because("the job has just ended")
}

/// Performs `JobEffect::SharePolicy`. If it fails, the next round of votes asks for it again.
pub fn share_policy(daemon: &Supervisor, id: JobId, only: Option<&[String]>) {
    let Some(all) = daemon.jobs.get(id).and_then(|job| job.scheduled.peers()) else { return };
    let mut peers = all.lead.map_or(all.nodes, |lead| vec![lead]);
    if let Some(names) = only {
        let names = std::collections::HashSet::<&String>::from_iter(names);
        peers.retain(|peer| names.contains(&peer.name));
    }
    tokio::spawn(exchange(daemon, id, PeerGroup { cluster: daemon.resources.cluster.clone(), peers }, false));
}

/// What has come of sharing this node's changes.
#[derive(Default)]
struct Sharing {
    /// Another node had changes that this one lacked, and they have taken the place of this one's.
    was_behind: bool,
    refused: NodesByRemark,
    silent: NodesByRemark,
}

/// Gives this node's changes to the group, and takes theirs if they are newer.
///
/// `has_just_changed`: the last revision is this node's new one, so another node's with the same number is news too.
fn exchange(daemon: &Supervisor, id: JobId, group: PeerGroup, has_just_changed: bool) -> Task<Sharing> {
    if group.cluster.is_none() || group.peers.is_empty() {
        return Box::pin(async { Sharing::default() });
    }
    let own = both_sides(daemon, id).0.registration.layers.changes().clone();
    let mailbox = daemon.resources.mailbox.clone();
    Box::pin(async move {
        let (mut shared, mut newest) = (Sharing::default(), own.clone());
        let take = |node: &str, answer| match answer {
            Ok(Answer::Changes(theirs)) if theirs != own && theirs.revision >= newest.revision => newest = theirs,
            Ok(Answer::Changes(_) | Answer::NotWatched) => {}
            Ok(other) => shared.refused.add_failure(node, &other.into_error()),
            Err(cause) => shared.silent.add_failure(node, &cause),
        };
        group.order(&Order::SharePolicy(own.clone()), Instant::now() + SHARE_TIMEOUT, take).await;
        if has_just_changed && newest != own && newest.revision == own.revision {
            newest.revision += 1;
        }
        let finish = move |daemon: &mut Supervisor| {
            let Some(job) = daemon.jobs.get_mut(id) else { return shared };
            if !shared.refused.is_empty() {
                job.shared_revision = None;
            }
            shared.was_behind = newest.revision > job.registration.layers.changes().revision;
            if let Err(refusal) = take_if_newer(daemon, id, newest) {
                shared.was_behind = false;
                shared.refused.add(&daemon.resources.node_name(), &refusal.message);
            }
            shared
        };
        mailbox.call(finish).await
    })
}

/// Returns the changes that this node then has.
pub fn take_if_newer(daemon: &mut Supervisor, id: JobId, changes: Changes) -> Result<Changes, Refusal> {
    let layers = &daemon.jobs.get(id).ok_or_else(has_ended)?.registration.layers;
    if changes.revision <= layers.changes().revision {
        return Ok(layers.changes().clone());
    }
    let layers = layers.with_changes(changes.clone())?;
    daemon.amend(id, |registration| registration.layers = layers)?;
    Ok(changes)
}
