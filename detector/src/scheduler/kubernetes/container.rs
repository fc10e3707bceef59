//! One run of one of a pod's containers.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    /// A pod that replaces another can have its name, but not this.
    pub uid: String,
}

impl PodId {
    pub fn of(pod: &Pod) -> Self {
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            uid: pod.uid().unwrap_or_default(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub pod: PodId,
    pub name: String,
    /// The runtime's. Each restart has a new one.
    pub id: String,
    /// Its name in messages: the pod's, with its own if the pod has several.
    pub label: String,
    pub node_ip: Option<IpAddr>,
}

/// How one node names a container to another.
#[derive(Serialize, Deserialize)]
pub struct Key {
    pub container: Container,
}

/// Init containers, and so native sidecars, have a list of their own. So do those of `kubectl debug`.
fn statuses(pod: &Pod) -> &[ContainerStatus] {
    pod.status.as_ref().and_then(|status| status.container_statuses.as_deref()).unwrap_or_default()
}

pub fn restart_policy(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.restart_policy.as_deref()).unwrap_or("Always")
}

pub fn has_finished(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// When the last of its containers ended.
pub fn ended_at(pod: &Pod) -> Option<Time> {
    statuses(pod).iter().filter_map(|status| status.state.as_ref()?.terminated.as_ref()?.finished_at.clone()).max()
}

pub fn is_terminating(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

/// It should have been gone by its deletion's deadline, and that is longer ago than this.
pub fn is_overdue(pod: &Pod, by: Duration) -> bool {
    let since = |deadline: &Time| SystemTime::from(deadline.0).elapsed().unwrap_or_default();
    pod.metadata.deletion_timestamp.as_ref().is_some_and(|deadline| by < since(deadline))
}

/// The one that `kubectl logs` shows. A sidecar's injector names it, if it puts its own first.
pub fn main_container(pod: &Pod) -> Option<&String> {
    let names = || pod.spec.iter().flat_map(|spec| &spec.containers).map(|container| &container.name);
    let default = pod.annotations().get("kubectl.kubernetes.io/default-container");
    names().find(|name| Some(*name) == default).or_else(|| names().next())
}

/// Each of its containers is running, or has ended for good. Otherwise one waits for its image or its restart.
pub fn has_started(pod: &Pod) -> bool {
    let has_ended = |status: &ContainerStatus| {
        let exit = status.state.as_ref().and_then(|state| state.terminated.as_ref());
        exit.is_some_and(|exit| match restart_policy(pod) {
            "Never" => true,
            "OnFailure" => exit.exit_code == 0,
            _ => false,
        })
    };
    let settled = Container::running_in(pod).len() + statuses(pod).iter().filter(|status| has_ended(status)).count();
    pod.spec.as_ref().is_some_and(|spec| settled >= spec.containers.len())
}

impl Container {
    /// The main one first. The kubelet lists them by name.
    pub fn running_in(pod: &Pod) -> Vec<Self> {
        let has_several = pod.spec.as_ref().is_some_and(|spec| spec.containers.len() > 1);
        let running = |status: &ContainerStatus| {
            status.state.as_ref()?.running.as_ref().filter(|_| !has_finished(pod))?;
            Some(Self {
                pod: PodId::of(pod),
                name: status.name.clone(),
                id: status.container_id.as_ref()?.split_once("://")?.1.to_owned(),
                label: if has_several { format!("{}/{}", pod.name_any(), status.name) } else { pod.name_any() },
                node_ip: pod.status.as_ref()?.host_ip.as_ref().and_then(|ip| ip.parse().ok()),
            })
        };
        let mut all: Vec<Self> = statuses(pod).iter().filter_map(running).collect();
        all.sort_by_key(|container| main_container(pod) != Some(&container.name));
        all
    }

    pub fn runs_in(&self, pod: &Pod) -> bool {
        Self::running_in(pod).iter().any(|it| it.id == self.id && it.pod == self.pod)
    }

    pub fn has_restarted_in(&self, pod: &Pod) -> bool {
        statuses(pod).iter().any(|status| status.name == self.name && status.restart_count > 0)
    }

    pub fn job_name(&self) -> String {
        format!("{}/{}/{}", self.pod.namespace, self.pod.name, self.name)
    }
}
