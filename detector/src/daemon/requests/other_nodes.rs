//! What a `set` on one node means for a job on several, each of which has a policy of its own.
//!
//! The keys that only the lead acts on are passed to it. The others stay here, so that one node's return to a short
//! timeout cannot cut short another's long one.

use detector_client::policy::{Key, Scope, Settings};
use detector_client::protocol::{Refusal, RefusalKind, Reply, Request};
use detector_client::text::printable;
use tokio::sync::Semaphore;

use super::names::both_sides;
use crate::caller::Caller;
use crate::cluster::Cluster;
use crate::core::{JobId, Reach, Role};
use crate::daemon::registration::Registration;
use crate::daemon::supervisor::Supervisor;

/// Every rank may run the same `set`, and the lead should not get them all at once.
static TURNS_TO_ASK: Semaphore = Semaphore::const_new(2);

#[derive(Default)]
pub struct Plan {
    pub for_lead: Option<ForLead>,
    /// Names the keys that the other nodes need too.
    pub note: Option<String>,
}

pub struct ForLead {
    cluster: Cluster,
    lead: String,
    uid: u32,
    job: String,
    settings: Settings,
}

/// `changed` is the job's registration with `settings` in it. Refuses what could have no effect from this node.
pub fn plan(
    daemon: &Supervisor,
    caller: &Caller,
    id: JobId,
    settings: &Settings,
    changed: &Registration,
) -> Result<Plan, Refusal> {
    let (job, decided) = both_sides(daemon, id);
    // A relay tells every node by itself.
    if caller.is_remote || !matches!(decided.role(), Role::Lead | Role::Follower) {
        return Ok(Plan::default());
    }
    let new = changed.policy(&*job.scheduled, daemon.resources.config.site_policy());
    let reach = |key| Reach::of(key, decided.policy(), &new);
    let (for_lead, for_each) =
        (settings.only(|key| reach(key) == Reach::Lead), settings.only(|key| reach(key) == Reach::Node));
    let note = (!for_each.is_empty() && new.scope != Scope::Lead).then(|| {
        format!(
            "{} changed on this node only, and the job's other nodes go by their own: \
             run the same set on each, or once on a login node",
            names(&for_each)
        )
    });
    if decided.role() == Role::Lead {
        return Ok(Plan { for_lead: None, note });
    }

    let lead = job.scheduled.lead().unwrap_or_else(|| "another node".into());
    let refuse = |keys: &Settings, why: &str| Err(RefusalKind::Denied.because(only_on_lead(keys, &lead, why)));
    if new.scope == Scope::Lead && for_lead != *settings {
        return refuse(&settings.only(|key| reach(key) != Reach::Lead), "the job has scope=lead");
    }
    if for_lead.is_empty() {
        return Ok(Plan { for_lead: None, note });
    }
    let actions = settings.only(Key::is_action);
    if !actions.is_empty() {
        return refuse(&actions, "no node takes a program from another");
    }
    // A pod's lead is a container, whose name is not that of a daemon.
    let has_daemons_names = job.scheduled.node_name() == Some(daemon.resources.node_name());
    let Some(cluster) = daemon.resources.cluster.clone().filter(|_| has_daemons_names) else {
        return refuse(&for_lead, "this node cannot pass a change on");
    };
    let for_lead = ForLead { cluster, lead, uid: caller.uid, job: job.name().to_owned(), settings: for_lead };
    Ok(Plan { for_lead: Some(for_lead), note })
}

impl ForLead {
    /// Returns the lead's notes.
    pub async fn send(self) -> Result<Vec<String>, Refusal> {
        let _turn = TURNS_TO_ASK.acquire().await;
        let request = Request::Set { job: Some(self.job), policy: self.settings.clone() };
        let why = match self.cluster.request_all(self.uid, [(self.lead.clone(), request)]).await.pop() {
            Some((_, Ok(Reply::Done { notes }))) => return Ok(notes),
            Some((_, Ok(Reply::Error(refusal)))) => format!("it has refused ({refusal})"),
            Some((_, Err(cause))) => format!("it did not answer ({})", cause.root_cause()),
            _ => "its reply makes no sense".into(),
        };
        let message = only_on_lead(&self.settings, &self.lead, &why);
        Err(RefusalKind::Failed.because(format!("{message}. Any other keys are in force on this node")))
    }
}

fn only_on_lead(keys: &Settings, lead: &str, why: &str) -> String {
    printable(&format!(
        "{} must be set on the job's lead, {lead}, and {why}: run the set there, or on a login node",
        names(keys)
    ))
}

fn names(settings: &Settings) -> String {
    settings.iter().map(|(key, _)| key.name()).collect::<Vec<_>>().join(", ")
}
