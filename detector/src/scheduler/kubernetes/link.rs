//! A member's exchanges with the API server: it keeps up with its gang, confirms that before a kill, and marks its pods.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::Result;
use detector_client::policy::{Policy, Scope};
use detector_core::{CgroupLifetime, LiveRun, Placement, Profile, RunStatus};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::container::{Container, PodId};
use super::dependents;
use super::events::{EventRecorder, Reason};
use super::log::Log;
use super::namespace::Namespace;
use super::request::Request;
use super::survey::{Roster, Survey};
use crate::os::lock;
use crate::scheduler::HostCall;
use crate::scheduler::rate_limit::jittered;

/// Between two surveys while a gang is starting, or the API server is down. It doubles up to the job's timeout.
const SHORTEST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_mins(15);
const RETRACTION_TRIES: u32 = 100;

/// What a member shares with its tasks.
pub struct SharedMember {
    pub own: Container,
    pub request: Request,
    pub recorder: EventRecorder,
    pub site: Policy,
    pub allow_opt_out: bool,
    pub peer_port: Option<u16>,
    pub known: Mutex<Known>,
    pub wake: Notify,
    /// Held for a survey or a change of conditions, so that an older one cannot overtake a newer.
    pub turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub struct Known {
    /// The scope and the timeout in force.
    pub policy: Option<(Scope, Duration)>,
    pub roster: Option<Roster>,
    pub kill: Option<Kill>,
    pub cgroup: Option<PathBuf>,
    pub has_told_of_wait: bool,
    /// A pod that the gang has started is running.
    pub has_dependents: bool,
    /// The watched containers of its namespace on this node.
    pub neighbours: Arc<[Weak<SharedMember>]>,
}

/// An announced kill. It goes to the containers that were judged, and never to one that has joined since.
pub struct Kill {
    pub roster: Roster,
    pub reason: &'static str,
    pub message: String,
    pub log: Option<Log>,
    pub is_marked: bool,
    pub has_begun: bool,
}

pub fn profile_of(roster: Option<&Roster>, own: &Container) -> Profile {
    let unknown =
        Placement { node_count: None, membership: 0, nodes_in_doubt: false, leads: true, is_component: false };
    let placement = roster.map_or(unknown, |roster| roster.placement(own));
    Profile {
        placement: Some(placement),
        cgroup: CgroupLifetime::ComesAndGoes,
        volumes: Some(own.pod.uid.clone()),
        ..Profile::default()
    }
}

pub fn pods_of<'a>(containers: impl IntoIterator<Item = &'a Container>) -> Vec<PodId> {
    Vec::from_iter(containers.into_iter().map(|it| it.pod.clone()).collect::<BTreeSet<_>>())
}

impl SharedMember {
    /// The IDs of its gang's other containers on this node. Only the lead's roster would have them.
    pub fn siblings(&self) -> Vec<String> {
        let gang_of = |member: &Self| Some(lock(&member.known).roster.as_ref()?.gang.clone());
        let gang = gang_of(self);
        let neighbours = lock(&self.known).neighbours.clone();
        let others = neighbours.iter().filter_map(Weak::upgrade).filter(|other| other.own.id != self.own.id);
        others.filter(|other| gang.is_some() && gang_of(other) == gang).map(|other| other.own.id.clone()).collect()
    }

    fn namespace(&self) -> Namespace<'_> {
        Namespace { api: &self.recorder.api, name: &self.own.pod.namespace }
    }

    /// Returns whether the answer has changed. It lists the whole namespace, so it is not part of every survey.
    async fn look_for_dependents(&self, roster: &Roster) -> Result<bool> {
        let has_any = !roster.members.is_empty() && dependents::any_runs(self.namespace(), &roster.members).await?;
        Ok(std::mem::replace(&mut lock(&self.known).has_dependents, has_any) != has_any)
    }

    /// Returns the gang, and the profile if that is news. `None` if the container is no longer running.
    pub async fn survey(&self) -> Result<Option<(Roster, Option<Profile>)>> {
        let (scope, timeout) = lock(&self.known).policy.unwrap_or((Scope::Job, self.site.timeout));
        let survey = Survey {
            namespace: self.namespace(),
            config: &self.recorder.api.config().unwrap_or_default(),
            own: &self.own,
            request: &self.request,
            scope,
            timeout,
            site: self.site.clone(),
            allow_opt_out: self.allow_opt_out,
            peer_port: self.peer_port,
        };
        let Some(roster) = survey.take().await? else { return Ok(None) };

        let mut known = lock(&self.known);
        // Pods exit during the grace time, and the others must still get all of it.
        if known.kill.as_ref().is_some_and(|kill| kill.has_begun) {
            return Ok(Some((roster, None)));
        }
        let before = profile_of(known.roster.replace(roster.clone()).as_ref(), &self.own);
        let news = Some(profile_of(Some(&roster), &self.own)).filter(|profile| *profile != before);
        // Sent under the lock, so that the core has it before any kill that was announced with this roster.
        if news.is_some() {
            self.recorder.remote.tell(HostCall::ProfileChanged(self.own.job_name()));
        }
        Ok(Some((roster, news)))
    }

    /// Nothing else would tell a follower that its lead has gone, or a lead that a pod has been replaced.
    pub async fn keep_surveying(self: Arc<Self>) {
        let mut wait = SHORTEST_WAIT;
        loop {
            let turn = self.turn.lock().await;
            let roster = self.survey().await.ok().flatten().map(|(roster, _)| roster);
            if let Some(roster) = roster.as_ref().filter(|_| lock(&self.known).has_dependents) {
                // After a failure, they are taken to be running still.
                let _ = self.look_for_dependents(roster).await;
            }
            let is_settled = roster.is_some_and(|roster| roster.waits_for.is_none() && !roster.has_lost_its_lead);
            drop(turn);
            let period = lock(&self.known).policy.map_or(LONGEST_WAIT, |(_, timeout)| timeout);
            let period = period.clamp(SHORTEST_WAIT, LONGEST_WAIT);
            let _ = timeout(jittered(if is_settled { period } else { wait }), self.wake.notified()).await;
            wait = if is_settled { SHORTEST_WAIT } else { (wait * 2).min(period) };
        }
    }

    pub async fn confirm(&self) -> Result<RunStatus> {
        let _turn = self.turn.lock().await;
        let Some((roster, correction)) = self.survey().await? else {
            return Ok(RunStatus::Over("its container is no longer running"));
        };
        // The job's activity has been measured without that knowledge, so its clock restarts.
        if roster.waits_for.is_none() && self.look_for_dependents(&roster).await? {
            return Ok(RunStatus::Live(LiveRun { is_running: false, correction, ..LiveRun::default() }));
        }
        match &roster.waits_for {
            Some(why) if correction.is_none() && !std::mem::replace(&mut lock(&self.known).has_told_of_wait, true) => {
                let text = format!("the gang is silent, but is not judged while {why}");
                tokio::spawn(self.recorder.event(&pods_of([&self.own]), roster.owner.as_ref(), Reason::Waiting, &text));
            }
            Some(_) => {}
            None => self.mark_if_unchanged(&roster).await?,
        }
        let (is_running, is_component) = (roster.waits_for.is_none(), roster.is_component);
        Ok(RunStatus::Live(LiveRun { is_running, is_component, correction, ..LiveRun::default() }))
    }

    /// A `podFailurePolicy` needs the condition before the pod fails, so there is no kill without it.
    async fn mark_if_unchanged(&self, roster: &Roster) -> Result<()> {
        let is_due = |kill: &&mut Kill| !kill.is_marked && kill.roster.members == roster.members;
        let due = lock(&self.known).kill.as_mut().filter(is_due).map(|kill| (kill.reason, kill.message.clone()));
        let Some((reason, message)) = due else { return Ok(()) };
        self.recorder.mark(pods_of(&roster.members), reason, &message).await?;
        if let Some(kill) = lock(&self.known).kill.as_mut().filter(is_due) {
            kill.is_marked = true;
        }
        Ok(())
    }

    pub async fn retract(self: Arc<Self>, mut pods: Vec<PodId>, why: String) {
        for tries in 0..RETRACTION_TRIES {
            let turn = self.turn.lock().await;
            // A later kill has marked them again.
            if lock(&self.known).kill.as_ref().is_some_and(|kill| kill.is_marked) {
                return;
            }
            while let Some(pod) = pods.last()
                && self.recorder.unmark(pod, "Withdrawn", &why).await.is_ok()
            {
                pods.pop();
            }
            drop(turn);
            if pods.is_empty() {
                let owner = lock(&self.known).roster.as_ref().and_then(|roster| roster.owner.clone());
                return self.recorder.event(&pods_of([&self.own]), owner.as_ref(), Reason::Withdrawn, &why).await;
            }
            sleep(jittered(SHORTEST_WAIT * (tries + 1))).await;
        }
        warn!("job {}: {} pods keep the condition of a kill that was withdrawn", self.own.job_name(), pods.len());
        self.recorder.remote.tell(HostCall::CountError);
    }
}
