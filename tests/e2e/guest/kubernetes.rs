//! The shipped image and manifest, with a real API server, and two nodes that have the systemd driver. Their logs stay in the share.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use iostall_tests::*;
use serde_json::{Value, json};

use super::shell;

const DIR: &str = "/scratch/kubernetes";
/// That of the pods.
const TIMEOUT: Duration = Duration::from_secs(40);

/// A part of the cluster.
struct Part(Child);

impl Part {
    fn start(name: &str) -> Self {
        let log = std::fs::File::options().create(true).append(true).open(format!("/share/{name}.log")).unwrap();
        let mut command = Command::new(source("tests/fixtures/kubernetes/start"));
        Self(command.arg(name).current_dir(DIR).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Polls rarely, since the guest's one processor is busy.
#[track_caller]
fn eventually<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = poll() {
            println!("{what}: after {} s", start.elapsed().as_secs());
            return found;
        }
        assert!(start.elapsed() < Duration::from_mins(12), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_secs(15));
    }
}

/// As this user, and with curl, because kubectl takes seconds to start. Under its own name, curl would get its
/// answers indented, which is slow too. Empty if it fails.
fn get_as(user: &str, path: &str) -> String {
    shell(&format!(
        "curl -sf -m 60 -A test --cacert {DIR}/ca.crt -H 'Authorization: Bearer {user}' 'https://10.0.0.1{path}' || :"
    ))
}

fn get(path: &str) -> String {
    get_as("admin", path)
}

fn list(path: &str) -> Vec<Value> {
    serde_json::from_str::<Value>(&get(path)).ok().and_then(|it| it["items"].as_array().cloned()).unwrap_or_default()
}

fn kubectl(words: &str) -> String {
    shell(&format!("kubectl --kubeconfig {DIR}/kubeconfig {words} 2>&1"))
}

/// Those whose names start with this.
fn pods(name: &str) -> Vec<Value> {
    let is_named = |pod: &Value| pod["metadata"]["name"].as_str().unwrap().starts_with(name);
    list("/api/v1/pods").into_iter().filter(is_named).collect()
}

fn events(name: &str, reason: &str) -> Vec<String> {
    let events = list(&format!("/api/v1/events?fieldSelector=reason={reason}"));
    let found = events.iter().filter(|it| it["involvedObject"]["name"].as_str().unwrap().starts_with(name));
    found.map(|event| event["message"].as_str().unwrap().to_owned()).collect()
}

fn has_condition(object: &Value, kind: &str) -> bool {
    object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|it| it["type"] == kind && it["status"] == "True")
}

fn wait_for_daemons(restarts: u64) {
    let are_ready = |pods: &Vec<Value>| {
        let statuses = || pods.iter().map(|pod| &pod["status"]["containerStatuses"][0]);
        statuses().filter(|status| status["ready"] == true).count() == 2
            && statuses().filter_map(|status| status["restartCount"].as_u64()).sum::<u64>() == restarts
    };
    eventually("the daemons", || Some(pods("iostall-")).filter(are_ready));
}

fn in_phase(name: &str, phase: &str, count: usize) -> Vec<Value> {
    let found = || Vec::from_iter(pods(name).into_iter().filter(|pod| pod["status"]["phase"] == phase));
    eventually(&format!("{count} of {name} to be {phase}"), || Some(found()).filter(|pods| pods.len() >= count))
}

/// Waits until this many of the pods have failed, and asserts that iostall has marked and ended them.
#[track_caller]
fn fail_stalled(name: &str, count: usize, exit_code: u32) -> Vec<Value> {
    let failed = in_phase(name, "Failed", count);
    for pod in &failed {
        assert!(has_condition(pod, "IOStalled"), "{pod:#}");
        for status in pod["status"]["containerStatuses"].as_array().unwrap() {
            assert_eq!(status["state"]["terminated"]["exitCode"], exit_code, "{pod:#}");
        }
    }
    println!("{:?}", events(name, "IOStalled"));
    failed
}

fn failed_job(name: &str) -> Value {
    let has_failed = |job: &Value| job["metadata"]["name"] == name && has_condition(job, "Failed");
    eventually(&format!("Job {name} to fail"), || list("/apis/batch/v1/jobs").into_iter().find(has_failed))
}

/// By their processes, since the API server may be down.
#[track_caller]
fn assert_alive(command: &str, count: usize) {
    assert_eq!(shell(&format!("pgrep --count -x -f '{command}' || :")), format!("{count}\n"), "{command}");
}

fn start_api_server() -> Part {
    let part = Part::start("kube-apiserver");
    eventually("the API server", || Some(get("/readyz")).filter(|text| text == "ok"));
    part
}

fn fixture(name: &str) -> String {
    std::fs::read_to_string(source(&format!("tests/fixtures/kubernetes/{name}.yaml"))).unwrap()
}

fn create(yaml: &str) {
    std::fs::write(format!("{DIR}/objects.yaml"), yaml).unwrap();
    kubectl(&format!("create --validate=false -f {DIR}/objects.yaml"));
}

/// With the guest's image, and with times that a test can wait for.
fn examples_of_manual() -> String {
    let manual = std::fs::read_to_string(source("docs/kubernetes.md")).unwrap();
    let blocks: Vec<_> = manual.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert_eq!(blocks.len(), 2, "each example needs its checks here");
    let all = blocks.join("---\n").replace("registry.example/train", "\"localhost/train:test\"");
    all.replace("timeout=20m", "timeout=40s").replace("startup=1h", "startup=50s")
}

fn the_examples_do_what_the_manual_says() {
    create(&examples_of_manual());
    assert_has(&failed_job("train")["status"]["conditions"].to_string(), "PodFailurePolicy");
    let restarted = failed_job("restarts");
    assert_has(&restarted["status"]["conditions"].to_string(), "BackoffLimitExceeded");
    assert_eq!([&restarted["status"]["failed"], &restarted["status"]["succeeded"]], [&json!(4), &Value::Null]);
    fail_stalled("restarts-", 2, 143);
}

fn an_owner_can_read_why_also_after_the_pod_is_gone() {
    create(&fixture("probed"));
    fail_stalled("probed", 1, 137);
    assert!(!events("probed", "IOStallWarning").is_empty());
    const CHAIN: &str = "waits to open the named pipe";
    assert_has(&get_as("ann", "/api/v1/namespaces/ann/pods/probed/log?container=main"), CHAIN);
    kubectl("-n ann delete pod probed");
    println!("{}", kubectl("-n ann --token ann get stallreports"));
    assert_has(&get_as("ann", "/apis/iostall.internal/v1/namespaces/ann/stallreports"), CHAIN);
}

fn a_probed_sshd_hides_no_hang() {
    let log_of = |pod: &str| get_as("ann", &format!("/api/v1/namespaces/ann/pods/{pod}/log"));
    create(&fixture("worker"));
    let worker = in_phase("mpi-worker", "Running", 1).remove(0);
    create(&fixture("launcher").replace("WORKER", worker["status"]["podIP"].as_str().unwrap()));
    eventually("two timeouts of steps", || log_of("mpi-launcher").contains("step 17").then_some(()));
    assert_has(&log_of("mpi-worker"), "by 10.2.0.1 port");
    shell(&format!("touch {DIR}/flags/ssh"));
    fail_stalled("mpi-", 2, 137);
}

fn tenants_see_nothing_of_each_other() {
    for (user, own, others) in [("ann", "mpi-", "paused"), ("bob", "paused", "mpi-")] {
        for path in ["/api/v1/namespaces/NAME/events", "/apis/iostall.internal/v1/namespaces/NAME/stallreports"] {
            let seen = get_as(user, &path.replace("NAME", user));
            assert!(seen.contains(own) && !seen.contains(others), "{seen}");
            assert_eq!(get_as(user, &path.replace("NAME", if user == "ann" { "bob" } else { "ann" })), "");
        }
    }
    let told = get("/api/v1/events?fieldSelector=source=iostall");
    assert!(told.contains("IOStalled") && !told.contains("private-"), "{told}");
    let log = get_as("bob", "/api/v1/namespaces/bob/pods/paused/log");
    assert!(log.contains("bob/paused") && !log.contains("ann/"), "{log}");
    for node in ["10.0.0.1", "10.0.0.2"] {
        let metrics = shell(&format!("curl -sf http://{node}:9745/metrics"));
        assert_has(&metrics, "iostall_kills_total");
        assert!(!metrics.contains("\"ann") && !metrics.contains("\"bob"), "{metrics}");
    }
}

guest_tests! {
    fn hung_pods_and_gangs_end_and_the_others_outlive_restarts() {
        shell(&format!("mkdir {DIR}; cd {DIR}; {} prepare", source("tests/fixtures/kubernetes/start").display()));
        let _stores = ["containerd-a", "containerd-b", "etcd"].map(Part::start);
        let api_server = start_api_server();
        shell("for node in a b; do for image in /opt/bin/*.oci.tar; do
                   ctr --address /run/containerd-$node/socket -n k8s.io images import $image
               done; done");
        let _others = ["kubelet-a", "kubelet-b", "kube-controller-manager", "kube-scheduler"].map(Part::start);
        create(&fixture("site"));
        // To validate a List, kubectl would fetch a schema that takes minutes to build here.
        kubectl(&format!("apply --validate=false -f {}", source("packaging/kubernetes/iostall.yaml").display()));
        wait_for_daemons(0);
        assert_eq!(pods("iostall-nvidia-")[0]["spec"]["nodeName"], "b");

        // One after the other, since the one processor cannot start many pods and also answer the daemons in time.
        create(&fixture("paused"));
        in_phase("paused", "Running", 1);
        an_owner_can_read_why_also_after_the_pod_is_gone();
        the_examples_do_what_the_manual_says();
        a_probed_sshd_hides_no_hang();
        create(&fixture("gang"));
        in_phase("gang-", "Running", 2);
        let doctor = kubectl("-n iostall exec daemonset/iostall -- iostall doctor");
        assert_has(&doctor, "was seen, stalled and was killed");

        let all_live = || {
            let (quiet_rank, quiet_sidecars, paused) = ("sleep 100001", "sleep 100002", "sleep 100003");
            [(quiet_rank, 1), (quiet_sidecars, 2), (paused, 1)].into_iter().for_each(|it| assert_alive(it.0, it.1));
        };
        shell("kill -KILL $(pgrep -x -f '/usr/bin/iostall daemon')");
        wait_for_daemons(2);
        std::thread::sleep(TIMEOUT * 2);
        all_live();
        drop(api_server);
        shell(&format!("touch {DIR}/flags/gang"));
        std::thread::sleep(TIMEOUT * 2);
        all_live();
        let _api_server = start_api_server();
        let gang = fail_stalled("gang-", 2, 137);
        assert_ne!(gang[0]["spec"]["nodeName"], gang[1]["spec"]["nodeName"]);
        in_phase("gang-", "Running", 2);
        all_live();

        kubectl("-n bob exec paused -- iostall resume");
        fail_stalled("paused", 1, 137);
        tenants_see_nothing_of_each_other();
    }
}
