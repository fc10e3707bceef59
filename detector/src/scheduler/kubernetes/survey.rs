//! Asks the API server for a container's gang: who is in it, who leads it, and whether all of it has started.
//!
//! A follower stops as soon as it knows its lead, so that a gang of N pods does not make N lists of N.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use detector_client::policy::{Policy, Scope};
use detector_core::Placement;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;

use super::config::Config;
use super::container::{Container, has_finished, is_overdue, is_terminating, main_container};
use super::gang::{self, Gang, Search, controller};
use super::kinds::has_labels;
use super::namespace::Namespace;
use super::network::{Daemons, probes_of};
use super::request::{PAUSE, Request};
use super::wholeness::{Listed, Wholeness, judge};
use crate::scheduler::membership;

const FIRST_PAGE: u32 = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    /// Names the gang in the same way on all of its nodes.
    pub gang: String,
    /// The first container that is watched as a part of this gang. `None` if all are being deleted.
    pub lead: Option<Container>,
    /// An earlier one would lead, but no daemon answers on its node.
    pub has_lost_its_lead: bool,
    /// All that are running. Only the lead knows them.
    pub members: Vec<Container>,
    /// A hash of all of its pods and of what they ask for. A pod can come and finish between two surveys.
    pub fingerprint: u64,
    /// Why the gang is not judged now.
    pub waits_for: Option<String>,
    /// The job may have other pods, which cannot be found or get another verdict.
    pub is_component: bool,
    pub owner: Option<OwnerReference>,
    /// Where the kubelet's probes of the own container come from, each with the port that they go to.
    pub probes: Vec<SocketAddr>,
}

impl Roster {
    pub fn is_led_by(&self, own: &Container) -> bool {
        self.lead.as_ref().is_some_and(|lead| lead.id == own.id)
    }

    pub fn placement(&self, own: &Container) -> Placement {
        let ids: Vec<_> = self.members.iter().map(|member| &member.id).collect();
        Placement {
            node_count: Some(if self.is_led_by(own) { ids.len() } else { 2 }),
            membership: membership(&(&self.gang, ids, self.fingerprint, self.waits_for.is_some())),
            nodes_in_doubt: false,
            leads: self.is_led_by(own),
            is_component: self.is_component,
        }
    }
}

pub struct Survey<'a> {
    pub namespace: Namespace<'a>,
    pub config: &'a Config,
    pub own: &'a Container,
    /// The one by which it is being watched.
    pub request: &'a Request,
    pub scope: Scope,
    pub timeout: Duration,
    /// The site's policy for all jobs.
    pub site: Policy,
    pub allow_opt_out: bool,
    pub peer_port: Option<u16>,
}

struct Lead {
    container: Container,
    /// The container that the job's progress is best told by has ended, cannot lead, or is not known.
    is_stand_in: bool,
}

impl Survey<'_> {
    /// `None` if the container is no longer running.
    pub async fn take(&self) -> Result<Option<Roster>> {
        let pod = self.namespace.get::<Pod>(&self.own.pod.name, &self.own.pod.uid).await?;
        let Some(pod) = pod.filter(|pod| self.own.runs_in(pod)) else { return Ok(None) };
        ensure!(Request::of(&pod) == *self.request, "its annotations have changed, and this node has yet to follow");
        let (gang, search, is_component) = self.gang(&pod).await?;
        let mut roster = Roster {
            gang: format!("kubernetes:{}:{gang}", self.namespace.name),
            is_component,
            owner: controller(&pod.metadata).cloned(),
            probes: probes_of(&pod, self.own)?,
            ..Roster::default()
        };

        let mut daemons = Daemons::new(self.own.node_ip, self.peer_port);
        let found = match &search {
            Some(search) => self.find_lead(search, &gang, &pod, &mut daemons).await?,
            None => None,
        };
        let Some(lead) = found.or_else(|| self.as_lead(&pod, &gang)) else { return Ok(Some(roster)) };
        roster.has_lost_its_lead = daemons.is_any_missing();
        roster.is_component |= self.scope == Scope::Lead && (lead.is_stand_in || roster.has_lost_its_lead);
        roster.lead = Some(lead.container);
        if !roster.is_led_by(self.own) {
            return Ok(Some(roster));
        }

        let mut listed = Vec::new();
        if let Some(search) = &search {
            let mut pages = self.namespace.list(search.with(None));
            while let Some(pods) = pages.next::<Pod>().await? {
                for other in pods.iter().filter(|other| gang.includes(other, &pod)) {
                    listed.push(self.add(other, &gang, Some(search), &mut daemons, &mut roster).await);
                }
            }
        }
        if !listed.iter().any(|it| it.name == self.own.pod.name) {
            // A search that misses this pod may miss others.
            roster.is_component |= search.is_some();
            listed.push(self.add(&pod, &gang, None, &mut daemons, &mut roster).await);
        }
        roster.fingerprint = membership(&Vec::from_iter(listed.iter().map(|pod| pod.fingerprint)));
        match judge(self.namespace, &pod, &gang, &listed).await? {
            Wholeness::Whole => {}
            Wholeness::NotWhile(why) => roster.waits_for = Some(why),
            Wholeness::CannotBeTold => roster.is_component = true,
        }
        Ok(Some(roster))
    }

    /// With the search for its other pods, and whether it may be only a part of a job.
    async fn gang(&self, pod: &Pod) -> Result<(Gang, Option<Search>, bool)> {
        let gang = Gang::of(pod, self.scope, self.config);
        Ok(match &gang {
            Gang::Group(kind, _) => (gang.clone(), Some(Search::for_group(kind, pod)), false),
            Gang::Job(owner) => {
                let job = self.namespace.get::<Job>(&owner.name, &owner.uid).await?.context("its Job is gone")?;
                let is_component = !job.owner_references().iter().all(|it| self.config.owns_whole_jobs(it));
                if gang::has_independent_pods(&job) {
                    (Gang::Pod(self.own.pod.uid.clone()), None, is_component)
                } else {
                    (gang, Some(Search::for_job(job)?), is_component)
                }
            }
            // Such as a workflow's head, which may wait in silence for pods that name no owner.
            Gang::Pod(_) => (gang, None, self.scope == Scope::Job && *self.request == Request::Nothing),
            Gang::Unknown(_) => (gang, None, true),
        })
    }

    async fn find_lead(&self, search: &Search, gang: &Gang, own: &Pod, daemons: &mut Daemons) -> Result<Option<Lead>> {
        let mut has_passed_first = false;
        for first in search.first.iter().map(Some).chain([None]) {
            let (mut pages, mut has_any) = (self.namespace.list(search.with(first).limit(FIRST_PAGE)), false);
            has_passed_first |= first.is_none() && !search.first.is_empty();
            while let Some(pods) = pages.next::<Pod>().await? {
                let pods: Vec<&Pod> = pods.iter().filter(|pod| gang.includes(pod, own)).collect();
                let is_live = |pod: &&&Pod| !has_finished(pod) && !is_terminating(pod);
                let is_guess = has_passed_first || (first.is_some() && pods.iter().filter(is_live).count() > 1);
                for pod in pods {
                    has_any = true;
                    if let Some(lead) = self.as_lead(pod, gang)
                        && daemons.answers_at(lead.container.node_ip).await
                    {
                        return Ok(Some(Lead { is_stand_in: lead.is_stand_in || is_guess, ..lead }));
                    }
                }
            }
            has_passed_first |= has_any;
        }
        Ok(None)
    }

    /// `None` if the pod cannot lead.
    fn as_lead(&self, pod: &Pod, gang: &Gang) -> Option<Lead> {
        let request = Request::of(pod);
        let is_watched = || request.is_watched(pod, self.config, self.allow_opt_out) && self.gang_of(pod) == *gang;
        let can_lead = !is_terminating(pod) && (self.is_own(pod) || is_watched());
        let container = Container::running_in(pod).into_iter().next().filter(|_| can_lead)?;
        Some(Lead { is_stand_in: main_container(pod) != Some(&container.name), container })
    }

    fn is_own(&self, pod: &Pod) -> bool {
        pod.metadata.uid.as_ref() == Some(&self.own.pod.uid)
    }

    async fn add(
        &self,
        pod: &Pod,
        gang: &Gang,
        search: Option<&Search>,
        daemons: &mut Daemons,
        roster: &mut Roster,
    ) -> Listed {
        let (mut running, is_abandoned) = (Container::running_in(pod), is_overdue(pod, self.timeout));
        // A dead node would hold off every kill. If only its kubelet has died, the pod may still be working.
        if is_abandoned && !daemons.answers_at(running.first().and_then(|it| it.node_ip)).await {
            running.clear();
        }
        roster.is_component |= !running.is_empty() && !self.is_own(pod) && self.gang_of(pod) != *gang;
        roster.members.extend(running);
        let is_first = search.iter().flat_map(|search| &search.first).any(|labels| has_labels(pod, labels));
        // That pod's node may not have seen a new pause yet.
        let fingerprint = membership(&(pod.uid(), Request::of(pod), pod.annotations().get(PAUSE)));
        Listed { is_abandoned, is_first, fingerprint, ..Listed::of(pod) }
    }

    /// As that pod's own node takes it.
    fn gang_of(&self, pod: &Pod) -> Gang {
        let policy = self.config.policy_for(self.namespace.name, true, self.site.clone());
        Gang::of(pod, policy.with(&Request::of(pod).settings().unwrap_or_default()).scope, self.config)
    }
}
