//! The kinds of gang: `packaging/kubernetes/gangs.toml`, which explains each key, and what the site adds.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail, ensure};
use detector_client::text::quoted;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::ApiResource;
use kube::core::GroupVersion;
use serde::Deserialize;
use serde_json::Value;

use super::gang::controller;

pub static BUILT_IN: LazyLock<Kinds> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../packaging/kubernetes/gangs.toml")).expect("the built-in file is valid")
});

pub type Labels = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Kinds {
    pub job_owners: Vec<GroupKind>,
    pub gang: Vec<Kind>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Description")]
pub struct Kind(Arc<Description>);

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Description {
    pub name: String,
    pub label: Option<String>,
    annotation: Option<String>,
    except: Option<String>,
    #[serde(default)]
    with_labels: Labels,
    pub owner: Option<GroupKind>,
    #[serde(default)]
    pub first: Vec<Labels>,
    size_annotation: Option<String>,
    pub object: Option<Object>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Object {
    api_version: String,
    pub kind: String,
    plural: Option<String>,
    suspended: Option<Pointer>,
    size: Option<Pointer>,
    parts: Option<Pointer>,
    count: Option<Vec<String>>,
    #[serde(default)]
    plus: usize,
    least: Option<Pointer>,
    #[serde(default)]
    pub counts_jobs: bool,
    pub run_by: Option<Runner>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Runner {
    api_version: String,
    pub kind: String,
    plural: Option<String>,
    state: Pointer,
    running: String,
}

/// As `batch/CronJob`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct GroupKind(String, String);

#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
struct Pointer(String);

impl TryFrom<String> for GroupKind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.split('/').collect::<Vec<_>>()[..] {
            [group, kind] if is_kind_name(kind) => Ok(Self(group.into(), kind.into())),
            _ => Err(format!("{} is not a group and a kind, such as batch/CronJob", quoted(&text))),
        }
    }
}

fn is_kind_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_uppercase())
}

impl GroupKind {
    pub fn matches(&self, owner: &OwnerReference) -> bool {
        super::gang::is_kind(owner, &self.0, &self.1)
    }
}

impl TryFrom<String> for Pointer {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.starts_with('/') {
            Ok(Self(text))
        } else {
            Err(format!("{} is not a path, such as /spec/replicas", quoted(&text)))
        }
    }
}

impl Pointer {
    fn find<'a>(&self, object: &'a Value) -> &'a Value {
        object.pointer(&self.0).unwrap_or(&Value::Null)
    }
}

impl TryFrom<Description> for Kind {
    type Error = anyhow::Error;

    fn try_from(kind: Description) -> Result<Self> {
        let name = quoted(&kind.name);
        ensure!(kind.label.is_some() || kind.annotation.is_some(), "the gang {name} needs a label or an annotation");
        let is_key =
            |key: &String| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "./-_".contains(c));
        let keys = [&kind.label, &kind.annotation, &kind.size_annotation];
        if let Some(key) = keys.into_iter().flatten().find(|key| !is_key(key)) {
            bail!("{} is not the key of a label or an annotation", quoted(key));
        }
        ensure!(
            kind.object.is_some() || kind.size_annotation.is_some(),
            "the gang {name} needs an object or a size-annotation, or its first pod would pass for all of it"
        );
        if let Some(Object { api_version, kind, .. }) = &kind.object {
            ensure!(
                api_version.contains('/'),
                "{} is not a group and a version, such as ray.io/v1",
                quoted(api_version)
            );
            ensure!(is_kind_name(kind), "{} is not a kind, such as RayCluster", quoted(kind));
        }
        let has_one_size = |object: &Object| object.size.is_some() != object.parts.is_some();
        ensure!(kind.object.iter().all(has_one_size), "the object of the gang {name} needs either size or parts");
        Ok(Self(Arc::new(kind)))
    }
}

impl std::ops::Deref for Kind {
    type Target = Description;

    fn deref(&self) -> &Description {
        &self.0
    }
}

pub fn has_labels(pod: &Pod, labels: &Labels) -> bool {
    labels.iter().all(|(key, value)| pod.labels().get(key) == Some(value))
}

impl Description {
    /// The name of the pod's gang, if that is of this kind.
    pub fn gang_of<'a>(&self, pod: &'a Pod) -> Option<&'a String> {
        let has_owner = |kind: &GroupKind| controller(&pod.metadata).is_some_and(|owner| kind.matches(owner));
        let fits = has_labels(pod, &self.with_labels) && self.owner.iter().all(has_owner);
        let uid = controller(&pod.metadata).map(|owner| &owner.uid).or(pod.metadata.uid.as_ref());
        let made_up = self.except.as_ref().zip(uid).map(|(start, uid)| format!("{start}{uid}"));
        self.name_on(pod).filter(|&name| fits && Some(name) != made_up.as_ref())
    }

    /// The value of its label or annotation.
    pub fn name_on<'a>(&self, pod: &'a Pod) -> Option<&'a String> {
        let label = self.label.as_ref().and_then(|key| pod.labels().get(key));
        label.or_else(|| pod.annotations().get(self.annotation.as_ref()?))
    }

    /// Those that the rest of the pod's gang has too. The API server cannot search by an annotation.
    pub fn common_labels(&self, pod: &Pod) -> Labels {
        let name = self.label.as_ref().and_then(|key| pod.labels().get_key_value(key));
        self.with_labels.iter().chain(name).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// Zero if the pod does not say.
    pub fn annotated_size(&self, pod: &Pod) -> Result<usize> {
        let find = |key| pod.annotations().get_key_value(key).or(pod.labels().get_key_value(key));
        let annotation = self.size_annotation.as_ref().and_then(find);
        annotation
            .map_or(Ok(0), |(key, text)| text.trim().parse().with_context(|| format!("{key} is no number of pods")))
    }
}

fn resource(api_version: &str, kind: &str, plural: Option<&String>) -> Result<ApiResource> {
    let mut resource = ApiResource::from_gvk(&api_version.parse::<GroupVersion>()?.with_kind(kind));
    resource.plural = plural.cloned().unwrap_or(resource.plural);
    Ok(resource)
}

impl Runner {
    pub fn resource(&self) -> Result<ApiResource> {
        resource(&self.api_version, &self.kind, self.plural.as_ref())
    }

    pub fn is_running(&self, runner: &Value) -> bool {
        *self.state.find(runner) == *self.running
    }
}

impl Object {
    pub fn resource(&self) -> Result<ApiResource> {
        resource(&self.api_version, &self.kind, self.plural.as_ref())
    }

    pub fn is_suspended(&self, object: &Value) -> bool {
        self.suspended.iter().any(|flag| *flag.find(object) == true)
    }

    /// `None` unless the gang can run with only some of its pods.
    pub fn least(&self, object: &Value) -> Option<usize> {
        Some(self.least.as_ref()?.find(object).as_u64()? as usize)
    }

    /// How many pods or Jobs it is to have now.
    pub fn size(&self, object: &Value) -> Result<usize> {
        let path = self.size.as_ref().or(self.parts.as_ref()).expect("that was checked as it was read");
        let parts: Vec<&Value> = match (path.find(object), self.size.is_some()) {
            (Value::Number(size), true) => return Ok(self.plus + size.as_u64().unwrap_or(0) as usize),
            (Value::Array(parts), false) => parts.iter().collect(),
            (Value::Object(parts), false) => parts.values().collect(),
            (Value::Null, _) if self.plus > 0 => Vec::new(),
            _ => bail!("its {} does not give the gang's size at {}", self.kind, path.0),
        };
        let runs_now = |&index: &usize| !self.counts_jobs || has_met_dependencies(object, &parts, index);
        let counts = (0..parts.len()).filter(runs_now).map(|index| self.count_of(parts[index]));
        Ok(counts.fold(self.plus, usize::saturating_add))
    }

    fn count_of(&self, part: &Value) -> usize {
        let field = |name: &str| part[name].as_u64().unwrap_or(1) as usize;
        match &self.count {
            _ if part["suspend"] == true => 0,
            Some(names) => names.iter().map(|name| field(name)).fold(1, usize::saturating_mul),
            None => field("replicas"),
        }
    }
}

/// Whether a JobSet's controller is to create the Jobs of this one of its `parts` by now.
fn has_met_dependencies(set: &Value, parts: &[&Value], index: usize) -> bool {
    let has_reached = |name: &Value, state: &Value| {
        let wanted = parts.iter().find(|part| part["name"] == *name).and_then(|part| part["replicas"].as_u64());
        let mut statuses = set["status"]["replicatedJobsStatus"].as_array().into_iter().flatten();
        let status = statuses.find(|status| status["name"] == *name).unwrap_or(&Value::Null);
        let fields: &[&str] = if state == "Complete" { &["succeeded"] } else { &["ready", "succeeded", "failed"] };
        fields.iter().filter_map(|field| status[field].as_u64()).sum::<u64>() >= wanted.unwrap_or(1)
    };
    let is_in_order = set["spec"]["startupPolicy"]["startupPolicyOrder"] == "InOrder";
    let mut dependencies = parts[index]["dependsOn"].as_array().into_iter().flatten();
    dependencies.all(|it| has_reached(&it["name"], &it["status"]))
        && (!is_in_order || parts[..index].iter().all(|earlier| has_reached(&earlier["name"], &"Ready".into())))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn size(kind: &str, object: &Value) -> Result<usize> {
        BUILT_IN.gang.iter().find(|it| it.name == kind).unwrap().object.as_ref().unwrap().size(object)
    }

    #[test]
    fn roles_add_up_and_a_size_that_is_missing_is_an_error() {
        let groups = json!([{"replicas": 2, "numOfHosts": 4}, {"replicas": 0}, {"replicas": 5, "suspend": true}]);
        assert_eq!(size("rayjob", &json!({"spec": {"workerGroupSpecs": groups}})).unwrap(), 9);
        assert_eq!(size("rayjob", &json!({"spec": {}})).unwrap(), 1);
        let roles = json!({"spec": {"pytorchReplicaSpecs": {"Master": {}, "Worker": {"replicas": 3}}}});
        assert_eq!(size("pytorchjob", &roles).unwrap(), 4);
        assert!(size("mpijob", &roles).is_err() && size("volcano", &roles).is_err());
    }

    #[test]
    fn a_job_set_counts_the_jobs_that_can_run_now() {
        let jobs = |spec: &Value, status| {
            size("jobset", &json!({"spec": spec, "status": {"replicatedJobsStatus": [status]}})).unwrap()
        };
        let after = |state| json!({"replicatedJobs": [{"name": "a", "replicas": 2}, {"dependsOn": [{"name": "a", "status": state}]}]});
        let in_order = json!({"replicatedJobs": [{"name": "a", "replicas": 2}, {}], "startupPolicy": {"startupPolicyOrder": "InOrder"}});
        for (spec, wanted) in [(after("Complete"), [2, 2, 3]), (after("Ready"), [2, 3, 3]), (in_order, [2, 3, 3])] {
            let statuses = [(1, 0), (1, 1), (0, 2)].map(|it| json!({"name": "a", "ready": it.0, "succeeded": it.1}));
            assert_eq!(statuses.map(|status| jobs(&spec, status)), wanted, "{spec}");
        }
    }

    #[test]
    fn a_mistake_in_a_sites_kind_is_named() {
        let mistakes = [
            ("", "needs a label or an annotation"),
            ("label = 'a'\nowner = 'TFJob'", "not a group and a kind"),
            ("label = 'a'\nobject = { api-version = 'a/v1', kind = 'A' }", "either size or parts"),
            ("label = 'a'\nobject = { api-version = 'a/v1', kind = 'A', size = 'spec.size' }", "not a path"),
            ("label = 'a=b'", "not the key of a label"),
            ("label = 'a'", "needs an object or a size-annotation"),
            ("label = 'a'\nobject = { api-version = 'a', kind = 'A' }", "not a group and a version"),
            ("label = 'a'\nobject = { api-version = 'a/v1', kind = 'tfjobs' }", "not a kind"),
            ("lable = 'a'", "unknown field `lable`"),
        ];
        for (text, cause) in mistakes {
            let message = toml::from_str::<Kind>(&format!("name = 'a'\n{text}")).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
