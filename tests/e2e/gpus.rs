//! Silent jobs that hold a GPU, with `fixtures/nvml.c` in place of NVIDIA's library.

use iostall_tests::*;
use serde_json::json;

/// Sleeps with `/dev/nvidia0` open. That is `/dev/null`, in a `/dev` that only this process sees.
const HOLDS_GPU: &str = "mkdir dev && touch dev/nvidia0 && exec unshare --mount sh -ec '
    mount -n --bind /dev/null dev/nvidia0; mount -n --rbind dev /dev
    exec 3< /dev/nvidia0; echo $$ > pid; exec workload beat 0 0'";

struct GpuJob {
    job: Job,
    _daemon: Running,
}

impl GpuJob {
    /// It is not watched yet.
    fn start(state: &str) -> Self {
        let node = Node::down("");
        node.dir.compile("gcc", "nvml.c", "libnvidia-ml.so.1", &["-shared", "-fPIC"]);
        let mut command = node.daemon_command();
        command.env("LD_LIBRARY_PATH", node.dir.path()).env("NVML_STATE", node.dir.write("gpu", state));
        let daemon = Running::start(&mut command);
        wait_until("the daemon", || node.try_ask(&json!({"request": "metrics"})).is_ok());
        let job = Job::on(&node);
        job.start(HOLDS_GPU).dir.wait_for("pid");
        Self { job, _daemon: daemon }
    }

    #[track_caller]
    fn is_only_reported_as(&self, activity: &str) {
        let verdict = self.job.watch(&["--on-busy", "report"]).is_only_reported();
        assert_eq!(verdict["activity"], activity, "{verdict}");
    }
}

#[test]
fn a_job_on_an_idle_gpu_is_killed() {
    GpuJob::start("idle").job.watch(&["--on-busy", "report"]).is_killed();
}

#[test]
fn memory_traffic_is_computing_and_is_in_the_report() {
    let gpu = GpuJob::start("working");
    gpu.is_only_reported_as("computing");
    let figures = json!([{"index": 0, "use_percent": 100, "memory_traffic_percent": 40, "power_watts": 412.5}]);
    assert_eq!(gpu.job.report()["gpus"], figures);
}

#[test]
fn work_between_two_readings_is_computing() {
    GpuJob::start("bursts").is_only_reported_as("computing");
}

#[test]
fn use_without_memory_traffic_is_unknown() {
    GpuJob::start("waiting").is_only_reported_as("unknown");
}

#[test]
fn a_gpu_that_cannot_be_read_is_unknown() {
    for state in ["failing", "hanging", "crashing", "mig", "lost"] {
        println!("NVML's state: {state}");
        GpuJob::start(state).is_only_reported_as("unknown");
    }
}

#[test]
fn work_on_a_shared_gpu_saves_only_the_job_that_does_it() {
    let worker = GpuJob::start("idle");
    let hung = Job::on(&worker.job.node);
    hung.start(HOLDS_GPU).dir.wait_for("pid");
    worker.job.node.dir.write("gpu", format!("working {}", worker.job.dir.pid_in("pid")));
    hung.watch(&["--on-busy", "report"]);
    worker.is_only_reported_as("computing");
    hung.is_killed();
}
