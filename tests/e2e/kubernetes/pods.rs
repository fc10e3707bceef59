//! One pod at a time: what it asks for, what counts in it, and what its owner is told.

use iostall_tests::*;
use serde_json::json;

use super::cluster::{Cluster, HANGS, WRITES, live_for};

#[test]
fn a_hung_pod_gets_events_without_its_text_then_the_condition_and_the_kill() {
    let cluster = Cluster::start(1, "");
    let pod = cluster.pod("trainer", 0).asking("timeout=4s,warn-at=25%");
    let pod = pod.run("workload write & until [ -e stop ]; do sleep 0.1; done; echo secret-line > secret-file; wait");
    let sandbox = pod.cgroup_of("0123");
    pod.host.start_in(&sandbox, "exec workload write");
    live_for(3.0, &[&pod]);
    pod.stop_writing();
    pod.dies();
    assert_has(&pod.wait_for_event("IOStalled"), "no I/O for");
    pod.wait_for_event("IOStallWarning");
    let store = cluster.api.store();
    let public = store.public_text();
    assert!(!public.contains("secret"), "{public}");
    assert!(store.selectors.iter().all(|it| it == "spec.nodeName=node-0"), "{:?}", store.selectors);
    assert_eq!(pod.host.cgroup.processes().len(), 1, "the sandbox lives");
}

#[test]
fn a_fatal_line_stays_out_of_the_event() {
    let cluster = Cluster::start(1, "");
    let pod = cluster.pod("trainer", 0).asking("timeout=1h,fatal=Error");
    let pod = pod.run("while :; do echo 'Error: secret'; sleep 0.3; done");
    pod.dies();
    pod.wait_for_event("IOStalled");
    let store = cluster.api.store();
    assert!(!store.public_text().contains("secret"));
}

#[test]
fn a_process_that_enters_the_container_is_no_progress_unless_the_pod_says_so() {
    let cluster = Cluster::start(1, "");
    let [probed, driven] = [("probed", "on"), ("driven", "default-ignore=no")].map(|(name, policy)| {
        let pod = cluster.pod(name, 0).asking(policy).start(HANGS);
        let (first, cgroup) = (pod.processes()[1], pod.host.cgroup.path.join(pod.cgroup()));
        // As under a runtime, the process that stays outside the namespace is outside the cgroup too.
        let enter = format!("echo 0 > {}/cgroup.procs; cd {}; exec {WRITES}", cgroup.display(), pod.file(""));
        pod.host.start(&format!("exec nsenter --target {first} --pid sh -c '{enter}'"));
        pod.apply();
        pod
    });
    probed.dies();
    live_for(2.0, &[&driven]);
    driven.stop_writing();
    driven.dies();
}

#[test]
fn an_orphan_and_a_nested_namespace_are_the_containers_own() {
    let cluster = Cluster::start(1, "");
    let orphan = cluster.pod("orphan", 0).run(&format!("(setsid {WRITES} &); {HANGS}"));
    let nested = cluster.pod("nested", 0).run(&format!("unshare --pid --fork {WRITES}"));
    live_for(3.0, &[&orphan, &nested]);
    for pod in [orphan, nested] {
        pod.stop_writing();
        pod.dies();
    }
}

#[test]
fn a_mistaken_annotation_gets_one_event_and_no_kill_until_it_is_mended() {
    let cluster = Cluster::start(1, "");
    let pod = cluster.pod("trainer", 0).asking("timout=1h").run(HANGS);
    assert_has(&pod.wait_for_event("IOStallMistake"), "did you mean timeout?");
    pod.wait_for_event("IOStalled");
    pod.apply();
    live_for(1.0, &[&pod]);
    assert_eq!(cluster.events("trainer", "IOStallMistake").len(), 1);
    let pod = pod.asking("timeout=2s");
    pod.apply();
    pod.dies();
}

#[test]
fn a_namespace_is_only_reported_until_the_site_says_otherwise() {
    let cluster = Cluster::start(1, "[[kubernetes.rule]]\nnamespace = ['tr*']\n");
    let batch = cluster.pod("batch", 0).not_asking().owned_by(&cluster.job("job", 1, &json!({}))).run(HANGS);
    let driver = cluster.pod("driver", 0).not_asking().run(HANGS);
    let opted_out = cluster.pod("opted-out", 0).asking("off").run(HANGS);
    let mut service = cluster.pod("service", 0).not_asking();
    service.object["spec"]["restartPolicy"] = "Always".into();
    let service = service.run(HANGS);
    batch.wait_for_event("IOStalled");
    live_for(1.0, &[&batch]);

    let node = &batch.host.node;
    node.dir.write("iostall.toml", node.dir.read("iostall.toml") + "policy.on-stall = 'kill'");
    node.signal(nix::sys::signal::Signal::SIGHUP);
    batch.dies();
    driver.wait_for_event("IOStalled");
    live_for(2.0, &[&opted_out, &service, &driver]);
    assert!([opted_out, service].iter().all(|pod| node.status(&pod.job_name()).is_null()));
}

#[test]
fn a_pod_that_took_over_a_name_is_not_killed_for_its_predecessor() {
    let cluster = Cluster::start(1, "");
    let old = cluster.pod("trainer", 0).run(HANGS);
    old.is_watched();
    // Behind the back of the watch, which may lag.
    let new = cluster.pod("trainer", 0).start(WRITES);
    cluster.api.store().objects.insert(new.path(), new.object.clone());
    live_for(3.0, &[&new]);
    new.apply();
    cluster.api.store().compact();
    new.stop_writing();
    new.dies();
}

#[test]
fn a_restarted_container_gets_a_clock_of_its_own_and_loses_the_condition() {
    let cluster = Cluster::start(1, "");
    let pod = cluster.pod("trainer", 0).run(HANGS);
    pod.dies();
    let conditions = cluster.api.store().objects[&pod.path()]["status"]["conditions"].clone();
    let mut pod = pod.start(WRITES);
    pod.object["status"]["conditions"] = conditions;
    pod.object["status"]["containerStatuses"][0]["restartCount"] = 1.into();
    pod.apply();
    wait_until("the condition to be cleared", || pod.condition() == "False");
    live_for(2.0, &[&pod]);
    pod.stop_writing();
    pod.dies();
}

#[test]
fn an_annotation_that_the_watch_has_not_brought_yet_holds_off_the_kill() {
    let cluster = Cluster::start(1, "");
    let pod = cluster.pod("trainer", 0).run(WRITES);
    pod.is_watched();
    let pod = pod.asking("timeout=3s");
    cluster.api.store().objects.insert(pod.path(), pod.object.clone());
    pod.stop_writing();
    assert_has(&pod.wait_for_event("IOStalled"), "report");
    live_for(1.0, &[&pod]);
    pod.apply();
    pod.dies();
}

#[test]
fn an_edited_annotation_keeps_a_pause_and_the_other_keys_that_were_set() {
    let cluster = Cluster::start(1, "");
    let pod = cluster.pod("trainer", 0).asking("timeout=1h").run(HANGS);
    pod.is_watched();
    let (node, name) = (pod.host.node.clone(), pod.job_name());
    node.cli(&["set", "--job", &name, "-t", "2h"]).ok();
    node.cli(&["pause", "--job", &name, "1h"]).ok();
    let pod = pod.asking("timeout=1h,grace=1s");
    pod.apply();
    node.wait_for_event(&name, "ended");
    pod.is_watched();
    assert_eq!(node.status(&name)["timeout_seconds"], 7200.0);

    let pod = pod.asking("timeout=2s");
    pod.apply();
    live_for(3.0, &[&pod]);
    node.cli(&["resume", "--job", &name]).ok();
    pod.dies();
}
