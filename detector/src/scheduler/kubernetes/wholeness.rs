//! Whether all of a gang has started. Until then, its pods may be waiting for each other.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::ResourceExt;
use kube::api::DynamicObject;

use super::container::{ended_at, has_finished, has_started, is_terminating};
use super::gang::{self, Gang, Search, controller, is_kind};
use super::kinds::{Kind, Runner};
use super::namespace::Namespace;

const MAX_OWNERS: usize = 256;

/// A pod of the gang. A whole `Pod` is too large to keep thousands of.
pub struct Listed {
    pub name: String,
    /// A hash of its UID and of what it asks for.
    pub fingerprint: u64,
    pub is_first: bool,
    /// It should have been gone long ago. It holds its place, as one that has finished does.
    pub is_abandoned: bool,
    pub created: Option<Time>,
    /// When the last of its containers ended.
    pub ended: Option<Time>,
    pub controller: Option<OwnerReference>,
    pub has_finished: bool,
    pub is_terminating: bool,
    pub has_started: bool,
}

pub enum Wholeness {
    Whole,
    NotWhile(String),
    /// The pods may be a service, or several jobs.
    CannotBeTold,
}

/// What the owner of a gang wants of it.
#[derive(Default)]
struct Wanted {
    pods: usize,
    /// Further pods may be pending.
    is_elastic: bool,
    /// The Jobs that are known without a look at the pods.
    jobs: Vec<Job>,
}

impl Listed {
    pub fn of(pod: &Pod) -> Self {
        Self {
            name: pod.name_any(),
            fingerprint: 0,
            is_first: false,
            is_abandoned: false,
            created: pod.creation_timestamp(),
            ended: ended_at(pod),
            controller: controller(&pod.metadata).cloned(),
            has_finished: has_finished(pod),
            is_terminating: is_terminating(pod),
            has_started: has_started(pod),
        }
    }

    fn is_live(&self) -> bool {
        !self.is_terminating && !self.has_finished
    }

    fn holds_place(&self) -> bool {
        (self.is_live() && self.has_started) || (self.is_abandoned && !self.has_finished)
    }

    fn job(&self) -> Option<&OwnerReference> {
        self.controller.as_ref().filter(|owner| is_kind(owner, "batch", "Job"))
    }
}

pub async fn judge(namespace: Namespace<'_>, own: &Pod, gang: &Gang, listed: &[Listed]) -> Result<Wholeness> {
    let wanted = match gang {
        Gang::Group(kind, name) => match wanted_of_group(namespace, own, kind, name).await? {
            Ok(wanted) => wanted,
            Err(wholeness) => return Ok(wholeness),
        },
        _ => Wanted::default(),
    };
    let is_needed = |pod: &&Listed| pod.is_live() && (!wanted.is_elastic || pod.is_first);
    if let Some(pod) = listed.iter().filter(is_needed).find(|pod| !pod.has_started) {
        return Ok(Wholeness::NotWhile(format!("a container of pod {} is not running", pod.name)));
    }
    if matches!(gang, Gang::Pod(_) | Gang::Unknown(_)) {
        return Ok(Wholeness::Whole);
    }

    // Pods that had finished before any of the running ones existed are of an earlier run.
    let start = listed.iter().filter(|pod| pod.is_live()).filter_map(|pod| pod.created.as_ref()).min();
    let has_had_its_turn = |pod: &Listed| pod.has_finished && !pod.is_terminating && pod.ended.as_ref() > start;
    let count = listed.iter().filter(|pod| pod.holds_place() || has_had_its_turn(pod)).count();
    if count < wanted.pods {
        return Ok(Wholeness::NotWhile(format!("{count} of its {} pods exist", wanted.pods)));
    }
    // An operator's first pod is a launcher, which its Job may be about to replace.
    let pods = listed.iter().filter(|pod| pod.is_live() || (pod.is_first && has_had_its_turn(pod)));
    judge_jobs(namespace, gang, wanted.jobs, pods.filter_map(Listed::job).collect(), listed).await
}

/// The inner error is the answer, if the gang's object settles that.
async fn wanted_of_group(
    namespace: Namespace<'_>,
    own: &Pod,
    kind: &Kind,
    name: &str,
) -> Result<Result<Wanted, Wholeness>> {
    let mut wanted = Wanted { pods: kind.annotated_size(own)?, ..Wanted::default() };
    let Some(described) = &kind.object else { return Ok(Ok(wanted)) };
    let object = namespace.custom(&described.resource()?, name).await?;
    let is_successor =
        kind.owner.is_some() && controller(&own.metadata).map(|it| &it.uid) != object.metadata.uid.as_ref();
    if described.is_suspended(&object.data) || object.metadata.deletion_timestamp.is_some() || is_successor {
        return Ok(Err(Wholeness::NotWhile(format!("{} {name} is suspended, or is ending", described.kind))));
    }
    if let Some(runner) = &described.run_by
        && !is_being_run(namespace, &object, runner).await?
    {
        return Ok(Err(Wholeness::CannotBeTold));
    }

    let (size, least) = (described.size(&object.data)?, described.least(&object.data));
    if !described.counts_jobs {
        wanted.pods = wanted.pods.max(least.unwrap_or(size));
        wanted.is_elastic = least.is_some();
        return Ok(Ok(wanted));
    }
    let mut pages = namespace.list(Search::for_group(kind, own).with(None));
    while let Some(jobs) = pages.next().await? {
        wanted.jobs.extend(jobs);
    }
    Ok(match wanted.jobs.len() {
        count if count < size => {
            Err(Wholeness::NotWhile(format!("{count} of the {size} Jobs of {} {name} exist", described.kind)))
        }
        _ => Ok(wanted),
    })
}

async fn is_being_run(namespace: Namespace<'_>, object: &DynamicObject, runner: &Runner) -> Result<bool> {
    let Some(owner) = controller(&object.metadata).filter(|owner| owner.kind == runner.kind) else { return Ok(false) };
    Ok(runner.is_running(&namespace.custom(&runner.resource()?, &owner.name).await?.data))
}

/// Each of the `jobs` and the `owners` must have as many pods as it wants.
async fn judge_jobs(
    namespace: Namespace<'_>,
    gang: &Gang,
    mut jobs: Vec<Job>,
    owners: Vec<&OwnerReference>,
    listed: &[Listed],
) -> Result<Wholeness> {
    let ending = |name: &str| Ok(Wholeness::NotWhile(format!("Job {name} is suspended, or is ending")));
    let mut unread: BTreeMap<&String, &String> = owners.into_iter().map(|owner| (&owner.uid, &owner.name)).collect();
    for uid in jobs.iter().filter_map(|job| job.metadata.uid.as_ref()) {
        unread.remove(uid);
    }
    ensure!(unread.len() <= MAX_OWNERS, "its pods have more than {MAX_OWNERS} owners, which is the limit");
    for (uid, name) in unread {
        let Some(job) = namespace.get(name, uid).await? else { return ending(name) };
        jobs.push(job);
    }

    if !gang.is_named_by_owner() && jobs.iter().any(gang::has_independent_pods) {
        return Ok(Wholeness::CannotBeTold);
    }

    let mut running = BTreeMap::<&str, usize>::new();
    for owner in listed.iter().filter(|pod| pod.holds_place()).filter_map(Listed::job) {
        *running.entry(&owner.uid).or_default() += 1;
    }
    for job in &jobs {
        let (name, running) = (job.name_any(), running.get(&*job.uid().unwrap_or_default()).copied().unwrap_or(0));
        let Some(wanted) = gang::wanted_by_job(job) else { return ending(&name) };
        if running < wanted {
            return Ok(Wholeness::NotWhile(format!("{running} of the {wanted} pods of Job {name} run")));
        }
    }
    Ok(Wholeness::Whole)
}
