//! Which pods get one verdict together, and how many of them their owners want.

use std::fmt;

use detector_client::policy::Scope;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::ResourceExt;
use serde_json::Value;

use super::request::GANG;

pub const JOBSET_LABEL: &str = "jobset.sigs.k8s.io/jobset-name";
pub const KUBEFLOW_LABEL: &str = "training.kubeflow.org/job-name";

#[derive(Clone, Debug, PartialEq)]
pub enum Gang {
    Label(String),
    JobSet(String),
    PyTorchJob(OwnerReference),
    Job(OwnerReference),
    /// The pod is the whole job. With its UID.
    Pod(String),
    /// Its owner is of a kind that is not known here, so the other pods of the job cannot be found.
    Unknown(OwnerReference),
}

pub fn controller(object: &ObjectMeta) -> Option<&OwnerReference> {
    object.owner_references.as_ref()?.iter().find(|owner| owner.controller == Some(true))
}

pub fn is_kind(owner: &OwnerReference, group: &str, kind: &str) -> bool {
    owner.kind == kind && owner.api_version.split('/').next() == Some(group)
}

impl Gang {
    pub fn of(pod: &Pod, scope: Scope) -> Self {
        let label = |key| pod.labels().get(key).cloned();
        match (label(GANG), label(JOBSET_LABEL), controller(&pod.metadata).cloned()) {
            _ if scope == Scope::Pod => Self::Pod(pod.uid().unwrap_or_default()),
            (Some(name), ..) => Self::Label(name),
            (_, Some(name), _) => Self::JobSet(name),
            (.., Some(owner)) if is_kind(&owner, "kubeflow.org", "PyTorchJob") => Self::PyTorchJob(owner),
            // The launcher of an MPIJob is a Job, and its workers are not.
            (.., Some(owner)) if is_kind(&owner, "batch", "Job") && label(KUBEFLOW_LABEL).is_none() => Self::Job(owner),
            (.., Some(owner)) => Self::Unknown(owner),
            (.., None) => match pod.owner_references().first() {
                Some(owner) => Self::Unknown(owner.clone()),
                None => Self::Pod(pod.uid().unwrap_or_default()),
            },
        }
    }
}

/// The same on all of its nodes.
impl fmt::Display for Gang {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Label(name) => write!(out, "gang:{name}"),
            Self::JobSet(name) => write!(out, "jobset:{name}"),
            Self::PyTorchJob(owner) | Self::Job(owner) | Self::Unknown(owner) => out.write_str(&owner.uid),
            Self::Pod(uid) => out.write_str(uid),
        }
    }
}

/// A Job that has some other owner may be only a part of what that one runs.
pub fn is_whole(job: &Job) -> bool {
    job.owner_references().iter().all(|owner| is_kind(owner, "batch", "CronJob"))
}

/// How many pods it wants to be running now. `None` while it is suspended, failing or being deleted.
pub fn wanted_by_job(job: &Job) -> Option<usize> {
    let (spec, status) = (job.spec.clone().unwrap_or_default(), job.status.clone().unwrap_or_default());
    let has = |kind: &str| status.conditions.iter().flatten().any(|it| it.type_ == kind && it.status == "True");
    if has("Complete") || has("SuccessCriteriaMet") {
        return Some(0);
    }
    if spec.suspend == Some(true) || has("Failed") || has("FailureTarget") || job.metadata.deletion_timestamp.is_some()
    {
        return None;
    }
    let (parallelism, succeeded) = (spec.parallelism.unwrap_or(1), status.succeeded.unwrap_or(0));
    let left = match spec.completions {
        Some(completions) => {
            completions - succeeded - count_indexes(status.failed_indexes.as_deref().unwrap_or_default())
        }
        // A work queue starts no more pods once one has succeeded.
        None if succeeded > 0 => 0,
        None => parallelism,
    };
    Some(parallelism.min(left).max(0) as usize)
}

/// In a list such as `1,3-5`.
fn count_indexes(list: &str) -> i32 {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(last.parse::<i32>().ok()?.checked_sub(first.parse().ok()?)? + 1)
    };
    list.split(',').filter_map(count).sum()
}

/// Adds up `replicas` in a JobSet's list of Jobs, or in a PyTorchJob's table of roles.
pub fn replicas(parts: &Value) -> usize {
    let (list, table) = (parts.as_array().into_iter().flatten(), parts.as_object().into_iter().flatten());
    list.chain(table.map(|(_, part)| part)).map(|part| part["replicas"].as_u64().unwrap_or(1) as usize).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_job_wants_as_many_pods_as_it_has_work_for() {
        let failing = json!({"conditions": [{"type": "FailureTarget", "status": "True"}]});
        let cases = [
            (json!({}), json!({}), Some(1)),
            (json!({"parallelism": 4, "completions": 4}), json!({"failed": 3}), Some(4)),
            (json!({"parallelism": 4, "completions": 100}), json!({"succeeded": 98}), Some(2)),
            (json!({"parallelism": 8, "completions": 8}), json!({"succeeded": 1, "failedIndexes": "1,3-5"}), Some(3)),
            (json!({"parallelism": 4}), json!({"succeeded": 1}), Some(0)),
            (json!({"parallelism": 4, "suspend": true}), json!({}), None),
            (json!({"parallelism": 4}), failing, None),
        ];
        for (mut spec, status, wanted) in cases {
            spec["template"] = json!({});
            let job = serde_json::from_value(json!({"spec": spec, "status": status})).unwrap();
            assert_eq!(wanted_by_job(&job), wanted, "{spec} {status}");
        }
    }

    #[test]
    fn a_part_without_a_count_has_one_replica() {
        assert_eq!(replicas(&json!({"Master": {}, "Worker": {"replicas": 3}})), 4);
        assert_eq!(replicas(&json!([{"replicas": 2}, {}])), 3);
    }
}
