//! The shipped image and manifest, with a real API server, kubelet and containerd. Their logs stay in the share.

use std::process::{Child, Command};
use std::time::{Duration, Instant};

use iostall_tests::*;
use serde_json::Value;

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
        assert!(start.elapsed() < Duration::from_mins(8), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_secs(8));
    }
}

/// With curl, because kubectl takes seconds to start. Empty if it fails.
fn get(path: &str) -> String {
    shell(&format!(
        "curl -sf -m 60 --cacert {DIR}/ca.crt -H 'Authorization: Bearer secret' 'https://10.0.0.1{path}' || :"
    ))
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

fn wait_for_daemon(restarts: u32) {
    let is_ready = |pod: &Value| {
        let status = &pod["status"]["containerStatuses"][0];
        status["ready"] == true && status["restartCount"] == restarts
    };
    eventually("the daemon", || pods("iostall-").into_iter().find(is_ready));
}

/// Waits until all of these pods have failed, and asserts that iostall has marked and killed them.
#[track_caller]
fn fail_stalled(name: &str, count: usize) {
    let have_failed = |pods: &Vec<Value>| pods.iter().filter(|pod| pod["status"]["phase"] == "Failed").count() == count;
    for pod in eventually(&format!("{name} to fail"), || Some(pods(name)).filter(have_failed)) {
        assert!(has_condition(&pod, "IOStalled"), "{pod:#}");
        assert_eq!(pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"], 137, "{pod:#}");
    }
    let told = events(name, "IOStalled");
    assert!(!told.is_empty() && !told.concat().contains("secret"), "{told:?}");
    println!("{told:?}");
}

/// The silent rank of the gang and the late pod, by their processes, since the API server may be down.
#[track_caller]
fn assert_alive(sleeps: &[u32]) {
    for sleep in sleeps {
        assert_eq!(shell(&format!("pgrep --count -x -f 'sleep {sleep}' || :")), "1\n", "sleep {sleep}");
    }
}

fn start_api_server() -> Part {
    let part = Part::start("kube-apiserver");
    eventually("the API server", || Some(get("/readyz")).filter(|text| text == "ok"));
    part
}

guest_tests! {
    fn hung_pods_and_gangs_end_and_the_others_outlive_restarts() {
        shell(&format!("mkdir {DIR}; cd {DIR}; {} prepare", source("tests/fixtures/kubernetes/start").display()));
        let _stores = ["containerd", "etcd"].map(Part::start);
        let api_server = start_api_server();
        shell("for image in /opt/bin/*.oci.tar; do ctr -n k8s.io images import $image; done");
        let _others = ["kubelet", "kube-controller-manager"].map(Part::start);
        let scheduler = Part::start("kube-scheduler");
        kubectl(&format!("apply -f {}", source("packaging/kubernetes/iostall.yaml").display()));
        wait_for_daemon(0);
        drop(scheduler);
        kubectl(&format!("create --validate=false -f {}", source("tests/fixtures/kubernetes/pods.yaml").display()));

        fail_stalled("hung-", 1);
        fail_stalled("sidecar", 1);
        assert!(!events("hung-", "IOStallWarning").is_empty());
        let failed = |job: &Value| job["metadata"]["name"] == "hung" && has_condition(job, "Failed");
        let job = eventually("the Job to fail", || list("/apis/batch/v1/jobs").into_iter().find(failed));
        assert_has(&job["status"]["conditions"].to_string(), "PodFailurePolicy");
        assert_has(&kubectl("logs job/hung"), "iostall: ");
        println!("{}", kubectl("get events --field-selector source=iostall"));
        assert_has(&shell("curl -sf http://10.0.0.1:9745/metrics"), "iostall_kills_total{reason=\"no-io\"} 2");
        assert_has(&kubectl("-n iostall exec daemonset/iostall -- iostall doctor"), "was seen, stalled and was killed");

        let (gang, late) = (100_003, 100_004);
        shell("kill -KILL $(pgrep -x -f '/usr/bin/iostall daemon')");
        wait_for_daemon(1);
        std::thread::sleep(TIMEOUT * 2);
        assert_alive(&[gang]);

        drop(api_server);
        shell(&format!("touch {DIR}/flags/late"));
        std::thread::sleep(TIMEOUT * 3);
        assert_alive(&[gang, late]);
        let _api_server = start_api_server();
        fail_stalled("late", 1);
        assert_alive(&[gang]);

        shell(&format!("touch {DIR}/flags/gang"));
        fail_stalled("gang-", 2);
    }
}
