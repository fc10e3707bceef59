//! The pods that a gang has started outside itself, as a workflow's head does. While one runs, the gang waits for it.

use std::collections::HashSet;

use anyhow::Result;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;

use super::container::Container;
use super::gang::has_ended;
use super::namespace::Namespace;

/// Whether one of the `members` owns an unfinished pod or Job. A Job that is queued has no pod.
pub async fn any_runs(namespace: Namespace<'_>, members: &[Container]) -> Result<bool> {
    let own: HashSet<&String> = members.iter().map(|member| &member.pod.uid).collect();
    let is_owned = |owners: &[OwnerReference]| owners.iter().any(|owner| own.contains(&owner.uid));
    let mut own_jobs = HashSet::new();
    let mut pages = namespace.list(ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed"));
    while let Some(pods) = pages.next::<PartialObjectMeta<Pod>>().await? {
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            if pod.uid().is_some_and(|uid| own.contains(&uid)) {
                own_jobs.extend(pod.owner_references().iter().map(|owner| owner.uid.clone()));
            } else if is_owned(pod.owner_references()) {
                return Ok(true);
            }
        }
    }
    let mut pages = namespace.list(ListParams::default());
    while let Some(jobs) = pages.next::<Job>().await? {
        let mut others = jobs.iter().filter(|job| job.uid().is_none_or(|uid| !own_jobs.contains(&uid)));
        if others.any(|job| is_owned(job.owner_references()) && !has_ended(job)) {
            return Ok(true);
        }
    }
    Ok(false)
}
