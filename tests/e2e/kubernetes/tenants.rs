//! What one namespace does is no other's business, and its owners can read why their pods died.

use std::io::{Read, Write};
use std::net::TcpStream;

use iostall_tests::*;
use serde_json::{Value, json};

use super::cluster::{Cluster, HANGS, Pod, live_for};

fn get(port: u16, path: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).unwrap();
    answer
}

fn reconfigure(pod: &Pod, keys: &str) {
    let node = &pod.host.node;
    node.dir.write("iostall.toml", format!("{keys}\n{}", node.dir.read("iostall.toml")));
    node.restart();
}

#[test]
fn a_dead_volume_excuses_only_the_pods_that_have_it_and_no_event_has_a_path() {
    unshare_mounts();
    let cluster = Cluster::start(1, "");
    let holder = cluster.pod("holder", 0).in_namespace("ann");
    let uid = holder.object["metadata"]["uid"].as_str().unwrap();
    let volume = Fuse::of_node(&holder.host.dir.join(&format!("pods/{uid}/volumes/kubernetes.io~csi/secret/mount")));
    volume.set_down(true);
    let holder = holder.run(HANGS);
    cluster.pod("neighbour", 0).run(HANGS).dies();
    assert_has(&holder.wait_for_event("IOStalled"), "mount");
    live_for(2.0, &[&holder]);

    let home = Fuse::of_node(&holder.host.dir.join("secret-home"));
    home.set_down(true);
    let spared = cluster.pod("spared", 0).run(HANGS);
    assert_has(&spared.wait_for_event("IOStalled"), "mount");
    assert!(!cluster.api.store().public_text().contains("secret"));
    drop((volume, home));
    [holder, spared].iter().for_each(Pod::dies);
}

#[test]
fn metrics_name_no_pod_unless_the_site_says_so_and_held_connections_fail_no_probe() {
    let (cluster, metrics, health) = (Cluster::start(1, ""), free_port(), free_port());
    let pod = cluster.pod("secret-pod", 0).in_namespace("secret-team").asking("1h").run(HANGS);
    reconfigure(&pod, &format!("listen = '127.0.0.1:{metrics}'\nhealth-listen = '127.0.0.1:{health}'"));
    wait_until("the totals", || get(metrics, "/metrics").contains("iostall_jobs{state=\"running\"} 1"));
    assert!(!get(metrics, "/metrics").contains("secret"));
    let _held: Vec<_> = (0..600).map(|_| TcpStream::connect(("127.0.0.1", metrics)).unwrap()).collect();
    for port in [health, metrics] {
        assert_has(&get(port, "/healthz"), "200 OK");
    }
    assert_has(&get(health, "/metrics"), "404");
    reconfigure(&pod, "job-metrics = true");
    assert_has(&get(metrics, "/metrics"), "secret-team/secret-pod/main");
}

#[test]
fn a_user_of_the_node_with_a_pods_uid_is_not_its_owner() {
    let cluster = Cluster::start(1, "");
    let pod = cluster.pod("trainer", 0).asking("1h");
    let pod = pod.start(&format!("exec setpriv --reuid {ANN} --regid {ANN} --clear-groups {HANGS}"));
    let is_anns =
        |pid: &u32| std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains(&format!("Uid:\t{ANN}"));
    wait_until("it to change its user", || pod.processes().iter().any(is_anns));
    pod.apply();
    pod.is_watched();
    let (node, name) = (&pod.host.node, pod.job_name());
    assert_has(&node.cli_as(ANN, &["set", "--job", &name, "-t", "1s"]).stderr, "you have no job");
    assert!(!node.cli_as(ANN, &["events"]).ok().contains("trainer"));
    node.cli(&["set", "--job", &name, "-t", "1s"]).ok();
    pod.dies();
}

#[test]
fn a_namespace_that_has_used_up_its_limits_takes_nothing_from_another() {
    let cluster = Cluster::start(1, "[limits]\nmax-user-jobs = 2");
    let [_, _, third] = ["a", "b", "c"].map(|name| cluster.pod(name, 0).in_namespace("ann").asking("1h").run(HANGS));
    assert_has(&third.wait_for_event("IOStallMistake"), "its namespace has 2 watched containers");
    cluster.pod("other", 0).run(HANGS).dies();
}

#[test]
fn a_stall_report_has_the_stacks_and_the_chain_and_replaces_the_oldest() {
    let cluster = Cluster::start(1, "");
    let path = |name: &str| format!("/apis/iostall.internal/v1/namespaces/train/stallreports/{name}");
    for year in 1900..2000 {
        let (name, time) = (format!("old-{year}"), format!("{year}-01-01T00:00:00Z"));
        let metadata = json!({"namespace": "train", "name": name, "creationTimestamp": time, "labels": {"iostall/outcome": "killed"}});
        cluster.api.store().put(&path(&name), json!({"metadata": metadata}));
    }
    let pod = cluster.pod("trainer", 0).asking("4s");
    let program = "import subprocess\ndef convert(): subprocess.Popen(['seq', '1000000'], stdout=-1).wait()\nconvert()";
    let program = pod.host.dir.write("job.py", program);
    let pod = pod.run(&format!("exec python3 {program}"));
    pod.dies();
    let event = pod.wait_for_event("IOStalled");
    let name = event.split("kubectl get stallreport ").nth(1).and_then(|rest| rest.split(' ').next()).unwrap();
    let report = cluster.api.store().objects[&path(name)].clone();
    assert_eq!([&report["outcome"], &report["metadata"]["ownerReferences"]], [&json!("killed"), &Value::Null]);
    for part in ["job.py:2", "fwrite", "<- deadlock"] {
        assert_has(report["text"].as_str().unwrap(), part);
        assert!(!event.contains(part), "{event}");
    }
    wait_until("the oldest to go", || !cluster.api.store().objects.contains_key(&path("old-1900")));
    assert!(cluster.api.store().objects.contains_key(&path("old-1901")));
}
