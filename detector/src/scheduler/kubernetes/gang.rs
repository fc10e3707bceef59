//! Which pods get one verdict together, and how many of them their owners want.

use std::fmt;

use anyhow::{Context, Result};
use detector_client::policy::Scope;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::ResourceExt;
use kube::api::ListParams;
use kube::core::{Expression, Selector};

use super::config::Config;
use super::kinds::{Kind, Labels};
use super::request::GANG;

const INDEX_LABEL: &str = "batch.kubernetes.io/job-completion-index";

#[derive(Clone, Debug, PartialEq)]
pub enum Gang {
    /// With its name.
    Group(Kind, String),
    Job(OwnerReference),
    /// The pod is the whole job. With its UID.
    Pod(String),
    /// Its owner is of a kind that is not known here, so the other pods of the job cannot be found.
    Unknown(OwnerReference),
}

/// How the API server is asked for a gang's pods.
pub struct Search {
    selector: Selector,
    /// The labels of those that should lead, the best first.
    pub first: Vec<Labels>,
}

pub fn controller(object: &ObjectMeta) -> Option<&OwnerReference> {
    object.owner_references.as_ref()?.iter().find(|owner| owner.controller == Some(true))
}

pub fn is_kind(owner: &OwnerReference, group: &str, kind: &str) -> bool {
    owner.kind == kind && owner.api_version.split('/').next() == Some(group)
}

impl Gang {
    pub fn of(pod: &Pod, scope: Scope, config: &Config) -> Self {
        let group = config.kinds().find_map(|kind| Some(Self::Group(kind.clone(), kind.gang_of(pod)?.clone())));
        match (group, controller(&pod.metadata), pod.owner_references().first()) {
            _ if scope == Scope::Pod => Self::Pod(pod.uid().unwrap_or_default()),
            (Some(group), ..) => group,
            (_, Some(owner), _) if is_kind(owner, "batch", "Job") => Self::Job(owner.clone()),
            (_, Some(owner), _) | (.., Some(owner)) => Self::Unknown(owner.clone()),
            (None, None, None) => Self::Pod(pod.uid().unwrap_or_default()),
        }
    }

    pub fn is_named_by_owner(&self) -> bool {
        matches!(self, Self::Group(kind, _) if kind.label.as_deref() == Some(GANG))
    }

    /// For a pod that the search for the gang of `own` has found. Another owner of the same name may have left it behind.
    pub fn includes(&self, pod: &Pod, own: &Pod) -> bool {
        let [its_owner, owner] = [pod, own].map(|pod| controller(&pod.metadata).map(|owner| &owner.uid));
        let has_same_owner = its_owner.is_none() || its_owner == owner;
        match self {
            Self::Group(kind, name) => kind.name_on(pod) == Some(name) && (kind.owner.is_none() || has_same_owner),
            _ => has_same_owner,
        }
    }
}

impl Search {
    pub fn for_group(kind: &Kind, pod: &Pod) -> Self {
        Self { selector: kind.common_labels(pod).into_iter().collect(), first: kind.first.clone() }
    }

    pub fn for_job(job: Job) -> Result<Self> {
        let spec = job.spec.unwrap_or_default();
        let is_indexed = spec.completion_mode.as_deref() == Some("Indexed");
        let first = Vec::from_iter(is_indexed.then(|| Labels::from([(INDEX_LABEL.into(), "0".into())])));
        Ok(Self { selector: spec.selector.context("its Job has no selector")?.try_into()?, first })
    }

    /// For those of its pods that have these labels too.
    pub fn with(&self, labels: Option<&Labels>) -> ListParams {
        let mut selector = self.selector.clone();
        selector.extend(labels.into_iter().flatten().map(|(key, value)| Expression::Equal(key.clone(), value.clone())));
        ListParams::default().labels_from(&selector)
    }
}

/// The same on all of its nodes.
impl fmt::Display for Gang {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Group(kind, name) => write!(out, "{}:{name}", kind.name),
            Self::Job(owner) | Self::Unknown(owner) => out.write_str(&owner.uid),
            Self::Pod(uid) => out.write_str(uid),
        }
    }
}

/// Pods that never all run at once cannot be waiting for each other.
pub fn has_independent_pods(job: &Job) -> bool {
    job.spec.as_ref().is_some_and(|spec| spec.completions > Some(spec.parallelism.unwrap_or(1)))
}

fn has_condition(job: &Job, kind: &str) -> bool {
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == kind && condition.status == "True")
}

pub fn has_ended(job: &Job) -> bool {
    has_condition(job, "Complete") || has_condition(job, "Failed")
}

/// How many pods it wants to be running now. `None` while it is suspended, failing or being deleted.
pub fn wanted_by_job(job: &Job) -> Option<usize> {
    let (spec, status) = (job.spec.clone().unwrap_or_default(), job.status.clone().unwrap_or_default());
    let has = |kind: &str| has_condition(job, kind);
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
}
