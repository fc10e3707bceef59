//! Asks the API server for a container's gang: who is in it, who leads it, and whether all of it has started.
//!
//! Nothing is taken from a cache. A follower stops as soon as it knows its lead, so that a gang of N pods does not
//! make N lists of N.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use detector_client::policy::{Policy, Scope};
use detector_core::Placement;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::ResourceExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use kube::core::Selector;

use super::api::Api;
use super::config::Config;
use super::container::{Container, ended_at, has_finished, has_started, is_terminating};
use super::gang::{self, Gang, JOBSET_LABEL, KUBEFLOW_LABEL, controller, is_kind};
use super::request::{self, GANG, Request};
use crate::scheduler::membership;

const FIRST_PAGE: u32 = 8;
const PAGE: u32 = 250;
const MAX_PODS: usize = 16_384;
const MAX_OWNERS: usize = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    /// Names the gang in the same way on all of its nodes.
    pub gang: String,
    /// The first container that is watched as a part of this gang. `None` if all are being deleted.
    pub lead: Option<Container>,
    /// All that are running. Only the lead knows them.
    pub members: Vec<Container>,
    /// A hash of all of its pods and of what they ask for. A pod can come and finish between two surveys.
    pub fingerprint: u64,
    /// Why the gang is not judged now.
    pub waits_for: Option<String>,
    /// The job may have other pods, which cannot be found or get another verdict.
    pub is_component: bool,
    pub owner: Option<OwnerReference>,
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
    pub api: &'a Api,
    pub own: &'a Container,
    /// The one by which it is being watched.
    pub request: &'a Request,
    pub scope: Scope,
    /// The site's policy for all jobs.
    pub site: Policy,
    pub allow_opt_out: bool,
}

/// A pod of the gang. A whole `Pod` is too large to keep thousands of.
struct Listed {
    name: String,
    /// A hash of its UID and its request.
    fingerprint: u64,
    created: Option<Time>,
    /// When the last of its containers ended.
    ended: Option<Time>,
    controller: Option<OwnerReference>,
    has_finished: bool,
    is_terminating: bool,
    has_started: bool,
}

impl Survey<'_> {
    /// `None` if the container is no longer running.
    pub async fn take(&self) -> Result<Option<Roster>> {
        let (namespace, name) = (&self.own.pod.namespace, &self.own.pod.name);
        let pod = self.api.call(|client| async { kube::Api::<Pod>::namespaced(client, namespace).get(name).await });
        let Some(pod) = pod.await?.filter(|pod| self.own.runs_in(pod)) else { return Ok(None) };
        ensure!(Request::of(&pod) == *self.request, "its annotations have changed, and this node has yet to follow");
        let gang = Gang::of(&pod, self.scope);
        // Such as Spark's driver, which waits in silence for the pods that it has created.
        let may_own_others =
            matches!(gang, Gang::Pod(_)) && self.scope == Scope::Job && *self.request == Request::Nothing;
        let mut roster = Roster {
            gang: format!("kubernetes:{namespace}:{gang}"),
            is_component: matches!(gang, Gang::Unknown(_)) || may_own_others,
            owner: controller(&pod.metadata).cloned(),
            ..Roster::default()
        };
        let selector = match &gang {
            Gang::Label(name) => Some(format!("{GANG}={name}")),
            Gang::JobSet(name) => Some(format!("{JOBSET_LABEL}={name}")),
            Gang::PyTorchJob(owner) => Some(format!("{KUBEFLOW_LABEL}={}", owner.name)),
            Gang::Job(owner) => {
                let job = self.job(owner).await?.context("its Job is gone")?;
                roster.is_component = !gang::is_whole(&job);
                let selector = job.spec.and_then(|spec| spec.selector).context("its Job has no selector")?;
                Some(Selector::try_from(selector)?.to_string())
            }
            Gang::Pod(_) | Gang::Unknown(_) => None,
        };
        let mut listed = Vec::new();
        if let Some(selector) = &selector {
            self.list(selector, &gang, &mut roster, &mut listed).await?;
        }
        if roster.lead.is_none() && !listed.iter().any(|it| it.name == *name) {
            // A selector that misses this pod may miss others.
            roster.is_component |= selector.is_some();
            listed.push(self.add(&pod, &gang, &mut roster));
        }
        if !roster.is_led_by(self.own) {
            return Ok(Some(Roster { members: Vec::new(), ..roster }));
        }
        roster.fingerprint = membership(&Vec::from_iter(listed.iter().map(|pod| pod.fingerprint)));
        roster.waits_for = self.missing(&pod, &gang, &listed).await?;
        Ok(Some(roster))
    }

    /// The API server lists pods in the order of their names.
    async fn list(&self, selector: &str, gang: &Gang, roster: &mut Roster, listed: &mut Vec<Listed>) -> Result<()> {
        let mut page = ListParams::default().labels(selector).limit(FIRST_PAGE);
        loop {
            let list =
                |client| async { kube::Api::<Pod>::namespaced(client, &self.own.pod.namespace).list(&page).await };
            let pods = self.api.call(list).await?.context("its namespace is gone")?;
            for pod in &pods.items {
                // An earlier owner of the same name may have left pods behind.
                let is_a_strangers = matches!(gang, Gang::Job(owner) | Gang::PyTorchJob(owner)
                    if controller(&pod.metadata).is_some_and(|it| it.uid != owner.uid));
                if !is_a_strangers {
                    listed.push(self.add(pod, gang, roster));
                }
            }
            ensure!(listed.len() <= MAX_PODS, "its gang has more than {MAX_PODS} pods, which is the limit");
            let follows = roster.lead.is_some() && !roster.is_led_by(self.own);
            match pods.metadata.continue_.filter(|token| !token.is_empty() && !follows) {
                Some(token) => page = page.limit(PAGE).continue_token(&token),
                None => return Ok(()),
            }
        }
    }

    fn add(&self, pod: &Pod, gang: &Gang, roster: &mut Roster) -> Listed {
        let (running, request) = (Container::running_in(pod), Request::of(pod));
        let is_own = pod.uid().as_ref() == Some(&self.own.pod.uid);
        let config = self.api.config().unwrap_or_default();
        if !running.is_empty() && !is_own && self.gang_of(pod, &request, &config) != *gang {
            roster.is_component = true;
        } else if roster.lead.is_none()
            && !is_terminating(pod)
            && (is_own || request.is_watched(pod, &config, self.allow_opt_out))
        {
            roster.lead = running.first().cloned();
        }
        roster.members.extend(running);
        Listed {
            name: pod.name_any(),
            fingerprint: membership(&(pod.uid(), request)),
            created: pod.creation_timestamp(),
            ended: ended_at(pod),
            controller: controller(&pod.metadata).cloned(),
            has_finished: has_finished(pod),
            is_terminating: is_terminating(pod),
            has_started: has_started(pod),
        }
    }

    /// As that pod's own node takes it.
    fn gang_of(&self, pod: &Pod, request: &Request, config: &Config) -> Gang {
        let policy = config.policy_for(&self.own.pod.namespace, true, self.site.clone());
        Gang::of(pod, policy.with(&request.settings().unwrap_or_default()).scope)
    }

    /// What has to happen before the gang is whole.
    async fn missing(&self, own: &Pod, gang: &Gang, listed: &[Listed]) -> Result<Option<String>> {
        let present = || listed.iter().filter(|pod| !pod.is_terminating);
        if let Some(pod) = present().find(|pod| !pod.has_finished && !pod.has_started) {
            return Ok(Some(format!("a container of pod {} is not running", pod.name)));
        }
        let mut owners: BTreeMap<String, (Option<&OwnerReference>, Option<Job>)> = BTreeMap::new();
        match gang {
            Gang::Pod(_) | Gang::Unknown(_) => return Ok(None),
            Gang::Label(_) => {
                // Pods that had finished before any of the running ones existed are of an earlier run.
                let start = present().filter(|pod| !pod.has_finished).filter_map(|pod| pod.created.as_ref()).min();
                let count = present().filter(|pod| !pod.has_finished || pod.ended.as_ref() > start).count();
                let size = request::gang_size(own).unwrap_or_default().unwrap_or(0);
                if count < size {
                    return Ok(Some(format!("{count} of its {size} pods exist")));
                }
            }
            Gang::JobSet(name) => {
                let (jobs, wanted) = self.jobs_of_set(name).await?;
                if jobs.len() < wanted {
                    return Ok(Some(format!("{} of the {wanted} Jobs of JobSet {name} exist", jobs.len())));
                }
                owners.extend(jobs.into_iter().map(|job| (job.uid().unwrap_or_default(), (None, Some(job)))));
            }
            Gang::Job(_) | Gang::PyTorchJob(_) => {}
        }
        for owner in present().filter(|pod| !pod.has_finished).filter_map(|pod| pod.controller.as_ref()) {
            owners.entry(owner.uid.clone()).or_insert((Some(owner), None));
        }
        let unread = owners.values().filter(|(_, job)| job.is_none()).count();
        ensure!(unread <= MAX_OWNERS, "its pods have more than {MAX_OWNERS} owners, which is the limit");

        for (uid, (owner, job)) in &owners {
            let owned = || present().filter(|pod| pod.controller.as_ref().is_some_and(|it| it.uid == *uid));
            let running = owned().filter(|pod| !pod.has_finished).count();
            let (name, wanted) = match (owner, job) {
                (_, Some(job)) => (format!("Job {}", job.name_any()), gang::wanted_by_job(job)),
                (Some(owner), None) => {
                    let wanted = self.wanted_by(owner, owned().count() - running).await?;
                    (format!("{} {}", owner.kind, owner.name), wanted)
                }
                (None, None) => continue,
            };
            match wanted {
                None => return Ok(Some(format!("{name} is suspended, or is ending"))),
                Some(wanted) if running < wanted => {
                    return Ok(Some(format!("{running} of the {wanted} pods of {name} run")));
                }
                Some(_) => {}
            }
        }
        Ok(None)
    }

    /// How many pods it wants to be running, if it is active. Of a kind that is not known here, none.
    async fn wanted_by(&self, owner: &OwnerReference, finished: usize) -> Result<Option<usize>> {
        if is_kind(owner, "batch", "Job") {
            return Ok(self.job(owner).await?.as_ref().and_then(gang::wanted_by_job));
        }
        if !is_kind(owner, "kubeflow.org", "PyTorchJob") {
            return Ok(Some(0));
        }
        let job = self.custom("kubeflow.org", "v1", "PyTorchJob", &owner.name).await?;
        let job = job
            .filter(|job| job.uid().as_ref() == Some(&owner.uid) && job.data["spec"]["runPolicy"]["suspend"] != true);
        Ok(job.map(|job| gang::replicas(&job.data["spec"]["pytorchReplicaSpecs"]).saturating_sub(finished)))
    }

    async fn job(&self, owner: &OwnerReference) -> Result<Option<Job>> {
        let get =
            |client| async { kube::Api::<Job>::namespaced(client, &self.own.pod.namespace).get(&owner.name).await };
        Ok(self.api.call(get).await?.filter(|job| job.uid().as_ref() == Some(&owner.uid)))
    }

    /// Those that it has, and how many it is to have.
    async fn jobs_of_set(&self, name: &str) -> Result<(Vec<Job>, usize)> {
        let set = self.custom("jobset.x-k8s.io", "v1alpha2", "JobSet", name).await?.context("its JobSet is gone")?;
        let selector = ListParams::default().labels(&format!("{JOBSET_LABEL}={name}"));
        let list =
            |client| async { kube::Api::<Job>::namespaced(client, &self.own.pod.namespace).list(&selector).await };
        let jobs = self.api.call(list).await?.map(|jobs| jobs.items).unwrap_or_default();
        Ok((jobs, gang::replicas(&set.data["spec"]["replicatedJobs"])))
    }

    async fn custom(&self, group: &str, version: &str, kind: &str, name: &str) -> Result<Option<DynamicObject>> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
        let namespace = &self.own.pod.namespace;
        self.api.call(|client| async { kube::Api::namespaced_with(client, namespace, &resource).get(name).await }).await
    }
}
