//! One verdict for the pods of a gang, on two nodes.

use serde_json::{Value, json};

use super::cluster::{Cluster, HANGS, Pod, WRITES, live_for};

/// `join` makes a pod one of a gang of three. The gang lives while a pod is missing, waits for its image, or writes.
pub fn is_judged_whole<'a>(cluster: &'a Cluster, join: impl Fn(Pod<'a>, usize) -> Pod<'a>) {
    let pod = |rank: usize| join(cluster.pod(&format!("rank-{rank}"), rank % 2), rank);
    let (first, last) = (pod(0).run(HANGS), pod(2).run(HANGS));
    first.wait_for_event("IOStallWaiting");
    live_for(2.0, &[&first, &last]);
    let writer = pod(1);
    writer.apply();
    live_for(2.0, &[&first, &last]);
    let writer = writer.run(WRITES);
    live_for(4.0, &[&first, &writer, &last]);
    assert_eq!(cluster.events("rank-0", "IOStalled"), [""; 0]);
    writer.stop_writing();
    [first, writer, last].iter().for_each(Pod::dies);
}

#[test]
fn a_job_is_a_gang() {
    let cluster = Cluster::start(2, "");
    let job = cluster.job("train", 3, &Value::Null);
    is_judged_whole(&cluster, |pod, _| pod.owned_by(&job));
    assert_eq!(cluster.events("train", "IOStalled").len(), 1);
}

#[test]
fn a_job_set_is_a_gang() {
    const LABEL: &str = "jobset.sigs.k8s.io/jobset-name";
    let cluster = Cluster::start(2, "");
    cluster.owner("jobset.x-k8s.io/v1alpha2", "JobSet", "set", &Value::Null, &json!({"replicatedJobs": [{}, {}]}));
    let jobs = [("ends", 2), ("middle", 1)].map(|(name, pods)| cluster.job(name, pods, &json!({LABEL: "set"})));
    is_judged_whole(&cluster, |pod, rank| pod.owned_by(&jobs[rank % 2]).labelled(LABEL, "set"));
}

#[test]
fn a_pytorch_job_is_a_gang() {
    let cluster = Cluster::start(2, "");
    let spec = json!({"pytorchReplicaSpecs": {"Master": {"replicas": 1}, "Worker": {"replicas": 2}}});
    let job = cluster.owner("kubeflow.org/v1", "PyTorchJob", "train", &Value::Null, &spec);
    is_judged_whole(&cluster, |pod, _| pod.owned_by(&job).labelled("training.kubeflow.org/job-name", "train"));
}

#[test]
fn pods_with_one_label_are_a_gang() {
    let cluster = Cluster::start(2, "");
    is_judged_whole(&cluster, |pod, _| pod.labelled("iostall/gang", "a").annotated("iostall/gang-size", "3"));
}

#[test]
fn independent_pods_of_a_job_ask_for_their_own_verdicts() {
    let cluster = Cluster::start(2, "");
    let job = cluster.job("sweep", 2, &Value::Null);
    let writer = cluster.pod("a", 0).owned_by(&job).asking("scope=pod").run(WRITES);
    cluster.pod("b", 1).owned_by(&job).asking("scope=pod").run(HANGS).dies();
    live_for(1.0, &[&writer]);
}

#[test]
fn a_pod_whose_siblings_cannot_be_found_is_only_reported() {
    let cluster = Cluster::start(1, "");
    let mut owner = cluster.owner("ray.io/v1", "RayCluster", "ray", &Value::Null, &json!({}));
    for is_controller in [true, false] {
        owner["controller"] = is_controller.into();
        let pod = cluster.pod(&format!("worker-{is_controller}"), 0).owned_by(&owner).run(HANGS);
        pod.wait_for_event("IOStalled");
        live_for(1.0, &[&pod]);
        let pod = pod.asking("scope=pod");
        pod.apply();
        pod.dies();
    }
}

#[test]
fn a_member_that_is_not_watched_or_whose_node_is_lost_holds_off_the_kill() {
    let cluster = Cluster::start(2, "");
    let other = cluster.pod("b", 1).not_asking().labelled("iostall/gang", "a").run(HANGS);
    let lead = cluster.pod("a", 0).labelled("iostall/gang", "a").run(HANGS);
    lead.wait_for_event("IOStalled");
    live_for(1.0, &[&lead, &other]);
    other.host.node.kill();
    let other = other.asking("on");
    other.apply();
    live_for(3.0, &[&lead, &other]);
    other.host.node.start(&[]);
    [lead, other].iter().for_each(Pod::dies);
}

#[test]
fn a_replacement_that_joins_a_silent_gang_gets_a_whole_timeout() {
    let cluster = Cluster::start(2, "");
    let pod = |name, node| cluster.pod(name, node).asking("timeout=8s,warn-at=50%").labelled("iostall/gang", "a");
    let (old, lead) = (pod("b", 1).run(HANGS), pod("a", 0).run(HANGS));
    lead.wait_for_event("IOStallWarning");
    let (start, new) = (std::time::Instant::now(), pod("c", 1).run(HANGS));
    cluster.api.store().delete(&old.path());
    [lead, new].iter().for_each(Pod::dies);
    assert!(start.elapsed().as_secs() >= 8, "{:?}", start.elapsed());
}

#[test]
fn the_event_names_the_rank_that_hung() {
    let cluster = Cluster::start(2, "");
    let job = cluster.job("train", 3, &Value::Null);
    let ranks = [0, 1, 2].map(|rank| {
        let pod = cluster.pod(&format!("train-{rank}"), rank % 2).owned_by(&job).asking("timeout=5s");
        let program = "import time\ndef secret_loader(): time.sleep(1000)\ndef all_reduce(): time.sleep(1000)\n";
        let call = if rank == 1 { "secret_loader" } else { "all_reduce" };
        let program = pod.host.dir.write(&format!("{call}.py"), format!("{program}{call}()"));
        pod.run(&format!("exec env JOB_COMPLETION_INDEX={rank} python3 {program}"))
    });
    ranks.iter().for_each(Pod::dies);
    let message = ranks[1].wait_for_event("IOStalled");
    assert!(message.contains("ank 1") && !message.contains("secret"), "{message}");
}

/// Tells the API server of a pod that has run and succeeded.
pub fn finished(mut pod: Pod, at: &str) {
    let state = json!({"terminated": {"exitCode": 0, "finishedAt": at}});
    let status = json!({"name": "main", "state": state, "image": "", "imageID": "", "ready": false, "restartCount": 0});
    pod.object["status"] = json!({"phase": "Succeeded", "containerStatuses": [status]});
    pod.apply();
}

#[test]
fn tasks_that_come_and_finish_between_two_surveys_are_progress() {
    let cluster = Cluster::start(1, "");
    let pod = |name: &str| cluster.pod(name, 0).asking("timeout=6s").labelled("iostall/gang", "a");
    let coordinator = pod("coordinator").run(HANGS);
    for task in 0..8 {
        finished(pod(&format!("task-{task}")), "2026-01-01T00:00:00Z");
        live_for(1.0, &[&coordinator]);
    }
    coordinator.dies();
}

#[test]
fn a_finished_pod_fills_a_place_in_a_gang_only_if_it_is_of_the_same_run() {
    let cluster = Cluster::start(1, "");
    let pod = |name| cluster.pod(name, 0).labelled("iostall/gang", "a").annotated("iostall/gang-size", "2");
    finished(pod("earlier"), "2026-01-01T00:00:00Z");
    let mut first = pod("first");
    first.object["metadata"]["creationTimestamp"] = "2026-01-02T00:00:00Z".into();
    let first = first.run(HANGS);
    first.wait_for_event("IOStallWaiting");
    live_for(2.0, &[&first]);
    finished(pod("second"), "2026-01-03T00:00:00Z");
    first.dies();
}

#[test]
fn a_pod_with_a_verdict_of_its_own_is_not_killed_with_the_others() {
    let cluster = Cluster::start(1, "");
    let pod = |name| cluster.pod(name, 0).labelled("iostall/gang", "a");
    let evaluator = pod("evaluator").asking("scope=pod").run(WRITES);
    let lead = pod("lead").asking("fatal=Error").run("while :; do echo Error; sleep 0.3; done");
    lead.wait_for_event("IOStalled");
    live_for(2.0, &[&evaluator, &lead]);
    cluster.api.store().delete(&evaluator.path());
    lead.dies();
}
