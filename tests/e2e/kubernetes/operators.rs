//! Gangs without a label of iostall's. Each pod has the labels and the owners that its controller gives it.

use iostall_tests::*;
use serde_json::{Value, json};

use super::cluster::{Cluster, HANGS, Pod, WRITES, live_for};
use super::gangs::{finished, is_judged_whole};

const JOB_NAME: &str = "training.kubeflow.org/job-name";
const JOB_ROLE: &str = "training.kubeflow.org/job-role";
const JOB_SET: &str = "jobset.sigs.k8s.io/jobset-name";
const INDEX: &str = "batch.kubernetes.io/job-completion-index";

fn object(cluster: &Cluster, version: &str, kind: &str, spec: &Value) -> Value {
    cluster.owner(version, kind, "train", &Value::Null, spec)
}

/// Makes `owner` the controller of the object that `owned` refers to.
fn adopt(cluster: &Cluster, owned: &Value, owner: &Value) {
    cluster.edit(owned, |object| object["metadata"]["ownerReferences"] = json!([owner]));
}

#[test]
fn an_mpi_job() {
    let cluster = Cluster::start(2, "");
    let spec = json!({"mpiReplicaSpecs": {"Launcher": {"replicas": 1}, "Worker": {"replicas": 2}}});
    let (mpi_job, launcher) =
        (object(&cluster, "kubeflow.org/v2beta1", "MPIJob", &spec), cluster.job("train-launcher", 1, &Value::Null));
    adopt(&cluster, &launcher, &mpi_job);
    is_judged_whole(&cluster, |pod, rank| {
        let (owner, role) = if rank == 0 { (&launcher, "launcher") } else { (&mpi_job, "worker") };
        let pod = pod.owned_by(owner).labelled(JOB_NAME, "train").labelled(JOB_ROLE, role);
        pod.labelled("training.kubeflow.org/operator-name", "mpi-operator")
    });
}

fn in_group<'a>(mut pod: Pod<'a>, key: &str, index: usize) -> Pod<'a> {
    pod.object["spec"]["restartPolicy"] = "Always".into();
    pod.labelled("leaderworkerset.sigs.k8s.io/group-key", key)
        .labelled("leaderworkerset.sigs.k8s.io/worker-index", &index.to_string())
        .annotated("leaderworkerset.sigs.k8s.io/size", "3")
}

#[test]
fn each_group_of_a_leader_worker_set() {
    let cluster = Cluster::start(2, "");
    let set = object(&cluster, "apps/v1", "StatefulSet", &json!({}));
    let other = in_group(cluster.pod("other", 0).owned_by(&set), "b2", 0).run(WRITES);
    is_judged_whole(&cluster, |pod, rank| in_group(pod.owned_by(&set), "a1", rank));
    live_for(0.0, &[&other]);
}

fn ray_cluster(cluster: &Cluster, workers: usize) -> Value {
    let spec = json!({"workerGroupSpecs": [{"replicas": workers, "numOfHosts": 1}]});
    object(cluster, "ray.io/v1", "RayCluster", &spec)
}

fn in_ray<'a>(pod: Pod<'a>, ray: &Value, is_head: bool) -> Pod<'a> {
    let role = if is_head { "head" } else { "worker" };
    pod.owned_by(ray).labelled("ray.io/cluster", "train").labelled("ray.io/node-type", role)
}

fn run_by_ray_job(cluster: &Cluster, ray: &Value, status: &str) {
    let job = object(cluster, "ray.io/v1", "RayJob", &json!({}));
    cluster.edit(&job, |job| job["status"] = json!({"jobStatus": status}));
    adopt(cluster, ray, &job);
}

#[test]
fn a_ray_job() {
    let cluster = Cluster::start(2, "");
    let ray = ray_cluster(&cluster, 2);
    run_by_ray_job(&cluster, &ray, "RUNNING");
    is_judged_whole(&cluster, |pod, rank| in_ray(pod, &ray, rank == 0));
}

#[test]
fn a_ray_cluster_that_runs_no_job_is_only_reported() {
    let cluster = Cluster::start(1, "");
    let ray = ray_cluster(&cluster, 0);
    let head = in_ray(cluster.pod("head", 0), &ray, true).run(HANGS);
    head.wait_for_event("IOStalled");
    run_by_ray_job(&cluster, &ray, "SUCCEEDED");
    live_for(3.0, &[&head]);
    run_by_ray_job(&cluster, &ray, "RUNNING");
    head.dies();
}

#[test]
fn a_volcano_job() {
    let cluster = Cluster::start(2, "");
    let spec = json!({"minAvailable": 1, "tasks": [{"replicas": 1}, {"replicas": 2}]});
    let job = object(&cluster, "batch.volcano.sh/v1alpha1", "Job", &spec);
    is_judged_whole(&cluster, |pod, _| {
        pod.owned_by(&job)
            .labelled("volcano.sh/job-name", "train")
            .annotated("scheduling.k8s.io/group-name", "train-1f")
    });
}

#[test]
fn a_kueue_group_by_label_or_by_annotation() {
    for place in ["labels", "annotations"] {
        let cluster = Cluster::start(2, "");
        let stranger = cluster.pod("other", 0).run(WRITES);
        is_judged_whole(&cluster, |mut pod, _| {
            pod.object["metadata"][place]["kueue.x-k8s.io/pod-group-name"] = "train".into();
            pod.annotated("kueue.x-k8s.io/pod-group-total-count", "3")
        });
        live_for(0.0, &[&stranger]);
    }
}

#[test]
fn a_volcano_group() {
    let cluster = Cluster::start(2, "");
    cluster.owner(
        "scheduling.volcano.sh/v1beta1",
        "PodGroup",
        "podgroup-train",
        &Value::Null,
        &json!({"minMember": 3}),
    );
    is_judged_whole(&cluster, |pod, _| pod.annotated("scheduling.k8s.io/group-name", "podgroup-train"));
}

#[test]
fn a_coscheduling_group_and_one_whose_object_is_missing() {
    let cluster = Cluster::start(2, "");
    let lost = cluster.pod("lost", 0).labelled("scheduling.x-k8s.io/pod-group", "gone").run(HANGS);
    object(&cluster, "scheduling.x-k8s.io/v1alpha1", "PodGroup", &json!({"minMember": 3}));
    is_judged_whole(&cluster, |pod, _| pod.labelled("scheduling.x-k8s.io/pod-group", "train"));
    assert_has(&lost.wait_for_event("IOStalled"), "PodGroup is not found");
    live_for(0.0, &[&lost]);
}

#[test]
fn a_kind_that_the_site_has_added_as_the_manual_shows() {
    let manual = std::fs::read_to_string(source("docs/kubernetes.md")).unwrap();
    let example = manual.split("```toml\n").find(|block| block.starts_with("[[kubernetes.gang]]")).unwrap();
    let cluster = Cluster::start(2, example.split("```").next().unwrap());
    let job = object(&cluster, "kubeflow.org/v1", "TFJob", &json!({"tfReplicaSpecs": {"Worker": {"replicas": 3}}}));
    is_judged_whole(&cluster, |pod, _| pod.owned_by(&job).labelled(JOB_NAME, "train"));
}

#[test]
fn a_job_is_whole_under_katib_or_keda_and_not_under_a_stranger() {
    let cluster = Cluster::start(1, "");
    let owners = [("kubeflow.org/v1beta1", "Trial"), ("keda.sh/v1alpha1", "ScaledJob"), ("ray.io/v1", "RayJob")];
    let [trial, scaled, submitter] = owners.map(|(version, kind)| {
        let job = cluster.job(&kind.to_lowercase(), 1, &Value::Null);
        adopt(&cluster, &job, &object(&cluster, version, kind, &json!({})));
        cluster.pod(&kind.to_lowercase(), 0).owned_by(&job).run(HANGS)
    });
    [trial, scaled].iter().for_each(Pod::dies);
    submitter.wait_for_event("IOStalled");
    live_for(1.0, &[&submitter]);
}

#[test]
fn the_pods_of_a_job_with_more_completions_than_parallelism_are_independent() {
    let cluster = Cluster::start(2, "");
    let job = cluster.job("sweep", 4, &Value::Null);
    cluster.edit(&job, |job| job["spec"]["completions"] = 100.into());
    let task = |name: &str| {
        let pod = cluster.pod(name, 0).owned_by(&job).asking("fatal=Error");
        pod.annotated("scheduling.k8s.io/group-name", &format!("podgroup-{}", job["uid"].as_str().unwrap()))
    };
    task("pending").apply();
    let writer = task("writer").run(WRITES);
    [task("hung").run(HANGS), task("failed").run("while :; do echo Error; sleep 0.3; done")].iter().for_each(Pod::dies);
    live_for(1.0, &[&writer]);
}

#[test]
fn such_pods_in_a_pod_group_are_only_reported_unless_their_owner_calls_them_a_gang() {
    let cluster = Cluster::start(1, "");
    let job = cluster.job("sweep", 1, &Value::Null);
    cluster.edit(&job, |job| job["spec"]["completions"] = 100.into());
    object(&cluster, "scheduling.x-k8s.io/v1alpha1", "PodGroup", &json!({"minMember": 1}));
    let pod = cluster.pod("task", 0).owned_by(&job).labelled("scheduling.x-k8s.io/pod-group", "train").run(HANGS);
    pod.wait_for_event("IOStalled");
    live_for(1.0, &[&pod]);
    let pod = pod.labelled("iostall/gang", "a");
    pod.apply();
    pod.dies();
}

#[test]
fn a_train_job_is_judged_by_the_parts_that_can_run_now() {
    let cluster = Cluster::start(1, "");
    let after = json!([{"name": "dataset-initializer", "status": "Complete"}]);
    let spec = json!({"replicatedJobs": [{"name": "dataset-initializer"}, {"name": "node", "dependsOn": after}]});
    let set = object(&cluster, "jobset.x-k8s.io/v1alpha2", "JobSet", &spec);
    adopt(&cluster, &set, &object(&cluster, "trainer.kubeflow.org/v1alpha1", "TrainJob", &json!({})));
    let job = cluster.job("train-dataset-initializer-0", 1, &json!({JOB_SET: "train"}));
    adopt(&cluster, &job, &set);
    let report = |count: u32| {
        let status = json!({"replicatedJobsStatus": [{"name": "dataset-initializer", "succeeded": count}]});
        cluster.edit(&set, |set| set["status"] = status);
    };
    report(1);
    let pod = cluster.pod("initializer", 0).owned_by(&job).labelled(JOB_SET, "train").run(HANGS);
    assert_has(&pod.wait_for_event("IOStallWaiting"), "1 of the 2 Jobs");
    live_for(2.0, &[&pod]);
    report(0);
    pod.dies();
}

#[test]
fn an_elastic_pytorch_job_is_whole_at_its_least_size() {
    let cluster = Cluster::start(2, "");
    let spec = json!({"elasticPolicy": {"minReplicas": 3}, "pytorchReplicaSpecs": {"Worker": {"replicas": 8}}});
    let job = object(&cluster, "kubeflow.org/v1", "PyTorchJob", &spec);
    cluster.pod("rank-3", 0).owned_by(&job).labelled(JOB_NAME, "train").apply();
    is_judged_whole(&cluster, |pod, _| pod.owned_by(&job).labelled(JOB_NAME, "train"));
}

/// An Indexed Job of two, in which index 0 is the last by name.
fn under_scope_lead(cluster: &Cluster) -> [Pod<'_>; 2] {
    let job = cluster.job("train", 2, &Value::Null);
    cluster.edit(&job, |job| job["spec"]["completionMode"] = "Indexed".into());
    let pods = [("z", 0), ("a", 1)].map(|(name, index)| {
        cluster.pod(name, index).owned_by(&job).labelled(INDEX, &index.to_string()).asking("scope=lead")
    });
    pods.iter().for_each(Pod::apply);
    pods
}

#[test]
fn the_lead_is_index_0_and_its_main_container_whatever_their_names() {
    let cluster = Cluster::start(2, "");
    let [first, other] = under_scope_lead(&cluster);
    let (first, other) = (first.start(WRITES).with_sidecar("istio-proxy", HANGS), other.run(HANGS));
    first.apply();
    live_for(4.0, &[&first, &other]);
    first.stop_writing();
    [first, other].iter().for_each(Pod::dies);
}

#[test]
fn under_scope_lead_a_pod_that_stands_in_for_the_first_only_reports() {
    let cluster = Cluster::start(2, "");
    let [first, other] = under_scope_lead(&cluster);
    cluster.edit(&first.object["metadata"]["ownerReferences"][0], |job| job["status"] = json!({"succeeded": 1}));
    finished(first, "2026-01-01T00:00:00Z");
    let other = other.run(HANGS);
    other.wait_for_event("IOStalled");
    live_for(2.0, &[&other]);
    let other = other.asking("on");
    other.apply();
    other.dies();
}

#[test]
fn a_pod_that_is_stuck_terminating_on_a_dead_node_is_dropped_a_timeout_after_its_deadline() {
    let cluster = Cluster::start(2, "");
    let job = cluster.job("train", 2, &Value::Null);
    cluster.nodes[1].node.kill();
    let mut stuck = cluster.pod("stuck", 1).owned_by(&job).start(HANGS);
    stuck.object["metadata"]["deletionTimestamp"] = "2100-01-01T00:00:00Z".into();
    stuck.apply();
    let lead = cluster.pod("lead", 0).owned_by(&job).run(HANGS);
    live_for(4.0, &[&lead]);
    stuck.object["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z".into();
    stuck.apply();
    lead.dies();
}

#[test]
fn a_gang_whose_first_node_has_no_daemon_is_reported() {
    let cluster = Cluster::start(2, "");
    cluster.nodes[0].node.kill();
    let [first, other] =
        [0, 1].map(|it| cluster.pod(&format!("rank-{it}"), it).labelled("iostall/gang", "a").run(HANGS));
    assert_has(&other.wait_for_event("IOStalled"), "report");
    live_for(2.0, &[&first, &other]);
    first.host.node.start(&[]);
    [first, other].iter().for_each(Pod::dies);
}

#[test]
fn a_workflows_head_waits_while_a_pod_or_a_queued_job_that_it_owns_is_unfinished() {
    let cluster = Cluster::start(1, "");
    let heads = ["of-pod", "of-job"].map(|name| cluster.pod(name, 0));
    let reference =
        |pod: &Pod| json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.object["metadata"]["uid"]});
    let task = cluster.pod("task", 0).not_asking().owned_by(&reference(&heads[0])).run(HANGS);
    let job = cluster.job("queued", 1, &Value::Null);
    adopt(&cluster, &job, &reference(&heads[1]));
    let heads = heads.map(|head| head.run(HANGS));
    for head in &heads {
        assert_eq!(head.host.node.wait_for_event(&head.job_name(), "stalled")["activity"], "waiting");
    }
    live_for(2.0, &heads.each_ref());
    finished(task, "2026-01-01T00:00:00Z");
    cluster.edit(&job, |job| job["status"] = json!({"conditions": [{"type": "Complete", "status": "True"}]}));
    heads.iter().for_each(Pod::dies);
}

#[test]
fn under_scope_lead_a_lead_that_is_a_guess_only_reports() {
    let cluster = Cluster::start(1, "");
    let job = object(&cluster, "batch.volcano.sh/v1alpha1", "Job", &json!({"tasks": [{}, {}]}));
    let pod = |task| {
        let pod = cluster.pod(task, 0).asking("scope=lead").owned_by(&job).labelled("volcano.sh/job-name", "train");
        pod.labelled("volcano.sh/task-index", "0").labelled("volcano.sh/task-spec", task)
    };
    let (loader, trainer) = (pod("loader").run(HANGS), pod("trainer").run(HANGS));
    loader.wait_for_event("IOStalled");
    live_for(1.0, &[&loader, &trainer]);
    let master = trainer.labelled("volcano.sh/task-spec", "master");
    master.apply();
    [loader, master].iter().for_each(Pod::dies);
}
