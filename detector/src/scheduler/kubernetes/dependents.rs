//! The pods that a gang has started outside itself, as a workflow's head does. While one runs, the gang waits for it.

use std::collections::HashSet;

use anyhow::Result;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;

use super::container::Container;
use super::gang::is_kind;
use super::namespace::Namespace;

/// Whether one of the `members` owns an unfinished pod, directly or through a Job.
pub async fn any_runs(namespace: Namespace<'_>, members: &[Container]) -> Result<bool> {
    let own: HashSet<&String> = members.iter().map(|member| &member.pod.uid).collect();
    let mut active_jobs = HashSet::new();
    let mut pages = namespace.list(ListParams::default().fields("status.phase!=Succeeded,status.phase!=Failed"));
    while let Some(pods) = pages.next::<PartialObjectMeta<Pod>>().await? {
        let is_other = |pod: &&PartialObjectMeta<Pod>| {
            pod.metadata.deletion_timestamp.is_none() && !pod.metadata.uid.iter().any(|uid| own.contains(uid))
        };
        for owner in pods.iter().filter(is_other).flat_map(ResourceExt::owner_references) {
            if own.contains(&owner.uid) {
                return Ok(true);
            }
            active_jobs.extend(is_kind(owner, "batch", "Job").then(|| owner.uid.clone()));
        }
    }
    let mut pages = namespace.list(ListParams::default());
    while !active_jobs.is_empty()
        && let Some(jobs) = pages.next::<PartialObjectMeta<Job>>().await?
    {
        let active = jobs.iter().filter(|job| job.uid().is_some_and(|uid| active_jobs.remove(&uid)));
        if active.flat_map(ResourceExt::owner_references).any(|owner| own.contains(&owner.uid)) {
            return Ok(true);
        }
    }
    Ok(false)
}
