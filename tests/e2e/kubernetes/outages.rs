//! The API server fails.

use iostall_tests::*;

use super::api_server::Health;
use super::cluster::{Cluster, HANGS, WRITES, live_for};

fn kills_only_after(health: Health) {
    let cluster = Cluster::start(1, "");
    let pod = cluster.pod("trainer", 0).run(WRITES);
    pod.is_watched();
    cluster.api.store().health = health;
    pod.stop_writing();
    let node = &pod.host.node;
    assert_has(node.wait_for_event(&pod.job_name(), "stalled")["message"].as_str().unwrap(), "API server");
    live_for(1.0, &[&pod]);
    node.restart();
    live_for(2.0, &[&pod]);
    assert!(node.metric("iostall_errors_total{kind=\"scheduler\"}") > Some(0.0) || health == Health::Throttling);
    cluster.api.store().health = Health::Up;
    pod.dies();
}

#[test]
fn nothing_is_killed_while_the_api_server_is_down() {
    kills_only_after(Health::Down);
}

#[test]
fn nothing_is_killed_while_the_api_server_throttles() {
    kills_only_after(Health::Throttling);
}

#[test]
fn a_pod_that_an_expired_watch_has_missed_is_found() {
    let cluster = Cluster::start(1, "");
    let first = cluster.pod("first", 0).run(WRITES);
    first.is_watched();
    let missed = cluster.pod("missed", 0).start(HANGS);
    let mut store = cluster.api.store();
    store.put(&missed.path(), missed.object.clone());
    store.compact();
    drop(store);
    missed.dies();
    live_for(0.0, &[&first]);
}

#[test]
fn doctor_fails_on_a_node_with_nvidias_driver_and_no_nvml() {
    unshare_mounts();
    let cluster = Cluster::start(1, "");
    let doctor = || cluster.nodes[0].node.cli(&["doctor", "--config", "iostall.toml"]).stdout;
    let _drivers = Mounted::tmpfs("/proc/driver".as_ref(), "1m");
    assert!(!doctor().contains("GPUs"));
    std::fs::create_dir("/proc/driver/nvidia")
        .and_then(|()| std::fs::write("/proc/driver/nvidia/version", ""))
        .unwrap();
    assert_has(&doctor(), "FAIL  GPUs");
}

#[test]
fn doctor_says_whether_the_api_server_and_the_containers_are_found() {
    let cluster = Cluster::start(1, "");
    let pod = cluster.pod("trainer", 0).run(WRITES);
    let doctor = || pod.host.node.cli(&["doctor", "--config", "iostall.toml"]).stdout;
    let healthy = doctor();
    assert_has(&healthy, "the cgroups of 1 are found");
    assert_has(&healthy, "ok    StallReports");
    cluster.api.store().health = Health::Down;
    assert_has(&doctor(), "FAIL  API server");
}
