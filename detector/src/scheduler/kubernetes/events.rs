//! Tells a pod's owner through Events and the condition `IOStalled`. Many can read those, so they hold none of the
//! job's own text.

use std::sync::Arc;

use anyhow::Result;
use detector_client::text::printable;
use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tracing::warn;

use super::api::{Api, CALLS_PER_NAMESPACE};
use super::container::{Container, PodId};
use crate::scheduler::{HostCall, Remote, Task};

const CONDITION: &str = "IOStalled";
/// The API server's limit is 1,024 bytes.
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    Warning,
    Stalled,
    Withdrawn,
    Waiting,
    Mistake,
    Note,
}

impl Reason {
    fn type_and_name(self) -> (&'static str, &'static str) {
        match self {
            Self::Warning => ("Warning", "IOStallWarning"),
            Self::Stalled => ("Warning", CONDITION),
            Self::Withdrawn => ("Normal", "IOStallWithdrawn"),
            Self::Waiting => ("Normal", "IOStallWaiting"),
            Self::Mistake => ("Warning", "IOStallMistake"),
            Self::Note => ("Normal", "IOStallNote"),
        }
    }
}

fn shortened(message: &str) -> &str {
    &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)]
}

fn now() -> String {
    jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

pub fn is_marked(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == CONDITION && condition.status == "True")
}

#[derive(Clone)]
pub struct EventRecorder {
    pub api: Arc<Api>,
    pub remote: Remote,
}

impl EventRecorder {
    /// One Event on each pod, and one on their owner. A failure is logged and counted.
    pub fn event(&self, pods: &[PodId], owner: Option<&OwnerReference>, reason: Reason, message: &str) -> Task<()> {
        let namespace = pods.first().map(|pod| pod.namespace.clone()).unwrap_or_default();
        let object = |version: &str, kind: &str, name: &str, uid: &str| json!({"apiVersion": version, "kind": kind, "namespace": namespace, "name": name, "uid": uid});
        let mut objects: Vec<Value> = pods.iter().map(|pod| object("v1", "Pod", &pod.name, &pod.uid)).collect();
        objects.extend(owner.map(|owner| object(&owner.api_version, &owner.kind, &owner.name, &owner.uid)));
        let ((kind, reason), node) = (reason.type_and_name(), self.api.config().and_then(|config| config.node().ok()));
        let event = |object: Value| -> Event {
            let event = json!({
                "metadata": {"generateName": "iostall-", "namespace": namespace},
                "involvedObject": object,
                "type": kind,
                "reason": reason,
                "message": shortened(message),
                "source": {"component": "iostall", "host": node},
                "firstTimestamp": now(),
                "lastTimestamp": now(),
                "count": 1,
            });
            serde_json::from_value(event).expect("these are the fields of an Event")
        };
        let (events, Self { api, remote }) = (objects.into_iter().map(event).collect::<Vec<_>>(), self.clone());
        Box::pin(async move {
            for event in events {
                let create = |client| async {
                    kube::Api::namespaced(client, &namespace).create(&PostParams::default(), &event).await
                };
                if let Err(cause) = api.call_for(&namespace, create).await {
                    warn!("an Event {reason} in namespace {namespace} is lost: {cause:#}");
                    return remote.tell(HostCall::CountError);
                }
            }
        })
    }

    /// For what each of the pod's containers would say.
    pub fn tell_once_for_pod(&self, pod: &Pod, container: &Container, reason: Reason, message: &str) {
        if Container::running_in(pod).first() == Some(container) {
            tokio::spawn(self.event(std::slice::from_ref(&container.pod), None, reason, &printable(message)));
        }
    }

    /// Sets the condition on all of them.
    pub async fn mark(&self, pods: Vec<PodId>, reason: &str, message: &str) -> Result<()> {
        let mark = |pod: PodId| async move { self.set_condition(&pod, "True", reason, message).await };
        stream::iter(pods).map(mark).buffer_unordered(CALLS_PER_NAMESPACE).try_collect().await
    }

    /// Clears it, unless the pod has ended meanwhile.
    pub async fn unmark(&self, id: &PodId, reason: &str, message: &str) -> Result<()> {
        let get = |client| async { kube::Api::<Pod>::namespaced(client, &id.namespace).get(&id.name).await };
        match self.api.call_for(&id.namespace, get).await? {
            Some(pod) if is_marked(&pod) && !Container::running_in(&pod).is_empty() => {
                self.set_condition(id, "False", reason, message).await
            }
            _ => Ok(()),
        }
    }

    async fn set_condition(&self, pod: &PodId, status: &str, reason: &str, message: &str) -> Result<()> {
        let condition = json!({
            "type": CONDITION, "status": status, "reason": reason, "message": shortened(message), "lastTransitionTime": now(),
        });
        // With the UID, the patch fails on a pod that has only taken over the name.
        let patch = Patch::Strategic(json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}));
        let send = |client| async {
            kube::Api::<Pod>::namespaced(client, &pod.namespace)
                .patch_status(&pod.name, &PatchParams::default(), &patch)
                .await
        };
        self.api.call_for(&pod.namespace, send).await.map(drop)
    }
}
