//! Keeps a verdict, with its stacks and its chain of waits, as a `StallReport` in the pod's namespace. It has no owner,
//! so that it outlasts the pods and their Job. Whoever may read the pods' logs may read it.

use anyhow::{Context, Result};
use detector_client::policy::Outcome;
use detector_client::protocol::Report;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams,
};
use serde_json::{Value, json};
use tracing::warn;

use super::container::PodId;
use super::events::EventRecorder;
use crate::scheduler::HostCall;
use crate::{explain, os};

pub const MISSING: &str = "the API server has no resource StallReport: apply this version's manifest";
/// In each namespace, of kills and again of verdicts that were only reported.
const KEPT: usize = 100;
const MAX_TEXT_BYTES: usize = 64 << 10;
/// A name has at most 253.
const MAX_STEM_BYTES: usize = 200;
const OUTCOME: &str = "iostall/outcome";

#[derive(Clone)]
pub struct StallReport {
    recorder: EventRecorder,
    namespace: String,
    pub name: String,
    /// What it is created with.
    object: Value,
}

pub fn resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("iostall.internal", "v1", "StallReport"))
}

impl StallReport {
    pub fn new(recorder: EventRecorder, pod: &PodId, owner: Option<&OwnerReference>, report: &Report) -> Self {
        let stem = pod.name[..pod.name.floor_char_boundary(MAX_STEM_BYTES)].trim_end_matches(['.', '-']);
        let name = format!("{stem}-{}", os::random_hex::<3>());
        let outcome = if report.outcome == Outcome::Report { "reported" } else { "killed" };
        let mut lines = vec![explain::for_owner(report)];
        lines.extend(report.output.iter().flat_map(explain::describe_output));
        lines.extend(explain::stacks::details(&report.stacks));
        lines.push(explain::summarise_threads(report));
        let object = json!({
            "apiVersion": resource().api_version,
            "kind": resource().kind,
            "metadata": {"namespace": pod.namespace, "name": name, "labels": {OUTCOME: outcome}},
            "pod": pod.name,
            "owner": owner.map_or(String::new(), |owner| format!("{}/{}", owner.kind, owner.name)),
            "reason": report.reason.name(),
            "outcome": outcome,
            "text": shortened(lines.join("\n")) + "\n",
        });
        Self { recorder, namespace: pod.namespace.clone(), name, object }
    }

    fn objects(&self, client: kube::Client) -> kube::Api<DynamicObject> {
        kube::Api::namespaced_with(client, &self.namespace, &resource())
    }

    /// Returns whether it exists now. A failure is logged and counted, and holds off no kill.
    pub async fn create(&self) -> bool {
        let object = serde_json::from_value(self.object.clone()).expect("these are the fields of an object");
        let create = |client| async { self.objects(client).create(&PostParams::default(), &object).await };
        let created = self.recorder.api.call_for(&self.namespace, create).await;
        let exists = self.check("is lost", created.and_then(|created| created.context(MISSING)));
        if exists {
            let this = self.clone();
            tokio::spawn(async move { this.check("has not replaced the oldest", this.delete_oldest().await) });
        }
        exists
    }

    /// For what has come only as the kill began.
    pub fn add(&mut self, lines: &[String]) {
        let text = format!("{}{}\n", self.object["text"].as_str().unwrap_or_default(), lines.join("\n"));
        self.object["text"] = text.clone().into();
        self.amend(json!({"text": text}));
    }

    pub fn withdraw(&self) {
        self.amend(json!({"outcome": "withdrawn"}));
    }

    fn amend(&self, fields: Value) {
        let this = self.clone();
        tokio::spawn(async move {
            let (options, patch) = (PatchParams::default(), Patch::Merge(fields));
            let send = |client| async { this.objects(client).patch(&this.name, &options, &patch).await };
            this.check("is not up to date", this.recorder.api.call_for(&this.namespace, send).await);
        });
    }

    async fn delete_oldest(&self) -> Result<()> {
        let outcome = self.object["outcome"].as_str().unwrap_or_default();
        let (api, search) = (&self.recorder.api, ListParams::default().labels(&format!("{OUTCOME}={outcome}")));
        let list = |client| async { self.objects(client).list_metadata(&search).await };
        let mut others = api.call_for(&self.namespace, list).await?.context(MISSING)?.items;
        others.retain(|other| other.name_any() != self.name);
        others.sort_by_key(ResourceExt::creation_timestamp);
        for old in others.iter().rev().skip(KEPT - 1) {
            let delete =
                |client| async { self.objects(client).delete(&old.name_any(), &DeleteParams::default()).await };
            api.call_for(&self.namespace, delete).await?;
        }
        Ok(())
    }

    fn check<T>(&self, consequence: &str, result: Result<T>) -> bool {
        if let Err(cause) = &result {
            warn!("the StallReport {}/{} {consequence}: {cause:#}", self.namespace, self.name);
            self.recorder.remote.tell(HostCall::CountError);
        }
        result.is_ok()
    }
}

fn shortened(mut text: String) -> String {
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text += "\n(the rest is only in the report on the node)";
    }
    text
}
